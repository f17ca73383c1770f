//! Words the errors of an object store.
//!
//! A server's answer can contain the access key or the session token, so only its status and its
//! error code are shown.

use std::error::Error;

use object_store::Error::{NotFound, Precondition};

use super::Target;
use crate::source::store::address::Cloud;

impl Target {
    /// Returns the name of the object store.
    pub(super) fn store(&self) -> &'static str {
        match self.cloud {
            Cloud::S3 => "S3",
            Cloud::Azure => "Azure",
            Cloud::Google => "Google Cloud Storage",
        }
    }

    pub(super) fn explain(&self, error: &object_store::Error) -> String {
        let (store, path, text) = (self.store(), self.path.display(), error.to_string());
        let between = |start: &str, end: &str| Some(text.split_once(start)?.1.split_once(end)?.0);
        let Some(status) = between("status code: ", ":") else {
            let url = between(" http", " ").map(|url| url.split('?').next().unwrap_or(url));
            let url = url.map(|url| format!(" to http{url}")).unwrap_or_default();
            return format!("the request{url} for {path} failed: {}", root_cause(error));
        };
        let code = between("<Code>", "</Code>");
        let answer = code.map_or(status.to_owned(), |code| format!("{status} ({code})"));
        let advice = match (code.unwrap_or_default(), error) {
            ("InvalidObjectState", _) => {
                "the object is archived in Glacier; restore it first".into()
            }
            ("BlobArchived" | "BlobBeingRehydrated", _) => {
                "the blob is in the archive tier; it can be read once it is rehydrated".into()
            }
            ("AuthorizationHeaderMalformed" | "IllegalLocationConstraintException", _) => {
                let region = between("<Region>", "</Region>");
                let value = region.map_or(" to the bucket's region".into(), |it| format!("={it}"));
                format!("the region is wrong; set AWS_REGION{value}")
            }
            ("NoSuchBucket", _) => "check the bucket's name".into(),
            ("ContainerNotFound", _) => "check the names of the container and the account".into(),
            ("RequestTimeTooSkewed", _) => "check this machine's clock".into(),
            (_, NotFound { .. } | Precondition { .. }) => {
                return format!("{path} was removed or replaced while it was being read");
            }
            _ if status.starts_with(['3', '4']) && !status.starts_with("429") => {
                self.what_to_check()
            }
            _ => return format!("{store} kept failing for {path}: {answer}"),
        };
        format!("{store} refused the request for {path}: {answer}; {advice}")
    }

    fn what_to_check(&self) -> String {
        let (settings, permissions) = match self.cloud {
            Cloud::S3 => (
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
                "s3:ListBucket and s3:GetObject",
            ),
            Cloud::Azure => ("AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY", "to list and to read"),
            Cloud::Google => {
                ("GOOGLE_APPLICATION_CREDENTIALS", "storage.objects.list and storage.objects.get")
            }
        };
        format!("check {settings}, and the permissions {permissions}")
    }
}

pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&it| it.source()).last().unwrap_or(error).to_string()
}
