//! The HTTP client. It trusts the user's CA, and refuses answers that `object_store` would misread.

use std::{env, fs};

use async_trait::async_trait;
use futures_lite::StreamExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{Certificate, ClientOptions};

/// A page of Azure's listing has about 4 MB.
const MAX_PAGE_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(super) struct Connector {
    authorities: Vec<Certificate>,
}

impl Connector {
    pub fn from_environment() -> Result<Self, String> {
        // This fails only if the program that embeds this crate has installed another provider.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let Some(path) = env::var_os("AWS_CA_BUNDLE").filter(|it| !it.is_empty()) else {
            return Ok(Self { authorities: Vec::new() });
        };
        let named = format!("AWS_CA_BUNDLE names {}, which", path.display());
        let text = fs::read(&path).map_err(|error| format!("{named} cannot be read: {error}"))?;
        match Certificate::from_pem_bundle(&text) {
            Ok(authorities) if !authorities.is_empty() => Ok(Self { authorities }),
            _ => Err(format!("{named} has no certificate in PEM format")),
        }
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let authorities = self.authorities.iter().cloned();
        let options = authorities.fold(options.clone(), ClientOptions::with_root_certificate);
        Ok(HttpClient::new(CheckedClient(ReqwestConnector::default().connect(&options)?)))
    }
}

/// An answer that is known to be unusable. It is not retried.
#[derive(Debug, thiserror::Error)]
pub(super) enum WrongAnswer {
    #[error("the answer is not a listing; check the endpoint, and any proxy before it")]
    NotAListing,
    #[error("the listing is incomplete, and does not say how to get the rest")]
    NoContinuation,
    #[error("the bucket is in the region {0}; set AWS_REGION={0}")]
    Region(String),
    #[error(
        "the server's certificate is not accepted ({0}); if it is from a private CA, set AWS_CA_BUNDLE to that CA's PEM file"
    )]
    Certificate(String),
}

impl From<WrongAnswer> for HttpError {
    fn from(answer: WrongAnswer) -> Self {
        Self::new(HttpErrorKind::Decode, answer)
    }
}

#[derive(Debug)]
struct CheckedClient(HttpClient);

#[async_trait]
impl HttpService for CheckedClient {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_listing = query.any(|it| matches!(it, "list-type=2" | "comp=list"));
        let response = self.0.execute(request).await.map_err(refuse_certificate)?;
        let region = response.headers().get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        match (response.status().as_u16(), region) {
            (301, Some(region)) => Err(WrongAnswer::Region(region.to_owned()).into()),
            (200..=299, _) if is_listing => check_listing(response).await,
            _ => Ok(response),
        }
    }
}

/// `object_store` would try again for half a minute, but a certificate does not get better.
fn refuse_certificate(error: HttpError) -> HttpError {
    match super::explain::root_cause(&error).strip_prefix("invalid peer certificate: ") {
        Some(why) => WrongAnswer::Certificate(why.to_owned()).into(),
        None => error,
    }
}

/// `object_store` takes any XML or HTML for an empty folder, whose files would then seem to be lost.
async fn check_listing(response: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let (mut chunks, mut bytes) = (body.bytes_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > MAX_PAGE_BYTES {
            return Err(WrongAnswer::NotAListing.into());
        }
    }
    let text = String::from_utf8_lossy(&bytes);
    if !text.contains("<ListBucketResult") && !text.contains("<EnumerationResults") {
        return Err(WrongAnswer::NotAListing.into());
    }
    // A server that knows only the first version of the request answers like this.
    let token = text.split_once("<NextContinuationToken>").filter(|it| !it.1.starts_with('<'));
    if text.contains("<IsTruncated>true") && token.is_none() {
        return Err(WrongAnswer::NoContinuation.into());
    }
    Ok(HttpResponse::from_parts(head, bytes.into()))
}
