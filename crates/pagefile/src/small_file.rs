//! Reading the cluster's small files, whatever really lies under their names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

const MOST_BYTES: u64 = 8192;

/// The start of a regular file. Opening a pipe could hang.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}
