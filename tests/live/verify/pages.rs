//! Editing the pages of a relation's file. The offsets are those of PostgreSQL's headers, so that the
//! damage does not depend on the parsers under test.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;

pub const BLOCK: usize = 8192;
/// In the special space of a B-tree or hash page. A hash page has its bucket in place of the level.
pub const LEFT: usize = BLOCK - 16;
pub const RIGHT: usize = BLOCK - 12;
pub const LEVEL: usize = BLOCK - 8;
pub const FLAGS: usize = BLOCK - 4;
pub const LOWER: usize = 12;

/// A file in memory.
pub struct Pages {
    path: PathBuf,
    pub bytes: Vec<u8>,
}

impl Pages {
    pub fn read(path: &Path) -> Self {
        Self { path: path.to_owned(), bytes: fs::read(path).unwrap() }
    }

    /// Writes the file as it is now.
    pub fn save_raw(&self) {
        fs::write(&self.path, &self.bytes).unwrap();
    }

    /// Writes it with a right checksum on each page, as if the server had made the changes.
    pub fn save(&mut self) {
        for (page, block) in self.bytes.chunks_exact_mut(BLOCK).zip(0..) {
            if page.iter().any(|&byte| byte != 0) {
                let checksum = pagefile::checksum(page, block);
                page[8..10].copy_from_slice(&checksum.to_le_bytes());
            }
        }
        self.save_raw();
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / BLOCK
    }

    pub fn page(&mut self, block: usize) -> &mut [u8] {
        &mut self.bytes[block * BLOCK..][..BLOCK]
    }

    pub fn cut(&mut self, blocks: usize) {
        self.bytes.truncate(blocks * BLOCK);
    }

    pub fn u16(&self, block: usize, at: usize) -> usize {
        u16::from_le_bytes(*self.bytes[block * BLOCK + at..].first_chunk().unwrap()).into()
    }

    pub fn u32(&self, block: usize, at: usize) -> usize {
        self.u16(block, at) | self.u16(block, at + 2) << 16
    }

    pub fn set_u16(&mut self, block: usize, at: usize, value: usize) {
        self.page(block)[at..at + 2].copy_from_slice(&(value as u16).to_le_bytes());
    }

    pub fn set_u32(&mut self, block: usize, at: usize, value: usize) {
        self.page(block)[at..at + 4].copy_from_slice(&(value as u32).to_le_bytes());
    }

    pub fn item_count(&self, block: usize) -> usize {
        self.u16(block, LOWER).saturating_sub(24) / 4
    }

    /// Where line pointer `number` is. They are counted from 1.
    pub fn pointer(number: usize) -> usize {
        20 + 4 * number
    }

    /// 0 unused, 1 normal, 2 redirect, 3 dead.
    pub fn state(&self, block: usize, number: usize) -> usize {
        self.u32(block, Self::pointer(number)) >> 15 & 3
    }

    pub fn item(&self, block: usize, number: usize) -> Range<usize> {
        let pointer = self.u32(block, Self::pointer(number));
        pointer & 0x7FFF..(pointer & 0x7FFF) + (pointer >> 17)
    }

    pub fn swap_items(&mut self, block: usize, first: usize) {
        self.page(block)[Self::pointer(first)..][..8].rotate_left(4);
    }

    /// Takes an item out of an index page.
    pub fn remove_item(&mut self, block: usize, number: usize) {
        let lower = self.u16(block, LOWER);
        self.page(block)[Self::pointer(number)..lower].rotate_left(4);
        self.set_u16(block, LOWER, lower - 4);
    }

    /// Any block that `is_wanted` accepts, other than the first.
    pub fn any(&self, rng: &mut Rng, is_wanted: impl Fn(usize) -> bool) -> usize {
        let blocks: Vec<_> = (1..self.count()).filter(|&block| is_wanted(block)).collect();
        rng.choice(blocks).expect("the relation has no such page")
    }

    /// A B-tree leaf with a sibling on each side.
    pub fn inner_leaf(&self, rng: &mut Rng) -> usize {
        self.any(rng, |it| {
            self.u16(it, FLAGS) == 1 && self.u32(it, LEFT) != 0 && self.u32(it, RIGHT) != 0
        })
    }

    pub fn btree_root(&self) -> usize {
        self.u32(0, 32)
    }
}
