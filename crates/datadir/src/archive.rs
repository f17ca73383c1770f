//! Checks the WAL archive after a backup's end, and says what the result means for a restore.

use std::fmt::{self, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use pagefile::{Lsn, Problem, ProblemKind, ScanOptions, Warning, WarningKind};
use wal::{ArchiveCheck, RecoveryPoint, TimelineProblem, WalProblem};

use crate::recovery::damage_of;
use crate::{DataDir, OpenCause, OpenError, SharedChecks, WalReplay};

/// The times to which a backup can be recovered with its WAL archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recoverable {
    /// The end of the backup, or [`to`](Self::to) if that is earlier.
    pub from: SystemTime,
    /// The time of the last commit that a restore reaches, or the start of the backup if nothing was
    /// committed after that.
    pub to: SystemTime,
    /// The start of the last record that a restore reaches. It can be a `recovery_target_lsn`.
    pub to_lsn: Lsn,
    /// The timeline of that record.
    pub timeline: u32,
}

/// It is displayed as in `from 2026-01-31 02:14:09+00 to 2026-01-31 11:02:51+00 on timeline 3`.
impl fmt::Display for Recoverable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} to {} on timeline {}", utc(self.from), utc(self.to), self.timeline)
    }
}

/// The result of [`DataDir::check_archive`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckedArchive {
    /// How far a restore gets, unless the check was not made.
    pub recoverable: Option<Recoverable>,
    /// The reason why the check was not made.
    pub not_checked: Option<String>,
    /// The damage that keeps a default restore from reaching the end of the archive.
    pub problems: Vec<Problem>,
    /// What else the user should be told.
    pub warnings: Vec<Warning>,
}

impl CheckedArchive {
    fn not_checked(reason: &str) -> Self {
        Self { not_checked: Some(reason.to_owned()), ..Self::default() }
    }

    /// The check was wanted, so its absence is a lack of evidence.
    fn not_read(reason: &str, details: String) -> Self {
        let message = format!("the WAL after the backup's end was not checked: {details}");
        let warnings = vec![Warning::new(WarningKind::ArchiveNotRead, message).not_verified()];
        Self { warnings, ..Self::not_checked(reason) }
    }

    fn failed(problem: Problem) -> Self {
        Self { problems: vec![problem.with_kind(ProblemKind::WalArchive)], ..Self::default() }
    }
}

impl DataDir {
    /// Reads every record from the end of a backup to the end of its WAL archive, along the
    /// timelines that a default restore follows. The archive is that of the repository, and the
    /// directory of [`OpenOptions::wal_dir`](crate::OpenOptions::wal_dir).
    ///
    /// The WAL that `shared` knows from a later backup is not read again.
    ///
    /// # Errors
    /// Fails if reading fails for a reason that has nothing to do with the files. Damage is not an
    /// error.
    pub fn check_archive(
        &self,
        shared: &mut SharedChecks,
        options: &ScanOptions,
    ) -> Result<CheckedArchive, OpenError> {
        let (open, path) = &self.opened_as;
        let reason = match self.replay.point {
            _ if open.wal_dir.is_none() && self.source.wal_archive.is_none() => "there is none",
            _ if open.wal == WalReplay::Off => "the WAL was switched off",
            _ if !self.cluster().is_backup => "the copy is not a base backup",
            None => "the backup's own WAL was not replayed",
            Some(start) => {
                let checked = self.follow_archive(start, shared, options);
                return checked.map_err(|cause| OpenError::new(path, cause));
            }
        };
        Ok(CheckedArchive::not_checked(reason))
    }

    fn follow_archive(
        &self,
        start: RecoveryPoint,
        shared: &mut SharedChecks,
        options: &ScanOptions,
    ) -> Result<CheckedArchive, OpenCause> {
        let (open, control) = (&self.opened_as.0, &self.cluster().control);
        let place = open.wal_place(&self.source);
        let wal = self.source.wal_after(&start, control, open)?;
        if let Some(why) = &wal.failure {
            return Ok(CheckedArchive::failed(Problem::of_file(place, why)));
        } else if let Some(why) = self.source.why_archive_not_found(&wal, open) {
            return Ok(CheckedArchive::not_read("it was not found", why));
        } else if wal.is_empty() && !wal.is_receiving_the_end {
            let why = format!("{} has no WAL files from this backup on", place.display());
            return Ok(CheckedArchive::not_read("it has no files", why));
        }
        let error = match wal::check_archive(control, start, &wal, &shared.archives, options) {
            Ok(check) => {
                let checked = self.explain(&check, &start, &place);
                shared.archives.push(check);
                return Ok(checked);
            }
            Err(error) => error,
        };
        Ok(match damage_of(error, &place)? {
            Ok(problem) => CheckedArchive::failed(problem),
            Err(why) => CheckedArchive::not_read("one of its files cannot be read", why),
        })
    }

