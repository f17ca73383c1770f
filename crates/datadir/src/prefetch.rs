//! Extracts the catalogs that the first pass over a compressed archive did not recognize.
//!
//! Each step reads only files that the earlier steps have extracted. If a step needs more files, it
//! takes one more pass for all databases together. Usually only the last step needs a pass, and
//! only after a `VACUUM FULL` of the catalogs.

use std::path::{Path, PathBuf};

use crate::source::{Catalogs, STATUS_FOLDERS};
use heapscan::{HeapPage, HeapTuple};
use pagefile::{Files, Page, ScanOptions};

use crate::catalog::CATALOGS;
use crate::data_dir::DataDir;
use crate::error::OpenCause;

const RELATION_MAP: &str = "pg_filenode.map";

/// The files that the first pass should extract.
pub(crate) const WANTED: Catalogs =
    Catalogs { filenodes: CATALOGS, looks_like_one: looks_like_a_catalog };

/// Extracts the shared relation map and the files with the status of transactions.
pub(crate) fn small_files(files: &dyn Files, options: &ScanOptions) -> Result<(), OpenCause> {
    let within = |folder: &str| {
        let names = files.list(Path::new(folder)).unwrap_or_default();
        names.iter().map(|name| Path::new(folder).join(name)).collect::<Vec<_>>()
    };
    let paths = STATUS_FOLDERS.into_iter().flat_map(within);
    let paths: Vec<_> = paths.chain([Path::new("global").join(RELATION_MAP)]).collect();
    Ok(files.prefetch(&paths, options).map_err(crate::source::Error::from)?)
}

pub(crate) fn catalogs(dir: &DataDir, options: &ScanOptions) -> Result<(), OpenCause> {
    let fetch = |paths: Vec<PathBuf>| with_later_segments(&**dir.files(), paths, options);
    fetch(dir.shared_catalog_files(options))?;
    let databases = dir.databases(options)?.list;
    fetch(
        databases.iter().map(|it| it.tablespace.directory_of(it.oid).join(RELATION_MAP)).collect(),
    )?;
    fetch(databases.iter().filter_map(|it| dir.pg_class_file(it, options)).collect())?;
    let mut paths = Vec::new();
    for database in &databases {
        paths.extend(dir.catalog_files(database, options)?);
    }
    fetch(paths)
}

fn with_later_segments(
    files: &dyn Files,
    paths: Vec<PathBuf>,
    options: &ScanOptions,
) -> Result<(), OpenCause> {
    let segments = |first: PathBuf| {
        let later = (1..).map(|segment: u32| first.with_extension(segment.to_string()));
        let mut all: Vec<_> = later.take_while(|path| files.find(path).is_ok()).collect();
        all.push(first);
        all
    };
    let paths: Vec<_> = paths.into_iter().flat_map(segments).collect();
    Ok(files.prefetch(&paths, options).map_err(crate::source::Error::from)?)
}

/// Whether every row on the page begins with an OID and a name, as in `pg_class` and `pg_database`.
/// These two catalogs are needed to find the others, so recognizing them saves a pass for each.
fn looks_like_a_catalog(page: &[u8]) -> bool {
    let Some(page) = Page::parse(page).ok().and_then(|page| HeapPage::parse(page).ok()) else {
        return false;
    };
    let is_named = |tuple: HeapTuple<'_>| {
        let Some(field) = tuple.data().get(4..4 + crate::rows::NAME_SIZE) else { return false };
        let (name, padding) = field.split_at(field.iter().position(|&byte| byte == 0).unwrap_or(0));
        !name.is_empty()
            && !name.iter().any(u8::is_ascii_control)
            && padding.iter().all(|&byte| byte == 0)
    };
    let mut rows = page.tuples().peekable();
    rows.peek().is_some() && rows.all(|it| it.is_ok_and(|(_, tuple)| is_named(tuple)))
}
