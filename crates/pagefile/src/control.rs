//! `global/pg_control`. The offsets are those of `ControlFileData` in `catalog/pg_control.h`.

use std::fmt;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::release::RELEASES;
use crate::{Directory, Files, Layout, Lsn, MajorVersion};

const SYSTEM_IDENTIFIER: usize = 0;
const CONTROL_VERSION: usize = 8;
const CATALOG_VERSION: usize = 12;
const STATE: usize = 16;
const REDO: usize = 40;
const NEXT_XID: usize = 64;
const NEXT_MULTI: usize = 76;
const NEXT_MULTI_OFFSET: usize = 80;
const CHECKPOINT_TIME: usize = 104;
const MAX_ALIGN: usize = 204;
const BLOCK_SIZE: usize = 216;
const SEGMENT_BLOCKS: usize = 220;
const NAME_SIZE: usize = 232;
const CHECKSUM_VERSION: usize = 252;
const STRUCT_SIZE: usize = 296;

/// The end of the year 9999.
pub(crate) const LATEST_TIME: u64 = 253_402_300_799;

/// What a cluster's control file says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControlFile {
    /// The major version that wrote it.
    pub version: MajorVersion,
    /// The number that `initdb` gave the cluster.
    pub system_identifier: u64,
    /// What the server was doing.
    pub state: ClusterState,
    /// When the last checkpoint began.
    pub checkpoint_time: SystemTime,
    /// The sizes of blocks and segments.
    pub layout: Layout,
    /// Whether pages carry checksums.
    pub checksums: bool,
    /// Where replay from the last checkpoint begins.
    pub redo: Lsn,
    /// The first transaction id that was unused at that checkpoint.
    pub next_xid: u32,
    /// The first multixact id that was unused then.
    pub next_multi: u32,
    /// The first unused place among the multixacts' members. Up to PostgreSQL 18 it has 32 bits.
    pub next_multi_offset: u64,
    /// The bytes of a name in the catalogs: `NAMEDATALEN`.
    pub name_size: u32,
}

/// What a server was doing. It displays as in `pg_controldata`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ClusterState {
    /// Being created.
    StartingUp,
    /// Stopped cleanly: the only state in which the files are sure to be up to date.
    ShutDown,
    /// A standby that was stopped cleanly. It may not have written all its pages.
    ShutDownInRecovery,
    /// Writing its last checkpoint.
    ShuttingDown,
    /// Replaying WAL after a crash.
    InCrashRecovery,
    /// Replaying WAL as a standby or from an archive.
    InArchiveRecovery,
    /// Running, crashed, or copied while running.
    InProduction,
}

/// In the order of their codes.
const STATES: [(ClusterState, &str); 7] = [
    (ClusterState::StartingUp, "starting up"),
    (ClusterState::ShutDown, "shut down"),
    (ClusterState::ShutDownInRecovery, "shut down in recovery"),
    (ClusterState::ShuttingDown, "shutting down"),
    (ClusterState::InCrashRecovery, "in crash recovery"),
    (ClusterState::InArchiveRecovery, "in archive recovery"),
    (ClusterState::InProduction, "in production"),
];

impl fmt::Display for ClusterState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(STATES[*self as usize].1)
    }
}

/// Why a control file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// It could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is too short.
    #[error("it has only {0} bytes")]
    Short(usize),
    /// It is from a version outside [`MajorVersion::OLDEST`] to [`MajorVersion::NEWEST`].
    #[error(
        "it is from {} (control version {control_version}, catalog version {catalog_version}), and \
         only those of PostgreSQL {} to {} are supported",
        writer(*.control_version), MajorVersion::OLDEST, MajorVersion::NEWEST
    )]
    #[non_exhaustive]
    Unsupported {
        /// `pg_control_version`.
        control_version: u32,
        /// `catalog_version_no`.
        catalog_version: u32,
    },
    /// Its CRC does not match.
    #[error("its CRC is wrong, so it is damaged or was written by a modified server")]
    Crc,
    /// A field has a value that is impossible or not supported.
    #[error("its {name} is {value}, which is not supported")]
    #[non_exhaustive]
    Field {
        /// The field, in words.
        name: &'static str,
        /// Its value.
        value: u64,
    },
}

