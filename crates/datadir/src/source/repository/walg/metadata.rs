//! Parses the JSON files that WAL-G writes beside a backup's parts. They are never compressed or
//! encrypted.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};
use std::path::{Component, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// This is enough for about five million files.
pub(super) const MAX_BYTES: u64 = 1 << 30;

/// The contents of `NAME_backup_stop_sentinel.json`, which WAL-G writes when the backup is
/// finished.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Sentinel {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
    pub delta_from: Option<String>,
    /// The size of the cluster in bytes. Old versions of WAL-G record only `uncompressed_size`.
    pub data_catalog_size: Option<u64>,
    pub uncompressed_size: Option<u64>,
    #[serde(default)]
    pub files_metadata_disabled: bool,
}

/// The contents of `metadata.json`. Old versions of WAL-G record the times only there.
#[derive(Deserialize)]
pub(crate) struct Times {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
}

/// The contents of `files_metadata.json`. Old versions of WAL-G have these fields in the sentinel.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct FilesMetadata {
    files: Option<BTreeMap<String, Flags>>,
    tar_file_sets: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Flags {
    is_incremented: bool,
    is_skipped: bool,
}

/// The form in which a backup stores a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileForm {
    Whole,
    Increment,
    /// The file has not changed, so it comes from the parent.
    Skipped,
}

pub(crate) fn read<T: DeserializeOwned>(input: impl Read) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::with_capacity(64 << 10, input))?)
}

impl FilesMetadata {
    /// Returns the files by their paths within the data directory, and the names of the parts.
    /// These names are only looked up in lists, so they cannot lead out of the repository.
    pub fn into_lists(self) -> (BTreeMap<PathBuf, FileForm>, BTreeSet<String>) {
        let file = |(name, flags): (String, Flags)| {
            let path = PathBuf::from(name);
            let path = path.components().filter(|it| matches!(it, Component::Normal(_))).collect();
            match flags {
                Flags { is_skipped: true, .. } => (path, FileForm::Skipped),
                Flags { is_incremented: true, .. } => (path, FileForm::Increment),
                _ => (path, FileForm::Whole),
            }
        };
        let parts = self.tar_file_sets.unwrap_or_default().into_keys().collect();
        (self.files.unwrap_or_default().into_iter().map(file).collect(), parts)
    }
}
