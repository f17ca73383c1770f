//! PostgreSQL's major versions.

use std::fmt;
use std::str::FromStr;

use crate::release::RELEASES;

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
