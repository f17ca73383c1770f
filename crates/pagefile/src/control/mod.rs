//! Reads `global/pg_control`.

mod offsets;

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fmt, io, thread};

use self::offsets::ControlLayout;
use crate::format::xact::SLRU_PAGES_PER_SEGMENT;
use crate::release::{RELEASES, Release};
use crate::{Directory, Files, Layout, Lsn, MajorVersion};

// These fields are at the same offsets in every version.
const SYSTEM_IDENTIFIER: usize = 0;
const CONTROL_VERSION: usize = 8;
const CATALOG_VERSION: usize = 12;
const STATE: usize = 16;
const CHECKPOINT_LSN: usize = 32;
const REDO: usize = 40;
const CHECKPOINT_TIMELINE: usize = 48;

/// The smallest `sizeof(ControlFileData)` among the supported versions.
const MIN_SIZE: usize = 296;
/// `FLOATFORMAT_VALUE`, which a server stores to show how it writes floating-point numbers.
const FLOAT_FORMAT: f64 = 1_234_567.0;
/// With a higher `INDEX_MAX_KEYS`, the null bitmap is larger and changes the layout of index
/// tuples.
const MAX_INDEX_KEYS: u32 = 64;

const MAX_REREADS: usize = 10;
const REREAD_DELAY: Duration = Duration::from_millis(10);

/// The end of the year 9999, in seconds since 1970.
const MAX_TIME: u64 = 253_402_300_799;

/// The contents of a cluster's control file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControlFile {
    /// The major version of the server that wrote the file.
    pub version: MajorVersion,
    /// The unique identifier that `initdb` gave the cluster.
    pub system_identifier: u64,
    /// The state of the server when it last wrote the file.
    pub state: ClusterState,
    /// The time at which the last checkpoint began.
    pub checkpoint_time: SystemTime,
    /// The sizes of blocks and segments.
    pub layout: Layout,
    /// Whether pages have checksums.
    pub checksums: bool,
    /// The LSN at which replay from the last checkpoint begins.
    pub redo: Lsn,
    /// The next transaction ID at the last checkpoint.
    pub next_xid: u32,
    /// The next multixact ID at the last checkpoint.
    pub next_multi: u32,
    /// The next multixact member offset at the last checkpoint. Up to PostgreSQL 18 it has 32 bits.
    pub next_multi_offset: u64,
    /// The size of a name in the catalogs, in bytes: `NAMEDATALEN`.
    pub name_size: u32,
    /// The fields that recovery needs.
    pub recovery: RecoveryFields,
}

/// The fields of the control file that are needed only for WAL replay and for copies of a
/// running server.
///
/// The values are not validated, apart from the file's CRC. An LSN or a timeline that is not set is
/// 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryFields {
    /// The LSN at which the record of the last checkpoint begins.
    pub checkpoint: Lsn,
    /// The timeline of the last checkpoint.
    pub timeline: u32,
    /// The LSN that replay must reach before the files are consistent.
    pub min_recovery_point: Lsn,
    /// The timeline of that LSN.
    pub min_recovery_timeline: u32,
    /// The start of the backup that a server was recovering.
    pub backup_start: Lsn,
    /// The end of that backup, if it was taken from a standby.
    pub backup_end: Lsn,
    /// The size of a WAL segment in bytes.
    pub wal_segment_size: u32,
    /// The size of a WAL page in bytes.
    pub wal_page_size: u32,
    /// The setting `wal_log_hints`.
    pub wal_log_hints: bool,
    /// The number of times that transaction IDs had wrapped around at the last checkpoint.
    pub xid_epoch: u32,
    /// The oldest transaction ID that could still be unfrozen at the last checkpoint.
    pub oldest_xid: u32,
    /// The oldest multixact that a tuple could hold at the last checkpoint.
    pub oldest_multi: u32,
}

/// The state of a server: `DBState`. It displays as in `pg_controldata`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ClusterState {
    /// The cluster was being created.
    StartingUp,
    /// The server was shut down cleanly. Only in this state are the files known to be up to date.
    ShutDown,
    /// A standby was shut down cleanly. It may not have written all its pages.
    ShutDownInRecovery,
    /// The server was writing its shutdown checkpoint.
    ShuttingDown,
    /// The server was replaying WAL after a crash.
    InCrashRecovery,
    /// The server was replaying WAL as a standby or from a WAL archive.
    InArchiveRecovery,
    /// The server is running, has crashed, or was copied while it was running.
    InProduction,
}

/// The states, in the order of their codes.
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

