//! The files that a report is written to.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use pagefile::FileName;

use crate::Failure;

/// Refuses files that cannot or must not be written, and leaves all as they are.
pub fn check<'a>(paths: impl Iterator<Item = &'a Path>, inputs: &[&Path]) -> Result<(), Failure> {
    let mut taken: Vec<_> = inputs.iter().flat_map(|input| input.canonicalize()).collect();
    for path in paths {
        let place = match fs::metadata(path) {
            // Opening a pipe twice would end its reader.
            Ok(found) if !found.is_file() && !found.is_dir() => continue,
            Ok(_) => path.canonicalize(),
            Err(_) => std::path::absolute(path).and_then(|path| {
                let directory = path.parent().unwrap_or(&path).canonicalize()?;
                Ok(directory.join(path.file_name().unwrap_or_default()))
            }),
        };
        let place = place.map_err(|error| cannot_write(path, error))?;
        if taken.contains(&place) {
            return Err(cannot_write(path, "it is also the input, or another output"));
        } else if is_part_of_a_copy(&place) {
            return Err(cannot_write(
                path,
                "it is part of a cluster's copy, and those are only read",
            ));
        }
        let probe = match place.exists() {
            true => File::options().append(true).open(&place).map(drop),
            false => File::create_new(&place).and_then(|_| fs::remove_file(&place)),
        };
        probe.map_err(|error| cannot_write(path, error))?;
        taken.push(place);
    }
    Ok(())
}

fn is_part_of_a_copy(place: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // A tablespace's folder, such as PG_18_202506291.
    let is_tablespace = |it: &Path| {
        name(it)
            .strip_prefix("PG_")
            .is_some_and(|it| it.bytes().all(|it| it == b'_' || it.is_ascii_digit()))
    };
    let has_pages = || {
        let is_one = FileName::parse(&name(place)).is_some();
        is_one && place.metadata().is_ok_and(|it| it.len() > 0 && it.len() % 1024 == 0)
    };
    place.ancestors().any(|it| it.join("global/pg_control").exists() || is_tablespace(it))
        || (place.exists()
            && (datadir::is_archive(place) || has_pages() || name(place) == "backup_manifest"))
}

/// A file is replaced only once all of it is written, so that a full disk spares the last baseline.
pub fn write(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let fill = |file: &File| {
        let mut out = BufWriter::new(file);
        contents(&mut out)?;
        out.flush()
    };
    let write = || {
        let (old, place) =
            (fs::metadata(path).ok(), path.canonicalize().or(std::path::absolute(path))?);
        let mut builder = tempfile::Builder::new();
        builder
            .permissions(old.as_ref().map_or(Permissions::from_mode(0o666), |it| it.permissions()));
        let directory = place.parent().filter(|_| old.is_none_or(|it| it.is_file()));
        // A pipe, or a file in a folder that takes no others.
        let Some(Ok(temporary)) = directory.map(|it| builder.tempfile_in(it)) else {
            return fill(&File::create(path)?);
        };
        fill(temporary.as_file())?;
        temporary.as_file().sync_all()?;
        temporary.persist(place).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|error| cannot_write(path, error))
}

fn cannot_write(path: &Path, why: impl std::fmt::Display) -> Failure {
    format!("cannot write {}: {why}", path.display()).into()
}
