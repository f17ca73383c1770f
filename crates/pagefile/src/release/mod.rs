//! PostgreSQL's major versions, and the table of the differences between their files.

pub mod catalogs;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::column::Oid;
use crate::format::xact::MultixactLayout;

/// The OID of `pg_default`.
pub const DEFAULT_TABLESPACE: Oid = 1663;
/// The OID of `pg_global`, which holds the shared catalogs.
pub const GLOBAL_TABLESPACE: Oid = 1664;

/// A major version of PostgreSQL. All of 9.x count as 9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MajorVersion(pub u32);

impl MajorVersion {
    /// The oldest major version whose control file can be read.
    pub const OLDEST: Self = RELEASES[0].major;
    /// The newest major version whose control file can be read. Later releases of this crate raise
    /// it.
    pub const NEWEST: Self = RELEASES[RELEASES.len() - 1].major;
}

impl fmt::Display for MajorVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The error for text that is not a valid [`MajorVersion`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a PostgreSQL version, such as 16 or 16.4")]
#[non_exhaustive]
pub struct ParseVersionError;

/// Parses `16`, `16.4` or `9.6`, as users type them and as `PG_VERSION` files store them.
impl FromStr for MajorVersion {
    type Err = ParseVersionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.trim().split('.').map(str::parse::<u32>);
        match parts.next() {
            Some(Ok(major @ 9..100)) if parts.all(|part| part.is_ok()) => Ok(Self(major)),
            _ => Err(ParseVersionError),
        }
    }
}

/// One major version. The columns of its catalogs are in [`catalogs`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Release {
    /// The version that this row describes.
    pub major: MajorVersion,
    /// `PG_CONTROL_VERSION`.
    pub control_version: u32,
    /// `CATALOG_VERSION_NO`.
    pub catalog_version: u32,
    /// The layout of `pg_multixact`.
    pub multixacts: MultixactLayout,
    /// Whether `tablespace_map` doubles each backslash in a path.
    pub escapes_backslashes: bool,
    /// Whether `pgstattuple` subtracts the size of one line pointer from a page's free space.
    pub reserves_line_pointer: bool,
    /// Whether a B-tree build can deduplicate equal keys.
    pub deduplicates: bool,
    /// Whether a build also deduplicates the indexes of system catalogs.
    pub deduplicates_catalogs: bool,
    /// The size of `TwoPhaseFileHeader`.
    pub prepared_header: usize,
    /// The number of slots in `pg_filenode.map`: `MAX_MAPPINGS`.
    pub map_slots: usize,
    /// Whether a backward index scan returns the TIDs of a posting list in descending order.
    pub reverses_posting_lists: bool,
    /// Whether the rules of an ICU collation can set its strength (`make_icu_collator`).
    pub icu_rules_set_strength: bool,
    /// The maximum number of unused pages that a server adds to a table at once
    /// (`RelationAddBlocks`). That is not logged, so a backup or a standby can lack them.
    pub max_extension_blocks: u32,
    /// Whether a dump can restore `relpages`, which then says nothing about the file.
    pub restores_statistics: bool,
    /// Whether a separate process keeps the activity statistics in files, whose directories a server
    /// then needs for recovery (`pgstat_reset_all`).
    pub has_statistics_collector: bool,
    /// Whether recovery reads ahead in the WAL, unless `recovery_prefetch` is off.
    pub prefetches_in_recovery: bool,
}

const V12: Release = Release {
    major: MajorVersion(12),
    control_version: 1201,
    catalog_version: 201_909_212,
    multixacts: MultixactLayout { offset_size: 4, member_name_digits: 4 },
    escapes_backslashes: false,
    reserves_line_pointer: true,
    deduplicates: false,
    deduplicates_catalogs: false,
    prepared_header: 64,
    map_slots: 62,
    reverses_posting_lists: false,
    icu_rules_set_strength: false,
    max_extension_blocks: 512,
    restores_statistics: false,
    has_statistics_collector: true,
    prefetches_in_recovery: false,
};

const V13: Release = Release {
    major: MajorVersion(13),
    control_version: 1300,
    catalog_version: 202_007_201,
    deduplicates: true,
    ..V12
};

const V14: Release = Release {
    major: MajorVersion(14),
    catalog_version: 202_107_181,
    escapes_backslashes: true,
    ..V13
};

const V15: Release = Release {
    major: MajorVersion(15),
    catalog_version: 202_209_061,
    deduplicates_catalogs: true,
    prepared_header: 72,
    has_statistics_collector: false,
    prefetches_in_recovery: true,
    ..V14
};

const V16: Release = Release {
    major: MajorVersion(16),
    catalog_version: 202_307_071,
    map_slots: 64,
    max_extension_blocks: 64,
    ..V15
};

const V17: Release =
    Release { major: MajorVersion(17), control_version: 1700, catalog_version: 202_406_281, ..V16 };

const V18: Release = Release {
    major: MajorVersion(18),
    control_version: 1800,
    catalog_version: 202_506_291,
    reserves_line_pointer: false,
    restores_statistics: true,
    ..V17
};

const V19: Release = Release {
    major: MajorVersion(19),
    control_version: 1905,
    catalog_version: 202_610_061,
    multixacts: MultixactLayout { offset_size: 8, member_name_digits: 15 },
    reverses_posting_lists: true,
    icu_rules_set_strength: true,
    ..V18
};

/// The supported versions, oldest first and without gaps.
pub const RELEASES: &[Release] = &[V12, V13, V14, V15, V16, V17, V18, V19];

impl Release {
    /// Returns the row of `major`, or of the nearest supported version.
    #[inline]
    pub fn nearest(major: MajorVersion) -> &'static Self {
        let row = major.0.saturating_sub(MajorVersion::OLDEST.0) as usize;
        &RELEASES[row.min(RELEASES.len() - 1)]
    }

    /// The directory of a tablespace, relative to the data directory. Follows `GetDatabasePath`.
    pub fn tablespace_directory(&self, oid: Oid) -> PathBuf {
        match oid {
            DEFAULT_TABLESPACE => "base".into(),
            GLOBAL_TABLESPACE => "global".into(),
            // `pg_upgrade` leaves the directories of older versions next to this one.
            _ => format!("pg_tblspc/{oid}/{}", self.tablespace_folder()).into(),
        }
    }

    /// The name of this version's directory within a tablespace, such as `PG_18_202506291`.
    pub fn tablespace_folder(&self) -> String {
        format!("PG_{}_{}", self.major, self.catalog_version)
    }
}
