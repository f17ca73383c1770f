//! Recognizing the files of a cluster by their paths.

use std::path::Path;

use pagefile::FileName;

/// Returns whether writing to `path` could change a cluster or its backup. Check this before you
/// save a report.
///
/// It is true for any path inside a data directory or a tablespace, and for an existing archive,
/// relation file or backup manifest. Symbolic links are not resolved, so pass a canonical path.
pub fn belongs_to_cluster(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    let is_root = |it: &Path| it.join("global/pg_control").exists() || is_tablespace(it);
    path.ancestors().any(is_root)
        || (path.exists()
            && (datadir::is_archive(path) || has_pages(path) || name(path) == "backup_manifest"))
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// A tablespace's directory has a name such as `PG_18_202506291`.
fn is_tablespace(path: &Path) -> bool {
    let numbers = name(path).strip_prefix("PG_");
    numbers.is_some_and(|it| it.bytes().all(|byte| byte == b'_' || byte.is_ascii_digit()))
}

/// Returns whether the file has a relation's name and a whole number of pages, which are at least 1
/// kB each.
fn has_pages(path: &Path) -> bool {
    FileName::parse(name(path)).is_some()
        && path.metadata().is_ok_and(|it| it.len() > 0 && it.len() % 1024 == 0)
}
