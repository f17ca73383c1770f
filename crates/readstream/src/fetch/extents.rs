//! The extents that a stream used last, and with them its open files.

use crate::{BlockId, Caching, Cause, Extent, FileId, Storage, StreamOptions};

pub(super) struct Extents {
    /// Most recently used last.
    recent: Vec<(FileId, Extent)>,
    capacity: usize,
    caching: Caching,
    sequential: bool,
    epoch: u64,
}

impl Extents {
    pub fn new(options: &StreamOptions) -> Self {
        let StreamOptions { open_files, caching, sequential, .. } = *options;
        Self { recent: Vec::new(), capacity: open_files as usize, caching, sequential, epoch: 0 }
    }

    /// What is remembered from another `epoch` is forgotten.
    pub fn find(
        &mut self,
        storage: &dyn Storage,
        block: BlockId,
        epoch: u64,
    ) -> Result<&Extent, Cause> {
        if self.epoch != epoch {
            self.epoch = epoch;
            self.recent.clear();
        }
        let holds = |extent: &Extent| extent.blocks.contains(&block.number);
        match self.recent.iter().rposition(|(file, extent)| *file == block.file && holds(extent)) {
            Some(found) => self.recent[found..].rotate_left(1),
            None => {
                if self.recent.len() == self.capacity {
                    self.recent.remove(0);
                }
                let extent = storage.locate(block, self.caching)?;
                assert!(holds(&extent), "Storage::locate gave an extent without the block");
                if self.sequential && !extent.descriptor.is_direct() {
                    extent.descriptor.expect_sequential();
                }
                self.recent.push((block.file, extent));
            }
        }
        Ok(&self.recent[self.recent.len() - 1].1)
    }
}
