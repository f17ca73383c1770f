//! The names that `pg_basebackup` gives its archives, and the command that unpacks them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pagefile::Oid;

use super::format::packing_of;
use crate::error::OpenCause;
use crate::source::packing::Compression;
use crate::source::paths::{is_url, quote};
use crate::source::store::Store;

/// The suffixes of archives, in order of preference. A user may have compressed or decompressed an
/// archive after `pg_basebackup` wrote it.
pub(super) const SUFFIXES: [&str; 9] =
    ["tar", "tar.zst", "tar.lz4", "tar.gz", "tar.zstd", "tar.gzip", "tzst", "tgz", "tar.bz2"];

/// Returns whether a file is a tar archive, is compressed, or has the name of an archive.
pub(crate) fn looks_like_archive(store: &Store, path: &Path) -> bool {
    matches!(store.find(path).and_then(|it| packing_of(&it)), Ok(Some(_))) || suffix(path).is_some()
}

/// Returns the compression of an archive, or `None` if it has none or cannot be read.
pub(crate) fn compression_of(store: &Store, archive: &Path) -> Option<Compression> {
    packing_of(&store.find(archive).ok()?).ok()??.compression
}

/// Returns `given` if it is an archive, or the base archive in it if it is a backup's folder.
/// Fails if the folder has several.
pub(crate) fn locate_archive(store: &Store, given: &Path) -> Result<Option<PathBuf>, OpenCause> {
    if !store.is_folder(given) {
        return Ok(looks_like_archive(store, given).then(|| given.to_owned()));
    }
    // If the archive was unpacked in its own folder, read the unpacked files.
    if store.exists(&given.join("global/pg_control")) {
        return Ok(None);
    }
    match candidates(store, given, "base") {
        several if several.len() > 1 => Err(OpenCause::Several(several)),
        mut one => Ok(one.pop()),
    }
}

/// Returns whether the file is named like the main archive of a base backup. The archives beside it
/// then belong to the same backup.
pub(crate) fn is_named_as_base(path: &Path) -> bool {
    path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"base."))
}

fn suffix(path: &Path) -> Option<&'static str> {
    let name = path.file_name()?.to_string_lossy();
    SUFFIXES.into_iter().find(|suffix| name.ends_with(&format!(".{suffix}")))
}

/// Returns the files in `directory` whose names are `stem` and a suffix of archives.
fn candidates(store: &Store, directory: &Path, stem: &str) -> Vec<PathBuf> {
    let paths = SUFFIXES.iter().map(|suffix| directory.join(format!("{stem}.{suffix}")));
    paths.filter(|path| store.exists(path)).collect()
}

/// Returns the path of the archive `stem` beside `base`. If there is none, it returns the path that
/// was expected.
pub(crate) fn archive_beside(store: &Store, base: &Path, stem: impl ToString) -> PathBuf {
    let stem = stem.to_string();
    let alike = base.with_file_name(format!("{stem}.{}", suffix(base).unwrap_or("tar")));
    let mut others = candidates(store, base.parent().unwrap_or(base), &stem).into_iter();
    if store.exists(&alike) { alike } else { others.next().unwrap_or(alike) }
}

/// Returns the tablespaces that have an archive beside `base`, if that is a base archive.
pub(crate) fn tablespaces_beside(store: &Store, base: &Path) -> BTreeSet<Oid> {
    let directory = base.parent().filter(|_| is_named_as_base(base));
    let names = directory.and_then(|it| store.list(it).ok()).unwrap_or_default();
    let oid = |name: &String| {
        let (oid, suffix) = name.split_once('.')?;
        oid.parse().ok().filter(|_| SUFFIXES.contains(&suffix))
    };
    names.files.iter().filter_map(oid).collect()
}

/// Returns a shell command that unpacks `base` and the tablespaces beside it into `pgdata`.
pub(crate) fn unpack_command(store: &Store, base: &Path) -> String {
    let mut steps = vec![format!("mkdir -m 700 pgdata && {}", unpack(store, base, "pgdata"))];
    for oid in tablespaces_beside(store, base) {
        let into = format!("pgdata/pg_tblspc/{oid}");
        let archive = archive_beside(store, base, oid);
        steps.push(format!("mkdir -p {into} && {}", unpack(store, &archive, &into)));
    }
    steps.join(" && ")
}

/// The command decompresses separately, because not every `tar` supports every compression.
fn unpack(store: &Store, archive: &Path, into: &str) -> String {
    let quoted = quote(archive);
    let decompress = compression_of(store, archive).map(|it| match it {
        Compression::Zstd => "zstd -dc --long=31".to_owned(),
        other => format!("{} -dc", other.name()),
    });
    let tar = format!("tar -xf - -C {into}");
    match (is_url(archive), decompress) {
        (false, None) => format!("{tar} <{quoted}"),
        (false, Some(decompress)) => format!("{decompress} <{quoted} | {tar}"),
        (true, None) => format!("aws s3 cp {quoted} - | {tar}"),
        (true, Some(decompress)) => format!("aws s3 cp {quoted} - | {decompress} | {tar}"),
    }
}
