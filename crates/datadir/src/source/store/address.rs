//! The object stores, and the form of an address in them.

use std::path::Path;

use crate::error::OpenCause;
use crate::source::paths::quote;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cloud {
    S3,
    Azure,
    Google,
}

/// A path of the form `SCHEME://BUCKET/KEY`. Azure calls a bucket a container.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address<'a> {
    pub cloud: Cloud,
    pub bucket: &'a str,
    pub key: &'a str,
    path: &'a Path,
}

impl<'a> Address<'a> {
    /// Returns `None` for a local path. The bucket is empty if the rest is not UTF-8.
    pub fn of(path: &'a Path) -> Option<Self> {
        let schemes = [("s3://", Cloud::S3), ("az://", Cloud::Azure), ("gs://", Cloud::Google)];
        let (cloud, rest) = schemes.into_iter().find_map(|(scheme, cloud)| {
            Some((cloud, path.as_os_str().as_encoded_bytes().strip_prefix(scheme.as_bytes())?))
        })?;
        let rest = str::from_utf8(rest).unwrap_or_default();
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self { cloud, bucket, key, path })
    }

    /// Fails if this build cannot read from the cloud.
    pub fn check_feature(&self) -> Result<(), OpenCause> {
        let (feature, is_on) = match self.cloud {
            Cloud::S3 => ("s3", cfg!(feature = "s3")),
            Cloud::Azure => ("azure", cfg!(feature = "azure")),
            Cloud::Google => ("gcs", cfg!(feature = "gcs")),
        };
        if is_on { Ok(()) } else { Err(OpenCause::CloudOff(feature)) }
    }

    /// Returns a shell command that writes the object to standard output.
    pub fn download_command(&self) -> String {
        let [url, bucket, key] = [self.path, self.bucket.as_ref(), self.key.as_ref()].map(quote);
        match self.cloud {
            Cloud::S3 => format!("aws s3 cp {url} -"),
            Cloud::Azure => format!("az storage blob download --no-progress -c {bucket} -n {key}"),
            Cloud::Google => format!("gcloud storage cat {url}"),
        }
    }
}

/// Returns whether `path` names an object or a prefix in an object store.
pub(crate) fn is_url(path: &Path) -> bool {
    Address::of(path).is_some()
}
