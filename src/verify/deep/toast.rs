//! Checks that every TOAST pointer of a live row has its chunks, as `heap_fetch_toast_slice` expects
//! them.
//!
//! A pointer stands for the bytes of a value from 0 to its size, and a chunk for some of them. Each
//! adds the hash of the end of its range to a sum, and subtracts the hash of the start. The chunks of
//! a whole value therefore add up to the same as its pointer, in any order. Sums also differ if
//! chunks have no pointer, which is harmless. So only a list of both can show damage.

use heapscan::HeapTuple;
use itertools::Itertools;
use pagefile::format::heap::HEAP_HASEXTERNAL;
use pagefile::format::toast::{self, Chunk};
use pagefile::format::varlena::{ToastPointer, Varlena};
use pagefile::{Column, Fork, Oid, ProblemKind, Problems, Tid};

use crate::plan::sorter::Sorter;
use crate::verify::index::hash;

/// The values are divided into this many groups, and each has its own sum.
const GROUPS: usize = 64;

/// What a table's rows have to do with TOAST.
#[derive(Clone, Copy)]
pub(super) enum ToastRole<'a> {
    /// They have these columns, and point into the TOAST table with this OID.
    Owner(&'a [Column], Option<Oid>),
    /// They are the chunks of the TOAST table with this OID.
    Chunks(Oid),
}

/// It is `None` until something is added.
#[derive(Default)]
pub(super) struct ToastSums(Option<Box<[u64; GROUPS]>>);

impl ToastSums {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn add(&mut self, group: usize, amount: u64) {
        let sum = &mut self.0.get_or_insert_with(|| Box::new([0; GROUPS]))[group];
        *sum = sum.wrapping_add(amount);
    }

    fn get(&self, group: usize) -> u64 {
        self.0.as_ref().map_or(0, |sums| sums[group])
    }

    /// Returns a bit for each group that has pointers, and other sums in `chunks`.
    pub fn differences(&self, chunks: &Self) -> u64 {
        let differs = |&group: &usize| ![0, chunks.get(group)].contains(&self.get(group));
        (0..GROUPS).filter(differs).map(|group| 1 << group).sum()
    }
}

pub(super) enum ToastCollector {
    Sums(ToastSums),
    /// The chunks and pointers themselves, but only in the groups that have a bit.
    List {
        groups: u64,
        records: Sorter,
    },
}

/// A chunk or a pointer in a list. The chunks of a value come first, in order.
enum Record {
    Chunk { number: u32, size: u32 },
    Pointer { row: Tid, column: u16, size: u32, is_foreign: bool },
}

impl Record {
    /// `place` keeps two chunks apart that are otherwise the same.
    fn encode(self, value_oid: Oid, place: Tid) -> u128 {
        let (is_pointer, details) = match self {
            Self::Chunk { number, size } => (0, u64::from(number) << 15 | u64::from(size)),
            Self::Pointer { column, size, is_foreign, .. } => {
                (1, u64::from(is_foreign) << 46 | u64::from(column) << 30 | u64::from(size))
            }
        };
        let high = u128::from(value_oid) << 48 | is_pointer << 47 | u128::from(details);
        high << Tid::BITS | u128::from(place.to_number())
    }

    fn decode(record: u128) -> (Oid, Self) {
        let bits =
            |start: u32, count: u32| (record >> (Tid::BITS + start) & ((1 << count) - 1)) as u32;
        let decoded = match bits(47, 1) {
            0 => Self::Chunk { number: bits(15, 32), size: bits(0, 15) },
            _ => Self::Pointer {
                row: Tid::from_number(record as u64),
                column: bits(30, 16) as u16,
                size: bits(0, 30),
                is_foreign: bits(46, 1) == 1,
            },
        };
        (bits(48, 32), decoded)
    }
}

/// `TOAST_MAX_CHUNK_SIZE`.
pub(super) fn full_chunk_size(table: &Fork) -> u32 {
    (toast::threshold(table.layout().block_size()) - toast::CHUNK_OVERHEAD) as u32
}

