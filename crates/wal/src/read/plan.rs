//! Decides where replay starts, which timelines it follows, and when the copy is consistent.
//!
//! Follows `InitWalRecovery` and `CheckRecoveryConsistency`.

use std::io;
use std::path::{Path, PathBuf};

use pagefile::{BackupLabel, Cluster, ClusterState, ControlFile, Files, Lsn};

use super::segments::{Geometry, WalSource};
use super::timelines::{HistoryError, MAX_LSN, SegmentFile, Timelines, history_name, parse_lsn};
use crate::error::{ReplayError, WalProblem};
use crate::format::{Rules, WalFormat};

pub(crate) const CONTROL_FILE: &str = "global/pg_control";

/// Describes how to recover one copy.
#[derive(Debug)]
pub(crate) struct RecoveryPlan {
    pub rules: Rules,
    pub geometry: Geometry,
    /// The size of a relation's pages.
    pub block_size: usize,
    pub system_identifier: u64,
    pub start: Lsn,
    pub timelines: Timelines,
    /// The copy is not consistent until replay has reached this LSN.
    pub min_end: Lsn,
    /// If this is set, the copy is also not consistent until replay has seen the end record of the
    /// backup that started at this LSN.
    pub backup_start: Option<Lsn>,
    /// A backup is replayed only until it is consistent. Any other copy is replayed to the end of
    /// its WAL.
    pub stops_when_consistent: bool,
    /// For a backup, the path of its label and the checkpoint record that the label refers to.
    pub label: Option<(PathBuf, Lsn)>,
    /// The path of the label, if there is none although the copy may be a base backup.
    pub absent_label: Option<PathBuf>,
}

impl RecoveryPlan {
    pub fn new(
        files: &dyn Files,
        cluster: &Cluster,
        wal: &dyn WalSource,
    ) -> Result<Self, ReplayError> {
        let mut plan =
            Self::of_control(&cluster.control, || files.full_path(Path::new(CONTROL_FILE)))?;
        let recovery = &cluster.control.recovery;
        let mut last_timeline = recovery.timeline.max(recovery.min_recovery_timeline);
        let path = files.full_path(Path::new(BackupLabel::PATH));
        let label = BackupLabel::read(files).map_err(|it| ReplayError::read(path.display(), it))?;
        if let Some(label) = label {
            plan.follow_label(path.clone(), &label, &cluster.control)
                .map_err(|cause| ReplayError::InvalidStart { path, cause: cause.into() })?;
            // The timeline can change during a backup only if the backup is taken from a standby.
            if plan.backup_start.is_some() {
                last_timeline = 0;
            }
        } else if cluster.control.state == ClusterState::InProduction {
            // Every server writes this file, and backups leave it out (`excludeFiles`).
            plan.absent_label = files.find(Path::new("postmaster.opts")).is_err().then_some(path);
        }
        let history = plan.read_history(wal, last_timeline);
        plan.check_presence(wal)?;
        history.map(|()| plan)
    }

    /// Returns the plan for a copy without a label. `path` names the control file in an error.
    pub fn of_control(
        control: &ControlFile,
        path: impl Fn() -> PathBuf,
    ) -> Result<Self, ReplayError> {
        let version = control.version;
        let format = WalFormat::of(version).ok_or_else(|| {
            ReplayError::Unsupported(format!("the WAL of PostgreSQL {version} cannot be read"))
        })?;
        Self::with_format(control, format)
            .map_err(|cause| ReplayError::InvalidStart { path: path(), cause: cause.into() })
    }

