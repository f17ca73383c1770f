//! Caches the extents that a stream used last. This also keeps their files open.

use std::sync::Arc;

use crate::{BlockError, BlockId, Caching, Cause, Extent, FileId, Storage, StreamOptions};

pub(crate) struct Extents {
    pub storage: Arc<dyn Storage>,
    pub block_size: usize,
    /// The extent that was used last. Most streams need no other, and so no allocation.
    current: Option<(FileId, Extent)>,
    others: Vec<(FileId, Extent)>,
    /// The file of each entry in `others`. Searching this compact list is faster.
    files: Vec<FileId>,
    /// The index in `others` of the entry to evict next. Entries are evicted round-robin.
    next_victim: usize,
    capacity: usize,
    caching: Caching,
    sequential: bool,
}

impl Extents {
    #[inline(always)]
    pub fn new(storage: Arc<dyn Storage>, block_size: usize, options: &StreamOptions) -> Self {
        Self {
            block_size,
            storage,
            current: None,
            others: Vec::new(),
            files: Vec::new(),
            next_victim: 0,
            capacity: options.open_files as usize,
            caching: options.caching,
            sequential: options.sequential,
        }
    }

    /// Returns the extent that contains `block`.
    #[inline(always)]
    pub fn find(&mut self, block: BlockId) -> Result<&Extent, BlockError> {
        if !self.current.as_ref().is_some_and(|current| holds(current, block)) {
            self.switch_to(block)?;
        }
        Ok(&self.current.as_ref().expect("it has just been found").1)
    }

    fn switch_to(&mut self, block: BlockId) -> Result<(), BlockError> {
        let previous = self.current.take();
        let found = match self.files.contains(&block.file) {
            true => self.others.iter().position(|known| holds(known, block)),
            false => None,
        };
        // Close one file before opening another, to stay within the limit.
        let is_full = self.others.len() + usize::from(previous.is_some()) >= self.capacity;
        let victim =
            (is_full && self.capacity > 1).then(|| self.next_victim.min(self.others.len() - 1));
        if let Some(at) = found.or(victim) {
            self.files.swap_remove(at);
            self.current = Some(self.others.swap_remove(at)).filter(|_| found.is_some());
            // The newest entry will be stored at the last index, so that index is skipped.
            self.next_victim = if at + 1 < self.others.len() { at + 1 } else { 0 };
        }
        if let Some(previous) = previous.filter(|_| self.capacity > 1) {
            self.files.push(previous.0);
            self.others.push(previous);
        }
        if found.is_some() {
            return Ok(());
        }
        let extent =
            self.storage.locate(block, self.caching).map_err(|cause| self.error(block, cause))?;
        assert!(
            extent.blocks.contains(&block.number),
            "Storage::locate returned an extent that does not contain the block"
        );
        if self.sequential {
            extent.descriptor.expect_sequential();
        }
        self.current = Some((block.file, extent));
        Ok(())
    }

    /// Forgets all extents, so that their files are located and opened again.
    pub fn clear(&mut self) {
        self.current = None;
        self.others.clear();
        self.files.clear();
    }

    #[cold]
    pub fn error(&self, block: BlockId, cause: impl Into<Arc<Cause>>) -> BlockError {
        BlockError::new(block, self.storage.path(block), cause)
    }
}

#[inline]
fn holds((file, extent): &(FileId, Extent), block: BlockId) -> bool {
    *file == block.file && extent.blocks.contains(&block.number)
}
