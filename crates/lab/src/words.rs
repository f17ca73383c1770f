//! Plain files in which every word of eight bytes holds its own offset, so that any read can be checked.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

/// Returns the file `name` in `directory`, which is written unless an earlier run has left it.
pub fn file(directory: &Path, name: &str, len: u64) -> PathBuf {
    let path = directory.join(name);
    if !fs::metadata(&path).is_ok_and(|it| it.len() == len) {
        let write = || {
            let mut file = BufWriter::with_capacity(1 << 20, File::create(&path)?);
            (0..len).step_by(8).try_for_each(|offset| file.write_all(&offset.to_le_bytes()))?;
            file.into_inner()?.sync_all()
        };
        write().expect("cannot write a file");
    }
    path
}

/// Returns the first word of `bytes`, which is their offset if that is a multiple of eight.
#[inline]
pub fn first(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("a read is at least a word long"))
}
