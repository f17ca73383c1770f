//! Positions in a table and in the WAL.

use std::fmt;

use crate::BlockNumber;

/// The position of a tuple in its table: `ItemPointerData`. It displays like a `ctid`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tid {
    /// The block.
    pub block: BlockNumber,
    /// The number of the line pointer, counted from 1.
    pub offset: u16,
}

impl Tid {
    /// The number of bits that [`to_number`](Self::to_number) uses.
    pub const BITS: u32 = 48;

    /// Returns a number that sorts as the TID does.
    #[inline]
    pub fn to_number(self) -> u64 {
        u64::from(self.block) << 16 | u64::from(self.offset)
    }

    /// Reverses [`to_number`](Self::to_number). The higher bits of `number` are ignored.
    #[inline]
    pub fn from_number(number: u64) -> Self {
        Self { block: (number >> 16) as BlockNumber, offset: number as u16 }
    }

    /// Decodes a stored TID. The high 16 bits of the block number are stored first.
    #[inline]
    pub fn from_bytes([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self { block: u32::from_le_bytes([c, d, a, b]), offset: u16::from_le_bytes([e, f]) }
    }

    /// Encodes the TID as it is stored.
    #[inline]
    pub fn to_bytes(self) -> [u8; 6] {
        let ([a, b, c, d], [e, f]) = (self.block.to_le_bytes(), self.offset.to_le_bytes());
        [c, d, a, b, e, f]
    }
}

impl fmt::Display for Tid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({},{})", self.block, self.offset)
    }
}

/// The direction of a scan. A table is scanned in TID order, and an index in key order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the first to the last.
    #[default]
    Forward,
    /// From the last to the first.
    Backward,
}

/// A position in the WAL (log sequence number). It displays as on a server, for example
/// `16/B374D848`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    /// Parses an LSN in the form in which it is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let (high, low) = text.split_once('/')?;
        Some(Self(half(high)? << 32 | half(low)?))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}