/// The reason why a control file cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file is too short. The value is its size.
    #[error("it has only {0} bytes")]
    Short(usize),
    /// The file is from a version outside the range from [`MajorVersion::OLDEST`] to
    /// [`MajorVersion::NEWEST`].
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
    /// The file's CRC does not match its contents.
    #[error("its CRC is wrong, so it is damaged or was written by a modified server")]
    Crc,
    /// A field has a value that is impossible or not supported.
    #[error("its {name} is {value}, which is not supported")]
    #[non_exhaustive]
    Field {
        /// A description of the field.
        name: &'static str,
        /// The field's value.
        value: u64,
    },
    /// The file was written on a platform whose files a 64-bit server would refuse. The text
    /// describes the platform.
    #[error("it was written by {0}, and only the files of ordinary 64-bit servers are supported")]
    Platform(&'static str),
}

impl ControlError {
    /// The major version of an unsupported file, if it can be determined.
    pub(crate) fn major(&self) -> Option<MajorVersion> {
        match self {
            Self::Unsupported { control_version, .. } => unsupported_major(*control_version),
            _ => None,
        }
    }
}

/// A control version begins with the number of the major version that introduced it.
fn unsupported_major(control_version: u32) -> Option<MajorVersion> {
    let major = MajorVersion(control_version / 100);
    let is_supported = (MajorVersion::OLDEST..=MajorVersion::NEWEST).contains(&major);
    ((9..100).contains(&major.0) && !is_supported).then_some(major)
}

fn writer(control_version: u32) -> String {
    let is_known = |version: u32| RELEASES.iter().any(|it| it.control_version == version);
    let is_supported_major = RELEASES.iter().any(|it| it.major.0 == control_version / 100);
    match unsupported_major(control_version) {
        Some(major) => format!("PostgreSQL {major}"),
        None if is_known(control_version.swap_bytes()) => "a big-endian machine".to_owned(),
        None if is_known(control_version) || is_supported_major => {
            "a beta or a modified PostgreSQL".to_owned()
        }
        // Postgres Pro stores its edition in the upper 16 bits.
        None if control_version >> 24 == u32::from(b'P') && is_known(control_version & 0xFFFF) => {
            "Postgres Pro".to_owned()
        }
        None => "an unknown server".to_owned(),
    }
}

/// The bytes of a control file that is long enough for its version.
#[derive(Clone, Copy)]
struct ControlBytes<'a>(&'a [u8]);

impl ControlBytes<'_> {
    fn flag(self, at: usize) -> bool {
        self.0[at] != 0
    }

    fn u32(self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|i| self.0[at + i]))
    }

    fn u64(self, at: usize) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.0[at + i]))
    }

    fn unsupported(self, name: &'static str, at: usize) -> ControlError {
        ControlError::Field { name, value: self.u32(at).into() }
    }

    /// Follows `ReadControlFile`, but accepts the build options that pgscan can adapt to or does
    /// not depend on, such as the block size.
    fn check_build(self, at: &ControlLayout) -> Result<(), ControlError> {
        let require = |name, at, is_supported: fn(u32) -> bool| {
            if is_supported(self.u32(at)) { Ok(()) } else { Err(self.unsupported(name, at)) }
        };
        require("maximum alignment", at.max_align, |it| it == 8)?;
        if self.u64(at.float_format) != FLOAT_FORMAT.to_bits() {
            return Err(ControlError::Platform("a server with another floating-point format"));
        }
        if !self.flag(at.float8_by_val) {
            return Err(ControlError::Platform(
                "a 32-bit server such as PGlite, or one built without USE_FLOAT8_BYVAL",
            ));
        }
        require("limit of columns in an index", at.index_max_keys, |it| it <= MAX_INDEX_KEYS)?;
        if let Some(at) = at.slru_pages_per_segment {
            require("number of pages in a file of pg_xact", at, |it| {
                u64::from(it) == SLRU_PAGES_PER_SEGMENT
            })?;
        }
        require("checksum version", at.data_checksum_version, |it| it <= 1)?;
        require("segment size", at.relseg_size, |it| it > 0)
    }
}

