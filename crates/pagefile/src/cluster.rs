//! The state in which a cluster was copied: its control file and backup label.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::control::LATEST_TIME;
use crate::{BackupLabel, ClusterState, ControlError, ControlFile, Files, Lsn, PageChecks};

/// A cluster, as it was when its files were copied.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// Its control file.
    pub control: ControlFile,
    /// Whether its files are sure to be what the server would show: it was shut down and is no base
    /// backup, or its WAL has been replayed.
    pub consistent: bool,
    /// The end of the last WAL record that was replayed, if any was.
    pub replayed_to: Option<Lsn>,
    /// When the backup began, if it is one and its label gives the time in UTC or with an offset.
    /// Otherwise the last checkpoint.
    pub as_of: SystemTime,
    /// Whether it has a `backup_label`.
    pub is_backup: bool,
    /// Whether that backup is incremental, and so lacks the blocks that did not change.
    pub is_incremental: bool,
    /// Where recovery would begin.
    redo: Lsn,
    /// Where the backup ended.
    end: Option<Lsn>,
}

impl Cluster {
    /// Reads `global/pg_control` and, if there is one, `backup_label`.
    ///
    /// # Errors
    /// If the control file is unreadable, damaged, or from an unsupported version or platform.
    pub fn read(files: &dyn Files) -> Result<Self, ControlError> {
        Self::read_at(files, Path::new("global/pg_control"))
    }

    pub(crate) fn read_at(files: &dyn Files, control: &Path) -> Result<Self, ControlError> {
        let control = ControlFile::read_in(files, control)?;
        let label = BackupLabel::read(files);
        // A label that is lost with part of an archive cannot have been that of a stopped cluster.
        let is_backup =
            label.as_ref().map_or(control.state != ClusterState::ShutDown, Option::is_some);
        let label = label.ok().flatten();
        let start = label.as_ref().and_then(BackupLabel::start);
        let start_time = label.as_ref().and_then(|label| utc(label.field("START TIME")?));
        Ok(Self {
            consistent: control.state == ClusterState::ShutDown && !is_backup,
            replayed_to: None,
            as_of: start_time.unwrap_or(control.checkpoint_time),
            is_backup,
            is_incremental: label.is_some_and(|label| label.is_incremental()),
            redo: start.unwrap_or(control.redo),
            end: start.and_then(|start| backup_end(files).filter(|&end| end > start)),
            control,
        })
    }

    /// The same cluster after its WAL has been replayed to `lsn`, which left it this control file.
    /// Its state stays the one in which it was copied.
    #[doc(hidden)]
    #[must_use]
    pub fn after_replay(self, mut control: ControlFile, lsn: Lsn) -> Self {
        control.state = self.control.state;
        Self { control, consistent: true, replayed_to: Some(lsn), ..self }
    }

    /// Where replay ended, if it went on to the end of the WAL. Nothing then says that no WAL is missing.
    #[doc(hidden)]
    pub fn open_wal_end(&self) -> Option<Lsn> {
        self.replayed_to.filter(|_| !self.is_backup)
    }

    /// What its pages should pass.
    pub fn page_checks(&self) -> PageChecks {
        let checks = PageChecks::new(self.control.layout).checksums(self.control.checksums);
        match self.control.state {
            _ if self.consistent => {
                self.open_wal_end().map_or(checks, |end| checks.wal_ends_at(end))
            }
            ClusterState::ShutDownInRecovery if !self.is_backup => {
                checks.changing(self.redo, self.end)
            }
            // The first half of a torn page can be the old one, so an old LSN is no proof of damage.
            _ => checks.changing(Lsn(0), self.end),
        }
    }
}

/// The ranges of WAL come at the end of `backup_manifest`, after an entry for each file.
fn backup_end(files: &dyn Files) -> Option<Lsn> {
    let manifest = files.find(Path::new("backup_manifest")).ok()?;
    let tail = manifest.read(manifest.size().saturating_sub(4096)..manifest.size()).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    tail.split("\"End-LSN\": \"").skip(1).filter_map(|it| Lsn::parse(it.split_once('"')?.0)).max()
}

/// Reads `2026-01-31 02:00:07 UTC`. A zone such as `IST` could be one of several.
fn utc(time: &str) -> Option<SystemTime> {
    let (local, zone) = time.rsplit_once(' ')?;
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    let offset = |digits: &str| {
        let hhmm: u64 = format!("{digits:0<4}").parse::<u16>().ok()?.into();
        Some(Duration::from_secs(hhmm / 100 * 3600 + hhmm % 100 * 60))
    };
    let utc = match zone.split_at_checked(1)? {
        ("+", digits) => local - offset(digits)?,
        ("-", digits) => local + offset(digits)?,
        _ => ["UTC", "GMT"].contains(&zone).then_some(local)?,
    };
    (utc.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs() <= LATEST_TIME).then_some(utc)
}
