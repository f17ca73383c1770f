//! Reads what the model needs from a GIN page. The layouts are those of `access/ginblock.h`.

use std::hash::{DefaultHasher, Hash, Hasher};

use pagefile::{BlockNumber, Page, Tid};

use crate::gin::{
    GIN_COMPRESSED, GIN_DATA, GIN_DELETED, GIN_LEAF, GIN_LIST, GIN_TREE_POSTING, RIGHT_BOUND_SIZE,
};
use crate::nbtree::tuple::TID_SIZE;
use crate::rebuild::{ALIGNMENT, LINE_POINTER_SIZE, OptionalDeadRows, is_dead};
use crate::tuple::{HEADER_SIZE, IndexTuple};
use crate::{AccessMethod, IndexPageError};

/// A flag in the block number of an entry's `t_tid`. Posting lists from before PostgreSQL 9.4 do
/// not have it.
const GIN_ITUP_COMPRESSED: u32 = 1 << 31;

/// The header of a `GinPostingList`: its first TID and its length.
pub(super) const SEGMENT_HEADER_SIZE: usize = 8;
/// The bits of an encoded TID that hold the offset (`MaxHeapTuplesPerPageBits`).
const OFFSET_BITS: u32 = 11;
/// The maximum size of an encoded delta (`MaxBytesPerInteger`).
const MAX_BYTES_PER_DELTA: u64 = 7;

/// The number and the compressed size of the live rows in a posting list, or in a part of one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Postings {
    pub rows: u64,
    /// The total size of the deltas between TIDs, as `ginCompressPostingList` encodes them.
    pub bytes: u64,
    last: u64,
}

impl Postings {
    #[inline]
    pub fn push(&mut self, tid: Tid) {
        let number = u64::from(tid.block) << OFFSET_BITS | u64::from(tid.offset);
        if self.rows > 0 {
            self.bytes += u64::from((number.abs_diff(self.last) | 1).ilog2() / 7 + 1);
        }
        (self.rows, self.last) = (self.rows + 1, number);
    }

    /// Adds the rows of another part. The delta between the two parts is not known, so it is
    /// assumed to have the average size.
    pub fn append(&mut self, other: Self) {
        if self.rows > 0 && other.rows > 0 {
            let (bytes, differences) = (self.bytes + other.bytes, self.rows + other.rows - 2);
            self.bytes += (bytes + differences / 2).checked_div(differences).unwrap_or(2);
        }
        self.rows += other.rows;
        self.bytes += other.bytes;
    }

    /// Adds pending rows. Those in blocks up to `last_block` have reused free space in the table,
    /// so they fall between the existing rows and make the deltas of both groups smaller.
    pub fn insert(&mut self, mut tids: Vec<Tid>, last_block: BlockNumber) {
        tids.sort_unstable_by_key(|tid| (tid.block, tid.offset));
        let (between, after) = tids.split_at(tids.partition_point(|tid| tid.block <= last_block));
        let [mut between, after] = [between, after].map(|tids| {
            let mut postings = Self::default();
            tids.iter().for_each(|&tid| postings.push(tid));
            postings
        });
        let all_rows = (self.rows + between.rows) as f64;
        for part in [&mut *self, &mut between].into_iter().filter(|part| part.rows > 1) {
            // Each byte holds seven bits, so a delta that is 128 times smaller takes one byte less
            // on average.
            let saved = (all_rows / part.rows as f64).log(128.0) * (part.rows - 1) as f64;
            part.bytes = part.bytes.saturating_sub(saved.round() as u64).max(part.rows - 1);
        }
        self.append(between);
        self.append(after);
    }

    pub fn of(rows: u64, bytes: u64) -> Self {
        Self { rows, bytes, last: 0 }
    }
}

/// The hash and the size of a key.
#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    pub hash: u64,
    /// The size of a tuple that has this key and no rows.
    pub size: u16,
}

