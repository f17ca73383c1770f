//! Reads a span from its start to its end.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use readstream::{
    BlockId, BlockNumber, Caching, Cause, Error, Extent, FileId, ReadStream, Storage,
};

use super::fault;
use super::fill::Filler;
use super::types::FileSpan;
use crate::io_report::IoReport;
use crate::scan_options::ScanOptions;

/// This is the usual page size, so that the combine limit means the same as for a relation.
const BLOCK_BYTES: usize = 8192;
/// One refill reads at most this much, which fits in the CPU's cache.
const STEP_BYTES: usize = 128 << 10;
/// This is low because many readers work at once, and each feeds a decoder that is slower than a
/// scan.
const MAX_REMOTE_READS: u32 = 6;

/// Reads the bytes of a span in order.
///
/// It uses a read stream, so the I/O method, `O_DIRECT`, the rate limit and cancellation work as
/// they do for a relation. See [`stream_failure`](super::stream_failure) for its errors.
pub struct SpanReader {
    span: FileSpan,
    options: ScanOptions,
    /// Reads the whole blocks, unless the span is packed. The first read opens it.
    stream: Option<Box<ReadStream<Range<BlockNumber>>>>,
    /// Reads packed spans, and the partial block at the end.
    filler: Filler,
    buffer: Vec<u8>,
    consumed: usize,
    /// Where the buffer ends in the span.
    position: u64,
    /// An error that is reported after the bytes before it have been consumed.
    failure: Option<io::Error>,
}

#[doc(hidden)]
impl FileSpan {
    /// Returns a reader that starts at the beginning of the span.
    pub fn reader(&self, options: &ScanOptions) -> SpanReader {
        SpanReader {
            span: self.clone(),
            options: options.clone(),
            stream: None,
            filler: Filler::new(options.clone()),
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
        if self.span.is_packed() || len < BLOCK_BYTES {
            self.buffer.resize(len, 0);
            let filled = self.filler.fill(&self.span, self.position, &mut self.buffer);
            return filled.inspect_err(|_| self.buffer.clear());
        }
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(Box::new(open_stream(&self.span, &self.options)?)),
        };
        while self.buffer.len() + BLOCK_BYTES <= len {
            let Some(page) = stream.next_page().map_err(into_io)? else { break };
            self.buffer.extend_from_slice(&page);
        }
        self.span.observe(self.position, &self.buffer);
        Ok(())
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
            stream.memory_limit(read_size * depth.clamp(4, MAX_REMOTE_READS) as usize)
        }
        None => stream,
    };
    stream.open(Arc::new(Blocks { span: span.clone(), count }), 0..count).map_err(into_io)
}

fn into_io(error: Error) -> io::Error {
    match &error {
        Error::Block(block) => match block.cause() {
            Cause::Io(cause) => fault::copy(cause),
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
                let again = fault::copy(failure);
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
struct Blocks {
    span: FileSpan,
    count: BlockNumber,
}

impl Storage for Blocks {
    fn block_size(&self) -> usize {
        BLOCK_BYTES
    }

    fn refresh(&self, _: FileId) -> io::Result<BlockNumber> {
        Ok(self.count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        Ok(self.span.extent(0..self.count, block.number, BLOCK_BYTES, caching)?)
    }

    /// The path is empty because the caller adds the file's name to its errors.
    fn path(&self, _: BlockId) -> PathBuf {
        PathBuf::new()
    }
}
