//! Checks the paths of the output files before the scan starts.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::exit::Failure;
use crate::output::files::{cannot_write, is_stream};
use crate::signals;

/// Returns an error if one of `paths` cannot be written, or must not be. It changes no file.
pub fn check<'a>(paths: impl Iterator<Item = &'a Path>, inputs: &[&Path]) -> Result<(), Failure> {
    let mut in_use: Vec<_> = inputs.iter().flat_map(|input| input.canonicalize()).collect();
    // A pipe is not probed: its reader would see the end of the file when the probe is closed.
    for path in paths.filter(|path| !is_stream(path)) {
        let resolved = resolve(path).map_err(|error| cannot_write(path, error))?;
        if in_use.contains(&resolved) {
            return Err(cannot_write(path, "it is also an input or another output"));
        } else if pgscan::belongs_to_cluster(&resolved) {
            let why = "it is part of a data directory or a backup, which pgscan only reads";
            return Err(cannot_write(path, why));
        }
        let probe = match resolved.exists() {
            true => File::options().append(true).open(&resolved).map(drop),
            false => signals::deferred(|| {
                File::create_new(&resolved).and_then(|_| fs::remove_file(&resolved))
            }),
        };
        probe.map_err(|error| cannot_write(path, error))?;
        in_use.push(resolved);
    }
    Ok(())
}

/// Returns whether both paths name the same file, which need not exist yet.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b || matches!((resolve(a), resolve(b)), (Ok(a), Ok(b)) if a == b)
}

/// Like `canonicalize`, but only the file's directory must exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| {
        let path = std::path::absolute(path)?;
        let directory = path.parent().unwrap_or(&path).canonicalize()?;
        Ok(directory.join(path.file_name().unwrap_or_default()))
    })
}
