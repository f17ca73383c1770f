//! Data directories in tar archives.
//!
//! A first pass finds every member (`index`, over `walk`). An archive that is not compressed is then
//! read in place. Of a compressed one, that pass also copies the catalogs and the transactions' status
//! to a temporary file (`spool`, `fetch`), and each scan decompresses it once more.

mod fetch;
mod files;
mod format;
#[cfg(any(feature = "gzip", feature = "lz4", feature = "zstd"))]
mod frames;
mod index;
mod names;
mod pax;
mod source;
mod sparse;
mod spool;
mod tablespaces;
mod tree;
mod walk;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::Cluster;

use self::files::{ArchivedFiles, Subtree};
use self::format::Format;
use self::index::Archive;
use self::tree::{FolderId, TOP};
use crate::{DataDir, OpenCause, OpenOptions};

pub(crate) fn is_archive(path: &Path) -> bool {
    matches!(Format::of(path), Ok(Some(_))) || names::suffix(path).is_some()
}

/// The archive that `given` is, or the base archive of the backup that it is.
pub(crate) fn locate(given: &Path) -> Result<Option<PathBuf>, OpenCause> {
    if !given.is_dir() {
        return Ok(is_archive(given).then(|| given.to_owned()));
    }
    match names::candidates(given, "base") {
        // It has been unpacked where it lay.
        _ if given.join("global/pg_control").exists() => Ok(None),
        several if several.len() > 1 => Err(OpenCause::Several(several)),
        mut one => Ok(one.pop()),
    }
}

pub(crate) fn open(path: &Path, options: &OpenOptions) -> Result<DataDir, OpenCause> {
    let Some(format) = Format::of(path)? else {
        let name = path.file_name().unwrap_or_default().display();
        let what = format!("{name} is no tar archive: it may be empty, damaged or encrypted");
        return Err(OpenCause::NotADataDirectory(what));
    };
    // The first pass can take hours.
    if options.random_access && format != Format::Tar {
        return Err(OpenCause::Compressed(names::unpack_command(path)));
    }
    let archive = Archive::open(path, format, &options.scan)?;
    let root = find_root(&archive)?;
    let mut files =
        ArchivedFiles { base: Subtree::new(archive, root), tablespaces: BTreeMap::new() };
    fetch::small_files(&files, &options.scan)?;
    let cluster = Cluster::read(&files).map_err(|error| match &files.base.archive.problems {
        problems if problems.is_empty() => error.into(),
        problems => OpenCause::DamagedArchive(problems.clone()),
    })?;
    let (checks, mut notes) = (options.check(&cluster)?, Vec::new());
    files.tablespaces = tablespaces::mount(&files.base, options, &mut notes)?;

    let files = Arc::new(files);
    let mut dir = DataDir::new(files.clone(), cluster, checks, notes);
    files.archives().for_each(|archive| dir.archive_problems.push(archive.problems.clone()));
    dir.archive_problems.retain(|problems| !problems.is_empty());
    if files.archives().any(|archive| archive.format != Format::Tar) {
        fetch::catalogs(&dir, &files, &options.scan)?;
        dir.unpacking = Some((path.to_owned(), names::unpack_command(path)));
    }
    Ok(dir)
}

fn find_root(archive: &Archive) -> Result<FolderId, OpenCause> {
    let tree = &archive.tree;
    let has = |path: &str| !tree.folders_with(path.as_bytes()).is_empty();
    let is_wal = |name: &[u8]| name.len() == 24 && name.iter().all(u8::is_ascii_hexdigit);
    let what = match &tree.folders_with(b"global/pg_control")[..] {
        [one] => return Ok(*one),
        [] if !archive.problems.is_empty() => {
            return Err(OpenCause::DamagedArchive(archive.problems.clone()));
        }
        [] if has("toc.dat") => {
            "it is a pg_dump archive, which holds no pages; a physical copy is needed"
        }
        [] if tablespaces::is_tablespace(tree, TOP) => {
            "it holds one tablespace of a base backup; name the backup's directory"
        }
        [] if tree.children(TOP).any(|(name, _)| is_wal(name.as_encoded_bytes())) => {
            "it holds the WAL of a base backup; name the backup's directory"
        }
        [] if names::SUFFIXES.iter().any(|suffix| has(&format!("base.{suffix}"))) => {
            "it holds the archives of a base backup; unpack those, and name their directory"
        }
        [] => "there is no global/pg_control in the archive",
        several => {
            let paths: Vec<_> =
                several.iter().map(|&it| tree.path_of(it).display().to_string()).collect();
            let what =
                format!("the archive holds several ({}); unpack one of them", paths.join(", "));
            return Err(OpenCause::NotADataDirectory(what));
        }
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}