    fn recoverable(&self, start: &RecoveryPoint, reached: &RecoveryPoint) -> Recoverable {
        // A standby can be hours behind the time in its backup's label.
        let began = self.cluster().as_of.min(self.cluster().control.checkpoint_time);
        let to = reached.last_commit.map_or(began, |time| time.max(began));
        // A server stops at the first commit or rollback after the target time, and refuses to stop
        // before the backup's end. Times are shown in whole seconds, so this one is rounded up.
        let last_within = start.last_commit.max(start.last_rollback);
        let after_within = last_within.map(|time| time + Duration::from_micros(999_999));
        let ended = after_within.max(self.backup().and_then(|it| it.end));
        let from = ended.map_or(began, |time| time.max(began)).min(to);
        Recoverable { from, to, to_lsn: reached.last_record, timeline: reached.timeline }
    }

    fn explain(&self, check: &ArchiveCheck, start: &RecoveryPoint, place: &Path) -> CheckedArchive {
        let recoverable = self.recoverable(start, &check.reached);
        let (to, to_lsn) = (utc(recoverable.to), recoverable.to_lsn);
        let of_timeline = |it| explain_timeline(it, check.target_timeline, &to);
        let of_damage = |damage: &WalProblem| {
            let ending = if damage.stops_the_server { "fails" } else { "ends without an error" };
            // A server that reads ahead fetches the file before it has reached the target.
            let reads_ahead = damage.stops_the_server && self.release.prefetches_in_recovery;
            format!(
                "{damage}; a default restore {ending} there, and cannot get past {to}; put an intact \
                 copy of the file into the archive or take a new backup, or set recovery_target_lsn \
                 = '{to_lsn}'{} to stop before the damage",
                if reads_ahead { " and recovery_prefetch = off" } else { "" }
            )
        };
        let messages = check.timeline_problem.iter().map(of_timeline);
        let problems = messages.chain(check.damage.iter().map(of_damage));
        let problem = |message| Problem::of_file(place, message).with_kind(ProblemKind::WalArchive);

        let unfinished = check.unfinished.iter().map(|it| {
            let message = format!(
                "WAL file {} is probably still being archived ({}); until it is complete, a restore \
                 cannot get past {to}",
                it.file, it.cause
            );
            Warning::new(WarningKind::UnfinishedSegment, message)
        });
        let later = check.later_timeline.iter().map(|&(timeline, time)| {
            let message = format!(
                "timeline {timeline} has commits up to {}, but a default restore leaves it for \
                 timeline {} and ends at {to}; if timeline {timeline} is the one in use, set \
                 recovery_target_timeline = '{timeline}'",
                utc(time),
                recoverable.timeline
            );
            Warning::new(WarningKind::LaterTimeline, message)
        });
        CheckedArchive {
            recoverable: Some(recoverable),
            not_checked: None,
            problems: problems.map(problem).collect(),
            warnings: unfinished.chain(later).collect(),
        }
    }
}

/// `target` is the timeline that a restore can follow up to the time `to`.
fn explain_timeline(problem: &TimelineProblem, target: u32, to: &str) -> String {
    let way_around = format!("set recovery_target_timeline = '{target}' to recover up to {to}");
    match problem {
        TimelineProblem::ForksTooEarly { timeline, fork, .. } => format!(
            "the newest timeline, {timeline}, forks at LSN {fork} and does not lead through the end \
             of this backup, so a default restore fails; {way_around}"
        ),
        TimelineProblem::InvalidHistory { file, cause, .. } => {
            format!("{file} is damaged ({cause}), so a default restore fails; {way_around}")
        }
        TimelineProblem::NotFound { file, cause, timeline, .. } => {
            let mut message = format!(
                "{file} {cause}, so a default restore silently stays on timeline {target} and \
                 cannot get past {to}; archive that file again from the server's pg_wal"
            );
            if let Some(timeline) = timeline {
                _ = write!(message, ", or set recovery_target_timeline = '{timeline}'");
            }
            message
        }
    }
}

/// Formats a time in whole seconds, as `recovery_target_time` accepts it.
fn utc(time: SystemTime) -> String {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let civil = jiff::civil::date(1970, 1, 1).at(0, 0, 0, 0).saturating_add(since_epoch);
    format!("{} {:.0}+00", civil.date(), civil.time())
}
