//! Caches the extents that a stream used last. This also keeps their files open.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::{BlockError, BlockId, Caching, Cause, Extent, FileId, Storage, StreamOptions};

pub(crate) struct Extents {
    pub storage: Arc<dyn Storage>,
    pub block_size: usize,
    known: SmallVec<[(FileId, Extent); 1]>,
    /// The file of each entry in `known`. Searching this compact list is faster when there are many
    /// files.
    files: SmallVec<[FileId; 4]>,
    last_used: usize,
    /// The index of the entry to evict next. Entries are evicted round-robin.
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
            known: SmallVec::new(),
            files: SmallVec::new(),
            last_used: 0,
            next_victim: 0,
            capacity: options.open_files as usize,
            caching: options.caching,
            sequential: options.sequential,
        }
    }

    /// Returns the extent that contains `block`.
    #[inline(always)]
    pub fn find(&mut self, block: BlockId) -> Result<&Extent, BlockError> {
        if !self.known.get(self.last_used).is_some_and(|known| holds(known, block)) {
            self.last_used = self.search(block)?;
        }
        Ok(&self.known[self.last_used].1)
    }

    fn search(&mut self, block: BlockId) -> Result<usize, BlockError> {
        if self.files.contains(&block.file)
            && let Some(found) = self.known.iter().position(|known| holds(known, block))
        {
            return Ok(found);
        }
        // Close one file before opening another, to stay within the limit.
        if self.known.len() == self.capacity {
            self.known.swap_remove(self.next_victim);
            self.files.swap_remove(self.next_victim);
            // The newest extent will be stored at the last index, so that index is skipped.
            self.next_victim += 1;
            if self.next_victim >= self.known.len() {
                self.next_victim = 0;
            }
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
        self.known.push((block.file, extent));
        self.files.push(block.file);
        Ok(self.known.len() - 1)
    }

    /// Forgets all extents, so that their files are located and opened again.
    pub fn clear(&mut self) {
        self.known.clear();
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
