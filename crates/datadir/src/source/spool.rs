//! Temporary space for packed files that must be read out of order.
//!
//! The copies are stored one after another in a single temporary file. That file has no name, so no
//! other user can open it, no name from an archive is used as a path, and the system removes it
//! however the process ends.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use pagefile::readstream::Backend;
use pagefile::span::{Filler, Splice, copy_error};
use pagefile::{FileSpan, ScanOptions, readstream};

const COPY_BYTES: usize = 128 << 10;

/// The temporary space. Several threads can copy to it at the same time.
#[derive(Debug, Default)]
pub(crate) struct Spool {
    /// The file and the number of bytes that are reserved in it. It is created on first use.
    state: Mutex<Option<(Arc<File>, u64)>>,
}

impl Spool {
    /// Copies the next `size` bytes of `source`. A failure to write is marked as
    /// [`TemporarySpace`].
    pub fn copy(&self, size: u64, source: &mut dyn Read) -> io::Result<FileSpan> {
        let in_writing = |error| io::Error::other(TemporarySpace(error));
        let (file, start) = self.reserve(size).map_err(in_writing)?;
        let end = start + size;
        let mut buffer = vec![0; size.min(COPY_BYTES as u64) as usize];
        for offset in (start..end).step_by(COPY_BYTES) {
            let bytes = &mut buffer[..(end - offset).min(COPY_BYTES as u64) as usize];
            source.read_exact(bytes)?;
            file.write_all_at(bytes, offset).map_err(in_writing)?;
        }
        Ok(FileSpan::unnamed(file, end).slice(start..end))
    }

    /// Copies all of `source`. Fails if that has more than `max_bytes`.
    pub fn copy_all(&self, max_bytes: u64, source: &mut dyn Read) -> io::Result<FileSpan> {
        let (mut splice, mut buffer) = (Splice::new(), Vec::with_capacity(COPY_BYTES));
        loop {
            buffer.clear();
            let len = source.take(COPY_BYTES as u64).read_to_end(&mut buffer)? as u64;
            if len == 0 {
                return Ok(splice.finish());
            } else if splice.size() + len > max_bytes {
                return Err(io::Error::other(format!("it unpacks to more than {max_bytes} bytes")));
            }
            // Do not store zeros. They make up most of a WAL segment that was closed early.
            match buffer.iter().fold(0, |bits, byte| bits | byte) {
                0 => splice.push_zeros(len),
                _ => splice.push(&self.copy(len, &mut &buffer[..])?, 0..len),
            }
        }
    }

    /// Returns a span that allows random access to a packed file. The file is copied when it is
    /// first read.
    pub fn copy_on_demand(self: &Arc<Self>, file: FileSpan, options: &ScanOptions) -> FileSpan {
        let (size, spool, options) = (file.size(), Arc::clone(self), options.clone());
        FileSpan::remote(Arc::new(OnDemand { file, spool, options, copy: OnceLock::new() }), size)
    }

    fn reserve(&self, size: u64) -> io::Result<(Arc<File>, u64)> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (file, used) = match &mut *state {
            Some(state) => state,
            none => none.insert((Arc::new(create()?), 0)),
        };
        let start = *used;
        *used = start.checked_add(size).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok((Arc::clone(file), start))
    }
}

struct OnDemand {
    file: FileSpan,
    spool: Arc<Spool>,
    options: ScanOptions,
    copy: OnceLock<io::Result<FileSpan>>,
}

impl Backend for OnDemand {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let make = || {
            let copy = self.spool.copy(self.file.size(), &mut self.file.reader(&self.options));
            // A full disk must stop the scan, and must not be reported as damage of the file.
            copy.map_err(|error| match error.downcast::<TemporarySpace>() {
                Ok(error) => io::Error::other(readstream::Error::Source(error.into())),
                Err(error) => error,
            })
        };
        let copy = self.copy.get_or_init(make).as_ref().map_err(copy_error)?;
        let len = copy.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        Filler::new(ScanOptions::new()).fill(copy, offset.min(copy.size()), &mut buffer[..len])?;
        Ok(len)
    }

    fn depth(&self) -> u32 {
        1
    }
}

fn create() -> io::Result<File> {
    let file = tempfile::tempfile()?;
    // Some file systems do not support modes. The file is still protected by having no name.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Marks an [`io::Error`] as a failure to write to temporary space.
#[derive(Debug, thiserror::Error)]
#[error("temporary space: {0}")]
pub(crate) struct TemporarySpace(pub io::Error);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_source_is_refused_at_the_limit() {
        let error = Spool::default().copy_all(1 << 20, &mut io::repeat(0)).unwrap_err();
        assert_eq!(error.to_string(), "it unpacks to more than 1048576 bytes");
    }
}
