//! Builds table files byte by byte. Most of their tuples have hint bits, and so need no `pg_xact`.

use std::sync::Arc;

use heapscan::pagefile::{Cluster, Directory, Fork, PageChecks, PageSource, Tid};
use heapscan::{Table, Transactions};
use tempfile::NamedTempFile;

const BLOCK_SIZE: usize = 8192;
const TUPLE_SIZE: usize = 32;
pub const HOT_UPDATED: u16 = 0x4000;
pub const HEAP_ONLY: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Item {
    Unused,
    DeadPointer,
    Redirect(u16),
    /// A tuple with hint bits. `xmax` is 0 or committed, and `next` is the offset in its `t_ctid`.
    Tuple {
        xmin: u32,
        xmax: u32,
        next: u16,
        flags: u16,
    },
    /// A tuple without hint bits. Only `pg_xact` shows whether its transactions committed.
    Unhinted {
        xmin: u32,
        xmax: u32,
        infomask: u16,
    },
}

pub const LIVE: Item = Item::Tuple { xmin: 100, xmax: 0, next: 0, flags: 0 };
pub const DELETED: Item = Item::Tuple { xmin: 100, xmax: 101, next: 0, flags: 0 };

pub fn tid(block: u32, offset: u16) -> Tid {
    Tid { block, offset }
}

/// Returns the column data that the tuple at `tid` is given.
pub fn payload(tid: Tid) -> [u8; 8] {
    (u64::from(tid.block) << 16 | u64::from(tid.offset)).to_le_bytes()
}

pub fn page(block: u32, items: &[Item]) -> Vec<u8> {
    let (mut page, mut upper) = (vec![0; BLOCK_SIZE], BLOCK_SIZE);
    let mut put = |at: usize, bytes: &[u8]| page[at..at + bytes.len()].copy_from_slice(bytes);
    let words = |words: &[u16]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
    for (item, offset) in items.iter().zip(1..) {
        let mut tuple = |xmin: u32, xmax: u32, next, flags: u16, infomask| {
            upper -= TUPLE_SIZE;
            put(upper, &[xmin.to_le_bytes(), xmax.to_le_bytes()].concat());
            put(upper + 12, &words(&[0, block as u16, next, flags | 1, infomask, 24]));
            put(upper + 24, &payload(tid(block, offset)));
            (TUPLE_SIZE as u32) << 17 | 1 << 15 | upper as u32
        };
        let pointer = match *item {
            Item::Unused => 0,
            Item::DeadPointer => 3 << 15,
            Item::Redirect(to) => 2 << 15 | u32::from(to),
            Item::Tuple { xmin, xmax, next, flags } => {
                tuple(xmin, xmax, next, flags, 0x0100 | if xmax == 0 { 0x0800 } else { 0x0400 })
            }
            Item::Unhinted { xmin, xmax, infomask } => tuple(xmin, xmax, offset, 0, infomask),
        };
        put(20 + 4 * usize::from(offset), &pointer.to_le_bytes());
    }
    put(12, &words(&[24 + 4 * items.len() as u16, upper as u16, 8192, 8192 | 4]));
    page
}

pub struct TableFile {
    pub file: NamedTempFile,
    /// The TIDs of the live tuples, in physical order.
    pub rows: Vec<Tid>,
}

impl TableFile {
    pub fn new(pages: &[Vec<Item>]) -> Self {
        let (file, mut bytes, mut rows) = (NamedTempFile::new().unwrap(), Vec::new(), Vec::new());
        for (items, block) in pages.iter().zip(0..) {
            bytes.extend(page(block, items));
            let live =
                items.iter().zip(1..).filter(|it| matches!(it.0, Item::Tuple { xmax: 0, .. }));
            rows.extend(live.map(|(_, offset)| tid(block, offset)));
        }
        std::fs::write(&file, bytes).unwrap();
        Self { file, rows }
    }

    pub fn source(&self, frames: Option<usize>) -> PageSource {
        let fork = Arc::new(Fork::open(&self.file, PageChecks::default()).unwrap());
        match frames {
            Some(frames) => PageSource::pooled(fork, frames).unwrap(),
            None => fork.into(),
        }
    }

    pub fn table(&self) -> Table {
        table(self.source(None))
    }
}

pub fn table(source: PageSource) -> Table {
    let files = Arc::new(Directory::new(testkit::fixtures::directory(18)));
    let cluster = Cluster::read(&*files).unwrap();
    Table::new(source, &Arc::new(Transactions::open(files, &cluster)))
}

/// Returns pages with zero to five items each, in every state that an index entry can point to.
pub fn mixed_pages(count: usize, random: &mut fastrand::Rng) -> Vec<Vec<Item>> {
    let mut page = |_| {
        let items = 0..random.usize(..6);
        items.map(|_| random.choice([LIVE, LIVE, DELETED, Item::DeadPointer]).unwrap()).collect()
    };
    (0..count).map(&mut page).collect()
}
