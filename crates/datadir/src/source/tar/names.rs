//! The names that `pg_basebackup` gives its archives, and the command that unpacks them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use pagefile::Oid;

use super::format::packing_of;
use crate::error::OpenCause;
use crate::source::codec::{CODECS, Codec};
use crate::source::paths::quote;
use crate::source::store::{Address, Store};

/// The suffixes of archives, in order of preference. A user may have compressed or decompressed an
/// archive after `pg_basebackup` wrote it.
pub(super) static SUFFIXES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut suffixes = vec!["tar".to_owned()];
    for codec in &CODECS {
        suffixes.extend(codec.extensions.iter().map(|it| format!("tar.{it}")));
        suffixes.extend(codec.tar_extensions.iter().map(|&it| it.to_owned()));
    }
    suffixes
});

/// Returns whether a file is a tar archive, is compressed, or has the name of an archive.
pub(crate) fn looks_like_archive(store: &Store, path: &Path) -> bool {
    matches!(store.find(path).and_then(|it| packing_of(&it, path)), Ok(Some(_)))
        || suffix(path).is_some()
}

/// Returns the compression of an archive, or `None` if it has none or cannot be read.
pub(crate) fn compression_of(store: &Store, archive: &Path) -> Option<&'static Codec> {
    packing_of(&store.find(archive).ok()?, archive).ok()??.compression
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
    SUFFIXES.iter().map(String::as_str).find(|suffix| name.ends_with(&format!(".{suffix}")))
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
        oid.parse().ok().filter(|_| SUFFIXES.iter().any(|it| it == suffix))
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
    let decompress = compression_of(store, archive).map(|it| it.command);
    let (tar, quoted) = (format!("tar -xf - -C {into}"), quote(archive));
    match (Address::of(archive).map(|it| it.download_command()), decompress) {
        (None, None) => format!("{tar} <{quoted}"),
        (None, Some(decompress)) => format!("{decompress} <{quoted} | {tar}"),
        (Some(download), None) => format!("{download} | {tar}"),
        (Some(download), Some(decompress)) => format!("{download} | {decompress} | {tar}"),
    }
}