impl ControlFile {
    /// Reads and parses a control file.
    ///
    /// A running server rewrites the file in place. So if the CRC is wrong, the file is read again
    /// after 10 ms. This is repeated while the file keeps changing, at most ten times.
    ///
    /// # Errors
    /// Fails if the file is unreadable, damaged, or from an unsupported version or platform.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ControlError> {
        Self::read_in(&Directory::new(""), path.as_ref())
    }

    /// Like [`read`](Self::read), for the file at `path` within `files`.
    ///
    /// # Errors
    /// The same as for [`read`](Self::read).
    pub fn read_in(files: &dyn Files, path: &Path) -> Result<Self, ControlError> {
        Self::read_until_stable(|| files.read_small(path))
    }

    /// Follows `get_controlfile` of PostgreSQL's client programs.
    fn read_until_stable(
        mut read: impl FnMut() -> io::Result<Vec<u8>>,
    ) -> Result<Self, ControlError> {
        let mut bytes = read()?;
        for _ in 0..MAX_REREADS {
            match Self::parse(&bytes) {
                Err(ControlError::Crc) => thread::sleep(REREAD_DELAY),
                outcome => return outcome,
            }
            let before = std::mem::replace(&mut bytes, read()?);
            if before == bytes {
                break;
            }
        }
        Self::parse(&bytes)
    }

    /// Parses the bytes of a control file.
    ///
    /// # Errors
    /// Fails if the file is damaged, or from an unsupported version or platform.
    pub fn parse(bytes: &[u8]) -> Result<Self, ControlError> {
        let first =
            |size| bytes.get(..size).map(ControlBytes).ok_or(ControlError::Short(bytes.len()));
        let start = first(MIN_SIZE)?;
        let (control_version, catalog_version) =
            (start.u32(CONTROL_VERSION), start.u32(CATALOG_VERSION));
        let release = RELEASES
            .iter()
            .find(|it| {
                (it.control_version, it.catalog_version) == (control_version, catalog_version)
            })
            .ok_or(ControlError::Unsupported { control_version, catalog_version })?;
        let at = ControlLayout::of(release.major);
        let fields = first(at.crc + size_of::<u32>())?;
        if crc32c::crc32c(&bytes[..at.crc]) != fields.u32(at.crc) {
            return Err(ControlError::Crc);
        }
        fields.check_build(at)?;

        let layout = Layout::new(fields.u32(at.blcksz) as usize, fields.u32(at.relseg_size));
        let state = STATES.get(fields.u32(STATE) as usize);
        let seconds = fields.u64(at.checkpoint_time);
        if seconds > MAX_TIME {
            return Err(ControlError::Field { name: "checkpoint time", value: seconds });
        }
        Ok(Self {
            version: release.major,
            system_identifier: fields.u64(SYSTEM_IDENTIFIER),
            state: state.ok_or_else(|| fields.unsupported("state", STATE))?.0,
            checkpoint_time: SystemTime::UNIX_EPOCH + Duration::from_secs(seconds),
            layout: layout.ok_or_else(|| fields.unsupported("block size", at.blcksz))?,
            checksums: fields.u32(at.data_checksum_version) == 1,
            redo: Lsn(fields.u64(REDO)),
            next_xid: fields.u32(at.next_xid),
            next_multi: fields.u32(at.next_multi),
            next_multi_offset: fields.u64(at.next_multi_offset) & release.multixacts.max_offset(),
            name_size: fields.u32(at.name_data_len),
            recovery: RecoveryFields {
                checkpoint: Lsn(fields.u64(CHECKPOINT_LSN)),
                timeline: fields.u32(CHECKPOINT_TIMELINE),
                min_recovery_point: Lsn(fields.u64(at.min_recovery_point)),
                min_recovery_timeline: fields.u32(at.min_recovery_point_tli),
                backup_start: Lsn(fields.u64(at.backup_start_point)),
                backup_end: Lsn(fields.u64(at.backup_end_point)),
                wal_segment_size: fields.u32(at.xlog_seg_size),
                wal_page_size: fields.u32(at.xlog_blcksz),
                wal_log_hints: fields.flag(at.wal_log_hints),
                xid_epoch: (fields.u64(at.next_xid) >> 32) as u32,
                oldest_xid: fields.u32(at.oldest_xid),
                oldest_multi: fields.u32(at.oldest_multi),
            },
        })
    }

    /// Returns the bytes of a control file as they would be after recovery and a clean shutdown,
    /// with these counters. The position and time of the checkpoint are not changed.
    ///
    /// # Errors
    /// The same as for [`parse`](Self::parse).
    pub fn after_recovery(
        bytes: &[u8],
        next_xid: u32,
        next_multi: u32,
        next_multi_offset: u64,
    ) -> Result<Vec<u8>, ControlError> {
        let before = Self::parse(bytes)?;
        let at = ControlLayout::of(before.version);
        let multixacts = Release::nearest(before.version).multixacts;
        // The epoch changes if the counter has wrapped around between the two values.
        let old_xid = ControlBytes(bytes).u64(at.next_xid);
        let full_xid =
            old_xid.wrapping_add_signed((next_xid.wrapping_sub(before.next_xid) as i32).into());

        let mut bytes = bytes.to_vec();
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        put(STATE, &(ClusterState::ShutDown as u32).to_le_bytes());
        put(at.next_xid, &full_xid.to_le_bytes());
        put(at.next_multi, &next_multi.to_le_bytes());
        put(at.next_multi_offset, &next_multi_offset.to_le_bytes()[..multixacts.offset_size]);
        for lsn in [at.min_recovery_point, at.backup_start_point, at.backup_end_point] {
            put(lsn, &[0; 8]);
        }
        put(at.min_recovery_point_tli, &[0; 4]);
        put(at.backup_end_required, &[0]);
        let crc = crc32c::crc32c(&bytes[..at.crc]);
        bytes[at.crc..][..4].copy_from_slice(&crc.to_le_bytes());
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests;
