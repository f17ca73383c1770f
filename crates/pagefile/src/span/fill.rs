//! Reads a range of any span into memory, without a read stream.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use nix::errno::Errno;
use nix::sys::uio::preadv;
use readstream::Backend;

use super::pass::Pass;
use super::types::{Container, FileSpan, LocalFile, Patched, Source, Spliced};
use crate::scan_options::ScanOptions;

/// Two parts of a local file are read with one system call if the gap between them is at most this
/// long. Copying two cached pages costs about as much as a call, and a larger read suits a disk.
const MAX_GAP_BYTES: u64 = 16 << 10;
/// This many parts, together with their gaps, stay within `IOV_MAX`.
const MAX_PARTS: usize = 256;
/// One filler keeps at most this many files open, and this many passes.
const MAX_OPEN: usize = 8;

/// Fills buffers from spans. It keeps the most recently used files and passes open.
pub struct Filler {
    options: ScanOptions,
    files: Vec<(LocalFile, Arc<File>)>,
    passes: Vec<Pass>,
    scratch: Vec<u8>,
}

/// A buffer, and the offset in a span's source from which to fill it.
struct Part<'a> {
    offset: u64,
    bytes: &'a mut [u8],
}

impl Part<'_> {
    fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

/// Splits `parts` into the groups that one read should serve.
fn neighbours<'a, 'b>(
    parts: &'a mut [Part<'b>],
    max_gap: u64,
) -> impl Iterator<Item = &'a mut [Part<'b>]> {
    let are_near =
        move |a: &Part<'_>, b: &Part<'_>| (a.end()..=a.end() + max_gap).contains(&b.offset);
    parts.chunk_by_mut(are_near).flat_map(|group| group.chunks_mut(MAX_PARTS))
}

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
}

impl Filler {
    /// Returns a filler that uses `options` when it reads a container.
    pub fn new(options: ScanOptions) -> Self {
        Self { options, files: Vec::new(), passes: Vec::new(), scratch: Vec::new() }
    }

    /// Fills `bytes` with the span's contents from `start` on. The range must be within the span.
    ///
    /// # Errors
    /// Fails if a source cannot be opened or read, or has become shorter.
    pub fn fill(&mut self, span: &FileSpan, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.fill_parts(span, &mut [Part { offset: span.offset + start, bytes }])
    }

    /// Holds a range of a container in memory, so that reading it twice costs no second pass.
    pub(crate) fn keep(&mut self, container: &Arc<dyn Container>, range: Range<u64>) {
        self.pass(container, range.start).keep(range);
    }

