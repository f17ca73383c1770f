//! The files that a report is written to.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::Failure;

/// Refuses files that cannot or must not be written, and leaves all as they are.
pub fn check<'a>(paths: impl Iterator<Item = &'a Path>, input: &Path) -> Result<(), Failure> {
    let mut taken = Vec::from_iter(input.canonicalize());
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
        } else if place.ancestors().any(|it| it.join("global/pg_control").exists()) {
            return Err(cannot_write(path, "it lies in a data directory, and those are only read"));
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

pub fn write(
    path: &Path,
    contents: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let written = File::create(path).map(BufWriter::new).and_then(|mut out| {
        contents(&mut out)?;
        out.flush()
    });
    written.map_err(|error| cannot_write(path, error))
}

fn cannot_write(path: &Path, why: impl std::fmt::Display) -> Failure {
    format!("cannot write {}: {why}", path.display()).into()
}
