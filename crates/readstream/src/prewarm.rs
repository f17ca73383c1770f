//! Loading blocks ahead of need.

use std::ops::Range;
use std::thread;

use crate::block::Span;
use crate::nap::LONGEST_NAP;
use crate::{
    BlockError, BlockNumber, Caching, CancelToken, Cause, Error, FileId, Origin, StreamOptions,
};

/// Where [`StreamOptions::prewarm`] loads blocks, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Prewarm {
    /// Into the kernel's cache, by `POSIX_FADV_WILLNEED`. It does not wait for the disk.
    Advise,
    /// Into the kernel's cache, by reading. A pool is left alone.
    Read,
    /// Into the pool. Of a range larger than the pool, the end stays.
    Pool,
}

impl StreamOptions {
    /// Loads a range of blocks, as `pg_prewarm` does in its modes `prefetch`, `read` and `buffer`.
    ///
    /// # Errors
    /// Those of opening and reading a stream; it stops at the first. [`Error::NoPool`] for
    /// [`Prewarm::Pool`] on a bare storage.
    pub fn prewarm(
        &self,
        origin: impl Into<Origin>,
        file: FileId,
        blocks: Range<BlockNumber>,
        mode: Prewarm,
    ) -> Result<(), Error> {
        let mut origin = origin.into();
        let mut options = self.clone().full_scan(true).pool_ring(false);
        match mode {
            Prewarm::Advise => return self.advise(&origin, file, blocks),
            Prewarm::Read => (origin.pool, options) = (None, options.direct(false)),
            Prewarm::Pool if origin.pool.is_none() => return Err(Error::NoPool),
            Prewarm::Pool => {}
        }
        let mut stream = options.open(origin, blocks.map(|number| file.block(number)))?;
        while stream.next_page()?.is_some() {}
        Ok(())
    }

    fn advise(
        &self,
        Origin { storage, .. }: &Origin,
        file: FileId,
        mut blocks: Range<BlockNumber>,
    ) -> Result<(), Error> {
        let block_size = storage.block_size();
        self.validate(block_size)?;
        // Linux silently cuts advice to the device's read-ahead size, by default 128 kB.
        let step = ((128 << 10) / block_size).max(1) as u32;
        let failed = |block, cause: Cause| BlockError::new(block, storage.path(block), cause);
        while !blocks.is_empty() {
            let first = file.block(blocks.start);
            let extent =
                storage.locate(first, Caching::Buffered).map_err(|it| failed(first, it))?;
            assert!(extent.blocks.contains(&first.number), "Storage::locate gave a wrong extent");
            let end = blocks.end.min(extent.blocks.end);
            while blocks.start < end {
                let (first, len) = (file.block(blocks.start), step.min(end - blocks.start));
                let offset =
                    extent.position_of(Span::of_block(first, block_size).start, block_size);
                let bytes = len as usize * block_size;
                self.pace(bytes)?;
                extent
                    .descriptor
                    .will_need(offset, bytes)
                    .map_err(|it| failed(first, it.into()))?;
                blocks.start += len;
            }
        }
        Ok(())
    }

    fn pace(&self, bytes: usize) -> Result<(), Error> {
        while !self.cancel.as_ref().is_some_and(CancelToken::is_cancelled) {
            let Some(limit) = &self.rate_limit else { return Ok(()) };
            let Some(delay) = limit.delay() else {
                limit.charge(bytes);
                return Ok(());
            };
            thread::sleep(delay.min(LONGEST_NAP));
        }
        Err(Error::Cancelled)
    }
}
