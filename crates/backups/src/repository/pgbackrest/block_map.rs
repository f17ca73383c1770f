//! The map of a file that block incremental backups have stored.
//!
//! The file is cut into blocks. Each backup stores the blocks that changed, in super blocks: groups
//! that are compressed and encrypted as one. The newest map says where every block is.
//!
//! The map is a flags number, and then runs of blocks that come from one backup, in the file's order.
//! A run has a header and one or more super blocks. Each super block has its sizes, says which of its
//! blocks are used, and ends with their hashes. Numbers are LEB128, with flags in their low bits.

use std::collections::HashMap;
use std::io;
use std::ops::Range;

use super::manifest::Blocks;

/// pgBackRest's are about 1 MB, or one block if that is larger.
const MAX_SUPER_BLOCK_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SuperBlock {
    /// The position of its backup among the manifest's references.
    pub reference: usize,
    /// 0 if it is in the file's own `.pgbi`.
    pub bundle: u64,
    pub offset: u64,
    pub stored_size: u64,
    pub plain_size: u64,
}

/// Blocks that follow each other both in the file and in one super block.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub super_block: SuperBlock,
    /// Whether the last piece from the same backup was of the same super block.
    pub resumes: bool,
    /// Within the super block's plain bytes.
    pub bytes: Range<usize>,
    /// Within the map.
    pub hashes: Range<usize>,
}

/// What is carried from one run of a backup to its next.
#[derive(Default)]
struct Progress {
    super_block: SuperBlock,
    next_block: u64,
}

struct Parser<'a> {
    map: &'a [u8],
    position: usize,
    blocks: Blocks,
    /// Stored sizes are written as differences from this.
    last_stored_size: Option<u64>,
    pieces: Vec<Piece>,
}

/// The pieces of the file, in order.
pub(crate) fn parse(map: &[u8], blocks: Blocks) -> io::Result<Vec<Piece>> {
    let mut parser =
        Parser { map, position: 0, blocks, last_stored_size: None, pieces: Vec::new() };
    parser.runs().ok_or_else(|| io::Error::other("its block map is not valid"))?;
    Ok(parser.pieces)
}

impl Parser<'_> {
    fn runs(&mut self) -> Option<()> {
        const LAST_RUN: u64 = 1;
        (self.number()? == 0).then_some(())?;
        let mut backups = HashMap::new();
        loop {
            let header = self.number()?;
            let reference = usize::try_from(header >> 3).ok()?;
            let is_new = !backups.contains_key(&reference);
            let progress: &mut Progress = backups.entry(reference).or_default();
            // The meaning of these two flags depends on whether the backup was met before.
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

    /// Reads the rest of a run, which begins `gap` bytes after the backup's last super block.
    fn super_blocks(&mut self, progress: &mut Progress, mut gap: u64) -> Option<()> {
        const LAST_OF_RUN: u64 = 1;
        const HAS_PLAIN_SIZE: u64 = 2;
        const HAS_COUNT: u64 = 4;
        loop {
            let (header, block) = (self.number()?, &mut progress.super_block);
            block.offset = block.offset.checked_add(block.stored_size)?.checked_add(gap)?;
            block.stored_size = match (self.last_stored_size, header >> 3) {
                (None, size) => size,
                // Zigzag encoding: the even numbers are the positive differences.
                (Some(last), change) if change & 1 == 0 => last + change / 2,
                (Some(last), change) => last.checked_sub(change.div_ceil(2))?,
            };
            if header & HAS_PLAIN_SIZE != 0 {
                let size = self.number()?;
                let whole = (size >> 1).checked_mul(self.blocks.block_size)?;
                block.plain_size = whole.checked_add(self.number_if(size & 1 != 0)?)?;
            }
            let largest = block.stored_size.max(block.plain_size);
            (largest <= MAX_SUPER_BLOCK_BYTES && block.offset < 1 << 62).then_some(())?;
            (self.last_stored_size, progress.next_block, gap) = (Some(block.stored_size), 0, 0);
            self.piece(progress, header & HAS_COUNT != 0, false)?;
            if header & LAST_OF_RUN != 0 {
                return Some(());
            }
        }
    }

    /// Without a count, all the blocks of the super block are used.
    fn piece(&mut self, progress: &mut Progress, has_count: bool, resumes: bool) -> Option<()> {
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
        self.pieces.push(Piece { super_block, resumes, bytes, hashes });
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
