//! The JSON files that WAL-G writes beside a backup's parts. They are never compressed or encrypted.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};
use std::path::{Component, PathBuf};

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

/// Some five million files take less.
const MAX_BYTES: u64 = 1 << 30;

/// `NAME_backup_stop_sentinel.json`, which is written last.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Sentinel {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
    pub delta_from: Option<String>,
    /// The bytes of the cluster. Old versions have only the next.
    pub data_catalog_size: Option<u64>,
    pub uncompressed_size: Option<u64>,
    #[serde(default)]
    pub files_metadata_disabled: bool,
}

/// `metadata.json`. Old versions have the times only here.
#[derive(Deserialize)]
pub(crate) struct Times {
    pub start_time: Option<String>,
    pub finish_time: Option<String>,
}

/// `files_metadata.json`. Old versions have the same fields in the sentinel.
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

/// How a backup holds a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Whole,
    Increment,
    /// It is the parent's.
    Skipped,
}

pub(crate) fn read<T: DeserializeOwned>(input: impl Read) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::with_capacity(64 << 10, input.take(MAX_BYTES)))?)
}

impl FilesMetadata {
    /// The files by their paths within the data directory, and the names of the parts. Both are only
    /// looked up in lists, so neither can lead anywhere.
    pub fn into_lists(self) -> (BTreeMap<PathBuf, Stored>, BTreeSet<String>) {
        let file = |(name, flags): (String, Flags)| {
            let path = PathBuf::from(name);
            let path = path.components().filter(|it| matches!(it, Component::Normal(_))).collect();
            match flags {
                Flags { is_skipped: true, .. } => (path, Stored::Skipped),
                Flags { is_incremented: true, .. } => (path, Stored::Increment),
                _ => (path, Stored::Whole),
            }
        };
        let parts = self.tar_file_sets.unwrap_or_default().into_keys().collect();
        (self.files.unwrap_or_default().into_iter().map(file).collect(), parts)
    }
}