    fn fill_parts(&mut self, span: &FileSpan, parts: &mut [Part<'_>]) -> io::Result<()> {
        match &span.source {
            Source::Local(file) => {
                let file = retry_if_busy(|| self.open(file))?;
                for group in neighbours(parts, MAX_GAP_BYTES) {
                    retry_if_busy(|| self.read_local(&file, group))?;
                }
            }
            Source::Remote(backend) => {
                let max_gap = if backend.depth() > 1 { backend.read_size() as u64 } else { 0 };
                neighbours(parts, max_gap).try_for_each(|it| self.read_remote(&**backend, it))?;
            }
            Source::Packed(container) => {
                for part in parts.iter_mut().filter(|part| !part.bytes.is_empty()) {
                    self.pass(container, part.offset).read_exact_at(part.bytes, part.offset)?;
                }
            }
            Source::Spliced(spliced) => {
                for Part { offset, bytes } in parts.iter_mut() {
                    match &spliced.patch {
                        Some(patch) => self.fill_patched(spliced, patch, *offset, bytes)?,
                        None => self.fill_runs(spliced, *offset, bytes)?,
                    }
                }
            }
        }
        parts.iter().for_each(|part| span.tell_observer(part.offset - span.offset, part.bytes));
        Ok(())
    }

    /// Reads each source once for all its runs, so that a few replaced pages do not split a large
    /// read.
    fn fill_runs(&mut self, spliced: &Spliced, start: u64, bytes: &mut [u8]) -> io::Result<()> {
        let range = start..start + bytes.len() as u64;
        let (mut rest, mut position) = (bytes, start);
        let mut by_source: Vec<(usize, Vec<Part<'_>>)> = Vec::new();
        for run in spliced.runs_in(range) {
            let (zeros, others) = rest.split_at_mut((run.start - position) as usize);
            zeros.fill(0);
            let (bytes, others) = others.split_at_mut((run.end - run.start) as usize);
            (rest, position) = (others, run.end);
            let part = Part { offset: run.offset, bytes };
            match by_source.iter_mut().rfind(|(source, _)| *source == run.source) {
                Some((_, parts)) => parts.push(part),
                None => by_source.push((run.source, vec![part])),
            }
        }
        rest.fill(0);
        let fill = |(source, mut parts): (usize, Vec<_>)| {
            self.fill_parts(&spliced.sources[source], &mut parts)
        };
        by_source.into_iter().try_for_each(fill)
    }

    fn fill_patched(
        &mut self,
        spliced: &Spliced,
        Patched { ranges, patch }: &Patched,
        start: u64,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let (end, block_size) = (start + bytes.len() as u64, patch.block_size() as u64);
        let next = ranges.get(ranges.partition_point(|range| range.end <= start));
        if next.is_none_or(|range| range.start >= end) {
            return self.fill_runs(spliced, start, bytes);
        }
        let whole = start - start % block_size..end.next_multiple_of(block_size);
        if whole == (start..end) {
            self.fill_runs(spliced, start, bytes)?;
            return patch.apply(start, bytes);
        }
        let mut blocks = vec![0; (whole.end - whole.start) as usize];
        self.fill_runs(spliced, whole.start, &mut blocks)?;
        patch.apply(whole.start, &mut blocks)?;
        bytes.copy_from_slice(&blocks[(start - whole.start) as usize..][..bytes.len()]);
        Ok(())
    }

    /// Fills the parts with one `preadv`, which reads the gaps between them into a scratch buffer.
    fn read_local(&mut self, file: &File, parts: &mut [Part<'_>]) -> io::Result<()> {
        if let [Part { offset, bytes }] = parts {
            let is_cut = |error: &io::Error| error.kind() == io::ErrorKind::UnexpectedEof;
            return file
                .read_exact_at(bytes, *offset)
                .map_err(|it| if is_cut(&it) { has_shrunk() } else { it });
        }
        let gap_bytes: u64 = parts.windows(2).map(|pair| pair[1].offset - pair[0].end()).sum();
        self.scratch.resize(self.scratch.len().max(gap_bytes as usize), 0);
        let (mut scratch, mut position) = (&mut self.scratch[..], parts[0].offset);
        let (mut slices, mut end) = (Vec::with_capacity(2 * parts.len()), position);
        for part in parts {
            let (gap, rest) = scratch.split_at_mut((part.offset - end) as usize);
            (scratch, end) = (rest, part.end());
            let wanted = [gap, part.bytes].into_iter().filter(|bytes| !bytes.is_empty());
            slices.extend(wanted.map(IoSliceMut::new));
        }
        let mut slices = &mut slices[..];
        while position < end {
            match preadv(file, slices, position.try_into().map_err(io::Error::other)?) {
                Ok(0) => return Err(has_shrunk()),
                Ok(len) => {
                    IoSliceMut::advance_slices(&mut slices, len);
                    position += len as u64;
                }
                Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn read_remote(&mut self, backend: &dyn Backend, parts: &mut [Part<'_>]) -> io::Result<()> {
        if let [Part { offset, bytes }] = parts {
            return read_backend(backend, bytes, *offset);
        }
        let (start, end) = (parts[0].offset, parts[parts.len() - 1].end());
        self.scratch.resize((end - start) as usize, 0);
        read_backend(backend, &mut self.scratch, start)?;
        for Part { offset, bytes } in parts {
            bytes.copy_from_slice(&self.scratch[(*offset - start) as usize..][..bytes.len()]);
        }
        Ok(())
    }

    fn open(&mut self, file: &LocalFile) -> io::Result<Arc<File>> {
        if let LocalFile::Unnamed(open) = file {
            return Ok(Arc::clone(open));
        }
        if let Some((_, open)) =
            self.files.iter().find(|(known, _)| known.address() == file.address())
        {
            return Ok(Arc::clone(open));
        }
        if self.files.len() == MAX_OPEN {
            self.files.remove(0);
        }
        let open = Arc::new(file.open()?);
        self.files.push((file.clone(), Arc::clone(&open)));
        Ok(open)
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

fn read_backend(backend: &dyn Backend, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match backend.read_at(&mut bytes[done..], offset + done as u64) {
            Ok(0) => return Err(has_shrunk()),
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

fn has_shrunk() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the file has shrunk since it was measured")
}
