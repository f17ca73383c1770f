//! An edit is what one record does to one page. This module derives edits from records, and defines
//! the encoding in which the store keeps them.

use pagefile::format::xact::Xid;
use pagefile::{BlockNumber, ForkKind, Lsn};
use zerocopy::{IntoBytes, TryFromBytes};

use crate::fields::{FieldReader, RecordError, Result};
use crate::format::rmgr;
use crate::record::{BlockChange, BlockRef, ImageLayout, MAX_BLOCK_ID, Record};
use crate::redo;

const IMAGE: u8 = 0;
const CHANGE: u8 = 1;
const INITIALIZING_CHANGE: u8 = 2;
const UNSUPPORTED_INIT: u8 = 3;
const ZERO: u8 = 4;
const STATUS: u8 = 5;
const WRITE: u8 = 6;
const COPIED_IMAGE: u8 = 7;
const TRUNCATE_MAP: u8 = 8;

/// The part of a heap record's main data that redo needs. With `wal_level=logical`, the old row
/// follows it.
const HEAP_MAIN_BYTES: usize = 16;
/// No record that changes a page has more main data than three pages of the largest size.
const MAX_MAIN_BYTES: usize = 3 << 15;

/// Where the bytes of a full-page image are.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ImagePlace<'a> {
    /// At this offset in the record that starts at `record`. Images make up most of a typical WAL,
    /// so they stay in their segment if that is kept.
    Segment { record: Lsn, offset: u32 },
    /// In the edit itself, in the form in which the WAL has them.
    Copied(&'a [u8]),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum PageEdit<'a> {
    /// A full-page image, in the record that ends at `end`.
    Image {
        end: Lsn,
        layout: ImageLayout,
        place: ImagePlace<'a>,
    },
    Change {
        change: BlockChange<'a>,
        initializes: bool,
    },
    /// A record of an extension initializes the page.
    UnsupportedInit,
    /// The table was truncated to this many blocks, so its visibility map loses their bits.
    TruncateMap(BlockNumber),

    /// A new, zeroed page of `pg_xact` or `pg_multixact`.
    Zero,
    /// The commit status of a transaction, on its page of `pg_xact`.
    Status {
        xid: Xid,
        status: u8,
    },
    /// Bytes to write into a page of `pg_multixact`.
    Write {
        at: u16,
        bytes: &'a [u8],
    },
}

impl<'a> PageEdit<'a> {
    /// Whether the edit overwrites the whole page, so that earlier changes do not matter.
    #[inline]
    pub fn replaces_page(&self) -> bool {
        matches!(self, Self::Image { .. } | Self::Change { initializes: true, .. } | Self::Zero)
    }

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut put = |bytes: &[u8]| out.extend_from_slice(bytes);
        match *self {
            Self::Image { end, layout, place } => {
                put(&[if matches!(place, ImagePlace::Copied(_)) { COPIED_IMAGE } else { IMAGE }]);
                put(&end.0.to_le_bytes());
                put(layout.as_bytes());
                match place {
                    ImagePlace::Segment { record, offset } => {
                        put(&record.0.to_le_bytes());
                        put(&offset.to_le_bytes());
                    }
                    ImagePlace::Copied(stored) => put(stored),
                }
            }
            Self::Change { change, initializes } => {
                let kind = if initializes { INITIALIZING_CHANGE } else { CHANGE };
                // Most edits are of this kind, so the fixed fields are appended in one step.
                let BlockChange { rmgr, info, id, blocks, main, data, .. } = change;
                let mut fixed = [0; 19];
                fixed[..5].copy_from_slice(&[kind, rmgr, info, id, blocks.len() as u8]);
                fixed[5..13].copy_from_slice(&change.lsn.0.to_le_bytes());
                fixed[13..17].copy_from_slice(&change.xid.to_le_bytes());
                fixed[17..].copy_from_slice(&(data.len() as u16).to_le_bytes());
                put(&fixed);
                if !blocks.is_empty() {
                    put(blocks);
                }
                put(data);
                put(&main[..main.len().min(MAX_MAIN_BYTES)]);
            }
            Self::UnsupportedInit => put(&[UNSUPPORTED_INIT]),
            Self::TruncateMap(blocks) => {
                put(&[TRUNCATE_MAP]);
                put(&blocks.to_le_bytes());
            }
            Self::Zero => put(&[ZERO]),
            Self::Status { xid, status } => {
                put(&[STATUS, status]);
                put(&xid.to_le_bytes());
            }
            Self::Write { at, bytes } => {
                put(&[WRITE]);
                put(&at.to_le_bytes());
                put(bytes);
            }
        }
    }

    #[inline]
    pub fn decode(block: BlockNumber, bytes: &'a [u8]) -> Result<Self> {
        const INVALID: RecordError = RecordError("the stored change is invalid");
        let mut fields = FieldReader(bytes);
        Ok(match fields.u8()? {
            kind @ (IMAGE | COPIED_IMAGE) => {
                let (end, layout) = (Lsn(fields.u64()?), fields.take(size_of::<ImageLayout>())?);
                let layout = ImageLayout::try_read_from_bytes(layout).or(Err(INVALID))?;
                let place = match kind {
                    IMAGE => {
                        ImagePlace::Segment { record: Lsn(fields.u64()?), offset: fields.u32()? }
                    }
                    _ => ImagePlace::Copied(fields.0),
                };
                Self::Image { end, layout, place }
            }
            kind @ (CHANGE | INITIALIZING_CHANGE) => {
                let [rmgr, info, id, blocks_len] = fields.array()?;
                let (lsn, xid, data_len) = (Lsn(fields.u64()?), fields.u32()?, fields.u16()?);
                let (blocks, data) =
                    (fields.take(blocks_len.into())?, fields.take(data_len.into())?);
                let change =
                    BlockChange { lsn, xid, rmgr, info, id, block, blocks, main: fields.0, data };
                Self::Change { change, initializes: kind == INITIALIZING_CHANGE }
            }
            UNSUPPORTED_INIT => Self::UnsupportedInit,
            TRUNCATE_MAP => Self::TruncateMap(fields.u32()?),
            ZERO => Self::Zero,
            STATUS => Self::Status { status: fields.u8()?, xid: fields.u32()? },
            WRITE => Self::Write { at: fields.u16()?, bytes: fields.0 },
            _ => return Err(INVALID),
        })
    }
}

