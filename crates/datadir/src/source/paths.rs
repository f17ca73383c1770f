//! The rules for names and paths that all sources share.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const SCHEME: &str = "s3://";

/// The folders in which a server keeps the status of transactions.
pub(crate) const STATUS_FOLDERS: [&str; 5] =
    ["pg_xact", "pg_subtrans", "pg_twophase", "pg_multixact/offsets", "pg_multixact/members"];

/// The size of a segment of `pg_xact` at the largest block size.
pub(crate) const MAX_STATUS_FILE_BYTES: u64 = 1 << 20;

/// The names in a folder.
#[derive(Debug, Default)]
pub(crate) struct FolderListing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
}

impl FolderListing {
    pub fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|it| it == name)
    }

    pub fn has_folder(&self, name: &str) -> bool {
        self.folders.iter().any(|it| it == name)
    }

    /// Returns whether the folder is a data directory or a base backup in tar format.
    pub fn is_copy(&self) -> bool {
        self.has_folder("global") || self.files.iter().any(|name| name.starts_with("base.t"))
    }
}

/// Returns whether `path` names an object or a prefix in S3.
pub(crate) fn is_url(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

/// Returns whether this is the name of a WAL segment or of a timeline history file.
pub(crate) fn is_wal(name: &str) -> bool {
    let (digits, len) = name.strip_suffix(".history").map_or((name, 24), |digits| (digits, 8));
    digits.len() == len && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether both paths exist and lead to the same file or folder.
pub(crate) fn is_same_place(a: &Path, b: &Path) -> bool {
    matches!((fs::canonicalize(a), fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

/// Returns a form of the path whose `ancestors` are the folders above it. That is not so for `.` or
/// a symbolic link. Other paths are not changed, so that messages show them as they were typed.
pub(crate) fn resolved(path: &Path) -> PathBuf {
    let is_plain = |it: &Path| it.file_name().is_some() && !it.is_symlink();
    let is_deep_enough = path.ancestors().take(4).filter(|it| is_plain(it)).count() == 4;
    if is_url(path) || is_deep_enough {
        return path.to_owned();
    }
    fs::canonicalize(path).unwrap_or_else(|_| path.to_owned())
}

/// Quotes a path as one word for the shell.
pub(crate) fn quote(path: &Path) -> String {
    let word = path.to_string_lossy();
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "/._-+:@".contains(it);
    if word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// Sorts the names of a folder that came from several lists, and removes the duplicates.
pub(crate) fn distinct(mut names: Vec<OsString>) -> Vec<OsString> {
    names.sort_unstable();
    names.dedup();
    names
}
