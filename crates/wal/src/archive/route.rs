//! Decides which timelines and segments of an archive a default restore would read.

use std::collections::BTreeSet;

use pagefile::Lsn;

use super::TimelineProblem;
use super::segment::blame_file;
use crate::error::ReplayError;
use crate::point::RecoveryPoint;
use crate::read::WalSource;
use crate::read::timelines::{
    HistoryError, SegmentFile, Timelines, history_name, timeline_of_history,
};

/// The files of an archive.
pub(super) struct Listing {
    pub segments: BTreeSet<SegmentFile>,
    histories: BTreeSet<u32>,
    segment_size: u64,
}

impl Listing {
    pub fn read(wal: &dyn WalSource, segment_size: u64) -> Result<Self, ReplayError> {
        let names = wal.names().map_err(|it| ReplayError::read("the list of WAL files", it))?;
        let segments = names.iter().filter_map(|it| SegmentFile::parse(it, segment_size)).collect();
        let histories = names.iter().filter_map(|it| timeline_of_history(it)).collect();
        Ok(Self { segments, histories, segment_size })
    }

    /// Returns the history that recovery from `start` can follow, and what keeps a default restore
    /// from following the newest one.
    ///
    /// A server counts up from the backup's timeline until a history file is missing
    /// (`findNewestTimeLine`), and refuses to start unless the last one leads through the backup.
    pub fn choose_timeline(
        &self,
        wal: &dyn WalSource,
        start: &RecoveryPoint,
    ) -> Result<(Timelines, Option<TimelineProblem>), ReplayError> {
        let leads_through_start =
            |it: &Timelines| it.at(start.end.0.saturating_sub(1)) == start.timeline;
        let (mut target, mut problem) = (Timelines::only(start.timeline), None);
        let (mut found, mut why_not_next) = (start.timeline, None);
        for timeline in self.histories.iter().copied().filter(|&it| it > start.timeline) {
            let (history, is_found) = (read(wal, timeline)?, timeline - 1 == found);
            match history {
                Err(HistoryError::Unreadable(error)) if is_found => {
                    why_not_next = Some(format!("cannot be read: {error}"));
                    continue;
                }
                Ok(history) if !is_found && leads_through_start(&history) => {
                    let cause = why_not_next.as_deref().unwrap_or("is missing").to_owned();
                    let (file, timeline) = (history_name(found + 1), Some(timeline));
                    problem = problem
                        .filter(TimelineProblem::stops_the_server)
                        .or(Some(TimelineProblem::NotFound { file, cause, timeline }));
                    continue;
                }
                _ if !is_found => continue,
                Ok(history) if leads_through_start(&history) => (target, problem) = (history, None),
                Ok(history) => {
                    let later = history.all().iter().find(|it| it.0 > start.timeline);
                    let fork = later.map_or(Lsn(0), |it| it.1);
                    problem = Some(TimelineProblem::ForksTooEarly { timeline, fork });
                }
                Err(error) => {
                    let cause = match error {
                        HistoryError::Invalid(why) => why,
                        _ => "it cannot be used",
                    };
                    let (file, cause) = (history_name(timeline), cause.to_owned());
                    problem = Some(TimelineProblem::InvalidHistory { file, cause });
                }
            }
            found = timeline;
        }
        let lost = || {
            let (timeline, cause) = match why_not_next {
                Some(cause) => (found + 1, cause),
                None => (self.timeline_without_history(found, start)?, "is missing".to_owned()),
            };
            Some(TimelineProblem::NotFound { file: history_name(timeline), cause, timeline: None })
        };
        Ok((target, problem.or_else(lost)))
    }

    /// Returns a timeline after `found` that has segments but no history file. One that begins
    /// before `start` cannot be a continuation of the backup.
    fn timeline_without_history(&self, found: u32, start: &RecoveryPoint) -> Option<u32> {
        let mut seen = self.histories.clone();
        let mut firsts =
            self.segments.iter().filter(|it| it.timeline > found && seen.insert(it.timeline));
        firsts.find(|it| it.start + self.segment_size >= start.end.0).map(|it| it.timeline)
    }

    /// Returns the files that a server would try for each segment from `start` on, up to the first
    /// segment that has none.
    ///
    /// Follows `XLogFileReadAnyTLI`: it tries the newest timeline that has begun, and then the older
    /// ones, but never one before that of the last file. So if a new timeline has no segment yet, it
    /// reads on past the point at which that timeline forks.
    pub fn route(&self, timelines: &Timelines, start: &RecoveryPoint) -> Vec<Vec<SegmentFile>> {
        let (mut route, mut oldest) = (Vec::new(), start.timeline);
        let mut start = start.end.0 - start.end.0 % self.segment_size;
        loop {
            let range =
                SegmentFile { start, timeline: oldest }..=SegmentFile { start, timeline: u32::MAX };
            let has_begun = |file: &SegmentFile| {
                let at = timelines.all().binary_search_by_key(&file.timeline, |it| it.0);
                at.is_ok_and(|at| timelines.all()[at].1.0 < start + self.segment_size)
            };
            let files = Vec::from_iter(self.segments.range(range).rev().copied().filter(has_begun));
            let Some(first) = files.first() else { return route };
            (start, oldest) = (start + self.segment_size, first.timeline);
            route.push(files);
        }
    }
}

/// The outer error is one that the file did not cause.
fn read(
    wal: &dyn WalSource,
    timeline: u32,
) -> Result<Result<Timelines, HistoryError>, ReplayError> {
    let name = history_name(timeline);
    Ok(match Timelines::read(wal, timeline) {
        Ok(history) if history.all().len() == 1 => Err(HistoryError::Invalid("it is empty")),
        Err(HistoryError::TooLarge) => return Err(ReplayError::large_history(&name)),
        Err(HistoryError::Unreadable(error)) => {
            Err(HistoryError::Unreadable(blame_file(&name, error)?))
        }
        other => other,
    })
}
