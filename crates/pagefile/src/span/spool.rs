//! Temporary space.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::{Arc, Mutex};

use super::fault::TemporarySpace;
use super::file_span::{FileSpan, Splice};
use crate::parallel::lock;

const COPY_BYTES: usize = 128 << 10;

/// A temporary file in `TMPDIR`, to which several threads can append at the same time.
///
/// The file is created on first use. It has no name, so no other user can open it, no name from an
/// archive is used as a path, and the system removes it however the process ends. Its space is
/// freed when the spool and all its spans have been dropped.
#[derive(Debug, Default)]
pub struct Spool {
    /// The file, and the number of bytes that are reserved in it.
    state: Mutex<Option<(Arc<File>, u64)>>,
}

impl Spool {
    /// Stores `bytes`.
    ///
    /// # Errors
    /// Fails with [`TemporarySpace`] inside the error if the file cannot be created or written.
    pub fn write(&self, bytes: &[u8]) -> io::Result<FileSpan> {
        let (file, start) = self.reserve(bytes.len() as u64).map_err(no_space)?;
        file.write_all_at(bytes, start).map_err(no_space)?;
        let end = start + bytes.len() as u64;
        Ok(FileSpan::unnamed(file, end).slice(start..end))
    }

    /// Stores the next `size` bytes of `source`.
    ///
    /// # Errors
    /// Fails like [`Self::write`], or with the error of `source`.
    pub fn copy(&self, size: u64, source: &mut dyn Read) -> io::Result<FileSpan> {
        let (file, start) = self.reserve(size).map_err(no_space)?;
        let end = start + size;
        let mut buffer = vec![0; size.min(COPY_BYTES as u64) as usize];
        for offset in (start..end).step_by(COPY_BYTES) {
            let bytes = &mut buffer[..(end - offset).min(COPY_BYTES as u64) as usize];
            source.read_exact(bytes)?;
            file.write_all_at(bytes, offset).map_err(no_space)?;
        }
        Ok(FileSpan::unnamed(file, end).slice(start..end))
    }

    /// Appends `bytes` to `splice`. They take no space if they are all zeros, like most of a WAL
    /// segment that was closed early.
    ///
    /// # Errors
    /// Fails like [`Self::write`].
    pub fn append_to(&self, splice: &mut Splice, bytes: &[u8]) -> io::Result<()> {
        // The inner loop has no early exit, so that it is vectorized.
        if bytes.chunks(512).all(|part| part.iter().fold(0, |bits, byte| bits | byte) == 0) {
            splice.push_zeros(bytes.len() as u64);
        } else {
            splice.push(&self.write(bytes)?, 0..bytes.len() as u64);
        }
        Ok(())
    }

    fn reserve(&self, size: u64) -> io::Result<(Arc<File>, u64)> {
        let mut state = lock(&self.state);
        let (file, used) = match &mut *state {
            Some(state) => state,
            none => {
                let file = tempfile::tempfile()?;
                // Some file systems have no modes. The file is still protected by having no name.
                let _ = file.set_permissions(Permissions::from_mode(0o600));
                none.insert((Arc::new(file), 0))
            }
        };
        let start = *used;
        *used = start.checked_add(size).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok((Arc::clone(file), start))
    }
}

fn no_space(error: io::Error) -> io::Error {
    io::Error::other(TemporarySpace(error))
}
