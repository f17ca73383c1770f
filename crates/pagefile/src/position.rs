//! Positions in a table and in the WAL.

use std::fmt;

use crate::BlockNumber;

/// A tuple's place in its table: `ItemPointerData`. It displays as a `ctid` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tid {
    /// The block.
    pub block: BlockNumber,
    /// The number of the line pointer, counted from 1.
    pub offset: u16,
}

impl Tid {
    /// From its stored form, in which the block's high half comes first.
    #[inline]
    pub fn from_bytes([a, b, c, d, e, f]: [u8; 6]) -> Self {
        Self { block: u32::from_le_bytes([c, d, a, b]), offset: u16::from_le_bytes([e, f]) }
    }
}

impl fmt::Display for Tid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({},{})", self.block, self.offset)
    }
}

/// Which way a scan goes: through a table in the order of its TIDs, or through an index in its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the first to the last.
    #[default]
    Forward,
    /// From the last to the first.
    Backward,
}

/// A position in the WAL. It displays as the server's do: `16/B374D848`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    #[doc(hidden)]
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
