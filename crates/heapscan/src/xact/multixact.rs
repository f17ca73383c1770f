//! Reads `pg_multixact`. A multixact is a set of transactions that have locked the same row. At
//! most one of them has updated or deleted it.

use std::sync::Arc;

use pagefile::format::xact::{MultixactLayout, is_updater};
use pagefile::release::Release;
use pagefile::{ControlFile, Files};

use super::id_range::{CopyTime, IdRange};
use super::slru::{IsListed, Missing, Slru};
use crate::{StatusError, Xid};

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
        Self {
            layout,
            offsets: Slru::new(files, layout.offsets(page_size)),
            members: Slru::new(files, layout.members(page_size)),
            ids: IdRange {
                oldest: control.recovery.oldest_multi,
                next: control.next_multi,
                copy_time,
            },
            next_offset: control.next_multi_offset,
        }
    }

    pub fn set_manifest(&mut self, manifest: &IsListed) {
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
        let (page, byte) = self.layout.offset_place(multi, self.offsets.layout.page_size);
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
            let place = self.layout.member_place(member, self.members.layout.page_size);
            let page = self.members.page(place.page)?;
            if is_updater(page[place.status]) {
                return Ok(u32::from_le_bytes(page[place.xid..].as_chunks().0[0]));
            }
        }
        Err(Missing::blank("the tuple says that one of them updated it, but none did"))
    }
}
