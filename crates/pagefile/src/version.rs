//! PostgreSQL's major versions, and what differs between them.

use std::fmt;
use std::str::FromStr;

/// A major version of PostgreSQL. All of 9.x count as 9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MajorVersion(pub u32);

/// One row for each major that is supported.
pub(crate) struct Release {
    pub major: MajorVersion,
    pub control_version: u32,
    pub catalog_version: u32,
    pub control_crc_offset: usize,
}

const fn release(major: u32, control: u32, catalog: u32, crc_offset: usize) -> Release {
    Release {
        major: MajorVersion(major),
        control_version: control,
        catalog_version: catalog,
        control_crc_offset: crc_offset,
    }
}

pub(crate) const RELEASES: [Release; 7] = [
    release(12, 1201, 201_909_212, 288),
    release(13, 1300, 202_007_201, 288),
    release(14, 1300, 202_107_181, 288),
    release(15, 1300, 202_209_061, 288),
    release(16, 1300, 202_307_071, 288),
    release(17, 1700, 202_406_281, 288),
    release(18, 1800, 202_506_291, 292),
];

impl MajorVersion {
    /// The oldest major whose control file can be read.
    pub const OLDEST: Self = RELEASES[0].major;
    /// The newest major whose control file can be read.
    pub const NEWEST: Self = RELEASES[RELEASES.len() - 1].major;

    /// Whether `pgstattuple` takes the room for one more line pointer off a page's free space, as it
    /// did until 17.
    pub fn reserves_line_pointer(self) -> bool {
        self.0 < 18
    }
}

impl fmt::Display for MajorVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The text is no [`MajorVersion`].
#[derive(Debug, thiserror::Error)]
#[error("expected a PostgreSQL version, such as 16 or 16.4")]
#[non_exhaustive]
pub struct ParseVersionError;

/// Reads `16`, `16.4` or `9.6`, as people and `PG_VERSION` files write them.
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