/// The block numbers of one WAL record, indexed by block ID, for [`BlockChange::blocks`]. It is
/// empty if the record has only one block.
pub(crate) struct BlockNumbers {
    by_id: [[u8; 4]; MAX_BLOCK_ID as usize + 1],
    count: usize,
}

impl BlockNumbers {
    #[inline]
    pub fn of(blocks: &[BlockRef]) -> Self {
        let mut numbers = Self { by_id: [BlockNumber::MAX.to_le_bytes(); _], count: 0 };
        if blocks.len() > 1 {
            for block in blocks.iter().filter(|block| block.id <= MAX_BLOCK_ID) {
                numbers.by_id[usize::from(block.id)] = block.block.to_le_bytes();
                numbers.count = usize::from(block.id) + 1;
            }
        }
        numbers
    }
}

impl<'a> PageEdit<'a> {
    /// Returns the image with which redo overwrites the block, if there is one.
    #[inline]
    pub fn image(record: &Record<'a>, block: &BlockRef) -> Option<Self> {
        let layout = block.image.filter(|_| block.applies_image)?;
        let place = match record.is_kept {
            true => ImagePlace::Segment { record: record.start, offset: block.payload_at as u32 },
            false => ImagePlace::Copied(record.image_of(block)),
        };
        Some(Self::Image { end: record.end, layout, place })
    }
}

impl<'a> BlockChange<'a> {
    /// Returns what redo does to the block besides restoring an image, if anything.
    #[inline]
    pub fn of(
        record: &Record<'a>,
        block: &BlockRef,
        numbers: &'a BlockNumbers,
        main: &'a [u8],
    ) -> Option<Self> {
        let &Record { end, xid, rmgr, info, .. } = record;
        // The free space map gets only its full-page images. An XLOG_FPI_FOR_HINT record has no
        // image if full_page_writes is off.
        if block.fork == ForkKind::FreeSpaceMap
            || rmgr == rmgr::XLOG
            || rmgr >= rmgr::FIRST_CUSTOM
            || block.applies_image && !redo::changes_its_image(rmgr, info, block.id)
        {
            return None;
        }
        Some(Self {
            lsn: end,
            xid,
            rmgr,
            info,
            id: block.id,
            block: block.block,
            blocks: numbers.by_id[..numbers.count].as_flattened(),
            main: if rmgr == rmgr::HEAP { &main[..main.len().min(HEAP_MAIN_BYTES)] } else { main },
            data: record.data_of(block),
        })
    }
}
