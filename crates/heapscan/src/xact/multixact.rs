//! `pg_multixact`: the transactions that share a row lock, of which one may have updated the row.

use std::sync::Arc;

use pagefile::{Cluster, Files};

use super::precedes;
use super::slru::{Lack, Slru};
use crate::{StatusError, Xid};

/// A group has a status byte for each of four members, and then their ids.
const GROUP_MEMBERS: usize = 4;
const GROUP_SIZE: usize = 20;
const NO_KEY_UPDATE: u8 = 4;
const UPDATE: u8 = 5;
/// More than there can be connections.
const MOST_MEMBERS: u32 = 1 << 20;

#[derive(Debug)]
pub(super) struct Multixacts {
    offsets: Slru,
    members: Slru,
    members_per_page: usize,
    /// The first id, and the first place among the members, that the last checkpoint had not used.
    next: (u32, u32),
    consistent: bool,
}

impl Multixacts {
    pub fn new(files: &Arc<dyn Files>, cluster: &Cluster) -> Self {
        let page_size = cluster.control.layout.block_size();
        Self {
            offsets: Slru::new(files, "pg_multixact/offsets", page_size),
            members: Slru::new(files, "pg_multixact/members", page_size),
            members_per_page: page_size / GROUP_SIZE * GROUP_MEMBERS,
            next: (cluster.control.next_multi, cluster.control.next_multi_offset as u32),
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

    fn find_updater(&self, multi: u32) -> Result<Xid, Lack> {
        // Both counters pass over 0 when they wrap round.
        let following = multi.wrapping_add(1).max(1);
        let start = self.offsets.word(multi)?;
        let end = if following == self.next.0.max(1) {
            self.next.1
        } else {
            self.offsets.word(following)?
        };
        let count = end.wrapping_sub(start);
        if start == 0 || count > MOST_MEMBERS {
            return Err(Lack::unwritten("its place in pg_multixact/offsets makes no sense"));
        }
        for member in (0..count).map(|index| start.wrapping_add(index)) {
            let (page, place) = self.members.page_of(member, self.members_per_page);
            let page = page?;
            let (statuses, xids) =
                page[place / GROUP_MEMBERS * GROUP_SIZE..].split_at(GROUP_MEMBERS);
            if let NO_KEY_UPDATE | UPDATE = statuses[place % GROUP_MEMBERS] {
                return Ok(u32::from_le_bytes(xids.as_chunks().0[place % GROUP_MEMBERS]));
            }
        }
        Err(Lack::unwritten("none of them has updated the row"))
    }
}
