//! The files of the WAL: where they come from, and reading page images from them again.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::span::Filler;
use pagefile::{FileSpan, Files, Lsn, ScanOptions};

use crate::fields::FieldAccess;

/// A place that holds the segments and timeline history files of a cluster's WAL.
///
/// [`WalDirectory`] reads them from one directory. Implement this trait to combine several
/// directories, or to map other file names to the server's.
pub trait WalSource {
    /// Lists the files, under the names that the server gave them. Replay ignores other names.
    ///
    /// # Errors
    /// Fails if the files cannot be listed. Replay treats [`io::ErrorKind::NotFound`] as an empty
    /// list.
    fn names(&self) -> io::Result<Vec<String>>;

    /// Opens a file, such as `000000010000000000000002` or `00000002.history`.
    ///
    /// Replay reads a segment once from start to end. If the segment is an ordinary local file, it
    /// later reads single page images from it again. If the span is temporary, packed or remote,
    /// replay copies what it needs, and drops the span before it opens the next segment.
    ///
    /// # Errors
    /// Fails with [`io::ErrorKind::NotFound`] if there is no such file.
    fn open(&self, name: &str) -> io::Result<FileSpan>;

    /// Opens a segment that is read once from start to end, as [`check_archive`] does. Implement
    /// this if [`open`](Self::open) has to unpack the whole file.
    ///
    /// [`check_archive`]: crate::check_archive
    ///
    /// # Errors
    /// The same as for `open`.
    fn stream(&self, name: &str, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.open(name)?.reader(options)))
    }

    /// Whether a segment may still be on its way into the archive, so that it is no damage if its
    /// file is missing or incomplete at the archive's end. By default, every file is final.
    fn may_be_unfinished(&self, _name: &str) -> bool {
        false
    }
}

/// Uncompressed WAL files in one directory, such as a copy's `pg_wal`.
#[derive(Clone, Debug)]
pub struct WalDirectory {
    files: Arc<dyn Files>,
    directory: PathBuf,
}

impl WalDirectory {
    /// Reads the WAL from `directory`, which is a path within `files`.
    pub fn new(files: Arc<dyn Files>, directory: impl Into<PathBuf>) -> Self {
        Self { files, directory: directory.into() }
    }
}

impl WalSource for WalDirectory {
    fn names(&self) -> io::Result<Vec<String>> {
        let names = self.files.list(&self.directory)?;
        Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect())
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        self.files.find(&self.directory.join(name))
    }

    /// Both a server and `cp` write a file under its final name.
    fn may_be_unfinished(&self, name: &str) -> bool {
        self.open(name).is_ok()
    }
}

const LONG_PAGE_HEADER_SIZE: u64 = 40;
const SHORT_PAGE_HEADER_SIZE: u64 = 24;

/// The number of bytes that [`segment_start`] needs.
pub const SEGMENT_HEAD_BYTES: u64 = LONG_PAGE_HEADER_SIZE;

/// Returns the LSN at which a segment starts and its size, from its name and its first bytes.
/// Returns `None` if the two disagree, as they do in a segment that is kept for reuse.
pub fn segment_start(name: &str, head: &[u8]) -> Option<(u64, u64)> {
    let (lsn, size) = (head.u64_at(8).ok()?, u64::from(head.u32_at(32).ok()?));
    let position = format!("{:08X}{:08X}", lsn >> 32, u64::from(lsn as u32).checked_div(size)?);
    (name.get(8..)? == position && lsn < 1 << 63).then_some((lsn, size))
}

/// The sizes of the WAL's segments and pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub segment_size: u64,
    pub page_size: u64,
}

impl Geometry {
    /// The size of the header of the page that holds `lsn`. The first page of a segment has a long
    /// header.
    pub fn header_size(self, lsn: u64) -> u64 {
        if lsn % self.segment_size < self.page_size {
            LONG_PAGE_HEADER_SIZE
        } else {
            SHORT_PAGE_HEADER_SIZE
        }
    }
}

/// Consecutive segments of the WAL.
#[derive(Debug)]
pub(crate) struct WalSegments {
    geometry: Geometry,
    first: u64,
    /// It is `None` for a segment that is not kept.
    spans: Vec<Option<FileSpan>>,
    /// The LSN at which the last such segment ends.
    kept_from: u64,
}

impl WalSegments {
    /// Returns an empty list. The first segment to be added must be the one that holds `start`.
    pub(super) fn new(geometry: Geometry, start: Lsn) -> Self {
        Self { geometry, first: start.0 / geometry.segment_size, spans: Vec::new(), kept_from: 0 }
    }

    /// Adds the next segment. It is kept only if that takes no space, and if reading one image from
    /// it is cheap.
    pub(super) fn push(&mut self, span: &FileSpan) {
        let is_kept = !(span.is_temporary() || span.is_packed() || span.is_remote());
        self.spans.push(is_kept.then(|| span.clone()));
        if !is_kept {
            self.kept_from = (self.first + self.spans.len() as u64) * self.geometry.segment_size;
        }
    }

    /// Whether all segments are kept, from that of `lsn` to the one that was added last.
    #[inline]
    pub(super) fn are_kept_from(&self, lsn: u64) -> bool {
        lsn >= self.kept_from
    }

    /// Returns the LSN that is `len` bytes of record data after `lsn`, not counting page headers.
    fn skip(&self, mut lsn: u64, mut len: u64) -> u64 {
        loop {
            let room = self.geometry.page_size - lsn % self.geometry.page_size;
            if len < room {
                return lsn + len;
            }
            len -= room;
            lsn += room + self.geometry.header_size(lsn + room);
        }
    }

    /// Reads `len` bytes at `offset` within the record that starts at `record`.
    pub fn read(
        &self,
        filler: &mut Filler,
        record: Lsn,
        offset: u32,
        len: u16,
    ) -> io::Result<Vec<u8>> {
        let Geometry { segment_size, page_size } = self.geometry;
        let start = self.skip(record.0, offset.into());
        let end = self.skip(start, u64::from(len).saturating_sub(1)) + 1;
        let mut bytes = vec![0; (end - start) as usize];
        let next_segment = (start + 1).next_multiple_of(segment_size);
        let (head, tail) = bytes.split_at_mut((end.min(next_segment) - start) as usize);
        self.fill(filler, start, head)?;
        if !tail.is_empty() {
            self.fill(filler, next_segment, tail)?;
        }
        // Removing the page headers from the last to the first keeps the earlier positions valid.
        for page in (start / page_size + 1..end.div_ceil(page_size)).rev() {
            let at = (page * page_size - start) as usize;
            bytes.drain(at..at + self.geometry.header_size(page * page_size) as usize);
        }
        bytes.truncate(len.into());
        Ok(bytes)
    }

    fn fill(&self, filler: &mut Filler, lsn: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (number, at) = (lsn / self.geometry.segment_size, lsn % self.geometry.segment_size);
        let span = self.spans.get((number - self.first) as usize).and_then(Option::as_ref);
        let span = span.filter(|span| at + bytes.len() as u64 <= span.size());
        filler.fill(span.ok_or(io::ErrorKind::UnexpectedEof)?, at, bytes)
    }
}
