//! An edit is what one record does to one page. The store keeps edits in the encoding defined here.

use pagefile::format::xact::Xid;
use pagefile::{BlockNumber, Lsn};

use crate::fields::{FieldReader, RecordError, Result};
use crate::image::{ImageCompression, ImageLayout};
use crate::redo::BlockChange;

const IMAGE: u8 = 0;
const CHANGE: u8 = 1;
const INITIALIZING_CHANGE: u8 = 2;
const UNSUPPORTED_INIT: u8 = 3;
const ZERO: u8 = 4;
const STATUS: u8 = 5;
const WRITE: u8 = 6;
const COPIED_IMAGE: u8 = 7;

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
    /// A record of an unsupported type initializes the page.
    UnsupportedInit,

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
                let kind =
                    if matches!(place, ImagePlace::Copied(_)) { COPIED_IMAGE } else { IMAGE };
                put(&[kind, layout.compression as u8]);
                put(&end.0.to_le_bytes());
                put(&layout.stored_len.to_le_bytes());
                put(&layout.hole_offset.to_le_bytes());
                put(&layout.hole_len.to_le_bytes());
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
                // Redo needs only the start of the main data, and never more than a page of it.
                let main = &change.main[..change.main.len().min(u16::MAX.into())];
                // Most edits are of this kind, so the fixed fields are appended in one step.
                let mut fixed = [0; 19];
                fixed[..5].copy_from_slice(&[
                    kind,
                    change.rmgr,
                    change.info,
                    change.id,
                    change.blocks.len() as u8,
                ]);
                fixed[5..13].copy_from_slice(&change.lsn.0.to_le_bytes());
                fixed[13..17].copy_from_slice(&change.xid.to_le_bytes());
                fixed[17..].copy_from_slice(&(main.len() as u16).to_le_bytes());
                put(&fixed);
                if !change.blocks.is_empty() {
                    put(change.blocks);
                }
                put(main);
                put(change.data);
            }
            Self::UnsupportedInit => put(&[UNSUPPORTED_INIT]),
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
                let compression =
                    *ImageCompression::ALL.get(usize::from(fields.u8()?)).ok_or(INVALID)?;
                let (end, stored_len) = (Lsn(fields.u64()?), fields.u16()?);
                let (hole_offset, hole_len) = (fields.u16()?, fields.u16()?);
                let layout = ImageLayout { stored_len, hole_offset, hole_len, compression };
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
                let (lsn, xid, main_len) = (Lsn(fields.u64()?), fields.u32()?, fields.u16()?);
                let (blocks, main) =
                    (fields.take(blocks_len.into())?, fields.take(main_len.into())?);
                let change =
                    BlockChange { lsn, xid, rmgr, info, id, block, blocks, main, data: fields.0 };
                Self::Change { change, initializes: kind == INITIALIZING_CHANGE }
            }
            UNSUPPORTED_INIT => Self::UnsupportedInit,
            ZERO => Self::Zero,
            STATUS => Self::Status { status: fields.u8()?, xid: fields.u32()? },
            WRITE => Self::Write { at: fields.u16()?, bytes: fields.0 },
            _ => return Err(INVALID),
        })
    }
}
