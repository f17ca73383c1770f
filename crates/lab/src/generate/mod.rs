//! Generates relations without PostgreSQL, in the page layout of version 18 and with checksums.
//!
//! A generator knows what it has written, and so is the model against which answers are checked. It
//! shares only the checksum with the code under test.

pub(crate) mod btree;
pub(crate) mod hash;
pub(crate) mod heap;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::{BLOCK_SIZE, SEGMENT_BLOCKS};

const HEADER_SIZE: usize = 24;
const LINE_POINTER_SIZE: usize = 4;

/// A block, and a line pointer's number in it.
pub(crate) type Tid = (u32, u16);

fn tid_bytes((block, offset): Tid) -> [u8; 6] {
    let [[a, b], [c, d], [e, f]] =
        [(block >> 16) as u16, block as u16, offset].map(u16::to_le_bytes);
    [a, b, c, d, e, f]
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A page that is being filled.
struct Page {
    bytes: [u8; BLOCK_SIZE],
    flags: u16,
    lower: usize,
    upper: usize,
    special: usize,
}

impl Page {
    fn new(special_space: &[u8]) -> Self {
        let (mut bytes, special) = ([0; BLOCK_SIZE], BLOCK_SIZE - special_space.len());
        bytes[special..].copy_from_slice(special_space);
        Self { bytes, flags: 0, lower: HEADER_SIZE, upper: special, special }
    }

    /// Appends a line pointer, or a metapage's data, to the bytes after the page header.
    fn append(&mut self, data: &[u8]) {
        self.bytes[self.lower..][..data.len()].copy_from_slice(data);
        self.lower += data.len();
    }

    /// Adds an item of `size` bytes, which are zeros after its `parts`.
    fn add(&mut self, size: usize, parts: &[&[u8]]) {
        self.upper -= size.next_multiple_of(8);
        let mut item = &mut self.bytes[self.upper..][..size];
        parts.iter().for_each(|part| item.write_all(part).expect("the item is too small"));
        let normal = 1 << 15;
        self.append(&(self.upper as u32 | normal | (size as u32) << 17).to_le_bytes());
        assert!(self.lower <= self.upper, "the page overflows");
    }

    fn free_bytes(&self) -> usize {
        self.upper - self.lower
    }
}

/// Writes the segments of one fork.
struct Writer {
    first: PathBuf,
    segment: BufWriter<File>,
    blocks: u32,
}

impl Writer {
    fn create(first: &Path) -> Self {
        Self { first: first.into(), segment: create(first), blocks: 0 }
    }

    fn push(&mut self, Page { mut bytes, flags, lower, upper, special }: Page) {
        if self.blocks > 0 && self.blocks.is_multiple_of(SEGMENT_BLOCKS) {
            self.flush();
            let number = self.blocks / SEGMENT_BLOCKS;
            self.segment = create(&self.first.with_extension(number.to_string()));
        }
        let fields = [flags, lower as u16, upper as u16, special as u16, BLOCK_SIZE as u16 | 4];
        bytes[10..20].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
        let checksum = pagefile::checksum(&bytes, self.blocks);
        bytes[8..10].copy_from_slice(&checksum.to_le_bytes());
        self.segment.write_all(&bytes).expect("cannot write a page");
        self.blocks += 1;
    }

    /// Flushes the files now, so that the disk is idle during the measurements.
    fn flush(&mut self) {
        let flushed = self.segment.flush().and_then(|()| self.segment.get_ref().sync_all());
        flushed.expect("cannot write a page");
    }
}

fn create(path: &Path) -> BufWriter<File> {
    let file = File::create(path).unwrap_or_else(|why| panic!("{}: {why}", path.display()));
    BufWriter::with_capacity(1 << 20, file)
}
