//! Decodes the parts of a record: its header, its block references and their full-page images. The
//! layouts are in `access/xlogrecord.h`.

use std::mem::offset_of;

use pagefile::format::pglz;
use pagefile::{BlockNumber, ForkKind, Lsn, Oid};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::fields::{FieldAccess, FieldReader, RecordError, Result, TOO_SHORT, ensure, u32s};
use crate::format::WalFormat;

/// The header of a record.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct XLogRecord {
    xl_tot_len: U32,
    xl_xid: U32,
    pub xl_prev: U64,
    xl_info: u8,
    xl_rmid: u8,
    padding: [u8; 2],
    pub xl_crc: U32,
}

pub(crate) const HEADER_SIZE: usize = size_of::<XLogRecord>();

pub(crate) const UNKNOWN_TYPE: RecordError = RecordError("a record has an unknown type");
pub(crate) const UNKNOWN_CHANGE: RecordError = RecordError("its type or block ID is unknown");

pub(crate) const MAX_BLOCK_ID: u8 = 32;
/// The ID of a block that a record changes without naming it.
pub(crate) const IMPLIED_BLOCK_ID: u8 = MAX_BLOCK_ID + 1;
const ID_TOP_LEVEL_XID: u8 = 252;
const ID_ORIGIN: u8 = 253;
const ID_LONG_DATA: u8 = 254;
const ID_SHORT_DATA: u8 = 255;

const FORK_MASK: u8 = 0x0F;
const HAS_IMAGE: u8 = 0x10;
const HAS_DATA: u8 = 0x20;
const WILL_INIT: u8 = 0x40;
const SAME_RELATION: u8 = 0x80;
const IMAGE_HAS_HOLE: u8 = 0x01;

/// The directory of one database in one tablespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DatabaseDir {
    pub tablespace: Oid,
    pub database: Oid,
}

/// Identifies the files of a relation: `RelFileLocator`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Locator {
    pub dir: DatabaseDir,
    pub filenode: Oid,
}

impl Locator {
    pub const SIZE: usize = 12;

    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let dir = DatabaseDir { tablespace: bytes.u32_at(0)?, database: bytes.u32_at(4)? };
        Ok(Self { dir, filenode: bytes.u32_at(8)? })
    }
}

/// A record whose CRC has been verified.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record<'a> {
    pub start: Lsn,
    /// The aligned end of the record. A page that the record changes gets this LSN.
    pub end: Lsn,
    pub xid: u32,
    pub rmgr: u8,
    /// The upper four bits of `xl_info`, whose meaning depends on the resource manager.
    pub info: u8,
    /// The whole record, header included.
    pub bytes: &'a [u8],
    /// Whether the record's segments are kept, so that its images can be read from them later.
    pub is_kept: bool,
}

/// A record's reference to a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockRef {
    pub id: u8,
    pub locator: Locator,
    pub fork: ForkKind,
    pub block: BlockNumber,
    pub will_init: bool,
    pub image: Option<ImageLayout>,
    /// Whether redo restores the image. Otherwise the image was logged only for
    /// `wal_consistency_checking`.
    pub applies_image: bool,
    /// The offset of the image in the record. The block's data follows the image.
    pub payload_at: usize,
    data_len: u16,
}

impl BlockRef {
    /// Returns a reference to a block that a record changes without naming it.
    pub fn implied(locator: Locator, fork: ForkKind, block: BlockNumber) -> Self {
        let (id, will_init, image, applies_image) = (IMPLIED_BLOCK_ID, false, None, false);
        Self {
            id,
            locator,
            fork,
            block,
            will_init,
            image,
            applies_image,
            payload_at: 0,
            data_len: 0,
        }
    }

    #[inline]
    fn image_len(&self) -> usize {
        self.image.map_or(0, |image| image.stored_len.into())
    }
}

