//! Reads spans through read streams, so that the I/O method, `O_DIRECT`, the rate limit and
//! cancellation apply to them.
//!
//! Each run of a splice is an extent of the file that holds it. Patches are applied afterwards, in
//! the stream's own buffers, so they do not shorten any read.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use readstream::{
    Backend, BlockId, BlockNumber, Caching, Cause, Descriptor, Error, Extent, FileId, ReadStream,
    Storage,
};

use super::fault::copy_error;
use super::file_span::{FileSpan, Holder, LocalFile, SpliceRun, Spliced};
use super::fill::{Filler, MAX_REMOTE_READ, recent};
use super::remote::Download;
use crate::options::{IoReport, ScanOptions};
use crate::parallel::lock;

/// The files of splices that one stream has opened. A splice changes between its files every few
/// blocks, and opening them again would also restart the kernel's read-ahead.
#[derive(Default)]
pub(crate) struct OpenFiles(Mutex<Vec<(LocalFile, Descriptor)>>);

impl FileSpan {
    /// Returns an extent with the stored bytes of `block`. The span starts with the first of
    /// `blocks`. The caller must pass what it reads to [`Self::finish_read`].
    pub(crate) fn extent(
        &self,
        blocks: Range<BlockNumber>,
        block: BlockNumber,
        block_size: usize,
        caching: Caching,
        open: &OpenFiles,
    ) -> io::Result<Extent> {
        let (mut span, mut blocks, mut is_spliced) = (Cow::Borrowed(self), blocks, false);
        loop {
            let descriptor = match &span.holder {
                Holder::Local(file) if is_spliced => {
                    let mut open = lock(&open.0);
                    recent(&mut open, file, |file| file.descriptor(caching))?
                }
                Holder::Local(file) => file.descriptor(caching)?,
                Holder::Remote(remote) => remote.descriptor(),
                Holder::Packed(_) => return Err(out_of_order()),
                Holder::Spliced(spliced) => {
                    let (part, held) = span.part_with(spliced, blocks, block, block_size as u64);
                    (span, blocks, is_spliced) = (Cow::Owned(part), held, true);
                    continue;
                }
            };
            return Ok(Extent::new(descriptor, blocks, span.offset));
        }
    }

    /// Returns the blocks around `block` that one source of the splice holds, and their span.
    fn part_with(
        &self,
        spliced: &Spliced,
        blocks: Range<BlockNumber>,
        block: BlockNumber,
        size: u64,
    ) -> (Self, Range<BlockNumber>) {
        let offset_of = |block: BlockNumber| self.offset + u64::from(block - blocks.start) * size;
        let block_at = |count: u64| blocks.start + count.min(blocks.len() as u64) as BlockNumber;
        let whole_blocks = |run: &SpliceRun| {
            block_at(run.start.saturating_sub(self.offset).div_ceil(size))
                ..block_at(run.end.saturating_sub(self.offset) / size)
        };
        let later = &spliced.runs[spliced.runs.partition_point(|it| it.end <= offset_of(block))..];
        let next = later.iter().map(|run| (run, whole_blocks(run)));
        let end = match next.filter(|(_, held)| !held.is_empty()).find(|it| it.1.end > block) {
            Some((run, held)) if held.contains(&block) => {
                let start = run.offset + (offset_of(held.start) - run.start);
                return (spliced.sources[run.source].slice(start..u64::MAX), held);
            }
            Some((_, held)) => held.start,
            None => blocks.end,
        };
        let rest = self.slice(offset_of(block) - self.offset..u64::MAX);
        (Self::from_backend(Arc::new(Holes(rest)), u64::from(end - block) * size), block..end)
    }
}

/// The error for random access to a container, where each read would need a new pass.
fn out_of_order() -> io::Error {
    let message = "the file is packed, and cannot be read out of order";
    io::Error::new(io::ErrorKind::Unsupported, message)
}

/// Supplies the blocks of a splice that no source holds whole: zeros, and blocks of a sparse member
/// in which a hole begins or ends.
struct Holes(FileSpan);

impl Backend for Holes {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.0.size.saturating_sub(offset).min(buffer.len() as u64);
        if self.0.packed_range(offset..offset + len).is_some() {
            return Err(out_of_order());
        }
        let bytes = &mut buffer[..len as usize];
        Filler::new(ScanOptions::new()).fill_as_stored(&self.0, offset, bytes)?;
        Ok(bytes.len())
    }

    fn depth(&self) -> u32 {
        1
    }
}

/// This is the usual page size, so that the combine limit means the same as for a relation.
const BLOCK_BYTES: usize = 8192;
/// One refill reads at most this much, which fits in the CPU's cache.
const STEP_BYTES: usize = 128 << 10;
/// The readers of all threads share this many reads ahead. It is low because each reader feeds a
/// decoder, which is slower than a scan.
const REMOTE_READS: usize = 24;
const MIN_REMOTE_READS: usize = 6;

