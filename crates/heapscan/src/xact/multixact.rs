//! `pg_multixact`: the transactions that share a row lock, of which one may have updated the row.

use std::sync::Arc;

use pagefile::release::{MultixactLayout, Release};
use pagefile::{Cluster, Files};

use super::precedes;
use super::slru::{Lack, Slru};
use crate::{StatusError, Xid};

const NO_KEY_UPDATE: u8 = 4;
const UPDATE: u8 = 5;
/// More than there can be connections.
const MOST_MEMBERS: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Multixacts {
    offsets: Slru,
    members: Slru,
    layout: MultixactLayout,
    /// The first id, and the first place among the members, that the last checkpoint had not used.
    next: (u32, u64),
    consistent: bool,
}

impl Multixacts {
    pub fn new(files: &Arc<dyn Files>, cluster: &Cluster) -> Self {
        let page_size = cluster.control.layout.block_size();
        let layout = Release::nearest(cluster.control.version).multixacts;
        let mut members = Slru::new(files, "pg_multixact/members", page_size);
        members.name_digits = layout.member_name_digits;
        Self {
            offsets: Slru::new(files, "pg_multixact/offsets", page_size),
            members,
            layout,
            next: (cluster.control.next_multi, cluster.control.next_multi_offset),
            consistent: cluster.consistent,
        }
    }

    /// The member that updated the row. `None` if the multixact is too new to have been written.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        let is_new = !precedes(multi, self.next.0);
        match self.find_updater(multi) {
            _ if is_new && self.consistent => Err("it lies in the future".into()),
            Ok(xid) => Ok(Some(xid)),
            Err(lack) if is_new || (lack.may_be_unwritten && !self.consistent) => Ok(None),
            Err(lack) => Err((*lack.why).into()),
        }
        .map_err(|why| StatusError::Multixact { multi, why })
    }

    fn offset(&self, multi: u32) -> Result<u64, Lack> {
        let (page, byte) = self.layout.offset_place(multi, self.offsets.page_size);
        Ok(self.layout.read_offset(&self.offsets.page(page)?[byte..]).unwrap_or(0))
    }

    fn find_updater(&self, multi: u32) -> Result<Xid, Lack> {
        // Both counters pass over 0 when they wrap round.
        let following = multi.wrapping_add(1).max(1);
        let (start, mask) = (self.offset(multi)?, self.layout.max_offset());
        let end =
            if following == self.next.0.max(1) { self.next.1 } else { self.offset(following)? };
        let count = end.wrapping_sub(start) & mask;
        if start == 0 || count > MOST_MEMBERS {
            return Err(Lack::unwritten("its place in pg_multixact/offsets makes no sense"));
        }
        for member in (0..count).map(|index| start.wrapping_add(index) & mask) {
            let place = self.layout.member_place(member, self.members.page_size);
            let page = self.members.page(place.page)?;
            if let NO_KEY_UPDATE | UPDATE = page[place.status] {
                return Ok(u32::from_le_bytes(page[place.xid..].as_chunks().0[0]));
            }
        }
        Err(Lack::unwritten("none of them has updated the row"))
    }
}