impl<'a> Record<'a> {
    /// Reads the header of the record in `bytes`, and checks nothing but its size.
    #[inline]
    pub fn parse(bytes: &'a [u8], start: Lsn, end: Lsn) -> Result<(Self, &'a XLogRecord)> {
        let (header, _) = XLogRecord::ref_from_prefix(bytes).or(Err(TOO_SHORT))?;
        let (xid, rmgr, info) = (header.xl_xid.get(), header.xl_rmid, header.xl_info & 0xF0);
        Ok((Self { start, end, xid, rmgr, info, bytes, is_kept: false }, header))
    }

    /// The start of the record before this one.
    pub fn previous(&self) -> Lsn {
        Lsn(self.bytes.u64_at(offset_of!(XLogRecord, xl_prev)).unwrap_or_default())
    }

    /// Fills `blocks` with the block references, and returns the main data. Follows
    /// `DecodeXLogRecord`.
    #[inline]
    pub fn decode(&self, format: &WalFormat, blocks: &mut Vec<BlockRef>) -> Result<&'a [u8]> {
        blocks.clear();
        let mut headers = FieldReader(self.bytes.bytes_from(HEADER_SIZE)?);
        let (mut payload_len, mut main_len) = (0, 0);
        while headers.0.len() > payload_len {
            match headers.u8()? {
                // The main data's header is always the last.
                ID_SHORT_DATA => {
                    main_len = headers.u8()?.into();
                    break;
                }
                ID_LONG_DATA => {
                    main_len = headers.u32()? as usize;
                    break;
                }
                ID_ORIGIN => _ = headers.u16()?,
                ID_TOP_LEVEL_XID => _ = headers.u32()?,
                id @ ..=MAX_BLOCK_ID => {
                    let block = block_header(id, &mut headers, blocks.last(), payload_len, format)?;
                    payload_len += block.image_len() + usize::from(block.data_len);
                    blocks.push(block);
                }
                _ => return Err(RecordError("the record has an invalid block ID")),
            }
        }
        let adds_up = headers.0.len().checked_sub(payload_len) == Some(main_len);
        ensure(adds_up, "the lengths of the record's parts do not add up")?;
        for block in blocks {
            block.payload_at += self.bytes.len() - headers.0.len();
        }
        Ok(&headers.0[payload_len..])
    }

    /// The stored image of one of this record's blocks.
    pub fn image_of(&self, block: &BlockRef) -> &'a [u8] {
        &self.bytes[block.payload_at..][..block.image_len()]
    }

    /// The data of one of this record's blocks.
    #[inline]
    pub fn data_of(&self, block: &BlockRef) -> &'a [u8] {
        &self.bytes[block.payload_at + block.image_len()..][..block.data_len.into()]
    }
}

#[inline]
fn block_header(
    id: u8,
    headers: &mut FieldReader<'_>,
    previous: Option<&BlockRef>,
    payload_at: usize,
    format: &WalFormat,
) -> Result<BlockRef> {
    ensure(previous.is_none_or(|it| it.id < id), "the record's block IDs are out of order")?;
    let (flags, data_len) = (headers.u8()?, headers.u16()?);
    ensure((flags & HAS_DATA != 0) == (data_len > 0), "a block's flags contradict its length")?;
    let fork = ForkKind::ALL.get(usize::from(flags & FORK_MASK));
    let fork = *fork.ok_or(RecordError("the record refers to an unknown fork"))?;
    let (mut image, mut applies_image) = (None, false);
    if flags & HAS_IMAGE != 0 {
        let (stored_len, hole_offset, info) = (headers.u16()?, headers.u16()?, headers.u8()?);
        let bits = &format.image;
        let compression = match info {
            _ if info & bits.pglz != 0 => ImageCompression::Pglz,
            _ if info & bits.lz4 != 0 => ImageCompression::Lz4,
            _ if info & bits.zstd != 0 => ImageCompression::Zstd,
            _ => ImageCompression::None,
        };
        let has_hole_len = compression != ImageCompression::None && info & IMAGE_HAS_HOLE != 0;
        let hole_len = if has_hole_len { headers.u16()? } else { 0 };
        image = Some(ImageLayout { stored_len, hole_offset, hole_len, compression });
        applies_image = info & bits.apply != 0;
    }
    let locator = match flags & SAME_RELATION {
        0 => Locator::parse(headers.take(Locator::SIZE)?)?,
        _ => previous.ok_or(RecordError("the record's first block has no relation"))?.locator,
    };
    let block = headers.u32()?;
    ensure(block != BlockNumber::MAX, "the record has an invalid block number")?;
    let will_init = flags & WILL_INIT != 0;
    Ok(BlockRef { id, locator, fork, block, will_init, image, applies_image, payload_at, data_len })
}

