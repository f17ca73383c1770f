//! Copies a range of a span into a buffer.
//!
//! This is how containers are decompressed, and how single items such as a tar header or a page
//! image are read. Whole files that allow random access go through a read stream instead.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use super::fault::copy_error;
use super::file_span::{Container, FileSpan, Holder, LocalFile, Patched, Spliced};
use super::remote::{Download, Object, Remote};
use crate::options::ScanOptions;

/// One filler keeps at most this many files open, and this many passes.
const MAX_OPEN: usize = 8;
/// Skipped bytes are decompressed in steps of this size, which fit in the CPU's cache.
const SKIP_BYTES: usize = 128 << 10;
/// This is two chunks of 8 kB blocks. Reading a longer range twice needs a second pass.
const MAX_KEPT_BYTES: u64 = 32 << 20;
/// A request for this many bytes takes hardly longer than one for a single byte.
const MAX_REMOTE_GAP: u64 = 256 << 10;
const MIN_REMOTE_READ: u64 = 16 << 10;
pub(super) const MAX_REMOTE_READ: u64 = 2 << 20;

impl FileSpan {
    /// Reads a range. The result is shorter if the file ends within the range.
    ///
    /// # Errors
    /// Fails if the file cannot be opened or read, or has become shorter.
    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; range.end.min(self.size).saturating_sub(range.start) as usize];
        Filler::new(ScanOptions::new()).fill(self, range.start.min(self.size), &mut bytes)?;
        Ok(bytes)
    }

    /// Turns the stored bytes from `start` on into the span's contents: shows them to the observers,
    /// and applies the patches. `reject` gets a position in `bytes` of each block that stays wrong.
    #[inline]
    pub(crate) fn finish_read(
        &self,
        start: u64,
        bytes: &mut [u8],
        reject: &mut dyn FnMut(usize, io::Error),
    ) {
        match &self.holder {
            Holder::Spliced(spliced) => spliced.finish_read(self.offset + start, bytes, reject),
            // The pass has told the observer, which needs these bytes in order with those it skips.
            Holder::Packed(_) => return,
            Holder::Local(_) | Holder::Remote(_) => {}
        }
        self.tell_observer(start, bytes);
    }
}

impl Spliced {
    fn finish_read(&self, start: u64, bytes: &mut [u8], reject: &mut dyn FnMut(usize, io::Error)) {
        let end = start + bytes.len() as u64;
        for run in self.runs_in(start..end) {
            let at = (run.start - start) as usize;
            let part = &mut bytes[at..(run.end - start) as usize];
            self.sources[run.source].finish_read(run.offset, part, &mut |within, error| {
                reject(at + within, error);
            });
        }
        let Some(Patched { ranges, patch }) = &self.patch else { return };
        let next = ranges.get(ranges.partition_point(|range| range.end <= start));
        if next.is_none_or(|range| range.start >= end) {
            return;
        }
        let block_size = patch.block_size() as u64;
        let whole = start - start % block_size..end.next_multiple_of(block_size);
        if whole == (start..end) {
            return patch
                .apply(start, bytes, &mut |at, error| reject((at - start) as usize, error));
        }
        // A patch needs whole blocks, so these are read again.
        let mut blocks = vec![0; (whole.end - whole.start) as usize];
        match Filler::new(ScanOptions::new()).fill_runs(self, whole.start, &mut blocks) {
            Ok(()) => self.finish_read(whole.start, &mut blocks, &mut |_, error| reject(0, error)),
            Err(error) => reject(0, error),
        }
        bytes.copy_from_slice(&blocks[(start - whole.start) as usize..][..bytes.len()]);
    }
}

/// Fills buffers from spans. It keeps the most recently used files open, and continues its passes
/// over containers, so it should read the parts of a container in the order in which they are
/// stored.
pub struct Filler {
    options: ScanOptions,
    files: Vec<(LocalFile, Arc<File>)>,
    passes: Vec<Pass>,
    /// The last read of a remote object.
    download: Option<(Arc<Object>, Download)>,
}

impl Filler {
    /// Returns a filler that uses `options` when it reads a container.
    pub fn new(options: ScanOptions) -> Self {
        Self { options, files: Vec::new(), passes: Vec::new(), download: None }
    }

