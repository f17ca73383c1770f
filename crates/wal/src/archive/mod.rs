//! Finds out how far a backup can be recovered, by checking the WAL that follows it.
//!
//! `route` picks the files that a server would ask for. `segment` checks each of them by itself, on
//! any thread. `chain` then joins the results in order, and checks the records that cross from one
//! segment into the next.

mod chain;
mod route;
mod segment;

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use pagefile::{ControlFile, Lsn, ScanOptions, parallel};

use self::chain::Chain;
use self::route::Listing;
use self::segment::{MINIMAL_WAL, SegmentScan, Unusable};
use crate::error::{ReplayError, WalProblem};
use crate::point::RecoveryPoint;
use crate::read::records::{MISSING_SEGMENT, TRUNCATED};
use crate::read::timelines::SegmentFile;
use crate::read::{CONTROL_FILE, RecoveryPlan, WalSource};

/// The threads wait for each other after this many segments each, which bounds the work that is
/// wasted after a fault.
const SEGMENTS_PER_THREAD: usize = 32;
/// They do so earlier if the records that cross between segments take more memory than this.
const MAX_HELD_BYTES: usize = 8 << 20;
/// pgBackRest can archive several segments at once, so some can overtake one that is unfinished.
const MAX_OVERTAKING_SEGMENTS: usize = 16;
/// The last commit of an abandoned timeline is looked for in this many of its last segments.
const SEGMENTS_SEARCHED_FOR_COMMIT: usize = 4;

/// The result of [`check_archive`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ArchiveCheck {
    /// Where a default restore ends. If the server would refuse that restore, this is where one ends
    /// that is told to follow [`target_timeline`](Self::target_timeline).
    pub reached: RecoveryPoint,
    /// The newest timeline that a server finds and that leads through the backup.
    pub target_timeline: u32,
    /// What keeps a default restore from following the newest timeline.
    pub timeline_problem: Option<TimelineProblem>,
    /// The first segment that is missing or damaged. The WAL after it is lost to a restore.
    pub damage: Option<WalProblem>,
    /// A segment at the end of the archive whose file is not complete yet.
    pub unfinished: Option<WalProblem>,
    /// A timeline that the restore leaves, and the time of its last commit, if that is later than
    /// any that the restore reaches.
    pub later_timeline: Option<(u32, SystemTime)>,
    /// The cluster, and the first file that was read.
    origin: (u64, Option<SegmentFile>),
}

/// The reason why a default restore does not follow the newest timeline of an archive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TimelineProblem {
    /// The newest timeline does not lead through the backup, so the server refuses to start.
    #[non_exhaustive]
    ForksTooEarly {
        /// The newest timeline.
        timeline: u32,
        /// Where its history leaves that of the backup.
        fork: Lsn,
    },
    /// The newest history file is damaged, so the server refuses to start.
    #[non_exhaustive]
    InvalidHistory {
        /// The name of the file.
        file: String,
        /// What is wrong with it, for people to read.
        cause: String,
    },
    /// The server cannot get a history file, so it silently stays on an older timeline.
    #[non_exhaustive]
    NotFound {
        /// The name of the file.
        file: String,
        /// The rest of a sentence about the file, such as `is missing`.
        cause: String,
        /// A later timeline that a server can follow if it is told to.
        timeline: Option<u32>,
    },
}

impl TimelineProblem {
    fn stops_the_server(&self) -> bool {
        !matches!(self, Self::NotFound { .. })
    }
}

