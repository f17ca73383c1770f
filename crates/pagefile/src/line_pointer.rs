//! Line pointers, as in `storage/itemid.h`.

/// The place and state of one item: `ItemIdData`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinePointer(u32);

/// What a line pointer stands for. The numbers are those of `lp_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ItemState {
    /// Nothing.
    Unused = 0,
    /// An item.
    Normal = 1,
    /// Another line pointer of the page, further along a HOT chain.
    Redirect = 2,
    /// An item that nobody can see. In a table only the pointer is left.
    Dead = 3,
}

impl LinePointer {
    #[inline]
    pub(crate) fn from_bytes(bytes: [u8; 4]) -> Self {
        Self(u32::from_le_bytes(bytes))
    }

    /// What it stands for.
    #[inline]
    pub fn state(self) -> ItemState {
        match (self.0 >> 15) & 3 {
            0 => ItemState::Unused,
            1 => ItemState::Normal,
            2 => ItemState::Redirect,
            _ => ItemState::Dead,
        }
    }

    /// Whether it is marked `LP_DEAD`.
    #[inline]
    pub fn is_dead(self) -> bool {
        self.state() == ItemState::Dead
    }

    /// The item's place in the page or, for a redirect, the number of the other line pointer.
    #[inline]
    pub fn offset(self) -> usize {
        (self.0 & 0x7FFF) as usize
    }

    /// The item's length in bytes, without padding.
    #[inline]
    pub fn size(self) -> usize {
        (self.0 >> 17) as usize
    }
}
