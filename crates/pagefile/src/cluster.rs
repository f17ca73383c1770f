//! The state in which a cluster was copied, according to its control file and backup label.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::{
    ClusterState, ControlError, ControlFile, FileSpan, Files, Lsn, PageChecks, Trust, Unverified,
};

/// A cluster, as it was when its files were copied.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// The cluster's control file.
    pub control: ControlFile,
    /// Whether the files are known to match what a server would show. They are exact if the cluster
    /// was shut down cleanly and is not a base backup, or if its WAL has been replayed.
    pub trust: Trust,
    /// The end of the last WAL record that was replayed, or `None` if there was no replay.
    pub replayed_to: Option<Lsn>,
    /// The start time of the backup, if the backup label gives it in UTC or with a numeric offset.
    /// Otherwise it is the time of the last checkpoint.
    pub as_of: SystemTime,
    /// Whether the copy has a `backup_label`.
    pub is_backup: bool,
    /// Whether the copy is an incremental backup, which omits the blocks that did not change.
    pub is_incremental: bool,
    /// The LSN at which the backup ended, if it is known.
    end: Option<Lsn>,
}

impl Cluster {
    /// Reads `global/pg_control`, and `backup_label` if there is one.
    ///
    /// # Errors
    /// Fails if the control file is unreadable, damaged, or from an unsupported version or
    /// platform.
    pub fn read(files: &dyn Files) -> Result<Self, ControlError> {
        Self::read_at(files, Path::new("global/pg_control"))
    }

    pub(crate) fn read_at(files: &dyn Files, control: &Path) -> Result<Self, ControlError> {
        let control = ControlFile::read_in(files, control)?;
        let label = BackupLabel::read(files);
        // If the label cannot be read, as in a damaged archive, assume that there was one unless
        // the cluster was shut down.
        let is_backup =
            label.as_ref().map_or(control.state != ClusterState::ShutDown, Option::is_some);
        let label = label.ok().flatten();
        let start = label.as_ref().and_then(BackupLabel::start);
        let start_time = label.as_ref().and_then(|label| utc(label.field("START TIME")?));
        Ok(Self {
            trust: match control.state {
                ClusterState::ShutDown if !is_backup => Trust::Exact,
                _ => Trust::NotVerified(Unverified::NotReplayed),
            },
            replayed_to: None,
            as_of: start_time.unwrap_or(control.checkpoint_time),
            is_backup,
            is_incremental: label.is_some_and(|label| label.is_incremental()),
            end: start.and_then(|start| {
                let manifest = files.find(Path::new("backup_manifest")).ok()?;
                Some(WalRange::of_manifest(&manifest).filter(|it| it.start == start)?.end)
            }),
            control,
        })
    }

    /// Returns the cluster after WAL replay up to `lsn`, with the control file that replay
    /// produced. The state in the control file stays as it was copied.
    #[must_use]
    pub fn after_replay(self, mut control: ControlFile, lsn: Lsn) -> Self {
        control.state = self.control.state;
        Self { control, trust: Trust::Exact, replayed_to: Some(lsn), ..self }
    }

    /// Returns the end of replay if it continued to the end of the WAL. In that case, later WAL may
    /// be missing without any sign.
    pub fn open_wal_end(&self) -> Option<Lsn> {
        self.replayed_to.filter(|_| !self.is_backup)
    }

    /// Returns the checks that the cluster's pages should pass.
    pub fn page_checks(&self) -> PageChecks {
        let checks = PageChecks::new(self.control.layout).checksums(self.control.checksums);
        match self.replayed_to {
            Some(end) => checks.ends_at(Some(end), self.open_wal_end().is_some()),
            // The checkpoint is the last record that a server writes before it stops.
            None if self.trust.is_exact() => {
                checks.ends_at(Some(self.control.recovery.checkpoint), false)
            }
            None => checks.changing().ends_at(self.end, false),
        }
    }
}

/// The WAL that a base backup needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WalRange {
    /// The timeline on which the backup begins.
    pub timeline: u32,
    /// The LSN at which the backup begins.
    pub start: Lsn,
    /// The LSN at which the backup ends.
    pub end: Lsn,
}

impl WalRange {
    /// Reads the range from the last lines of a `backup_manifest`, which have a part of it for each
    /// timeline. The rest of the manifest is not checked.
    pub fn of_manifest(manifest: &FileSpan) -> Option<Self> {
        let tail = manifest.read(manifest.size().saturating_sub(4096)..manifest.size()).ok()?;
        let parse = |line: &str| {
            let field = |name| line.split_once(name)?.1.split(['"', ',']).next();
            Some(Self {
                timeline: field("\"Timeline\": ")?.parse().ok()?,
                start: Lsn::parse(field("\"Start-LSN\": \"")?)?,
                end: Lsn::parse(field("\"End-LSN\": \"")?)?,
            })
        };
        String::from_utf8_lossy(&tail).lines().filter_map(parse).reduce(|a, b| Self {
            timeline: a.timeline.min(b.timeline),
            start: a.start.min(b.start),
            end: a.end.max(b.end),
        })
    }
}

/// Parses a time such as `2026-01-31 02:00:07 UTC`. Other zone names are refused, because names
/// such as `IST` are ambiguous.
fn utc(time: &str) -> Option<SystemTime> {
    let (local, zone) = time.rsplit_once(' ')?;
    let offset = if matches!(zone, "UTC" | "GMT") { "Z" } else { zone };
    let seconds = format!("{local}{offset}").parse::<jiff::Timestamp>().ok()?.as_second();
    Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().ok()?))
}

/// The text of `backup_label`, as `build_backup_content` writes it.
#[derive(Clone, Debug)]
pub struct BackupLabel(String);

impl BackupLabel {
    /// The label's path within the data directory.
    pub const PATH: &str = "backup_label";

    /// A label with this text.
    pub fn new(text: &[u8]) -> Self {
        Self(String::from_utf8_lossy(text).into_owned())
    }

    /// Reads the label. Returns `None` if there is none.
    ///
    /// # Errors
    /// Fails if the label cannot be read, or if a manifest shows that it is missing.
    pub fn read(files: &dyn Files) -> io::Result<Option<Self>> {
        match files.read_small(Path::new(Self::PATH)) {
            Ok(bytes) => Ok(Some(Self::new(&bytes))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The value of a line such as `START TIME: 2026-01-31 02:00:07 UTC`.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The LSN at which the backup's WAL begins.
    pub fn start(&self) -> Option<Lsn> {
        Lsn::parse(self.field("START WAL LOCATION")?.split(' ').next()?)
    }

    /// The timeline on which the backup begins.
    pub fn timeline(&self) -> Option<u32> {
        self.field("START TIMELINE")?.parse().ok()
    }

    /// Whether the backup holds only the blocks that changed since an earlier backup.
    pub fn is_incremental(&self) -> bool {
        self.field("INCREMENTAL FROM LSN").is_some()
    }

    /// For an incremental backup, the start LSN and the timeline of the earlier backup.
    pub fn prior(&self) -> Option<(Lsn, Option<u32>)> {
        let timeline = self.field("INCREMENTAL FROM TLI").and_then(|text| text.parse().ok());
        Some((Lsn::parse(self.field("INCREMENTAL FROM LSN")?)?, timeline))
    }
}