impl ControlError {
    /// The major version of an unsupported file, if that can be told.
    pub(crate) fn major(&self) -> Option<MajorVersion> {
        match self {
            Self::Unsupported { control_version, .. } => unsupported_major(*control_version),
            _ => None,
        }
    }
}

/// A control version begins with the major that introduced it.
fn unsupported_major(control_version: u32) -> Option<MajorVersion> {
    let major = MajorVersion(control_version / 100);
    let is_supported = (MajorVersion::OLDEST..=MajorVersion::NEWEST).contains(&major);
    ((9..100).contains(&major.0) && !is_supported).then_some(major)
}

fn writer(control_version: u32) -> String {
    let is_known = |version: u32| RELEASES.iter().any(|it| it.control_version == version);
    match unsupported_major(control_version) {
        Some(major) => format!("PostgreSQL {major}"),
        None if is_known(control_version.swap_bytes()) => "a big-endian machine".to_owned(),
        None if is_known(control_version) => "a beta or a modified PostgreSQL".to_owned(),
        // Postgres Pro keeps its edition in the upper half.
        None if control_version >> 24 == u32::from(b'P') && is_known(control_version & 0xFFFF) => {
            "Postgres Pro".to_owned()
        }
        None => "an unknown server".to_owned(),
    }
}

impl ControlFile {
    /// Reads and parses a control file.
    ///
    /// # Errors
    /// If it is unreadable, damaged, or from an unsupported version or platform.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ControlError> {
        Self::parse(&Directory::new("").read_small(path.as_ref())?)
    }

    /// Parses a control file's bytes.
    ///
    /// # Errors
    /// If it is damaged, or from an unsupported version or platform.
    pub fn parse(bytes: &[u8]) -> Result<Self, ControlError> {
        let bytes = bytes.first_chunk::<STRUCT_SIZE>().ok_or(ControlError::Short(bytes.len()))?;
        let u32_at = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let u64_at = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));

        let (control_version, catalog_version) = (u32_at(CONTROL_VERSION), u32_at(CATALOG_VERSION));
        let release = RELEASES
            .iter()
            .find(|it| {
                (it.control_version, it.catalog_version) == (control_version, catalog_version)
            })
            .ok_or(ControlError::Unsupported { control_version, catalog_version })?;
        if crc32c::crc32c(&bytes[..release.control_crc]) != u32_at(release.control_crc) {
            return Err(ControlError::Crc);
        }

        let field = |name, at| ControlError::Field { name, value: u32_at(at).into() };
        if u32_at(MAX_ALIGN) != 8 {
            return Err(field("maximum alignment", MAX_ALIGN));
        }
        if u32_at(CHECKSUM_VERSION) > 1 {
            return Err(field("checksum version", CHECKSUM_VERSION));
        }
        if u32_at(SEGMENT_BLOCKS) == 0 {
            return Err(field("segment size", SEGMENT_BLOCKS));
        }
        let layout = Layout::new(u32_at(BLOCK_SIZE) as usize, u32_at(SEGMENT_BLOCKS));
        let seconds = u64_at(CHECKPOINT_TIME);
        if seconds > LATEST_TIME {
            return Err(ControlError::Field { name: "checkpoint time", value: seconds });
        }
        Ok(Self {
            version: release.major,
            system_identifier: u64_at(SYSTEM_IDENTIFIER),
            state: STATES.get(u32_at(STATE) as usize).ok_or_else(|| field("state", STATE))?.0,
            checkpoint_time: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
            layout: layout.ok_or_else(|| field("block size", BLOCK_SIZE))?,
            checksums: u32_at(CHECKSUM_VERSION) == 1,
            redo: Lsn(u64_at(REDO)),
            next_xid: u32_at(NEXT_XID),
            next_multi: u32_at(NEXT_MULTI),
            next_multi_offset: u32_at(NEXT_MULTI_OFFSET).into(),
            name_size: u32_at(NAME_SIZE),
        })
    }
}
