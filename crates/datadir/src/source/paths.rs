//! The rules for names and paths that all sources share.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use pagefile::release::catalogs::{PG_DATABASE, PG_TABLESPACE};

use super::store::is_url;

/// The folders in which a server keeps the status of transactions.
pub(crate) const STATUS_FOLDERS: [&str; 5] =
    ["pg_xact", "pg_subtrans", "pg_twophase", "pg_multixact/offsets", "pg_multixact/members"];

/// The size of a segment of `pg_xact` at the largest block size.
pub(crate) const MAX_STATUS_FILE_BYTES: u64 = 1 << 20;

/// Returns the files of a cluster that are read first, and whose names are known beforehand unless
/// a catalog has been rewritten.
pub(crate) fn first_files() -> impl Iterator<Item = PathBuf> {
    let catalogs = [PG_DATABASE.oid, PG_TABLESPACE.oid].map(|oid| format!("global/{oid}").into());
    let files = ["global/pg_control", "global/pg_filenode.map", "backup_label", "backup_manifest"];
    files.into_iter().map(PathBuf::from).chain(catalogs)
}

/// The names in a folder.
#[derive(Debug, Default)]
pub(crate) struct FolderListing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
}

impl FolderListing {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.folders.is_empty()
    }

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

/// Returns whether this is the name of a WAL segment or of a timeline history file.
pub(crate) fn is_wal(name: &str) -> bool {
    let (digits, len) = name.strip_suffix(".history").map_or((name, 24), |digits| (digits, 8));
    digits.len() == len && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether both paths exist and lead to the same file or folder.
pub(crate) fn is_same_place(a: &Path, b: &Path) -> bool {
    matches!((fs::canonicalize(a), fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

/// No tool has a backup's files deeper than this below the root of its repository.
const LEVELS_ABOVE: usize = 4;

/// Returns the forms of a path whose `ancestors` may be the folders above it, best first.
///
/// People link parts of a repository to other disks, so the way that the user has taken comes before
/// the real place. A path that is long enough stays as it was typed, so that messages show it so.
pub(crate) fn spellings(path: &Path) -> Vec<PathBuf> {
    if is_url(path) {
        return vec![path.to_owned()];
    }
    let last = |path: &Path| path.ancestors().take(LEVELS_ABOVE).flat_map(Path::file_name).count();
    let typed: PathBuf = match last(path) {
        LEVELS_ABOVE => path.components().collect(),
        _ => working_directory().join(path).components().collect(),
    };
    let followed = fs::read_link(&typed).ok().map(|target| typed.with_file_name(target));
    let is_direct = |path: &PathBuf| !path.iter().rev().take(LEVELS_ABOVE).any(|it| it == "..");
    let mut all = Vec::from_iter([Some(typed), followed].into_iter().flatten().filter(is_direct));
    all.push(fs::canonicalize(path).unwrap_or_else(|_| path.to_owned()));
    all.dedup();
    all
}

/// Returns the working directory as the shell has reached it, which may be through links.
fn working_directory() -> PathBuf {
    let of_shell = env::var_os("PWD").map(PathBuf::from);
    let is_current = |it: &PathBuf| it.is_absolute() && is_same_place(it, Path::new("."));
    of_shell.filter(is_current).or_else(|| env::current_dir().ok()).unwrap_or_default()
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
