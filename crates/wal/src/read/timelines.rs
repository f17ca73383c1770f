//! Timelines, their history files, and the names of their segments.

use std::io;

use pagefile::Lsn;

use super::segments::WalSource;

/// A history file has a line of about 50 bytes for each failover, so this allows about 20,000
/// failovers.
const MAX_HISTORY_BYTES: u64 = 1 << 20;
/// The limit keeps the arithmetic on LSNs from overflowing. It allows 8 EiB of WAL.
pub(super) const MAX_LSN: u64 = 1 << 63;

/// A timeline and its ancestors, each with the LSN at which it begins, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Timelines(Vec<(u32, Lsn)>);

/// The reason why a timeline's history is not known.
#[derive(Debug)]
pub(crate) enum HistoryError {
    Missing,
    Unreadable(io::Error),
    TooLarge,
    Invalid(&'static str),
}

impl Timelines {
    /// Returns a timeline whose ancestors do not matter.
    pub fn only(timeline: u32) -> Self {
        Self(vec![(timeline, Lsn(0))])
    }

    /// Reads the history of `timeline`, as `readTimeLineHistory` does. The file has a line for each
    /// ancestor, with its ID and the LSN at which it ended.
    pub fn read(wal: &dyn WalSource, timeline: u32) -> Result<Self, HistoryError> {
        let file = wal.open(&history_name(timeline)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => HistoryError::Missing,
            _ => HistoryError::Unreadable(error),
        })?;
        if file.size() > MAX_HISTORY_BYTES {
            return Err(HistoryError::TooLarge);
        }
        let text = file.read(0..file.size()).map_err(HistoryError::Unreadable)?;
        let (mut timelines, mut begin) = (Vec::new(), Lsn(0));
        for line in String::from_utf8_lossy(&text).lines() {
            let mut words = line.split_whitespace();
            let Some(word) = words.next().filter(|word| !word.starts_with(['#', '\0'])) else {
                continue;
            };
            let (Ok(ancestor), Some(end)) = (word.parse(), words.next().and_then(parse_lsn)) else {
                return Err(HistoryError::Invalid("a line of the timeline history is invalid"));
            };
            timelines.push((ancestor, begin));
            begin = end;
        }
        timelines.push((timeline, begin));
        if !timelines.is_sorted_by(|a, b| a.0 < b.0) {
            let why = "the timelines in the history are not in increasing order";
            return Err(HistoryError::Invalid(why));
        }
        Ok(Self(timelines))
    }

    /// Returns each timeline with the LSN at which it begins, oldest first.
    pub fn all(&self) -> &[(u32, Lsn)] {
        &self.0
    }

    pub fn newest(&self) -> u32 {
        self.0[self.0.len() - 1].0
    }

    /// Returns the timeline that has the byte at `lsn`. Follows `tliOfPointInHistory`.
    pub fn at(&self, lsn: u64) -> u32 {
        self.0.iter().rfind(|(_, begin)| begin.0 <= lsn).unwrap_or(&self.0[0]).0
    }
}

pub(crate) fn history_name(timeline: u32) -> String {
    format!("{timeline:08X}.history")
}

/// Returns the timeline whose history file has this name.
pub(crate) fn timeline_of_history(name: &str) -> Option<u32> {
    let timeline = u32::from_str_radix(name.get(..8)?, 16).ok()?;
    (history_name(timeline) == name).then_some(timeline)
}

/// Identifies the file of a segment. Files are ordered by position first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentFile {
    /// The LSN at which the segment starts.
    pub start: u64,
    pub timeline: u32,
}

impl SegmentFile {
    pub fn parse(name: &str, segment_size: u64) -> Option<Self> {
        let number = |at: usize| u32::from_str_radix(name.get(at..at + 8)?, 16).ok();
        let within = u64::from(number(16)?) * segment_size;
        let start = (u64::from(number(8)?) << 32).checked_add(within)?;
        let file = Self { start, timeline: number(0)? };
        (start < MAX_LSN && file.name(segment_size) == name).then_some(file)
    }

    /// Follows `XLogFileName`.
    pub fn name(self, segment_size: u64) -> String {
        let within = u64::from(self.start as u32) / segment_size;
        format!("{:08X}{:08X}{within:08X}", self.timeline, self.start >> 32)
    }
}

pub(super) fn parse_lsn(text: &str) -> Option<Lsn> {
    Lsn::parse(text).filter(|lsn| lsn.0 < MAX_LSN)
}