/// The part of a record that concerns one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockChange<'a> {
    /// The end of the record.
    pub lsn: Lsn,
    pub xid: u32,
    pub rmgr: u8,
    pub info: u8,
    /// The block's ID within the record. It tells the block's role, such as the left page of a
    /// split.
    pub id: u8,
    pub block: BlockNumber,
    /// The numbers of the record's blocks as 32-bit values, indexed by block ID. It is empty if the
    /// record has only one block.
    pub blocks: &'a [u8],
    pub main: &'a [u8],
    pub data: &'a [u8],
}

impl BlockChange<'_> {
    /// Returns the number of the block with this ID, if the record has such a block.
    pub fn other_block(&self, id: usize) -> Option<BlockNumber> {
        u32s(self.blocks).nth(id).filter(|&block| block != BlockNumber::MAX)
    }

    pub fn required_block(&self, id: usize) -> Result<BlockNumber> {
        self.other_block(id).ok_or(RecordError("one of its block references is missing"))
    }
}

/// The values of `wal_compression`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum ImageCompression {
    None,
    Pglz,
    Lz4,
    Zstd,
}

impl ImageCompression {
    /// Returns the Cargo feature that this method needs, if that feature is off.
    pub fn missing_feature(self) -> Option<&'static str> {
        match self {
            Self::Lz4 if !cfg!(feature = "lz4") => Some("lz4"),
            Self::Zstd if !cfg!(feature = "zstd") => Some("zstd"),
            _ => None,
        }
    }
}

/// Describes how an image is stored in its record. An image may be compressed, and may omit the
/// *hole*, which is the unused space in the middle of the page.
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(crate) struct ImageLayout {
    pub stored_len: u16,
    pub hole_offset: u16,
    /// Only a compressed image stores the length of the hole. For an uncompressed image, the length
    /// is the page size minus `stored_len`.
    pub hole_len: u16,
    pub compression: ImageCompression,
}

impl ImageLayout {
    /// Overwrites `page` with the image. Follows `RestoreBlockImage`.
    pub fn restore(&self, stored: &[u8], page: &mut [u8]) -> Result<()> {
        let len = match self.compression {
            ImageCompression::None => stored.len(),
            _ => page.len().saturating_sub(self.hole_len.into()),
        };
        let hole_start = usize::from(self.hole_offset);
        ensure(hole_start <= len && len <= page.len(), "its page image has an impossible size")?;
        let hole_end = hole_start + page.len() - len;
        if self.compression == ImageCompression::None {
            page[..hole_start].copy_from_slice(&stored[..hole_start]);
            page[hole_end..].copy_from_slice(&stored[hole_start..]);
        } else {
            let written = decompress(self.compression, stored, &mut page[..len]);
            ensure(written == Some(len), "its page image cannot be decompressed")?;
            page.copy_within(hole_start..len, hole_end);
        }
        page[hole_start..hole_end].fill(0);
        Ok(())
    }
}

/// Returns the number of bytes written.
fn decompress(method: ImageCompression, stored: &[u8], out: &mut [u8]) -> Option<usize> {
    match method {
        ImageCompression::Pglz => pglz::decompress(stored, out),
        #[cfg(feature = "lz4")]
        ImageCompression::Lz4 => lz4_flex::block::decompress_into(stored, out).ok(),
        #[cfg(feature = "zstd")]
        ImageCompression::Zstd => zstd::bulk::decompress_to_buffer(stored, out).ok(),
        _ => None,
    }
}
