//! Gives a read stream access to a span.
//!
//! If a long run of blocks is stored in one file or backend, the stream reads it from there, at
//! full speed and with its own I/O method. An `Assembler` supplies the blocks between such runs.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use readstream::{Backend, BlockNumber, Caching, Descriptor, Extent};

use super::fill::Filler;
use super::types::{DirectRun, FileSpan, Source, Spliced};
use crate::scan_options::ScanOptions;

/// Shorter runs are not read directly: each would open its file and restart the kernel's
/// read-ahead.
const MIN_DIRECT_RUN_BYTES: u64 = 4 << 20;

impl FileSpan {
    /// Returns the longest extent that contains `block`. The span starts with the first of
    /// `blocks`.
    pub(crate) fn extent(
        &self,
        blocks: Range<BlockNumber>,
        block: BlockNumber,
        block_size: usize,
        caching: Caching,
    ) -> io::Result<Extent> {
        let descriptor = match &self.source {
            Source::Local(file) => file.descriptor(caching)?,
            Source::Remote(backend) => Descriptor::from_backend(Arc::clone(backend)),
            Source::Spliced(spliced) => {
                return self.spliced_extent(spliced, blocks, block, block_size, caching);
            }
            Source::Packed(_) => return Err(out_of_order()),
        };
        Ok(Extent::new(descriptor, blocks, self.offset))
    }

    fn spliced_extent(
        &self,
        spliced: &Spliced,
        blocks: Range<BlockNumber>,
        block: BlockNumber,
        block_size: usize,
        caching: Caching,
    ) -> io::Result<Extent> {
        let size = block_size as u64;
        let offset_of = |block: BlockNumber| u64::from(block - blocks.start) * size;
        let block_at = |count: u64| blocks.start + count.min(blocks.len() as u64) as BlockNumber;
        let whole_blocks = |run: &DirectRun| {
            let end = block_at(run.end().saturating_sub(self.offset) / size);
            block_at(run.start.saturating_sub(self.offset).div_ceil(size)).min(end)..end
        };
        let runs = spliced.direct_runs();
        let (before, after) =
            runs.split_at(runs.partition_point(|it| whole_blocks(it).end <= block));
        let end = match after.first().map(|run| (run, whole_blocks(run))) {
            Some((run, held)) if held.contains(&block) => {
                let rest =
                    run.span.slice(self.offset + offset_of(held.start) - run.start..u64::MAX);
                return rest.extent(held, block, block_size, caching);
            }
            Some((_, later)) => later.start,
            None => blocks.end,
        };
        let start = before.last().map_or(blocks.start, |run| whole_blocks(run).end);
        let backend = Assembler { span: self.clone(), idle: Mutex::default() };
        Ok(Extent::new(Descriptor::from_backend(Arc::new(backend)), start..end, offset_of(start)))
    }

    /// Passes `bytes`, which a stream has read through one of the span's extents, to the observers.
    #[inline]
    pub(crate) fn observe(&self, start: u64, bytes: &[u8]) {
        self.tell_observer(start, bytes);
        if let Source::Spliced(spliced) = &self.source {
            // Only direct runs are left to report. The assembler has reported all other bytes.
            let (runs, start) = (spliced.direct_runs(), self.offset + start);
            let run = runs.get(runs.partition_point(|run| run.end() <= start));
            let end = start + bytes.len() as u64;
            if let Some(run) = run.filter(|run| run.start <= start && end <= run.end()) {
                run.span.tell_observer(start - run.start, bytes);
            }
        }
    }
}

/// The error for random access to a container, where each read would need a new pass.
fn out_of_order() -> io::Error {
    io::Error::new(
        io::ErrorKind::Unsupported,
        "the file is packed, and cannot be read out of order",
    )
}

impl DirectRun {
    fn end(&self) -> u64 {
        self.start + self.span.size
    }

    /// Returns the part of this run within `range`, if that is still long enough to read directly.
    fn within(&self, range: Range<u64>) -> Option<Self> {
        let (start, end) = (self.start.max(range.start), self.end().min(range.end));
        (end.saturating_sub(start) >= MIN_DIRECT_RUN_BYTES)
            .then(|| Self { start, span: self.span.slice(start - self.start..end - self.start) })
    }
}

impl Spliced {
    fn direct_runs(&self) -> &[DirectRun] {
        self.direct_runs.get_or_init(|| {
            let mut direct = Vec::new();
            for run in self.runs.iter().filter(|run| run.end - run.start >= MIN_DIRECT_RUN_BYTES) {
                let source = &self.sources[run.source];
                let whole = [DirectRun { start: 0, span: source.clone() }];
                let candidates = match &source.source {
                    Source::Local(_) | Source::Remote(_) => &whole[..],
                    Source::Spliced(inner) => inner.direct_runs(),
                    Source::Packed(_) => &[],
                };
                for held in candidates.iter().filter_map(|it| it.within(run.in_source())) {
                    let start = run.start + (held.start - run.offset);
                    self.push_unpatched(&DirectRun { start, ..held }, &mut direct);
                }
            }
            direct
        })
    }

    /// Adds the long parts of `run` that the patch does not change.
    fn push_unpatched(&self, run: &DirectRun, direct: &mut Vec<DirectRun>) {
        let patched = self.patch.as_ref().map_or(&[][..], |patch| &patch.ranges);
        let patched = &patched[patched.partition_point(|range| range.end <= run.start)..];
        let mut start = run.start;
        for range in patched.iter().take_while(|range| range.start < run.end()) {
            direct.extend(run.within(start..range.start));
            start = range.end;
        }
        direct.extend(run.within(start..run.end()));
    }
}

/// A backend that assembles blocks from the runs of a splice.
struct Assembler {
    span: FileSpan,
    /// Fillers are reused, because they keep the source files open between reads.
    idle: Mutex<Vec<Filler>>,
}

impl Backend for Assembler {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.span.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if self.span.packed_range(offset..offset + len as u64).is_some() {
            return Err(out_of_order());
        }
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut filler = idle().pop().unwrap_or_else(|| Filler::new(ScanOptions::new()));
        filler.fill(&self.span, offset, &mut buffer[..len])?;
        idle().push(filler);
        Ok(len)
    }

    fn read_size(&self) -> usize {
        self.span.remote_reads().map_or(256 << 10, |(read_size, _)| read_size)
    }

    /// Local files are read on the consumer's thread, where the kernel's read-ahead hides the disk.
    fn depth(&self) -> u32 {
        self.span.remote_reads().map_or(1, |(_, depth)| depth)
    }
}