    /// Fills `bytes` with the span's contents from `start` on. The range must be within the span.
    ///
    /// # Errors
    /// Fails if a source cannot be opened or read, or has become shorter.
    pub fn fill(&mut self, span: &FileSpan, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.fill_as_stored(span, start, bytes)?;
        let mut failure = None;
        span.finish_read(start, bytes, &mut |_, error| _ = failure.get_or_insert(error));
        failure.map_or(Ok(()), Err)
    }

    /// Like [`Self::fill`], but the caller must still call [`FileSpan::finish_read`].
    pub(crate) fn fill_as_stored(
        &mut self,
        span: &FileSpan,
        start: u64,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let offset = span.offset + start;
        match &span.holder {
            _ if bytes.is_empty() => Ok(()),
            Holder::Local(file) => {
                let file = retry_if_busy(|| self.open(file))?;
                read_all(bytes, offset, |bytes, at| retry_if_busy(|| file.read_at(bytes, at)))
            }
            Holder::Remote(remote) => read_all(bytes, offset, |bytes, at| match &**remote {
                Remote::Local { backend, .. } => backend.read_at(bytes, at),
                Remote::Object(object) => {
                    self.read_remote(object, bytes, at..span.offset + span.size)
                }
            }),
            Holder::Packed(container) => {
                self.pass(container, offset).read_exact_at(bytes, offset)?;
                span.tell_observer(start, bytes);
                Ok(())
            }
            Holder::Spliced(spliced) => self.fill_runs(spliced, offset, bytes),
        }
    }

    /// Reads from the start of `rest`, which is what remains of a span. Tar headers and WAL records
    /// are small and close together, so each request that continues the last one is twice as long.
    fn read_remote(
        &mut self,
        object: &Arc<Object>,
        bytes: &mut [u8],
        rest: Range<u64>,
    ) -> io::Result<usize> {
        let last = self.download.as_ref().filter(|(it, _)| Arc::ptr_eq(it, object)).map(|it| &it.1);
        if let Some(known) =
            last.and_then(|it| it.from(rest.start)).or_else(|| object.downloaded(rest.start))
        {
            return (&known[..]).read(bytes);
        }
        let continued = last.and_then(|Download { start, bytes }| {
            let gap = rest.start.checked_sub(start + bytes.len() as u64)?;
            (gap <= MAX_REMOTE_GAP).then_some(2 * bytes.len() as u64)
        });
        let len =
            continued.unwrap_or(0).clamp(MIN_REMOTE_READ, MAX_REMOTE_READ).max(bytes.len() as u64);
        let end =
            if rest.end <= rest.start + len + MAX_REMOTE_GAP { rest.end } else { rest.start + len };
        let download = object.download(rest.start..end)?;
        let (_, download) = self.download.insert((Arc::clone(object), download));
        (&download.bytes[..]).read(bytes)
    }

    fn fill_runs(&mut self, spliced: &Spliced, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        for run in spliced.runs_in(start..start + bytes.len() as u64) {
            let part = (run.start - start) as usize..(run.end - start) as usize;
            bytes[done..part.start].fill(0);
            done = part.end;
            self.fill_as_stored(&spliced.sources[run.source], run.offset, &mut bytes[part])?;
        }
        bytes[done..].fill(0);
        Ok(())
    }

    /// Holds a range of a container in memory, so that reading it twice costs no second pass.
    pub(crate) fn keep(&mut self, container: &Arc<dyn Container>, range: Range<u64>) {
        self.pass(container, range.start).keep(range);
    }

    /// Starts a pass that shows the bytes which it skips to the observers of `files`. These must be
    /// slices of `container`, in stored order.
    pub(crate) fn watch(&mut self, container: &Arc<dyn Container>, files: Vec<FileSpan>) {
        self.pass(container, 0).watched = files;
    }

    /// Continues the passes to the end of the last file that they watch. Whoever checks a file that
    /// this fails to reach reads it again, and reports the error.
    pub(crate) fn finish_watching(&mut self) {
        for pass in &mut self.passes {
            let end = pass.watched.last().map_or(0, |file| file.offset + file.size);
            let _ = pass.skip_to(end);
        }
    }

    fn open(&mut self, file: &LocalFile) -> io::Result<Arc<File>> {
        recent(&mut self.files, file, LocalFile::open)
    }

    /// Returns the pass over `container`. If that is already past `offset`, a new pass is started.
    fn pass(&mut self, container: &Arc<dyn Container>, offset: u64) -> &mut Pass {
        let known = self.passes.iter().position(|pass| Arc::ptr_eq(&pass.container, container));
        let usable = known.map(|at| self.passes.remove(at)).filter(|pass| pass.can_reach(offset));

        if self.passes.len() == MAX_OPEN {
            self.passes.remove(0);
        }
        let last = self.passes.len();
        self.passes.push(usable.unwrap_or_else(|| Pass::start(container, &self.options)));
        &mut self.passes[last]
    }
}

