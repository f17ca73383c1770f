//! One pass over a container.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use super::fault;
use super::types::Container;
use crate::scan_options::ScanOptions;

/// Skipped bytes are decompressed in steps of this size, which fit in the CPU's cache.
const SKIP_BYTES: usize = 128 << 10;
/// This is two chunks of 8 kB blocks. Reading a longer range twice needs a second pass.
const MAX_KEPT_BYTES: u64 = 32 << 20;

/// Reads a container forwards, skipping bytes as needed. Only a kept range can be read again.
///
/// It never reads ahead. A failed read delivers no bytes, so with read-ahead a wrong checksum at
/// the end of the container would also make the last files unreadable.
pub(super) struct Pass {
    pub container: Arc<dyn Container>,
    /// This holds the first error, after which the rest of the container cannot be read.
    bytes: io::Result<Box<dyn Read + Send>>,
    position: u64,
    /// The bytes just before `position`.
    kept: Vec<u8>,
    scratch: Vec<u8>,
}

impl Pass {
    pub fn start(container: &Arc<dyn Container>, options: &ScanOptions) -> Self {
        let (container, bytes) = (Arc::clone(container), container.open(options));
        Self { container, bytes, position: 0, kept: Vec::new(), scratch: Vec::new() }
    }

    /// Returns whether a read can still begin at `offset`.
    pub fn can_reach(&self, offset: u64) -> bool {
        offset >= self.position - self.kept.len() as u64
    }

    /// Reads a range into memory, so that it can be read more than once.
    pub fn keep(&mut self, range: Range<u64>) {
        if !self.can_reach(range.start) || range.end - range.start > MAX_KEPT_BYTES {
            return;
        }
        let mut bytes = vec![0; (range.end.max(self.position) - range.start) as usize];
        // An error is remembered, and later reads of this range report it.
        if self.read_exact_at(&mut bytes, range.start).is_ok() {
            self.kept = bytes;
        }
    }

    /// The caller must have checked `offset` with [`Self::can_reach`].
    pub fn read_exact_at(&mut self, mut bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let behind = self.position.saturating_sub(offset) as usize;
        let len = (&self.kept[self.kept.len() - behind..]).read(bytes)?;
        bytes = &mut bytes[len..];
        if bytes.is_empty() {
            return Ok(());
        }
        self.kept = Vec::new();
        let source = self.bytes.as_mut().map_err(|error| fault::copy(error))?;
        let mut read = || {
            while self.position < offset {
                let len = (offset - self.position).min(SKIP_BYTES as u64) as usize;
                self.scratch.resize(self.scratch.len().max(len), 0);
                source.read_exact(&mut self.scratch[..len])?;
                self.position += len as u64;
            }
            source.read_exact(bytes)?;
            self.position += bytes.len() as u64;
            Ok(())
        };
        read().inspect_err(|error| self.bytes = Err(fault::copy(error)))
    }
}
