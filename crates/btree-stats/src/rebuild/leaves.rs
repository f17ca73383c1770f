//! Summaries of B-tree leaves, which keep only what determines the size of a new index.

use std::mem;
use std::ops::Range;

use pagefile::{BlockNumber, Page};

use super::keys::{self, Truncation};
use super::runs::{self, Contents, Run, aligned_size, max_item_size};
use super::{ALIGNMENT, OptionalDeadRows};
use crate::IndexPageError;
use crate::nbtree::page::{BtreePage, Role};

/// The summary of a leaf, with what is needed to join its runs to those of its siblings.
#[derive(Clone, Debug)]
pub(super) struct Leaf {
    pub block: BlockNumber,
    pub left: Option<BlockNumber>,
    pub right: Option<BlockNumber>,
    /// The fingerprints of the leaf's first and last keys.
    pub first_key: u64,
    pub last_key: u64,
    /// Whether the last key continued on the next leaf at the time of the split. `_bt_findsplitloc`
    /// avoids splitting between equal keys. When it cannot, the high key gets a heap TID, and that
    /// is what this flag records.
    pub continues_on_next_leaf: bool,
    /// The size of the high key, if that is a better estimate of the next pivot than the next key
    /// is.
    pub next_pivot: Option<u16>,
    runs: Range<u32>,
}

/// The leaves that are waiting to be packed, in block order.
#[derive(Clone, Debug, Default)]
pub(super) struct Leaves {
    leaves: Vec<Leaf>,
    runs: Vec<Run>,
}

impl Leaves {
    /// Returns the memory that the summaries take, in bytes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.leaves[..]) + size_of_val(&self.runs[..])
    }

    /// Adds a leaf or a half-dead page. A half-dead page has no entries, but it is a link in the
    /// chain of siblings.
    pub fn push(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        node: BtreePage<'_>,
        truncation: &Truncation,
        dead: &OptionalDeadRows,
    ) -> Result<Contents, IndexPageError> {
        let start = self.runs.len();
        let mut leaf = Leaf {
            block,
            left: node.left_sibling(),
            right: node.right_sibling(),
            first_key: 0,
            last_key: 0,
            continues_on_next_leaf: false,
            next_pivot: None,
            runs: 0..0,
        };
        let contents = match node.role {
            Role::Leaf => summarise(page, node, truncation, dead, &mut leaf, &mut self.runs)
                .inspect_err(|_| self.runs.truncate(start))?,
            _ => Contents::default(),
        };
        self.leaves.push(Leaf { runs: start as u32..self.runs.len() as u32, ..leaf });
        Ok(contents)
    }

    /// Appends the leaves of later blocks.
    pub fn append(&mut self, later: Self) {
        let shift = self.runs.len() as u32;
        let shifted = |it: Leaf| Leaf { runs: it.runs.start + shift..it.runs.end + shift, ..it };
        self.leaves.extend(later.leaves.into_iter().map(shifted));
        self.runs.extend(later.runs);
    }

    /// Calls `visit` once for each leaf, and removes them all. The leaves come in key order as far
    /// as the links between them allow.
    pub fn drain(&mut self, mut visit: impl FnMut(&Leaf, &[Run])) {
        let leaves = &self.leaves;
        let find = |block: Option<_>| leaves.binary_search_by_key(&block?, |it| it.block).ok();
        let mut visited = vec![false; leaves.len()];
        let starts = (0..leaves.len()).filter(|&at| find(leaves[at].left).is_none());
        // Broken links can leave some leaves out of every chain, so afterwards every leaf is tried
        // as a start.
        for start in starts.chain(0..leaves.len()) {
            let mut next = Some(start);
            while let Some(at) = next.filter(|&at| !mem::replace(&mut visited[at], true)) {
                let leaf = &leaves[at];
                visit(leaf, &self.runs[leaf.runs.start as usize..leaf.runs.end as usize]);
                next = find(leaf.right);
            }
        }
        self.leaves.clear();
        self.runs.clear();
    }
}

fn summarise(
    page: Page<'_>,
    node: BtreePage<'_>,
    truncation: &Truncation,
    dead: &OptionalDeadRows,
    leaf: &mut Leaf,
    runs: &mut Vec<Run>,
) -> Result<Contents, IndexPageError> {
    let high_key = node.high_key()?;
    let high_key_size = high_key.map(|key| aligned_size(key.base()));
    if high_key_size.is_some_and(|size| size > max_item_size(page)) {
        return Err(IndexPageError::Tuple(1));
    }
    let (contents, ends) = runs::find(page, node, truncation, dead, high_key_size, runs)?;
    if let Some((first, last)) = ends {
        (leaf.first_key, leaf.last_key) = (keys::fingerprint(first), keys::fingerprint(last));
        leaf.continues_on_next_leaf = high_key
            .is_some_and(|key| key.heap_tid().is_some() && keys::are_equal(key.base(), last));
    }
    if !matches!(truncation, Truncation::Nothing) {
        // Fingerprints detect equal keys across leaves, but not if `INCLUDE` columns make the
        // tuples differ. In that case the high key shows whether the pivot needs a heap TID.
        let has_include = matches!(truncation, Truncation::Columns { has_include: true, .. });
        let keeps_tid = has_include && high_key.is_some_and(|key| key.heap_tid().is_some());
        let heap_tid = if keeps_tid { ALIGNMENT } else { 0 };
        leaf.next_pivot = high_key_size.map(|size| (size + heap_tid) as u16);
    }
    Ok(contents)
}