    fn with_format(
        control: &ControlFile,
        format: &'static WalFormat,
    ) -> Result<Self, &'static str> {
        let recovery = &control.recovery;
        let (segment_size, page_size) = (recovery.wal_segment_size, recovery.wal_page_size);
        if !segment_size.is_power_of_two() || !(1 << 20..=1 << 30).contains(&segment_size) {
            return Err("its WAL segment size is not a power of two from 1 MB to 1 GB");
        }
        if !page_size.is_power_of_two() || !(1 << 10..=1 << 16).contains(&page_size) {
            return Err("its WAL block size is not a power of two from 1 kB to 64 kB");
        }
        if control.redo.0.max(recovery.checkpoint.0) >= MAX_LSN {
            return Err("its checkpoint location is invalid");
        }
        // This is the case if a server started to recover a backup, and did not finish.
        let is_unfinished = recovery.backup_start != Lsn(0) && recovery.backup_end == Lsn(0);
        let after_checkpoint = Lsn(recovery.checkpoint.0 + 1);
        Ok(Self {
            rules: Rules { format, logs_hints: control.checksums || recovery.wal_log_hints },
            geometry: Geometry { segment_size: segment_size.into(), page_size: page_size.into() },
            block_size: control.layout.block_size(),
            system_identifier: control.system_identifier,
            start: control.redo,
            timelines: Timelines::only(recovery.timeline),
            min_end: after_checkpoint.max(recovery.min_recovery_point).max(recovery.backup_end),
            backup_start: is_unfinished.then_some(recovery.backup_start),
            stops_when_consistent: false,
            label: None,
            absent_label: None,
        })
    }

    /// Takes the start of replay from the label, as `read_backup_label` does. A backup copies the
    /// control file last, so the checkpoint in that file may be too late.
    fn follow_label(
        &mut self,
        path: PathBuf,
        label: &BackupLabel,
        control: &ControlFile,
    ) -> Result<(), &'static str> {
        let field = |name| label.field(name).and_then(|value| value.split_whitespace().next());
        let lsn = |name| field(name).and_then(parse_lsn);
        self.start = lsn("START WAL LOCATION").ok_or("it has no valid START WAL LOCATION")?;
        let checkpoint = lsn("CHECKPOINT LOCATION").ok_or("it has no valid CHECKPOINT LOCATION")?;
        // pg_rewind writes no START TIMELINE, so the name of the first segment is used too.
        let in_file_name = || {
            let (_, name) = label.field("START WAL LOCATION")?.split_once("(file ")?;
            u32::from_str_radix(name.get(..8)?, 16).ok()
        };
        let timeline = label.timeline().or_else(in_file_name);
        let timeline = timeline.ok_or("it has no valid START TIMELINE")?;
        self.label = Some((path, checkpoint));
        self.timelines = Timelines::only(timeline);
        self.min_end = Lsn(checkpoint.0 + 1);
        self.backup_start = Some(self.start);
        self.stops_when_consistent = true;

        // A standby writes no WAL, so no record marks the end of its backup.
        if field("BACKUP FROM") == Some("standby") {
            use ClusterState::{InArchiveRecovery, ShutDownInRecovery};
            if !matches!(control.state, InArchiveRecovery | ShutDownInRecovery) {
                return Err("it is from a standby, but the control file is not");
            }
            self.min_end = self.min_end.max(control.recovery.min_recovery_point);
            self.backup_start = None;
        }
        Ok(())
    }

    /// Lets replay follow the history of timeline `last`.
    fn read_history(&mut self, wal: &dyn WalSource, last: u32) -> Result<(), ReplayError> {
        let first = self.timelines.newest();
        let last = last.max(first);
        if last == 1 {
            return Ok(());
        }
        let file = history_name(last);
        let (cause, is_file_missing) = match Timelines::read(wal, last) {
            // Replay stays on one timeline, but a server would still refuse a damaged history.
            Ok(_) | Err(HistoryError::Missing) if last == first => return Ok(()),
            Ok(timelines) if timelines.at(self.start.0) == first => {
                self.timelines = timelines;
                return Ok(());
            }
            Ok(_) => ("the copy's checkpoint is not in this timeline's history", false),
            Err(HistoryError::Invalid(why)) => (why, false),
            Err(HistoryError::Missing) => ("the timeline history file is missing", true),
            Err(HistoryError::Unreadable(error)) => return Err(ReplayError::read(file, error)),
            Err(HistoryError::TooLarge) => return Err(ReplayError::large_history(&file)),
        };
        let problem = WalProblem::new(file, self.start, cause);
        Err(ReplayError::Incomplete(WalProblem { is_file_missing, ..problem }))
    }

    /// Fails if there is no WAL at all from the start on. Such WAL was probably left out on
    /// purpose, whereas a gap in the WAL is damage.
    fn check_presence(&self, wal: &dyn WalSource) -> Result<(), ReplayError> {
        let names = match wal.names() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            names => names.map_err(|error| ReplayError::read("the list of WAL files", error))?,
        };
        let first_segment = self.segment_name(self.start.0);
        let is_needed = |name: &String| {
            let is_segment = name.len() == 24 && name.bytes().all(|it| it.is_ascii_hexdigit());
            is_segment && name[8..] >= first_segment[8..]
        };
        if names.iter().any(is_needed) { Ok(()) } else { Err(ReplayError::NoWal { first_segment }) }
    }

    /// Returns the newest timeline that began in or before the segment of `lsn`. The segment in
    /// which a timeline begins exists on both timelines, and only the file of the newer timeline is
    /// complete.
    pub fn timeline_of(&self, lsn: u64) -> u32 {
        self.timelines.at(lsn | (self.geometry.segment_size - 1))
    }

    /// The file that holds `lsn`.
    pub fn segment_file(&self, lsn: u64) -> SegmentFile {
        let start = lsn - lsn % self.geometry.segment_size;
        SegmentFile { start, timeline: self.timeline_of(lsn) }
    }

    pub fn segment_name(&self, lsn: u64) -> String {
        self.segment_file(lsn).name(self.geometry.segment_size)
    }

    /// Returns the LSN at which the file `name` starts, if it is a segment that replay could use.
    pub fn segment_start(&self, name: &str) -> Option<u64> {
        let file = SegmentFile::parse(name, self.geometry.segment_size)?;
        (file == self.segment_file(file.start)).then_some(file.start)
    }
}
