//! `pg_multixact`: the transactions that share a row lock, of which one may have updated the row.

use std::sync::Arc;

use pagefile::release::{MultixactLayout, Release};
use pagefile::{ControlFile, Files};

use super::horizon::{Horizon, Timing};
use super::slru::{Manifest, Missing, Slru};
use crate::{StatusError, Xid};

/// The values of `MultiXactStatus` for a member that changed the row.
const NO_KEY_UPDATE: u8 = 4;
const UPDATE: u8 = 5;
/// More than there can be connections.
const MAX_MEMBERS: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Multixacts {
    layout: MultixactLayout,
    offsets: Slru,
    members: Slru,
    horizon: Horizon,
    /// Where the members of the multixact `horizon.next` begin.
    next_offset: u64,
}

impl Multixacts {
    pub fn new(files: &Arc<dyn Files>, control: &ControlFile, timing: Timing) -> Self {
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
            horizon: Horizon {
                oldest: control.recovery.oldest_multi,
                next: control.next_multi,
                timing,
            },
            next_offset: control.next_multi_offset,
        }
    }

    pub fn set_manifest(&mut self, manifest: &Manifest) {
        self.offsets.manifest = Some(manifest.clone());
        self.members.manifest = Some(manifest.clone());
    }

    /// The member that updated the row. `None` if the copy is sound but has no record of it.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        match self.find_updater(multi) {
            _ if self.horizon.is_impossible(multi) => Err("it lies in the future".into()),
            Ok(xid) => Ok(Some(xid)),
            Err(missing) if self.horizon.explains(multi, missing.gap) => Ok(None),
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
        // Both counters skip 0 when they wrap around.
        let following = multi.wrapping_add(1).max(1);
        let (start, mask) = (self.offset(multi)?, self.layout.max_offset());
        let is_last = following == self.horizon.next.max(1);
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
        Err(Missing::blank("none of them has updated the row"))
    }
}
