//! How each version stores multixacts.
//!
//! `pg_multixact/offsets` is an array that is indexed by multixact ID. Each element is the position
//! of the multixact's first member in `pg_multixact/members`. The members end where those of the
//! next multixact begin.

/// The number of pages in each file of `pg_xact`, `pg_subtrans` and `pg_multixact`.
pub const SLRU_PAGES_PER_SEGMENT: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub struct MultixactLayout {
    /// The size of a `MultiXactOffset` in the files, in `pg_control` and in the WAL.
    pub offset_size: usize,
    /// The minimum number of hexadecimal digits in the file names of `pg_multixact/members`. The
    /// file names of `pg_multixact/offsets` always have four.
    pub member_name_digits: usize,
}

/// The position of one member.
#[derive(Clone, Copy, Debug)]
pub struct MemberPlace {
    /// The page number, counted over all files.
    pub page: u64,
    /// The offset in the page of the member's status byte.
    pub status: usize,
    /// The offset in the page of the member's transaction ID.
    pub xid: usize,
}

impl MultixactLayout {
    /// The maximum offset, after which offsets wrap around.
    pub fn max_offset(self) -> u64 {
        u64::MAX >> (64 - 8 * self.offset_size)
    }

    /// Reads the offset at the start of `bytes`. Returns `None` if `bytes` is too short.
    pub fn read_offset(self, bytes: &[u8]) -> Option<u64> {
        let mut offset = [0; 8];
        offset[..self.offset_size].copy_from_slice(bytes.get(..self.offset_size)?);
        Some(u64::from_le_bytes(offset))
    }

    /// Returns the page of `pg_multixact/offsets` that holds the offset of `multi`, and the byte
    /// position within that page.
    pub fn offset_place(self, multi: u32, page_size: usize) -> (u64, usize) {
        let (byte, page_size) = (u64::from(multi) * self.offset_size as u64, page_size as u64);
        (byte / page_size, (byte % page_size) as usize)
    }

    /// Returns the position of a member. Members are stored in groups of four status bytes followed
    /// by four transaction IDs.
    pub fn member_place(self, offset: u64, page_size: usize) -> MemberPlace {
        const GROUP_MEMBERS: usize = 4;
        const GROUP_SIZE: usize = 20;
        let per_page = (page_size / GROUP_SIZE * GROUP_MEMBERS) as u64;
        let member = (offset % per_page) as usize;
        let (group, index) = (member / GROUP_MEMBERS * GROUP_SIZE, member % GROUP_MEMBERS);
        let xid = group + GROUP_MEMBERS + index * size_of::<u32>();
        MemberPlace { page: offset / per_page, status: group + index, xid }
    }
}

pub(super) const V12: MultixactLayout = MultixactLayout { offset_size: 4, member_name_digits: 4 };

pub(super) const V19: MultixactLayout = MultixactLayout { offset_size: 8, member_name_digits: 15 };