impl ToastCollector {
    /// Adds the chunk or the pointers of a live row.
    #[inline]
    pub fn add(&mut self, role: ToastRole<'_>, full_size: u32, row: Tid, tuple: HeapTuple<'_>) {
        match role {
            ToastRole::Chunks(table_oid) => {
                // A malformed chunk is as good as missing.
                let Some(Chunk { value_oid, number, size }) = Chunk::parse(tuple) else { return };
                let start = u64::from(number) * u64::from(full_size);
                let end = if (1..=full_size).contains(&size) {
                    start + u64::from(size)
                } else {
                    u64::MAX
                };
                self.add_range(
                    (table_oid, value_oid),
                    [start, end],
                    row,
                    Record::Chunk { number, size },
                );
            }
            ToastRole::Owner(columns, toast_oid) if tuple.infomask() & HEAP_HASEXTERNAL != 0 => {
                for (value, column) in tuple.values(columns).zip(1..) {
                    let Some(Varlena::Toast(pointer)) =
                        value.ok().flatten().and_then(|it| it.varlena())
                    else {
                        continue;
                    };
                    let ToastPointer { table_oid, value_oid, stored_size: size, .. } = pointer;
                    let is_foreign = Some(table_oid) != toast_oid;
                    let record = Record::Pointer { row, column, size, is_foreign };
                    self.add_range((table_oid, value_oid), [0, size.into()], row, record);
                }
            }
            ToastRole::Owner(..) => {}
        }
    }

    fn add_range(&mut self, value: (Oid, Oid), range: [u64; 2], place: Tid, record: Record) {
        let group = value.1 as usize % GROUPS;
        match self {
            Self::Sums(sums) => {
                let [start, end] = range.map(|position| hash((value, position)));
                sums.add(group, end.wrapping_sub(start));
            }
            Self::List { groups, records } if *groups >> group & 1 == 1 => {
                records.push(record.encode(value.1, place));
            }
            Self::List { .. } => {}
        }
    }

    pub fn merge(&mut self, next: Self) {
        match (self, next) {
            (Self::Sums(sums), Self::Sums(ToastSums(next))) => {
                next.iter()
                    .flat_map(|it| it.iter().enumerate())
                    .for_each(|(at, &it)| sums.add(at, it));
            }
            (Self::List { records, .. }, Self::List { records: next, .. }) => records.merge(next),
            _ => unreachable!("all chunks of a pass have the same kind of collector"),
        }
    }
}

/// Returns a problem for each pointer in `records` whose chunks are not as they should be.
pub(super) fn problems(table: &Fork, records: &mut Sorter) -> Problems {
    let (mut problems, full_size) = (Problems::default(), full_chunk_size(table));
    for (value_oid, records) in &records.sorted().map(Record::decode).chunk_by(|it| it.0) {
        let (mut count, mut total, mut fault) = (0, 0_u64, None);
        for (_, record) in records {
            let (row, column, size, is_foreign) = match record {
                Record::Pointer { row, column, size, is_foreign } => {
                    (row, column, size, is_foreign)
                }
                Record::Chunk { number, size } => {
                    let is_aligned = total == u64::from(count) * u64::from(full_size);
                    fault = fault.or_else(|| match () {
                        () if number > count => Some(format!("lacks chunk {count}")),
                        () if number < count => Some(format!("has chunk {number} twice")),
                        () if !is_aligned => {
                            Some(format!("has too few bytes in chunk {}", count - 1))
                        }
                        () if (1..=full_size).contains(&size) => None,
                        () => Some(format!("has {size} bytes in chunk {number}")),
                    });
                    (count, total) = (count.saturating_add(1), total + u64::from(size));
                    continue;
                }
            };
            let why = match fault.clone() {
                _ if is_foreign => {
                    "is said to be in a table that is not its TOAST table".to_owned()
                }
                Some(fault) => fault,
                None if total == u64::from(size) => continue,
                None if total < size.into() && total % u64::from(full_size) == 0 => {
                    format!("lacks chunk {count}")
                }
                None => format!("has {total} bytes instead of {size}"),
            };
            let message = format!(
                "column {column} of the row at {row} cannot be read: its TOAST value {value_oid} {why}"
            );
            problems
                .push(table.problem(row.block, message).with_kind(ProblemKind::Toast).if_exact());
        }
    }
    problems
}
