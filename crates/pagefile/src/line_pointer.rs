//! Line pointers, as in `storage/itemid.h`.

/// The position, size and state of one item on a page: `ItemIdData`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinePointer(u32);

/// The state of a line pointer. The numbers are the values of `lp_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ItemState {
    /// The line pointer is not in use.
    Unused = 0,
    /// The line pointer points to an item.
    Normal = 1,
    /// The line pointer points to another line pointer on the page, later in a HOT chain.
    Redirect = 2,
    /// The item is dead to all transactions. In a table, only the line pointer remains.
    Dead = 3,
}

impl LinePointer {
    #[inline]
    pub(crate) fn from_bytes(bytes: [u8; 4]) -> Self {
        Self(u32::from_le_bytes(bytes))
    }

    /// The line pointer's state.
    #[inline]
    pub fn state(self) -> ItemState {
        match (self.0 >> 15) & 3 {
            0 => ItemState::Unused,
            1 => ItemState::Normal,
            2 => ItemState::Redirect,
            _ => ItemState::Dead,
        }
    }

    /// Whether the line pointer is marked `LP_DEAD`.
    #[inline]
    pub fn is_dead(self) -> bool {
        self.state() == ItemState::Dead
    }

    /// The item's offset in the page. For a redirect, it is the number of the target line pointer.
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
