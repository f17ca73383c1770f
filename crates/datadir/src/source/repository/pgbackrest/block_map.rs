//! Parses the block map of a file that block incremental backups have stored.
//!
//! pgBackRest divides such a file into blocks. Each backup stores the changed blocks in super
//! blocks, which are groups of blocks that are compressed and encrypted together. The map in the
//! newest backup says where every block of the file is.
//!
//! The map begins with a number for flags. Then come the runs, in the order of the file. A run is a
//! series of blocks from one backup, and has a header and one or more super blocks. The entry of a
//! super block gives its sizes, which of its blocks are used, and the hashes of those blocks. All
//! numbers are in LEB128 encoding, and many have flags in their low bits.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use super::manifest::BlockSizes;

/// pgBackRest's super blocks have about 1 MB, or the size of one block if that is larger.
const MAX_SUPER_BLOCK_BYTES: u64 = 64 << 20;

/// No real file is this large, and sums of offsets below it cannot overflow.
const MAX_OFFSET: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SuperBlock {
    /// The backup that holds the super block, as an index into the manifest's references.
    pub reference: usize,
    /// The number of the bundle, or 0 if the super block is in the file's own `.pgbi` file.
    pub bundle: u64,
    pub offset: u64,
    pub stored_size: u64,
    pub plain_size: u64,
}

/// A series of blocks that are adjacent both in the file and in one super block.
#[derive(Clone, Debug)]
pub(crate) struct BlockRun {
    pub super_block: SuperBlock,
    /// Whether the previous piece from the same backup was in the same super block.
    pub resumes: bool,
    /// The range of the blocks within the unpacked super block.
    pub bytes: Range<usize>,
    /// The range of the blocks' hashes within the map.
    pub hashes: Range<usize>,
}

/// The parser's state for one backup, which it keeps from one run of that backup to the next.
#[derive(Default)]
struct BackupState {
    super_block: SuperBlock,
    next_block: u64,
}

struct MapParser<'a> {
    map: &'a [u8],
    position: usize,
    blocks: BlockSizes,
    /// The stored size of the previous super block. The next is written as a difference from it.
    last_stored_size: Option<u64>,
    pieces: Vec<BlockRun>,
}

/// Returns the pieces of the file, in order.
pub(crate) fn parse_block_map(map: &[u8], blocks: BlockSizes) -> io::Result<Vec<BlockRun>> {
    let mut parser =
        MapParser { map, position: 0, blocks, last_stored_size: None, pieces: Vec::new() };
    parser.runs().ok_or_else(|| io::Error::other("its block map is not valid"))?;
    Ok(parser.pieces)
}

impl MapParser<'_> {
    fn runs(&mut self) -> Option<()> {
        const LAST_RUN: u64 = 1;
        (self.number()? == 0).then_some(())?;
        let mut backups = HashMap::new();
        loop {
            let header = self.number()?;
            let reference = usize::try_from(header >> 3).ok()?;
            let is_new = !backups.contains_key(&reference);
            let progress: &mut BackupState = backups.entry(reference).or_default();
            // For a backup's first run, these flags say that a bundle number and an offset follow.
            // For a later run, the second says that the previous super block continues. The third
            // then says that the run ends there, and otherwise that a gap follows.
            let (second, third) = (header & 2 != 0, header & 4 != 0);
            if is_new {
                let (bundle, offset) = (self.number_if(second)?, self.number_if(third)?);
                let plain_size = self.blocks.block_size;
                progress.super_block =
                    SuperBlock { reference, bundle, offset, stored_size: 0, plain_size };
                self.super_blocks(progress, 0)?;
            } else if second {
                self.last_stored_size = Some(progress.super_block.stored_size);
                self.piece(progress, true, true)?;
                if !third {
                    self.super_blocks(progress, 0)?;
                }
            } else {
                let gap = self.number_if(third)?;
                self.super_blocks(progress, gap)?;
            }
            if header & LAST_RUN != 0 {
                return Some(());
            }
        }
    }

    /// Parses the remaining super blocks of a run. The first begins `gap` bytes after the end of
    /// the backup's previous one.
    fn super_blocks(&mut self, progress: &mut BackupState, mut gap: u64) -> Option<()> {
        const LAST_OF_RUN: u64 = 1;
        const HAS_PLAIN_SIZE: u64 = 2;
        const HAS_COUNT: u64 = 4;
        loop {
            let (header, block) = (self.number()?, &mut progress.super_block);
            block.offset = block.offset.checked_add(block.stored_size)?.checked_add(gap)?;
            block.stored_size = match (self.last_stored_size, header >> 3) {
                (None, size) => size,
                // In zigzag encoding, even numbers are positive differences and odd ones negative.
                (Some(last), change) if change & 1 == 0 => last + change / 2,
                (Some(last), change) => last.checked_sub(change.div_ceil(2))?,
            };
            if header & HAS_PLAIN_SIZE != 0 {
                let size = self.number()?;
                let whole = (size >> 1).checked_mul(self.blocks.block_size)?;
                block.plain_size = whole.checked_add(self.number_if(size & 1 != 0)?)?;
            }
            let largest = block.stored_size.max(block.plain_size);
            (largest <= MAX_SUPER_BLOCK_BYTES && block.offset < MAX_OFFSET).then_some(())?;
            (self.last_stored_size, progress.next_block, gap) = (Some(block.stored_size), 0, 0);
            self.piece(progress, header & HAS_COUNT != 0, false)?;
            if header & LAST_OF_RUN != 0 {
                return Some(());
            }
        }
    }

    /// Parses which blocks of the current super block are used. Without a count, all of them are.
    fn piece(&mut self, progress: &mut BackupState, has_count: bool, resumes: bool) -> Option<()> {
        let (super_block, block_size) = (progress.super_block, self.blocks.block_size);
        let all = super_block.plain_size.div_ceil(block_size);
        let (count, skipped) = match has_count.then(|| self.number()) {
            Some(number) => ((number? >> 1) + 1, self.number_if(number? & 1 != 0)?),
            None => (all, 0),
        };
        let first = progress.next_block.checked_add(skipped)?;
        progress.next_block = first.checked_add(count).filter(|&end| end <= all && count > 0)?;
        let end = (progress.next_block * block_size).min(super_block.plain_size);
        let hashes = self.position..self.position + count as usize * self.blocks.hash_size;
        self.map.get(hashes.clone())?;
        self.position = hashes.end;
        let bytes = (first * block_size) as usize..end as usize;
        self.pieces.push(BlockRun { super_block, resumes, bytes, hashes });
        Some(())
    }

    fn number_if(&mut self, is_there: bool) -> Option<u64> {
        if is_there { self.number() } else { Some(0) }
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..63).step_by(7) {
            let byte = *self.map.get(self.position)?;
            self.position += 1;
            number |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_super_block_may_have_64_megabytes() {
        // The map has one run with one super block of one block. `size` is its stored size times 8.
        let map = |size: [u8; 5]| [&[0, 1][..], &size, &[0; 6]].concat();
        let blocks = BlockSizes { block_size: 8192, map_size: 13, hash_size: 6 };
        let pieces = parse_block_map(&map([0x81, 0x80, 0x80, 0x80, 2]), blocks).unwrap();
        assert_eq!(pieces[0].super_block.stored_size, 64 << 20);
        assert!(parse_block_map(&map([0x89, 0x80, 0x80, 0x80, 2]), blocks).is_err());
    }
}