impl Key {
    fn of(tuple: IndexTuple<'_>) -> Self {
        let (mut hasher, bytes) = (DefaultHasher::new(), &tuple.bytes()[HEADER_SIZE..]);
        // Ignore trailing zeros, because a key is padded differently with and without a posting
        // list.
        let end = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        (tuple.has_nulls(), &bytes[..end]).hash(&mut hasher);
        Self { hash: hasher.finish(), size: tuple.bytes().len() as u16 }
    }
}

/// Where the rows of a key in the entry tree are stored.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rows {
    List { rows: u16, bytes: u16 },
    Tree { root: BlockNumber },
}

/// The kind of a page, with the data that the model needs from it.
pub(super) enum Contents {
    Deleted,
    EntryInternal,
    EntryLeaf(Vec<(Key, Rows)>),
    /// The live entries of a page of the pending list.
    Pending(Vec<(Key, Tid)>),
    TreeInternal {
        first_child: BlockNumber,
    },
    TreeLeaf {
        right: BlockNumber,
        postings: Postings,
    },
}

/// The totals that are collected from every kind of page.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PageTotals {
    /// The number of bytes that dead rows take.
    pub dead_bytes: u64,
    /// The highest block of the table in which a posting list has a live row.
    pub last_block: BlockNumber,
}

/// Reads any page except the metapage.
pub(super) fn read(
    page: Page<'_>,
    dead: &OptionalDeadRows,
) -> Result<(Contents, PageTotals), IndexPageError> {
    let &[a, b, c, d, e, f, g, h] = page.special() else {
        return Err(IndexPageError::Foreign(AccessMethod::Gin));
    };
    let (right, count) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([e, f]));
    let flags = u16::from_le_bytes([g, h]);
    let mut reader = Reader { page, dead, totals: PageTotals::default() };
    let contents = match (flags & GIN_DATA != 0, flags & GIN_LEAF != 0) {
        _ if flags & GIN_DELETED != 0 => Contents::Deleted,
        _ if flags & GIN_LIST != 0 => Contents::Pending(reader.pending()?),
        (false, false) => Contents::EntryInternal,
        (false, true) => Contents::EntryLeaf(reader.entries()?),
        (true, false) => {
            let item = page.contents().get(RIGHT_BOUND_SIZE..).and_then(<[u8]>::first_chunk);
            let item = item.ok_or(IndexPageError::Tuple(1))?;
            Contents::TreeInternal { first_child: Tid::from_bytes(*item).block }
        }
        (true, true) => {
            let postings = reader.tree_leaf(flags & GIN_COMPRESSED != 0, count);
            Contents::TreeLeaf { right, postings: postings.ok_or(IndexPageError::Tuple(1))? }
        }
    };
    Ok((contents, reader.totals))
}

struct Reader<'a> {
    page: Page<'a>,
    dead: &'a OptionalDeadRows,
    totals: PageTotals,
}