/// Checks every record from `start` to the end of a WAL archive, and returns how far a restore gets.
/// It follows timelines as a server does with the default `recovery_target_timeline = 'latest'`.
///
/// `control` and `start` describe a backup after [replay](crate::replay()). `known` may have the
/// results for later backups with the same archive, whose WAL is then not read again.
///
/// The segments are [streamed](WalSource::stream) on all threads that `options` allow.
///
/// # Errors
/// Fails if the files cannot be listed, if one has a format that cannot be read, or if reading fails
/// for another reason than the file's contents, such as a missing permission. Damage is not an error.
pub fn check_archive(
    control: &ControlFile,
    start: RecoveryPoint,
    wal: &(dyn WalSource + Sync),
    known: &[ArchiveCheck],
    options: &ScanOptions,
) -> Result<ArchiveCheck, ReplayError> {
    let mut plan = RecoveryPlan::of_control(control, || PathBuf::from(CONTROL_FILE))?;
    let listing = Listing::read(wal, plan.geometry.segment_size)?;
    let timeline_problem;
    (plan.timelines, timeline_problem) = listing.choose_timeline(wal, &start)?;
    let mut route = listing.route(&plan.timelines, &start);
    let mut check = ArchiveCheck {
        reached: start,
        target_timeline: plan.timelines.newest(),
        timeline_problem,
        damage: None,
        unfinished: None,
        later_timeline: None,
        origin: (control.system_identifier, route.first().map(|files| files[0])),
    };
    let meets = |other: &&ArchiveCheck| {
        (other.origin.0, other.target_timeline) == (check.origin.0, check.target_timeline)
    };
    let meeting = known.iter().filter(meets).filter_map(|other| {
        let at = route.binary_search_by_key(&other.origin.1?, |files| files[0]).ok()?;
        Some((at, other))
    });
    let meeting = meeting.min_by_key(|(at, _)| *at);
    route.truncate(meeting.map_or(route.len(), |(at, _)| at + 1));

    let archive = Archive { from: start.end.0, plan: &plan, listing: &listing, wal, options };
    match (archive.follow(&route, &mut check)?, meeting) {
        (Some(_), Some((_, rest))) => {
            check.reached.advance(rest.reached);
            check.damage = check.damage.or_else(|| rest.damage.clone());
            check.unfinished.clone_from(&rest.unfinished);
        }
        (Some(start), None) => {
            // The two differ if the restore has read on past a fork.
            archive.judge_missing(plan.segment_file(start), &mut check);
            archive
                .judge_missing(SegmentFile { start, timeline: check.reached.timeline }, &mut check);
        }
        (None, _) => {}
    }
    if check.damage.is_none() {
        check.later_timeline = archive.later_timeline(&start, &check.reached)?;
    }
    Ok(check)
}

struct Archive<'a> {
    /// The LSN at which the backup ends.
    from: u64,
    plan: &'a RecoveryPlan,
    listing: &'a Listing,
    wal: &'a (dyn WalSource + Sync),
    options: &'a ScanOptions,
}

/// The files for one segment that turned out to be of no use, and the scan of the one after them.
type Fetched = (Vec<(SegmentFile, Unusable)>, Option<SegmentScan>);

