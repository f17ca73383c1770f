//! Transaction IDs, and the files that record their status: `pg_xact`, `pg_subtrans` and
//! `pg_multixact`.
//!
//! PostgreSQL calls each of these directories an SLRU, after its cache ("simple least recently
//! used"). Their pages have no headers, and the page size is the cluster's block size.

/// A transaction ID. IDs wrap around, so a larger number is not always a later transaction.
pub type Xid = u32;

/// `InvalidTransactionId`.
pub const INVALID_XID: Xid = 0;
/// `FrozenTransactionId`. Like the ID 1 of `initdb`, it counts as committed.
pub const FROZEN_XID: Xid = 2;
/// `FirstNormalTransactionId`.
pub const FIRST_NORMAL_XID: Xid = 3;

/// `TRANSACTION_STATUS_COMMITTED`. The status 0 means that no end is recorded.
pub const COMMITTED: u8 = 1;
/// `TRANSACTION_STATUS_ABORTED`.
pub const ABORTED: u8 = 2;
/// `TRANSACTION_STATUS_SUB_COMMITTED`: the subtransaction commits if its parent does.
pub const SUB_COMMITTED: u8 = 3;
const STATUSES_PER_BYTE: usize = 4;

/// The number of pages in each file of an SLRU.
pub const SLRU_PAGES_PER_SEGMENT: u64 = 32;

/// Whether ID `a` is older than ID `b`, allowing for wraparound. Follows `TransactionIdPrecedes`
/// for normal IDs, and `MultiXactIdPrecedes`.
#[inline]
pub fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Returns the page of `pg_xact` that holds the status of `xid`.
#[inline]
pub fn status_page(xid: Xid, page_size: usize) -> u32 {
    // A page size is a power of two, so a shift can replace a division.
    xid >> (page_size * STATUSES_PER_BYTE).trailing_zeros()
}

/// Returns the first transaction on a page of `pg_xact`.
pub fn first_xid_of(page: u32, page_size: usize) -> Xid {
    page.wrapping_mul((page_size * STATUSES_PER_BYTE) as u32)
}

/// Returns the byte that holds the two bits of `xid`, and the position of the lower bit.
#[inline]
fn status_place(xid: Xid, page: &[u8]) -> (usize, usize) {
    let xid = xid as usize;
    ((xid / STATUSES_PER_BYTE) & (page.len() - 1), xid % STATUSES_PER_BYTE * 2)
}

/// Reads the status of `xid` from its whole page, like `TransactionIdGetStatus`.
#[inline]
pub fn status(page: &[u8], xid: Xid) -> u8 {
    let (at, shift) = status_place(xid, page);
    page[at] >> shift & 3
}

/// Writes the status of `xid` into its whole page.
#[inline]
pub fn set_status(page: &mut [u8], xid: Xid, status: u8) {
    let (at, shift) = status_place(xid, page);
    page[at] = page[at] & !(3 << shift) | status << shift;
}

/// Returns the page of `pg_subtrans` that holds the parent of `xid`, and the byte position within
/// that page.
pub fn parent_place(xid: Xid, page_size: usize) -> (u64, usize) {
    let byte = u64::from(xid) * size_of::<Xid>() as u64;
    (byte / page_size as u64, (byte % page_size as u64) as usize)
}

/// Whether a member of a multixact with this status changed the row. Follows
/// `ISUPDATE_from_mxstatus`, but refuses the values that no server writes.
pub fn is_updater(member_status: u8) -> bool {
    matches!(member_status, 4 | 5)
}

/// The names and sizes of the files in one SLRU.
#[derive(Clone, Copy, Debug)]
pub struct SlruLayout {
    /// The path within the data directory.
    pub directory: &'static str,
    /// The size of a page in bytes.
    pub page_size: usize,
    /// The number of possible segments. Segment numbers wrap around to 0 here.
    pub segment_count: u64,
    name_digits: usize,
}

impl SlruLayout {
    fn new(directory: &'static str, page_size: usize, last_page: u64) -> Self {
        let segment_count = last_page / SLRU_PAGES_PER_SEGMENT + 1;
        Self { directory, page_size, segment_count, name_digits: 4 }
    }

    /// The files of `pg_xact`.
    pub fn statuses(page_size: usize) -> Self {
        Self::new("pg_xact", page_size, status_page(Xid::MAX, page_size).into())
    }

    /// The files of `pg_subtrans`.
    pub fn parents(page_size: usize) -> Self {
        Self::new("pg_subtrans", page_size, parent_place(Xid::MAX, page_size).0)
    }

    /// Returns the name of a segment's file. Follows `SlruFileName`.
    pub fn file_name(&self, segment: u64) -> String {
        format!("{segment:0digits$X}", digits = self.name_digits)
    }

    /// Returns the segment that has exactly this file name.
    pub fn segment_named(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(name, 16).ok().filter(|&segment| self.file_name(segment) == name)
    }
}

/// How a version stores multixacts.
///
/// `pg_multixact/offsets` is an array that is indexed by multixact ID. Each element is the position
/// of the multixact's first member in `pg_multixact/members`. The members end where those of the
/// next multixact begin.
#[derive(Clone, Copy, Debug)]
pub struct MultixactLayout {
    /// The size of a `MultiXactOffset` in the files, in `pg_control` and in the WAL.
    pub offset_size: usize,
    /// The minimum number of hexadecimal digits in the file names of `pg_multixact/members`.
    pub(crate) member_name_digits: usize,
}

/// The position of one member of a multixact.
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
    /// The files of `pg_multixact/offsets`.
    pub fn offsets(self, page_size: usize) -> SlruLayout {
        SlruLayout::new("pg_multixact/offsets", page_size, self.offset_place(u32::MAX, page_size).0)
    }

    /// The files of `pg_multixact/members`.
    pub fn members(self, page_size: usize) -> SlruLayout {
        let last_page = self.member_place(self.max_offset(), page_size).page;
        let layout = SlruLayout::new("pg_multixact/members", page_size, last_page);
        SlruLayout { name_digits: self.member_name_digits, ..layout }
    }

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
