//! The names that `pg_basebackup` gives its archives, and the command that unpacks them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pagefile::Oid;

use super::format::Format;
use crate::source::compression::Compression;
use crate::source::error::Error;
use crate::source::storage::{Storage, is_url};

/// The suffixes of archives, in order of preference. A user may have compressed or decompressed an
/// archive after `pg_basebackup` wrote it.
pub(super) const SUFFIXES: [&str; 9] =
    ["tar", "tar.zst", "tar.lz4", "tar.gz", "tar.zstd", "tar.gzip", "tzst", "tgz", "tar.bz2"];

/// Returns whether a file is a tar archive, is compressed, or has the name of an archive.
pub fn is_archive(storage: &Storage, path: &Path) -> bool {
    matches!(Format::of_path(storage, path), Ok(Some(_))) || suffix(path).is_some()
}

/// Returns `given` if it is an archive, or the base archive in it if it is a backup's folder.
///
/// # Errors
/// If the folder has several base archives.
pub fn locate_archive(storage: &Storage, given: &Path) -> Result<Option<PathBuf>, Error> {
    if !storage.is_folder(given) {
        return Ok(is_archive(storage, given).then(|| given.to_owned()));
    }
    // If the archive was unpacked in its own folder, read the unpacked files.
    if storage.exists(&given.join("global/pg_control")) {
        return Ok(None);
    }
    match candidates(storage, given, "base") {
        several if several.len() > 1 => Err(Error::Several(several)),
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
fn candidates(storage: &Storage, directory: &Path, stem: &str) -> Vec<PathBuf> {
    let paths = SUFFIXES.iter().map(|suffix| directory.join(format!("{stem}.{suffix}")));
    paths.filter(|path| storage.exists(path)).collect()
}

/// Returns the path of the archive `stem` beside `base`. If there is none, it returns the path that
/// was expected.
pub(crate) fn archive_beside(storage: &Storage, base: &Path, stem: impl ToString) -> PathBuf {
    let stem = stem.to_string();
    let alike = base.with_file_name(format!("{stem}.{}", suffix(base).unwrap_or("tar")));
    let mut others = candidates(storage, base.parent().unwrap_or(base), &stem).into_iter();
    if storage.exists(&alike) { alike } else { others.next().unwrap_or(alike) }
}

/// Returns the tablespaces that have an archive beside `base`, if that is a base archive.
pub(crate) fn tablespaces_beside(storage: &Storage, base: &Path) -> BTreeSet<Oid> {
    let directory = base.parent().filter(|_| is_named_as_base(base));
    let names = directory.and_then(|it| storage.list(it).ok()).unwrap_or_default();
    let oid = |name: &String| {
        let (oid, suffix) = name.split_once('.')?;
        oid.parse().ok().filter(|_| SUFFIXES.contains(&suffix))
    };
    names.files.iter().filter_map(oid).collect()
}

/// Returns a shell command that unpacks `base` and the tablespaces beside it into `pgdata`.
pub(crate) fn unpack_command(storage: &Storage, base: &Path) -> String {
    let mut steps = vec![format!("mkdir -m 700 pgdata && {}", unpack(storage, base, "pgdata"))];
    for oid in tablespaces_beside(storage, base) {
        let into = format!("pgdata/pg_tblspc/{oid}");
        steps.push(format!(
            "mkdir -p {into} && {}",
            unpack(storage, &archive_beside(storage, base, oid), &into)
        ));
    }
    steps.join(" && ")
}

/// The command decompresses separately, because not every `tar` supports every compression.
fn unpack(storage: &Storage, archive: &Path, into: &str) -> String {
    let quoted = quote(&archive.to_string_lossy());
    let decompress = match Format::of_path(storage, archive) {
        Ok(None | Some(Format::Tar)) | Err(_) => None,
        Ok(Some(Format::Compressed(Compression::Zstd))) => Some("zstd -dc --long=31".to_owned()),
        Ok(Some(format)) => Some(format!("{} -dc", format.name())),
    };
    let tar = format!("tar -xf - -C {into}");
    match (is_url(archive), decompress) {
        (false, None) => format!("{tar} <{quoted}"),
        (false, Some(decompress)) => format!("{decompress} <{quoted} | {tar}"),
        (true, None) => format!("aws s3 cp {quoted} - | {tar}"),
        (true, Some(decompress)) => format!("aws s3 cp {quoted} - | {decompress} | {tar}"),
    }
}

/// Quotes text as one word for the shell.
pub(crate) fn quote(word: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "/._-+:@".contains(it);
    if word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
