//! Reads `pg_multixact`. A multixact is a set of transactions that have locked the same row. At
//! most one of them has updated or deleted it.

use std::sync::Arc;

use pagefile::release::{MultixactLayout, Release};
use pagefile::{ControlFile, Files};

use super::id_range::{CopyTime, IdRange};
use super::slru::{Manifest, Missing, Slru};
use crate::{StatusError, Xid};

/// `MultiXactStatusNoKeyUpdate` and `MultiXactStatusUpdate`: the member changed the row.
const NO_KEY_UPDATE: u8 = 4;
const UPDATE: u8 = 5;
/// A larger count is treated as damage. It is more than the number of connections that a server
/// allows.
const MAX_MEMBERS: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Multixacts {
    layout: MultixactLayout,
    offsets: Slru,
    members: Slru,
    ids: IdRange,
    /// The offset at which the members of the next multixact, `ids.next`, will begin.
    next_offset: u64,
}

impl Multixacts {
    pub fn new(files: &Arc<dyn Files>, control: &ControlFile, copy_time: CopyTime) -> Self {
        let (layout, page_size) =
            (Release::nearest(control.version).multixacts, control.layout.block_size());
        let (last_offsets, _) = layout.offset_place(u32::MAX, page_size);
        let last_members = layout.member_place(layout.max_offset(), page_size).page;
        let mut members = Slru::new(files, "pg_multixact/members", page_size, last_members);
        members.name_digits = layout.member_name_digits;
        Self {
            layout,
            offsets: Slru::new(files, "pg_multixact/offsets", page_size, last_offsets),
            members,
            ids: IdRange {
                oldest: control.recovery.oldest_multi,
                next: control.next_multi,
                copy_time,
            },
            next_offset: control.next_multi_offset,
        }
    }

    pub fn set_manifest(&mut self, manifest: &Manifest) {
        self.offsets.manifest = Some(manifest.clone());
        self.members.manifest = Some(manifest.clone());
    }

    /// Returns the member that updated the row. Returns `None` if the copy has no record of the
    /// multixact and that is not a sign of damage.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        match self.find_updater(multi) {
            _ if self.ids.is_impossible(multi) => {
                Err("it is in the future: according to pg_control, it was never assigned".into())
            }
            Ok(xid) => Ok(Some(xid)),
            Err(missing) if self.ids.can_be_missing(multi, missing.gap) => Ok(None),
            Err(missing) => Err((*missing.why).into()),
        }
        .map_err(|why| StatusError::Multixact { multi, why })
    }

    fn offset(&self, multi: u32) -> Result<u64, Missing> {
        let (page, byte) = self.layout.offset_place(multi, self.offsets.page_size);
        Ok(self.layout.read_offset(&self.offsets.page(page)?[byte..]).unwrap_or(0))
    }

    /// Follows `GetMultiXactIdMembers` and `MultiXactIdGetUpdateXid`.
    fn find_updater(&self, multi: u32) -> Result<Xid, Missing> {
        // Multixact IDs and member offsets both skip 0 when they wrap around.
        let following = multi.wrapping_add(1).max(1);
        let (start, mask) = (self.offset(multi)?, self.layout.max_offset());
        let is_last = following == self.ids.next.max(1);
        let end = if is_last { self.next_offset } else { self.offset(following)? };
        let count = end.wrapping_sub(start) & mask;
        if start == 0 || count > MAX_MEMBERS {
            return Err(Missing::blank("its position in pg_multixact/offsets is not valid"));
        }
        for member in (0..count).map(|index| start.wrapping_add(index) & mask) {
            let place = self.layout.member_place(member, self.members.page_size);
            let page = self.members.page(place.page)?;
            if let NO_KEY_UPDATE | UPDATE = page[place.status] {
                return Ok(u32::from_le_bytes(page[place.xid..].as_chunks().0[0]));
            }
        }
        Err(Missing::blank("the tuple says that one of them updated it, but none did"))
    }
}
