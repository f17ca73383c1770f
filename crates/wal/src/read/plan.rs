//! Decides where replay starts, which timelines it follows, and when the copy is consistent.
//!
//! Follows `InitWalRecovery` and `CheckRecoveryConsistency`.

use std::io;
use std::path::{Path, PathBuf};

use pagefile::{BackupLabel, Cluster, ClusterState, ControlFile, Files, Lsn};

use super::segments::{Geometry, WalSource};
use crate::error::{ReplayError, WalProblem};
use crate::fields::RecordError;
use crate::format::{Rules, WalFormat};

pub(crate) const CONTROL_FILE: &str = "global/pg_control";
pub(super) const MISSING_SEGMENT: RecordError = RecordError("the segment is missing");
/// A history file has a line of about 50 bytes for each failover, so this allows about 20,000
/// failovers.
const MAX_HISTORY_BYTES: u64 = 1 << 20;
/// The limit keeps the arithmetic on LSNs from overflowing. It allows 8 EiB of WAL.
const MAX_LSN: u64 = 1 << 63;

/// Describes how to recover one copy.
#[derive(Debug)]
pub(crate) struct RecoveryPlan {
    pub rules: Rules,
    pub geometry: Geometry,
    /// The size of a relation's pages.
    pub block_size: usize,
    pub system_identifier: u64,
    pub start: Lsn,
    /// Each timeline with the LSN at which it begins, oldest first.
    timelines: Vec<(u32, Lsn)>,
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
        let fault = |path: &str, cause: &str| ReplayError::InvalidStart {
            path: files.full_path(Path::new(path)),
            cause: cause.into(),
        };
        let format = WalFormat::of(cluster.control.version).ok_or_else(|| {
            let version = cluster.control.version;
            ReplayError::Unsupported(format!("the WAL of PostgreSQL {version} cannot be read"))
        })?;
        let mut plan =
            Self::from_control(&cluster.control, format).map_err(|it| fault(CONTROL_FILE, it))?;
        let recovery = &cluster.control.recovery;
        let mut last_timeline = recovery.timeline.max(recovery.min_recovery_timeline);
        let path = files.full_path(Path::new(BackupLabel::PATH));
        let label = BackupLabel::read(files).map_err(|it| ReplayError::read(path.display(), it))?;
        if let Some(label) = label {
            plan.follow_label(path, &label, &cluster.control)
                .map_err(|it| fault(BackupLabel::PATH, it))?;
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

    fn from_control(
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
            timelines: vec![(recovery.timeline, Lsn(0))],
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
        self.timelines = vec![(timeline, Lsn(0))];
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

    /// Reads the history of timeline `last`, as `readTimeLineHistory` does. The file has a line for
    /// each ancestor timeline, with its ID and the LSN at which it ended.
    fn read_history(&mut self, wal: &dyn WalSource, last: u32) -> Result<(), ReplayError> {
        let first = self.timelines[0].0;
        let last = last.max(first);
        if last == 1 {
            return Ok(());
        }
        let name = format!("{last:08X}.history");
        let problem = |cause: &str, is_file_missing| {
            let (file, lsn, cause) = (name.clone(), self.start, cause.into());
            ReplayError::Incomplete(WalProblem { file, lsn, cause, is_file_missing })
        };
        let damaged = |cause| problem(cause, false);
        let file = match wal.open(&name) {
            Ok(file) => file,
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Err(ReplayError::read(&name, error));
            }
            Err(_) if last == first => return Ok(()),
            Err(_) => return Err(problem("the timeline history file is missing", true)),
        };
        if file.size() > MAX_HISTORY_BYTES {
            let message = format!("the timeline history {name} is larger than the limit of 1 MiB");
            return Err(ReplayError::Unsupported(message));
        }
        let text = file.read(0..file.size()).map_err(|error| ReplayError::read(&name, error))?;
        let (mut timelines, mut begin) = (Vec::new(), Lsn(0));
        for line in String::from_utf8_lossy(&text).lines() {
            let mut words = line.split_whitespace();
            let Some(word) = words.next().filter(|word| !word.starts_with(['#', '\0'])) else {
                continue;
            };
            let (Ok(timeline), Some(end)) = (word.parse(), words.next().and_then(parse_lsn)) else {
                return Err(damaged("a line of the timeline history is invalid"));
            };
            timelines.push((timeline, begin));
            begin = end;
        }
        timelines.push((last, begin));
        if !timelines.is_sorted_by(|a, b| a.0 < b.0) {
            return Err(damaged("the timelines in the history are not in increasing order"));
        }
        // Replay stays on one timeline, but a server would still refuse a damaged history.
        if last == first {
            return Ok(());
        }
        if timelines.iter().rfind(|it| it.1 <= self.start).map(|it| it.0) != Some(first) {
            return Err(damaged("the copy's checkpoint is not in this timeline's history"));
        }
        self.timelines = timelines;
        Ok(())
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
        let segment = |lsn: u64| lsn / self.geometry.segment_size;
        let newest = self.timelines.iter().rfind(|(_, begin)| segment(begin.0) <= segment(lsn));
        newest.unwrap_or(&self.timelines[0]).0
    }

    /// Describes a fault in the file that holds `at`, which stops replay at `lsn`.
    pub fn problem(&self, at: u64, lsn: Lsn, why: RecordError) -> WalProblem {
        let (file, cause) = (self.segment_name(at), why.to_string());
        WalProblem { file, lsn, cause, is_file_missing: why == MISSING_SEGMENT }
    }

    /// The name of the file that holds `lsn`.
    pub fn segment_name(&self, lsn: u64) -> String {
        let within = u64::from(lsn as u32) / self.geometry.segment_size;
        format!("{:08X}{:08X}{within:08X}", self.timeline_of(lsn), lsn >> 32)
    }

    /// Returns the LSN at which the file `name` starts, if it is a segment that replay could use.
    pub fn segment_start(&self, name: &str) -> Option<u64> {
        let number = |at: usize| u64::from_str_radix(name.get(at..at + 8)?, 16).ok();
        let lsn = (number(8)? << 32).checked_add(number(16)? * self.geometry.segment_size)?;
        (lsn < MAX_LSN && self.segment_name(lsn) == name).then_some(lsn)
    }
}

fn parse_lsn(text: &str) -> Option<Lsn> {
    Lsn::parse(text).filter(|lsn| lsn.0 < MAX_LSN)
}
