//! The names that `pg_basebackup` gives its archives, and the command that unpacks them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pagefile::Oid;

use super::format::Format;
use crate::compression::Compression;
use crate::error::Error;

/// As they may have been compressed or decompressed since, in order of preference.
pub(super) const SUFFIXES: [&str; 8] =
    ["tar", "tar.zst", "tar.lz4", "tar.gz", "tar.zstd", "tar.gzip", "tzst", "tgz"];

/// Whether a file's content is a tar archive's or is compressed, or it is named as an archive.
pub fn is_archive(path: &Path) -> bool {
    matches!(Format::of_path(path), Ok(Some(_))) || suffix(path).is_some()
}

/// The archive that `given` is, or the base archive of the backup whose directory it is.
///
/// # Errors
/// If that directory has several base archives.
pub fn locate_archive(given: &Path) -> Result<Option<PathBuf>, Error> {
    if !given.is_dir() {
        return Ok(is_archive(given).then(|| given.to_owned()));
    }
    // It may have been unpacked where it lay.
    if given.join("global/pg_control").exists() {
        return Ok(None);
    }
    match candidates(given, "base") {
        several if several.len() > 1 => Err(Error::Several(several)),
        mut one => Ok(one.pop()),
    }
}

/// Whether it is named as the main archive of a base backup, so that its neighbours belong to it.
pub(crate) fn is_named_as_base(path: &Path) -> bool {
    path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"base."))
}

fn suffix(path: &Path) -> Option<&'static str> {
    let name = path.file_name()?.to_string_lossy();
    SUFFIXES.into_iter().find(|suffix| name.ends_with(&format!(".{suffix}")))
}

/// The files in `directory` that are named like the archive `stem`.
fn candidates(directory: &Path, stem: &str) -> Vec<PathBuf> {
    let paths = SUFFIXES.iter().map(|suffix| directory.join(format!("{stem}.{suffix}")));
    paths.filter(|path| path.exists()).collect()
}

/// The archive `stem` beside `base`, or the name that it should have.
pub(crate) fn archive_beside(base: &Path, stem: impl ToString) -> PathBuf {
    let stem = stem.to_string();
    let alike = base.with_file_name(format!("{stem}.{}", suffix(base).unwrap_or("tar")));
    let mut others = candidates(base.parent().unwrap_or(base), &stem).into_iter();
    if alike.exists() { alike } else { others.next().unwrap_or(alike) }
}

/// The tablespaces that have an archive beside `base`, if that is named as a base backup's.
pub(crate) fn tablespaces_beside(base: &Path) -> BTreeSet<Oid> {
    let is_backup = is_named_as_base(base);
    let directory = Path::new(".").join(base.parent().unwrap_or(base));
    let oid = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (oid, suffix) = name.split_once('.')?;
        oid.parse().ok().filter(|_| is_backup && SUFFIXES.contains(&suffix))
    };
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(oid).collect()
}

/// A line for the shell that unpacks `base` and the tablespaces beside it into `pgdata`.
pub(crate) fn unpack_command(base: &Path) -> String {
    let mut steps = vec![format!("mkdir -m 700 pgdata && {}", unpack(base, "pgdata"))];
    for oid in tablespaces_beside(base) {
        let into = format!("pgdata/pg_tblspc/{oid}");
        steps.push(format!("mkdir -p {into} && {}", unpack(&archive_beside(base, oid), &into)));
    }
    steps.join(" && ")
}

/// Not every `tar` knows every compression.
fn unpack(archive: &Path, into: &str) -> String {
    let quoted = quote(&archive.to_string_lossy());
    match Format::of_path(archive) {
        Ok(None | Some(Format::Tar)) | Err(_) => format!("tar -xf - -C {into} <{quoted}"),
        Ok(Some(Format::Compressed(Compression::Zstd))) => {
            format!("zstd -dc --long=31 <{quoted} | tar -xf - -C {into}")
        }
        Ok(Some(format)) => format!("{} -dc <{quoted} | tar -xf - -C {into}", format.name()),
    }
}

fn quote(word: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "/._-+:@".contains(it);
    if word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
