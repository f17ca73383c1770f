//! Where a report may be written.

use std::fs::{self, File};
use std::path::Path;

use crate::exit::Failure;
use crate::output::files::{cannot_write, is_stream};
use crate::signals;

/// Refuses files that cannot or must not be written, and leaves all as they are.
pub fn check<'a>(paths: impl Iterator<Item = &'a Path>, inputs: &[&Path]) -> Result<(), Failure> {
    let mut taken: Vec<_> = inputs.iter().flat_map(|input| input.canonicalize()).collect();
    // Opening a pipe twice would end its reader.
    for path in paths.filter(|path| !is_stream(path)) {
        let place = path.canonicalize().or_else(|_| {
            let path = std::path::absolute(path)?;
            let directory = path.parent().unwrap_or(&path).canonicalize();
            directory.map(|directory| directory.join(path.file_name().unwrap_or_default()))
        });
        let place = place.map_err(|error| cannot_write(path, error))?;
        if taken.contains(&place) {
            return Err(cannot_write(path, "it is also the input, or another output"));
        } else if pgscan::belongs_to_cluster(&place) {
            return Err(cannot_write(
                path,
                "it is part of a cluster's copy, and those are only read",
            ));
        }
        let probe = match place.exists() {
            true => File::options().append(true).open(&place).map(drop),
            false => {
                signals::deferred(|| File::create_new(&place).and_then(|_| fs::remove_file(&place)))
            }
        };
        probe.map_err(|error| cannot_write(path, error))?;
        taken.push(place);
    }
    Ok(())
}
