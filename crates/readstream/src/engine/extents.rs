//! A stream's view of its storage: the extents that it used last, and with them its open files.

use std::sync::Arc;

use crate::{BlockError, BlockId, Caching, Cause, Extent, FileId, Storage, StreamOptions};

pub(crate) struct Extents {
    pub storage: Arc<dyn Storage>,
    pub block_size: usize,
    known: Vec<(FileId, Extent)>,
    /// The files of `known` again, which makes a search among many files quick.
    files: Vec<FileId>,
    last_used: usize,
    /// The next one to make room. They take turns.
    next_victim: usize,
    capacity: usize,
    caching: Caching,
    sequential: bool,
}

impl Extents {
    pub fn new(storage: Arc<dyn Storage>, options: &StreamOptions) -> Self {
        Self {
            block_size: storage.block_size(),
            storage,
            known: Vec::new(),
            files: Vec::new(),
            last_used: 0,
            next_victim: 0,
            capacity: options.open_files as usize,
            caching: options.caching,
            sequential: options.sequential,
        }
    }

    /// The extent that holds `block`.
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
        // Close a file before opening one, to stay within the limit.
        if self.known.len() == self.capacity {
            self.known.swap_remove(self.next_victim);
            self.files.swap_remove(self.next_victim);
            // The last place is that of the newest extent, so it is passed over.
            self.next_victim += 1;
            if self.next_victim >= self.known.len() {
                self.next_victim = 0;
            }
        }
        let extent =
            self.storage.locate(block, self.caching).map_err(|cause| self.error(block, cause))?;
        assert!(
            extent.blocks.contains(&block.number),
            "Storage::locate gave an extent without the block"
        );
        if self.sequential {
            extent.descriptor.expect_sequential();
        }
        self.known.push((block.file, extent));
        self.files.push(block.file);
        Ok(self.known.len() - 1)
    }

    /// Closes all files, so that they are located again.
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
