//! Edits the pages of a relation's file. The offsets are taken from PostgreSQL's headers, so that
//! the damage does not depend on the parsers that are being tested.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;

pub const BLOCK: usize = 8192;
/// Offsets in the special space of a B-tree or hash page. A hash page has its bucket number where a
/// B-tree page has its level.
pub const LEFT: usize = BLOCK - 16;
pub const RIGHT: usize = BLOCK - 12;
pub const LEVEL: usize = BLOCK - 8;
pub const FLAGS: usize = BLOCK - 4;
/// The offset of `pd_lower`.
pub const LOWER: usize = 12;

pub const LP_NORMAL: usize = 1;
pub const LP_REDIRECT: usize = 2;
pub const LP_DEAD: usize = 3;

/// A relation's file, loaded into memory.
pub struct Pages {
    path: PathBuf,
    pub bytes: Vec<u8>,
}

impl Pages {
    pub fn read(path: &Path) -> Self {
        Self { path: path.to_owned(), bytes: fs::read(path).unwrap() }
    }

    /// Writes the file without updating its checksums.
    pub fn save_raw(&self) {
        fs::write(&self.path, &self.bytes).unwrap();
    }

    /// Writes the file with a correct checksum on each page, as if the server had made the changes.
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

    pub fn truncate(&mut self, blocks: usize) {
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

    /// Returns the offset of line pointer `number`. Line pointers are numbered from 1.
    pub fn pointer(number: usize) -> usize {
        20 + 4 * number
    }

    /// Returns the `lp_flags` of a line pointer.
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

    /// Removes an item from an index page.
    pub fn remove_item(&mut self, block: usize, number: usize) {
        let lower = self.u16(block, LOWER);
        self.page(block)[Self::pointer(number)..lower].rotate_left(4);
        self.set_u16(block, LOWER, lower - 4);
    }

    /// Returns a random block that `is_wanted` accepts, but never block 0.
    pub fn any(&self, rng: &mut Rng, is_wanted: impl Fn(usize) -> bool) -> usize {
        let blocks: Vec<_> = (1..self.count()).filter(|&block| is_wanted(block)).collect();
        rng.choice(blocks).expect("the relation has no such page")
    }

    /// Returns a random B-tree leaf that has a sibling on each side.
    pub fn inner_leaf(&self, rng: &mut Rng) -> usize {
        self.any(rng, |it| {
            self.u16(it, FLAGS) == 1 && self.u32(it, LEFT) != 0 && self.u32(it, RIGHT) != 0
        })
    }

    pub fn btree_root(&self) -> usize {
        self.u32(0, 32)
    }
}
