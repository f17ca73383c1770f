//! Getting hold of the catalogs that the first pass over a compressed archive did not recognise.
//!
//! Each step reads only what the steps before have copied, and takes one pass for all databases if it
//! lacks anything. As a rule only the last does, and only after a `VACUUM FULL` of the catalogs.

use std::path::{Path, PathBuf};

use pagefile::{Files, ScanOptions};

use super::files::ArchivedFiles;
use super::spool::{SMALL_FILES, STATUS_FOLDERS};
use crate::{DataDir, OpenCause};

/// The control file and the transactions' status, if links have given them other names.
pub(super) fn small_files(files: &ArchivedFiles, options: &ScanOptions) -> Result<(), OpenCause> {
    let within = |folder: &str| {
        let names = files.list(Path::new(folder)).unwrap_or_default();
        names.iter().map(|name| Path::new(folder).join(name)).collect::<Vec<_>>()
    };
    let paths = STATUS_FOLDERS.into_iter().flat_map(within).chain(SMALL_FILES.map(PathBuf::from));
    fetch(files, paths, options)
}

pub(super) fn catalogs(
    dir: &DataDir,
    files: &ArchivedFiles,
    options: &ScanOptions,
) -> Result<(), OpenCause> {
    fetch(files, dir.shared_catalog_files(options), options)?;
    let databases = dir.databases(options)?.list;
    fetch(files, databases.iter().filter_map(|it| dir.pg_class_file(it, options)), options)?;
    let mut paths = Vec::new();
    for database in &databases {
        paths.extend(dir.catalog_files(database, options)?);
    }
    fetch(files, paths, options)
}

/// Takes the later segments of each path as well.
fn fetch(
    files: &ArchivedFiles,
    paths: impl IntoIterator<Item = PathBuf>,
    options: &ScanOptions,
) -> Result<(), OpenCause> {
    let mut members = Vec::new();
    for path in paths {
        let later =
            (1..).map_while(|segment: u32| files.member(&path.with_extension(segment.to_string())));
        members.extend(files.member(&path).into_iter().chain(later));
    }
    files.archives().try_for_each(|archive| archive.fetch(&members, options))
}
