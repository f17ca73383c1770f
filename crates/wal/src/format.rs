//! The differences between the WAL formats of the major versions.

use pagefile::MajorVersion;

/// The IDs of the resource managers, from `access/rmgrlist.h`.
pub(crate) mod rmgr {
    pub const XLOG: u8 = 0;
    pub const TRANSACTION: u8 = 1;
    pub const STORAGE: u8 = 2;
    pub const CLOG: u8 = 3;
    pub const DATABASE: u8 = 4;
    pub const TABLESPACE: u8 = 5;
    pub const MULTIXACT: u8 = 6;
    pub const RELATION_MAP: u8 = 7;
    pub const HEAP2: u8 = 9;
    pub const HEAP: u8 = 10;
    pub const BTREE: u8 = 11;
    pub const HASH: u8 = 12;
    pub const GIN: u8 = 13;
    pub const GIST: u8 = 14;
    pub const SEQUENCE: u8 = 15;
    pub const SPGIST: u8 = 16;
    pub const BRIN: u8 = 17;
    pub const GENERIC: u8 = 20;
    pub const LAST_BUILT_IN: u8 = 21;
    pub const FIRST_CUSTOM: u8 = 128;
}

/// The flag bits of `bimg_info`. The value is 0 for a compression method that the version does not
/// support.
#[derive(Debug)]
pub(crate) struct ImageBits {
    pub apply: u8,
    pub pglz: u8,
    pub lz4: u8,
    pub zstd: u8,
}

/// The contents of a heap2 record of type 0x10, 0x20 or 0x30. The meaning of these types depends on
/// the version.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cleanup {
    /// Lists of line pointers that become redirected, dead or unused.
    Prune,
    /// A list of dead line pointers that become unused.
    Vacuum,
    /// New header fields for each tuple that is frozen.
    FreezeTuples,
    /// Freeze plans. Each plan has new header fields for several tuples.
    FreezePlans,
    /// Any combination of the above. `flags_at` is the offset, 0 or 1, of the flags that say which
    /// parts are present.
    Combined { flags_at: usize },
    /// The record does not change a page.
    Nothing,
}

/// The action that a record of the database resource manager performs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DatabaseAction {
    CopyFiles,
    CreateEmpty,
    /// Removes the database's directory in one tablespace.
    DropOne,
    /// Removes the database's directories in a list of tablespaces.
    DropList,
}

/// The record layouts and redo rules of one major version.
#[derive(Debug)]
pub(crate) struct WalFormat {
    /// `XLOG_PAGE_MAGIC`.
    pub magic: u16,
    /// `XLP_FIRST_IS_OVERWRITE_CONTRECORD`.
    pub overwrite_flag: u16,
    pub image: ImageBits,
    /// The action of each database record type, starting with type 0x00.
    pub database_actions: &'static [DatabaseAction],
    /// The size of `xl_xact_stats_item`.
    pub stats_item_size: usize,
    /// Whether the names of the files in `pg_twophase` begin with the epoch.
    pub prepared_names_have_epoch: bool,
    /// The offsets of two fields in `xl_multixact_truncate`: the oldest multixact ID and the oldest
    /// member that are kept.
    pub multixact_cutoffs_at: [usize; 2],

    /// Whether compacting a page puts its items in line pointer order. Otherwise they keep their
    /// physical order. See `compactify_tuples`.
    pub compacts_in_pointer_order: bool,
    /// Whether pruning removes unused line pointers from the end of the array.
    pub pruning_trims_pointers: bool,
    /// The contents of the heap2 record types 0x10, 0x20 and 0x30.
    pub cleanups: [Cleanup; 3],
    /// Whether marking a page all-visible sets its LSN when hint bits are logged. Late minor
    /// releases of PostgreSQL 12 do this too, but the WAL does not tell the minor release, and no
    /// figure depends on the difference.
    pub all_visible_sets_lsn: bool,
    /// Whether inserts set `pd_prune_xid`, and marking a page all-visible clears it.
    pub inserts_set_prune_xid: bool,