impl Archive<'_> {
    fn name(&self, file: SegmentFile) -> String {
        file.name(self.plan.geometry.segment_size)
    }

    /// Tries the files for one segment in turn. A server gives up at one that has the wrong size.
    fn fetch(&self, files: &[SegmentFile]) -> Result<Fetched, ReplayError> {
        let mut unusable = Vec::new();
        for &file in files {
            match SegmentScan::of(file, self.from, self.plan, self.wal, self.options)? {
                Ok(scan) => return Ok((unusable, Some(scan))),
                Err(why @ Unusable::Unreadable(_)) => unusable.push((file, why)),
                Err(why) => return Ok((unusable.into_iter().chain([(file, why)]).collect(), None)),
            }
        }
        Ok((unusable, None))
    }

    /// Fetches the first segments of `route` on all threads, and at least one.
    fn fetch_some(&self, route: &[Vec<SegmentFile>]) -> Vec<Result<Fetched, ReplayError>> {
        let (threads, held_bytes) = (self.options.max_threads(), AtomicUsize::new(0));
        let batch = &route[..route.len().min(threads.saturating_mul(SEGMENTS_PER_THREAD))];
        let fetch = |files: &Vec<SegmentFile>| {
            if *files != batch[0] && held_bytes.load(Relaxed) > MAX_HELD_BYTES {
                return None;
            }
            let fetched = self.fetch(files);
            if let Ok((_, Some(scan))) = &fetched {
                let tail_bytes = scan.tail.as_ref().map_or(0, |(_, bytes)| bytes.len());
                held_bytes.fetch_add(scan.head.0.len() + tail_bytes, Relaxed);
            }
            Some(fetched)
        };
        parallel::map_each(batch, threads, fetch).into_iter().map_while(|it| it).collect()
    }

    /// Reads the segments of `route`, and notes what it finds in `check`. Unless the records end
    /// early, this returns the LSN of the segment after them.
    fn follow(
        &self,
        mut route: &[Vec<SegmentFile>],
        check: &mut ArchiveCheck,
    ) -> Result<Option<u64>, ReplayError> {
        let size = self.plan.geometry.segment_size;
        let progress = self.options.metered(route.len() as u64 * size);
        progress.announce_start();
        let mut chain = Chain::new(self.plan, check.reached);
        let mut next = check.reached.end.0 - check.reached.end.0 % size;
        while !route.is_empty() {
            for fetched in self.fetch_some(route) {
                let files = route.split_off_first().expect("a result is for one of these");
                let (unusable, scan) = fetched?;
                progress.advance(size);
                if files[0] != self.plan.segment_file(next) {
                    self.judge_missing(self.plan.segment_file(next), check);
                }
                unusable.into_iter().for_each(|(file, why)| self.judge_unusable(file, why, check));
                let Some(mut scan) = scan else { return Ok(None) };
                let appended = chain.append(&mut scan);
                check.reached = chain.reached;
                if let Err((lsn, why)) = appended {
                    let is_unused = why.shows_unused_space() && !scan.has_pages_after_fault;
                    if !(is_unused && self.may_be_unfinished(scan.file, 0)) {
                        let problem = WalProblem::new(self.name(scan.file), Lsn(lsn), why);
                        let stops_the_server = why == MINIMAL_WAL;
                        check.damage.get_or_insert(WalProblem { stops_the_server, ..problem });
                    }
                    return Ok(None);
                }
                next += size;
            }
        }
        Ok(Some(next))
    }

    /// Decides what it means that the archive does not have this file.
    fn judge_missing(&self, file: SegmentFile, check: &mut ArchiveCheck) {
        let is_undecided = check.damage.is_none() && check.unfinished.is_none();
        if is_undecided
            && !self.listing.segments.contains(&file)
            && self.files_after(file).next().is_some()
        {
            let problem = Some(WalProblem::new(self.name(file), Lsn(file.start), MISSING_SEGMENT));
            match self.may_be_unfinished(file, MAX_OVERTAKING_SEGMENTS) {
                true => check.unfinished = problem,
                false => check.damage = problem,
            }
        }
    }

    fn judge_unusable(&self, file: SegmentFile, why: Unusable, check: &mut ArchiveCheck) {
        let size = self.plan.geometry.segment_size;
        let stops_the_server = matches!(why, Unusable::WrongSize(_));
        let (is_cut, cause) = match why {
            Unusable::WrongSize(bytes) if bytes < size => {
                (true, format!("{TRUNCATED}: it has {bytes} of {size} bytes"))
            }
            Unusable::WrongSize(_) => (false, format!("the segment has more than {size} bytes")),
            Unusable::Unreadable(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                (true, TRUNCATED.to_string())
            }
            Unusable::Unreadable(error) => (false, format!("the segment cannot be read: {error}")),
        };
        let problem = WalProblem {
            stops_the_server,
            ..WalProblem::new(self.name(file), Lsn(file.start), cause)
        };
        match is_cut && self.may_be_unfinished(file, 0) {
            true => check.unfinished.get_or_insert(problem),
            false => check.damage.get_or_insert(problem),
        };
    }

    /// Whether `file` may still be in the making, which it cannot be if more than `max_later`
    /// segments follow it.
    fn may_be_unfinished(&self, file: SegmentFile, max_later: usize) -> bool {
        self.files_after(file).nth(max_later).is_none()
            && self.wal.may_be_unfinished(&self.name(file))
    }

    /// Returns the later files that continue `file`. A server's `pg_wal` also has files that wait
    /// to be used, and these are left out.
    fn files_after(&self, file: SegmentFile) -> impl Iterator<Item = SegmentFile> {
        let is_unused = |file: SegmentFile| {
            let (name, mut page) =
                (self.name(file), vec![0; self.plan.geometry.page_size as usize]);
            self.wal.may_be_unfinished(&name)
                && self
                    .wal
                    .stream(&name, self.options)
                    .and_then(|mut it| it.read_exact(&mut page))
                    .is_ok()
                && self
                    .plan
                    .check_page(&page, file.start, 0)
                    .is_err_and(|it| it.shows_unused_space())
        };
        let later =
            self.listing.segments.range(SegmentFile { start: file.start + 1, timeline: 0 }..);
        let continues = move |it: SegmentFile| {
            it == self.plan.segment_file(it.start)
                || it.timeline == file.timeline && file != self.plan.segment_file(file.start)
        };
        later.copied().filter(move |&it| continues(it) && !is_unused(it))
    }

    /// Looks for a commit after `reached` on the timelines that a restore leaves. There is one if
    /// the original server went on after a restored copy of it had archived a new timeline.
    fn later_timeline(
        &self,
        start: &RecoveryPoint,
        reached: &RecoveryPoint,
    ) -> Result<Option<(u32, SystemTime)>, ReplayError> {
        let mut latest = None;
        for pair in self.plan.timelines.all().windows(2) {
            let ((timeline, _), (_, fork)) = (pair[0], pair[1]);
            if !(start.timeline..reached.timeline).contains(&timeline) {
                continue;
            }
            let files = self.listing.segments.iter().rev().filter(|it| it.timeline == timeline);
            let files = files.take_while(|it| it.start + self.plan.geometry.segment_size > fork.0);
            for &file in files.take(SEGMENTS_SEARCHED_FOR_COMMIT) {
                let scan = SegmentScan::of(file, self.from, self.plan, self.wal, self.options)?;
                if let Some(time) = scan.ok().and_then(|it| it.reached.last_commit) {
                    latest = latest.max(Some((time, timeline)));
                    break;
                }
            }
        }
        let latest = latest.filter(|(time, _)| Some(*time) > reached.last_commit);
        Ok(latest.map(|(time, timeline)| (timeline, time)))
    }
}
