//! Loads blocks into a cache before they are needed.

use std::ops::Range;
use std::thread;

use crate::block::Span;
use crate::wait::MAX_SLEEP;
use crate::{
    BlockError, BlockNumber, Caching, CancelToken, Cause, Error, FileId, Origin, StreamOptions,
};

/// Linux silently truncates advice to the device's read-ahead size, which is 128 KiB by default.
const MAX_ADVICE_BYTES: usize = 128 << 10;

/// Selects where [`StreamOptions::prewarm`] loads blocks, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Prewarm {
    /// Asks the kernel to load the blocks into its page cache, with `POSIX_FADV_WILLNEED`. This
    /// does not wait for the disk. It corresponds to the mode `prefetch` of `pg_prewarm`.
    Advise,
    /// Reads the blocks into the kernel's page cache, and leaves any pool unchanged. It corresponds
    /// to the mode `read` of `pg_prewarm`.
    Read,
    /// Reads the blocks into the pool. If the range is larger than the pool, its last blocks
    /// remain. It corresponds to the mode `buffer` of `pg_prewarm`.
    Pool,
}

impl StreamOptions {
    /// Loads a range of blocks into a cache, like PostgreSQL's `pg_prewarm`.
    ///
    /// # Errors
    /// Stops at the first error from opening or reading a stream, and returns it. Returns
    /// [`Error::NoPool`] if `mode` is [`Prewarm::Pool`] and `origin` is not a pool.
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
        let step = (MAX_ADVICE_BYTES / block_size).max(1) as u32;
        let failed = |block, cause: Cause| BlockError::new(block, storage.path(block), cause);
        while !blocks.is_empty() {
            let first = file.block(blocks.start);
            let extent =
                storage.locate(first, Caching::Buffered).map_err(|it| failed(first, it))?;
            assert!(
                extent.blocks.contains(&first.number),
                "Storage::locate returned an extent that does not contain the block"
            );
            let end = blocks.end.min(extent.blocks.end);
            while blocks.start < end {
                let (first, len) = (file.block(blocks.start), step.min(end - blocks.start));
                let offset =
                    extent.position_of(Span::of_block(first, block_size).start, block_size);
                let bytes = len as usize * block_size;
                self.wait_for_rate_limit(bytes)?;
                extent
                    .descriptor
                    .will_need(offset, bytes)
                    .map_err(|it| failed(first, it.into()))?;
                blocks.start += len;
            }
        }
        Ok(())
    }

    fn wait_for_rate_limit(&self, bytes: usize) -> Result<(), Error> {
        while !self.cancel.as_ref().is_some_and(CancelToken::is_cancelled) {
            let Some(limit) = &self.rate_limit else { return Ok(()) };
            let Some(delay) = limit.delay() else {
                limit.charge(bytes);
                return Ok(());
            };
            thread::sleep(delay.min(MAX_SLEEP));
        }
        Err(Error::Cancelled)
    }
}