    /// Whether B-trees have posting lists, which changed the split, vacuum and metapage records.
    pub btree_posting_lists: bool,
    /// Whether deleted B-tree pages hold a 64-bit transaction ID. The same release changed the
    /// delete and metapage records.
    pub btree_full_xids: bool,
    pub btree_vacuum_clears_cycle_id: bool,
    /// Whether a hash squeeze record sets the LSN of its target page even if it moves no tuple
    /// there.
    pub hash_squeeze_always_sets_lsn: bool,
    /// Whether removing tuples from a GiST leaf sets `F_TUPLES_DELETED`.
    pub gist_marks_deletions: bool,
}

/// The properties of the cluster that affect redo.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub format: &'static WalFormat,
    /// Whether checksums or `wal_log_hints` are on: `XLogHintBitIsNeeded`.
    pub logs_hints: bool,
}

const V12: WalFormat = WalFormat {
    magic: 0xD101,
    overwrite_flag: 8,
    image: ImageBits { apply: 4, pglz: 2, lz4: 0, zstd: 0 },
    database_actions: &[DatabaseAction::CopyFiles, DatabaseAction::DropOne],
    stats_item_size: 12,
    prepared_names_have_epoch: false,
    multixact_cutoffs_at: [8, 16],
    compacts_in_pointer_order: false,
    pruning_trims_pointers: false,
    cleanups: [Cleanup::Prune, Cleanup::FreezeTuples, Cleanup::Nothing],
    all_visible_sets_lsn: false,
    inserts_set_prune_xid: false,
    btree_posting_lists: false,
    btree_full_xids: false,
    btree_vacuum_clears_cycle_id: false,
    hash_squeeze_always_sets_lsn: true,
    gist_marks_deletions: true,
};

const V13: WalFormat = WalFormat {
    magic: 0xD106,
    database_actions: &[DatabaseAction::CopyFiles, DatabaseAction::DropList],
    all_visible_sets_lsn: true,
    btree_posting_lists: true,
    ..V12
};

const V14: WalFormat = WalFormat {
    magic: 0xD10D,
    compacts_in_pointer_order: true,
    cleanups: [Cleanup::Prune, Cleanup::Vacuum, Cleanup::FreezeTuples],
    btree_full_xids: true,
    ..V13
};

const V15: WalFormat = WalFormat {
    magic: 0xD110,
    image: ImageBits { apply: 2, pglz: 4, lz4: 8, zstd: 16 },
    database_actions: &[
        DatabaseAction::CopyFiles,
        DatabaseAction::CreateEmpty,
        DatabaseAction::DropList,
    ],
    pruning_trims_pointers: true,
    ..V14
};

const V16: WalFormat = WalFormat {
    magic: 0xD113,
    cleanups: [Cleanup::Prune, Cleanup::Vacuum, Cleanup::FreezePlans],
    ..V15
};

const V17: WalFormat = WalFormat {
    magic: 0xD116,
    prepared_names_have_epoch: true,
    cleanups: [Cleanup::Combined { flags_at: 1 }; 3],
    hash_squeeze_always_sets_lsn: false,
    ..V16
};

const V18: WalFormat =
    WalFormat { magic: 0xD118, stats_item_size: 16, btree_vacuum_clears_cycle_id: true, ..V17 };

const V19: WalFormat = WalFormat {
    magic: 0xD122,
    overwrite_flag: 4,
    multixact_cutoffs_at: [4, 8],
    cleanups: [Cleanup::Combined { flags_at: 0 }; 3],
    inserts_set_prune_xid: true,
    gist_marks_deletions: false,
    ..V18
};

impl WalFormat {
    /// Returns the format of `major`, or `None` if that version is not known.
    pub fn of(major: MajorVersion) -> Option<&'static Self> {
        const ROWS: &[WalFormat] = &[V12, V13, V14, V15, V16, V17, V18, V19];
        ROWS.get(major.0.checked_sub(12)? as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_supported_version_has_a_row() {
        for major in MajorVersion::OLDEST.0..=MajorVersion::NEWEST.0 {
            assert!(WalFormat::of(MajorVersion(major)).is_some(), "{major}");
        }
    }
}