impl fmt::Debug for Filler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filler").finish_non_exhaustive()
    }
}

/// Returns the handle of `file` from a short list of open files, and opens it if it is not there.
pub(super) fn recent<T: Clone>(
    list: &mut Vec<(LocalFile, T)>,
    file: &LocalFile,
    open: impl FnOnce(&LocalFile) -> io::Result<T>,
) -> io::Result<T> {
    let known = list.iter().position(|(known, _)| known.address() == file.address());
    if known.is_none() && list.len() == MAX_OPEN {
        list.remove(0);
    }
    let (file, handle) = match known {
        Some(at) => list.remove(at),
        None => (file.clone(), open(file)?),
    };
    list.push((file, handle.clone()));
    Ok(handle)
}

fn read_all(
    bytes: &mut [u8],
    offset: u64,
    mut read_at: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match read_at(&mut bytes[done..], offset + done as u64) {
            Ok(0) => {
                let message = "the file has shrunk since it was measured";
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
            }
            Ok(len) => done += len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Retries after `EAGAIN`, which means that the file system is busy, not that the file is damaged.
fn retry_if_busy<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for milliseconds in [1, 10, 100] {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(milliseconds));
            }
            outcome => return outcome,
        }
    }
    call()
}

/// Reads a container forwards, skipping bytes as needed. Only a kept range can be read again.
///
/// It never reads ahead. A failed read delivers no bytes, so with read-ahead a wrong checksum at
/// the end of the container would also make the last files unreadable.
struct Pass {
    container: Arc<dyn Container>,
    /// This holds the first error, after which the rest of the container cannot be read.
    bytes: io::Result<Box<dyn Read + Send>>,
    position: u64,
    /// The bytes just before `position`.
    kept: Vec<u8>,
    scratch: Vec<u8>,
    watched: Vec<FileSpan>,
}

impl Pass {
    fn start(container: &Arc<dyn Container>, options: &ScanOptions) -> Self {
        let (container, bytes) = (Arc::clone(container), container.open(options));
        let (kept, scratch, watched) = Default::default();
        Self { container, bytes, position: 0, kept, scratch, watched }
    }

    fn can_reach(&self, offset: u64) -> bool {
        offset >= self.position - self.kept.len() as u64
    }

    /// Reads a range into memory, so that it can be read more than once.
    fn keep(&mut self, range: Range<u64>) {
        if !self.can_reach(range.start) || range.end - range.start > MAX_KEPT_BYTES {
            return;
        }
        let mut bytes = vec![0; (range.end.max(self.position) - range.start) as usize];
        // An error is remembered, and later reads of this range report it.
        if self.read_exact_at(&mut bytes, range.start).is_ok() {
            self.kept = bytes;
        }
    }

    /// The caller must have checked `offset` with [`Self::can_reach`].
    fn read_exact_at(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let behind = self.position.saturating_sub(offset) as usize;
        let len = (&self.kept[self.kept.len() - behind..]).read(bytes)?;
        if len < bytes.len() {
            self.skip_to(offset)?;
            self.read_next(&mut bytes[len..])?;
        }
        Ok(())
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        let mut scratch = std::mem::take(&mut self.scratch);
        while self.position < offset {
            let (start, end) = (self.position, offset.min(self.position + SKIP_BYTES as u64));
            scratch.resize(scratch.len().max((end - start) as usize), 0);
            self.read_next(&mut scratch[..(end - start) as usize])?;
            let first = self.watched.partition_point(|file| file.offset + file.size <= start);
            for file in self.watched[first..].iter().take_while(|file| file.offset < end) {
                let (from, to) = (start.max(file.offset), end.min(file.offset + file.size));
                let part = &scratch[(from - start) as usize..(to - start) as usize];
                file.tell_observer(from - file.offset, part);
            }
        }
        self.scratch = scratch;
        Ok(())
    }

    fn read_next(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.kept = Vec::new();
        let outcome = self.bytes.as_mut().map_err(|error| copy_error(error))?.read_exact(bytes);
        outcome.inspect_err(|error| self.bytes = Err(copy_error(error)))?;
        self.position += bytes.len() as u64;
        Ok(())
    }
}