/// Reads the bytes of a span in order.
///
/// See [`stream_failure`](super::stream_failure) for its errors.
pub struct SpanReader {
    span: FileSpan,
    options: ScanOptions,
    /// Reads the whole blocks, unless the span is packed. The first read opens it.
    stream: Option<Box<ReadStream<Range<BlockNumber>>>>,
    /// Reads packed spans, and the partial block at the end.
    filler: Filler,
    /// A small remote span, whose partial block would otherwise need a request of its own.
    download: Option<Arc<Download>>,
    buffer: Vec<u8>,
    consumed: usize,
    /// Where the buffer ends in the span.
    position: u64,
    /// An error that is reported after the bytes before it have been consumed.
    failure: Option<io::Error>,
}

impl FileSpan {
    /// Returns a reader that starts at the beginning of the span.
    pub fn reader(&self, options: &ScanOptions) -> SpanReader {
        SpanReader {
            span: self.clone(),
            options: options.clone(),
            stream: None,
            filler: Filler::new(options.clone()),
            download: None,
            buffer: Vec::new(),
            consumed: 0,
            position: 0,
            failure: None,
        }
    }
}

impl SpanReader {
    fn refill(&mut self) -> io::Result<()> {
        let len = (self.span.size() - self.position).min(STEP_BYTES as u64) as usize;
        self.buffer.try_reserve(len)?;
        if self.position == 0 && self.span.size() <= MAX_REMOTE_READ {
            self.download = self.span.download()?;
        }
        if self.span.is_packed() || len < BLOCK_BYTES {
            self.buffer.resize(len, 0);
            let filled = self.filler.fill(&self.span, self.position, &mut self.buffer);
            return filled.inspect_err(|_| self.buffer.clear());
        }
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(Box::new(open_stream(&self.span, &self.options)?)),
        };
        let mut failure = None;
        while self.buffer.len() + BLOCK_BYTES <= len && failure.is_none() {
            match stream.next_page() {
                Ok(Some(page)) => self.buffer.extend_from_slice(&page),
                Ok(None) => break,
                Err(error) => failure = Some(into_io(error)),
            }
        }
        let mut good = self.buffer.len();
        self.span.finish_read(self.position, &mut self.buffer, &mut |at, error| {
            if at < good {
                (good, failure) = (at, Some(error));
            }
        });
        self.buffer.truncate(good);
        failure.map_or(Ok(()), Err)
    }
}

fn open_stream(
    span: &FileSpan,
    options: &ScanOptions,
) -> io::Result<ReadStream<Range<BlockNumber>>> {
    let count = (span.size() / BLOCK_BYTES as u64).try_into();
    let count = count.map_err(|_| io::Error::other("the file is larger than 32 TB"))?;
    let stream = options.per_stream().clone().full_scan(true).sequential(true);
    let stream = match span.remote_reads() {
        Some((read_size, depth)) => {
            let share = (REMOTE_READS / options.max_threads().max(2)).max(MIN_REMOTE_READS);
            stream.memory_limit(read_size * (depth as usize).clamp(4, share))
        }
        None => stream,
    };
    stream
        .open(SpanBlocks { span: span.clone(), count, open: OpenFiles::default() }, 0..count)
        .map_err(into_io)
}

pub(super) fn into_io(error: Error) -> io::Error {
    match &error {
        Error::Block(block) => match block.cause() {
            Cause::Io(cause) => copy_error(cause),
            cause => io::Error::other(cause.to_string()),
        },
        _ => io::Error::other(error),
    }
}

impl BufRead for SpanReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() {
            self.buffer.clear();
            self.consumed = 0;
            if self.failure.is_none() && self.position < self.span.size() {
                self.failure = self.refill().err();
                self.position += self.buffer.len() as u64;
                // For a packed span, the pass counts the compressed bytes instead.
                if !self.span.is_packed() {
                    self.options.advance(self.buffer.len() as u64);
                }
            }
            if let Some(failure) = self.failure.as_ref().filter(|_| self.buffer.is_empty()) {
                // The caller gets the original error, and a copy is kept for later calls.
                let again = copy_error(failure);
                return Err(self.failure.replace(again).expect("it was just seen"));
            }
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl Read for SpanReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}

impl Drop for SpanReader {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            self.options.add_io(IoReport::of(stream));
        }
    }
}

impl fmt::Debug for SpanReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SpanReader");
        fields.field("span", &self.span).field("position", &self.position).finish_non_exhaustive()
    }
}

/// The whole blocks of a span.
struct SpanBlocks {
    span: FileSpan,
    count: BlockNumber,
    open: OpenFiles,
}

impl Storage for SpanBlocks {
    fn block_size(&self) -> usize {
        BLOCK_BYTES
    }

    fn refresh(&self, _: FileId) -> io::Result<BlockNumber> {
        Ok(self.count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        Ok(self.span.extent(0..self.count, block.number, BLOCK_BYTES, caching, &self.open)?)
    }

    /// The path is empty because the caller adds the file's name to its errors.
    fn path(&self, _: BlockId) -> PathBuf {
        PathBuf::new()
    }
}
