//! What the model of each access method receives and returns.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use pagefile::format::btree::BtreeOpaque;
use pagefile::{BlockNumber, IndexDescriptor, MajorVersion, PAGE_HEADER_SIZE, Tid};

/// Returns the number of bytes between the header and the special space of a B-tree or hash page.
pub(super) fn item_space(block_size: usize) -> usize {
    block_size - PAGE_HEADER_SIZE - size_of::<BtreeOpaque>()
}

/// The set of dead rows in an index's table.
pub trait DeadRows: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Whether it is certain that an entry with this TID points to no live row.
    fn contains(&self, tid: Tid) -> bool;
}

/// The dead rows, or `None` if no row is dead or the table was not read.
pub(super) type OptionalDeadRows = Option<Arc<dyn DeadRows>>;

pub(super) fn is_dead(dead: &OptionalDeadRows, tid: Tid) -> bool {
    dead.as_ref().is_some_and(|rows| rows.contains(tid))
}

/// The facts that affect a rebuild and are not stored in the index's pages.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RebuildOptions {
    pub(super) descriptor: Option<IndexDescriptor>,
    pub(super) system_catalog: bool,
    pub(super) table_rows: Option<u64>,
    pub(super) live_rows: Option<u64>,
    pub(super) equal_images: Option<bool>,
    pub(super) dead_rows: OptionalDeadRows,
    pub(super) map_cells: u32,
}

impl RebuildOptions {
    /// Creates options with no facts. The index is then assumed not to be unique and to have the
    /// default storage parameters, and the result may be approximate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the definition of the index.
    pub fn descriptor(self, descriptor: IndexDescriptor) -> Self {
        Self { descriptor: Some(descriptor), ..self }
    }

    /// Sets whether the index is on a system catalog. Such indexes are not deduplicated before
    /// PostgreSQL 15.
    pub fn system_catalog(self, system_catalog: bool) -> Self {
        Self { system_catalog, ..self }
    }

    /// Sets the number of rows that the planner expects in the table. It determines the number of
    /// buckets in a hash index.
    pub fn table_rows(self, rows: u64) -> Self {
        Self { table_rows: Some(rows), ..self }
    }

    /// Sets the number of live rows in the table. A hash index is then sized for this number, as it
    /// would be after `ANALYZE`.
    pub fn live_rows(self, rows: u64) -> Self {
        Self { live_rows: Some(rows), ..self }
    }

    /// Sets the result of `_bt_allequalimage`: whether the types and collations of a B-tree's keys
    /// allow deduplication. The `datadir` crate can read it from the catalogs.
    ///
    /// Without this, the flag in the metapage decides. An index that PostgreSQL 12 or earlier wrote
    /// never has that flag, although such indexes shrink the most when they are rebuilt.
    pub fn equal_images(self, equal_images: bool) -> Self {
        Self { equal_images: Some(equal_images), ..self }
    }

    /// Leaves the entries of these rows out of the rebuilt index.
    pub fn dead_rows(self, rows: Arc<dyn DeadRows>) -> Self {
        Self { dead_rows: Some(rows), ..self }
    }

    /// Also builds a [`BlockMap`](crate::BlockMap) of at most `cells` cells. The default is 0,
    /// which builds no map.
    pub fn map_cells(self, cells: u32) -> Self {
        Self { map_cells: cells, ..self }
    }

    pub(super) fn fillfactor(&self) -> Option<u8> {
        self.descriptor.as_ref()?.fillfactor.filter(|percent| (10..=100).contains(percent))
    }
}

/// The bloat of an index in bytes, by cause. The sum of the fields is the space that a rebuild
/// reclaims. Its division among the causes is only a rough estimate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waste {
    /// Pages that are no longer in use.
    pub deleted_pages: u64,
    /// Entries that are marked dead.
    pub dead_entries: u64,
    /// Equal keys that a build would merge into posting lists.
    pub duplicates: u64,
    /// Free space in excess of what the fillfactor reserves.
    pub sparse_leaves: u64,
}

impl Waste {
    /// Limits the causes so that their sum does not exceed `reclaimable`, and attributes the rest
    /// to sparse leaves.
    pub(super) fn limit_to(mut self, mut reclaimable: u64) -> Self {
        for part in [&mut self.deleted_pages, &mut self.dead_entries, &mut self.duplicates] {
            *part = reclaimable.min(*part);
            reclaimable -= *part;
        }
        Self { sparse_leaves: reclaimable, ..self }
    }
}

/// The basic facts about the index that a model describes.
#[derive(Clone, Copy, Debug)]
pub(super) struct IndexInfo {
    pub version: MajorVersion,
    pub block_size: usize,
    pub block_count: BlockNumber,
}

/// The result of a model.
pub(super) struct Estimate {
    pub pages: u64,
    pub entries: u64,
    pub is_exact: bool,
    pub needs_analyze: bool,
    /// The causes of bloat, before they are limited to the reclaimable size.
    pub waste: Waste,
}

/// Returns a hash that is the same in every run.
pub(super) fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
