//! The table of differences between the supported major versions. It has one row for each version.

#![allow(missing_docs, reason = "for the other crates of pgscan only")]

pub mod catalogs;
mod control;
mod multixact;

pub use self::control::{ControlLayout, RecoveryFields};
pub use self::multixact::{MemberPlace, MultixactLayout, SLRU_PAGES_PER_SEGMENT};
use crate::MajorVersion;

/// One major version. The columns of its catalogs are in [`catalogs`].
#[derive(Debug)]
pub struct Release {
    pub major: MajorVersion,
    pub control_version: u32,
    pub catalog_version: u32,
    pub control: ControlLayout,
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
}

const V12: Release = Release {
    major: MajorVersion(12),
    control_version: 1201,
    catalog_version: 201_909_212,
    control: control::V12,
    multixacts: multixact::V12,
    escapes_backslashes: false,
    reserves_line_pointer: true,
    deduplicates: false,
    deduplicates_catalogs: false,
    prepared_header: 64,
    map_slots: 62,
    reverses_posting_lists: false,
};

const V13: Release = Release {
    major: MajorVersion(13),
    control_version: 1300,
    catalog_version: 202_007_201,
    control: control::V13,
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
    ..V14
};

const V16: Release =
    Release { major: MajorVersion(16), catalog_version: 202_307_071, map_slots: 64, ..V15 };

const V17: Release =
    Release { major: MajorVersion(17), control_version: 1700, catalog_version: 202_406_281, ..V16 };

const V18: Release = Release {
    major: MajorVersion(18),
    control_version: 1800,
    catalog_version: 202_506_291,
    control: control::V18,
    reserves_line_pointer: false,
    ..V17
};

const V19: Release = Release {
    major: MajorVersion(19),
    control_version: 1905,
    catalog_version: 202_610_061,
    control: control::V19,
    multixacts: multixact::V19,
    reverses_posting_lists: true,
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

    /// The name of this version's directory within a tablespace, such as `PG_18_202506291`.
    pub fn tablespace_folder(&self) -> String {
        format!("PG_{}_{}", self.major, self.catalog_version)
    }
}
