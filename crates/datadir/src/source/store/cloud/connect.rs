//! Takes the endpoint and the credentials of each cloud from the environment.
//!
//! `object_store` reads most variables itself. This module adds those of each cloud's own clients
//! that it does not know.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use object_store::{BackoffConfig, ClientConfigKey, RetryConfig};

use super::Bucket;
use super::http::Connector;
use crate::source::store::address::Cloud;

/// With the pauses below, a request fails for good after about half a minute.
const DEFAULT_ATTEMPTS: usize = 10;
const BACKOFF: BackoffConfig = BackoffConfig {
    init_backoff: Duration::from_millis(100),
    max_backoff: Duration::from_secs(10),
    base: 3.0,
};
const RETRY_TIMEOUT: Duration = Duration::from_secs(180);

type Connected = Result<Arc<dyn Bucket>, String>;

pub(super) fn connect(cloud: Cloud, bucket: &str) -> Connected {
    let attempts = match variable("AWS_MAX_ATTEMPTS") {
        Some(text) => text.parse().map_err(|_| "AWS_MAX_ATTEMPTS is not a number")?,
        None => DEFAULT_ATTEMPTS,
    };
    let max_retries = attempts.saturating_sub(1);
    let retry = RetryConfig { backoff: BACKOFF, max_retries, retry_timeout: RETRY_TIMEOUT };
    let connector = Connector::from_environment()?;
    match cloud {
        #[cfg(feature = "s3")]
        Cloud::S3 => s3(bucket, retry, connector),
        #[cfg(feature = "azure")]
        Cloud::Azure => azure(bucket, retry, connector),
        #[cfg(feature = "gcs")]
        Cloud::Google => google(bucket, retry, connector),
        #[allow(unreachable_patterns, reason = "it depends on the features")]
        _ => Err("this build lacks the feature for this cloud".to_owned()),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|it| !it.is_empty())
}

/// Returns the value for [`ClientConfigKey::AllowHttp`]. Naming such an endpoint is consent enough.
fn allow_http(endpoint: Option<String>, setting: &str) -> Result<String, String> {
    match endpoint.as_deref().map(|it| it.split_once("://")) {
        None | Some(Some(("https", _))) => Ok(false.to_string()),
        Some(Some(("http", _))) => Ok(true.to_string()),
        _ => Err(format!("{setting} must begin with https:// or http://")),
    }
}

#[cfg(feature = "s3")]
fn s3(bucket: &str, retry: RetryConfig, connector: Connector) -> Connected {
    use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let setting = |key| builder.get_config_value(&key);
    let http = allow_http(setting(Key::S3Endpoint).or(setting(Key::Endpoint)), "AWS_ENDPOINT_URL")?;
    let builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), http);
    let built = builder.with_retry(retry).with_http_connector(connector).build();
    Ok(Arc::new(built.map_err(|error| format!("the settings for S3: {error}"))?))
}

#[cfg(feature = "azure")]
fn azure(container: &str, retry: RetryConfig, connector: Connector) -> Connected {
    use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
    let connection = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let field = |wanted: &str| {
        let mut fields = connection.split(';').filter_map(|it| it.trim().split_once('='));
        fields.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|it| it.1.to_owned())
    };
    let of_suffix = field("AccountName").zip(field("EndpointSuffix"));
    let of_suffix = of_suffix.map(|(account, suffix)| format!("https://{account}.blob.{suffix}"));
    let endpoint = field("BlobEndpoint").or(of_suffix);
    // The connection string has priority, as it has for the Azure CLI and for Barman.
    let (key, signature) = (field("AccountKey"), field("SharedAccessSignature"));
    let kind = key.as_ref().map(|_| "access_key").or(signature.as_ref().map(|_| "sas_token"));
    let settings = [
        (Key::AccountName, field("AccountName").or(variable("AZURE_STORAGE_ACCOUNT"))),
        (Key::AccessKey, key.or(variable("AZURE_STORAGE_KEY").filter(|_| signature.is_none()))),
        (Key::SasKey, signature),
        (Key::CredentialType, kind.map(str::to_owned)),
        (Key::Endpoint, endpoint.or(variable("AZURE_STORAGE_SERVICE_ENDPOINT"))),
        (Key::UseEmulator, field("UseDevelopmentStorage")),
    ];
    let mut builder = MicrosoftAzureBuilder::from_env().with_container_name(container);
    for (key, value) in settings.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        builder = builder.with_config(key, value);
    }
    let [account, endpoint] =
        [Key::AccountName, Key::Endpoint].map(|it| builder.get_config_value(&it));
    let is_emulator = builder.get_config_value(&Key::UseEmulator).is_some_and(|it| it == "true");
    if account.is_none() && !is_emulator {
        // Only a shared key needs the account's name once the endpoint is known.
        if endpoint.is_none() || builder.get_config_value(&Key::AccessKey).is_some() {
            return Err("set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING".to_owned());
        }
        builder = builder.with_account("");
    }
    let http = allow_http(endpoint, "Azure's endpoint")?;
    let builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), http);
    let built = builder.with_retry(retry).with_http_connector(connector).build();
    Ok(Arc::new(built.map_err(|error| format!("the settings for Azure: {error}"))?))
}

#[cfg(feature = "gcs")]
fn google(bucket: &str, retry: RetryConfig, connector: Connector) -> Connected {
    use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};
    let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
    let token = variable("CLOUDSDK_AUTH_ACCESS_TOKEN");
    // Google's own clients look for no credentials if they are given an emulator.
    if let Some(host) = variable("STORAGE_EMULATOR_HOST") {
        let url = if host.contains("://") { host } else { format!("http://{host}") };
        builder = builder.with_base_url(url.trim_end_matches('/'));
        builder = builder.with_skip_signature(token.is_none());
    }
    if let Some(token) = token {
        builder = builder.with_config(Key::BearerToken, token);
    }
    if let endpoint @ Some(_) = builder.get_config_value(&Key::BaseUrl) {
        let http = allow_http(endpoint, "GOOGLE_BASE_URL")?;
        builder = builder.with_config(Key::Client(ClientConfigKey::AllowHttp), http);
    }
    let built = builder.with_retry(retry).with_http_connector(connector).build();
    // That message would quote the variable or the file, and either can hold a private key.
    let without_key = |error: object_store::Error| match error.to_string() {
        text if text.contains("service account file") => "GOOGLE_APPLICATION_CREDENTIALS must be \
            the path of a readable JSON file with the credentials of a service account or a user"
            .to_owned(),
        text => format!("the settings for Google Cloud Storage: {text}"),
    };
    Ok(Arc::new(built.map_err(without_key)?))
}