impl<'a> Reader<'a> {
    /// Returns the page's tuples. Overlapping items are an error, because they would let a small
    /// file take a lot of time and memory.
    fn tuples(&self) -> Result<Vec<IndexTuple<'a>>, IndexPageError> {
        let pointers = self.page.line_pointers();
        let count = pointers.len() as u16;
        if pointers.map(|it| it.size() + LINE_POINTER_SIZE).sum::<usize>() > self.page.bytes().len()
        {
            return Err(IndexPageError::Overlap);
        }
        (1..=count).map(|number| IndexTuple::at(self.page, number)).collect()
    }

    fn pending(&mut self) -> Result<Vec<(Key, Tid)>, IndexPageError> {
        let mut live = Vec::new();
        for tuple in self.tuples()? {
            if is_dead(self.dead, tuple.tid()) {
                self.totals.dead_bytes += (tuple.bytes().len() + LINE_POINTER_SIZE) as u64;
            } else {
                live.push((Key::of(tuple), tuple.tid()));
            }
        }
        Ok(live)
    }

    fn entries(&mut self) -> Result<Vec<(Key, Rows)>, IndexPageError> {
        let numbered = self.tuples()?.into_iter().zip(1..);
        numbered.map(|(it, number)| self.entry(it).ok_or(IndexPageError::Tuple(number))).collect()
    }

    fn entry(&mut self, tuple: IndexTuple<'_>) -> Option<(Key, Rows)> {
        let Tid { block, offset: count } = tuple.tid();
        if count == GIN_TREE_POSTING {
            return Some((Key::of(tuple), Rows::Tree { root: block }));
        }
        let start = (block & !GIN_ITUP_COMPRESSED) as usize;
        let (key, list) = (Key::of(tuple.prefix(start)?), &tuple.bytes()[start..]);
        let mut postings = Postings::default();
        if block & GIN_ITUP_COMPRESSED == 0 {
            self.add_plain(list, count, &mut postings)?;
        } else if count > 0 {
            self.add_segment(list, &mut postings)?;
        }
        if postings.rows == 0 {
            // VACUUM never removes a key from the entry tree, even when its last row is gone.
            self.totals.dead_bytes +=
                (start.next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE) as u64;
        }
        Some((key, Rows::List { rows: postings.rows as u16, bytes: postings.bytes as u16 }))
    }

    fn tree_leaf(&mut self, is_compressed: bool, count: u16) -> Option<Postings> {
        let (mut postings, contents) = (Postings::default(), self.page.contents());
        if !is_compressed {
            self.add_plain(contents.get(RIGHT_BOUND_SIZE..)?, count, &mut postings)?;
            return Some(postings);
        }
        // The segments end at `pd_lower`, as in `GinDataLeafPageGetPostingListSize`.
        let end = usize::from(self.page.header().lower).checked_sub(pagefile::PAGE_HEADER_SIZE)?;
        let mut rest = contents.get(RIGHT_BOUND_SIZE..end)?;
        while !rest.is_empty() {
            rest = self.add_segment(rest, &mut postings)?;
        }
        Some(postings)
    }

    fn add_plain(&mut self, bytes: &[u8], count: u16, postings: &mut Postings) -> Option<()> {
        for &tid in bytes.as_chunks::<TID_SIZE>().0.get(..count.into())? {
            self.add(Tid::from_bytes(tid), TID_SIZE as u64, postings);
        }
        Some(())
    }

    /// Decodes one `GinPostingList` as `ginPostingListDecode` does, and returns the bytes that
    /// follow it.
    fn add_segment<'b>(&mut self, bytes: &'b [u8], postings: &mut Postings) -> Option<&'b [u8]> {
        let (&[first @ .., low, high], rest) = bytes.split_first_chunk::<SEGMENT_HEADER_SIZE>()?;
        let (first, length) =
            (Tid::from_bytes(first), usize::from(u16::from_le_bytes([low, high])));
        self.add(first, 1, postings);
        let mut number = u64::from(first.block) << OFFSET_BITS | u64::from(first.offset);
        // Each byte has seven bits of the delta, and its high bit is set if more bytes follow (see
        // `decode_varbyte`).
        let mut taken = 0;
        for &byte in rest.get(..length)? {
            number += u64::from(byte & 0x7F) << (7 * taken);
            taken += 1;
            if byte & 0x80 == 0 {
                let block = (number >> OFFSET_BITS).try_into().ok()?;
                self.add(
                    Tid { block, offset: (number % (1 << OFFSET_BITS)) as u16 },
                    taken,
                    postings,
                );
                taken = 0;
            } else if taken == MAX_BYTES_PER_DELTA {
                return None;
            }
        }
        rest.get(length.next_multiple_of(2)..).filter(|_| taken == 0)
    }

    #[inline]
    fn add(&mut self, tid: Tid, stored_bytes: u64, postings: &mut Postings) {
        if is_dead(self.dead, tid) {
            self.totals.dead_bytes += stored_bytes;
        } else {
            postings.push(tid);
            self.totals.last_block = self.totals.last_block.max(tid.block);
        }
    }
}
