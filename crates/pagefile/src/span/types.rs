//! The kinds of span, and how they are made.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use readstream::{Backend, Caching, Descriptor};

use crate::scan_options::ScanOptions;

/// Where the bytes of one file lie: in a file of their own, within an archive, or in several places.
#[derive(Clone)]
pub struct FileSpan {
    pub(super) source: Source,
    /// Where the span begins in its source.
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) tap: Option<Arc<Tap>>,
}

// A span is immutable, and so is whatever its source shows through it.
impl UnwindSafe for FileSpan {}
impl RefUnwindSafe for FileSpan {}

#[derive(Clone)]
pub(super) enum Source {
    Local(LocalFile),
    Remote(Arc<dyn Backend>),
    Packed(Arc<dyn Container>),
    Spliced(Arc<Spliced>),
}

#[derive(Clone, Debug)]
pub(super) enum LocalFile {
    /// It is opened when it is read, so that there can be any number of spans.
    Named(Arc<Path>),
    /// The same, in a folder that is open.
    InFolder(Arc<(Arc<File>, PathBuf)>),
    Unnamed(Arc<File>),
}

impl LocalFile {
    /// Tells it from any other that is alive.
    pub fn address(&self) -> usize {
        match self {
            Self::Named(path) => Arc::as_ptr(path).addr(),
            Self::InFolder(place) => Arc::as_ptr(place).addr(),
            Self::Unnamed(file) => Arc::as_ptr(file).addr(),
        }
    }

    pub fn open(&self) -> io::Result<File> {
        match self {
            Self::Named(path) => File::open(path),
            Self::InFolder(place) => {
                let (name, flags) =
                    (place.1.file_name().unwrap_or_default(), OFlag::O_RDONLY | OFlag::O_CLOEXEC);
                Ok(openat(&place.0, name, flags, Mode::empty())?.into())
            }
            Self::Unnamed(file) => file.try_clone(),
        }
    }

    pub fn descriptor(&self, caching: Caching) -> io::Result<Descriptor> {
        match self {
            Self::Named(path) => Descriptor::open(path, caching),
            Self::InFolder(place) if caching != Caching::Buffered => {
                Descriptor::open(&place.1, caching)
            }
            _ => self.open().map(Descriptor::from),
        }
    }
}

/// Bytes that can only be read from their start, such as those of a compressed file.
pub trait Container: fmt::Debug + Send + Sync {
    /// The bytes that a whole pass reads from storage.
    fn stored_size(&self) -> u64;

    /// Whether a pass spends much of its time waiting for a network.
    fn is_remote(&self) -> bool {
        false
    }

    /// Starts a pass. It should read its input with a [`SpanReader`](super::SpanReader) that has
    /// these options, so that the rate limit, progress and cancellation apply.
    ///
    /// # Errors
    /// If the input cannot be opened.
    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>>;
}

/// Changes blocks after they are read.
pub trait Patch: Send + Sync {
    /// Changes `bytes`, which are whole blocks of the patched span from `offset` on.
    ///
    /// # Errors
    /// If one of the blocks cannot be changed as it should be.
    fn apply(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// The size of those blocks.
    fn block_size(&self) -> usize {
        8192
    }
}

/// Sees the bytes of a span as others read them, so that a file's checksum costs no second read.
pub trait Observer: Send + Sync {
    /// Is called with parts of `file` in any order, from any thread, perhaps twice or never.
    fn observe(&self, file: usize, offset: u64, bytes: &[u8]);
}

pub(super) struct Tap {
    observer: Arc<dyn Observer>,
    file: usize,
    /// Where the observed file begins in the span's source.
    origin: u64,
}

/// What lies between the runs is zeros.
pub(super) struct Spliced {
    pub sources: Vec<FileSpan>,
    /// In order, and without overlaps.
    pub runs: Vec<Run>,
    pub patch: Option<Patched>,
    /// The runs that a read stream can read straight from their source, once that has been asked.
    pub direct_runs: OnceLock<Vec<DirectRun>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub start: u64,
    pub end: u64,
    /// A position in [`Spliced::sources`], and where the run begins in that span.
    pub source: usize,
    pub offset: u64,
}

pub(super) struct Patched {
    /// In order, and without overlaps.
    pub ranges: Vec<Range<u64>>,
    pub patch: Arc<dyn Patch>,
}

/// A local or remote span, and where it begins in a splice.
#[derive(Clone)]
pub(super) struct DirectRun {
    pub start: u64,
    pub span: FileSpan,
}

impl FileSpan {
    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn in_folder(folder: Arc<File>, path: PathBuf, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::InFolder(Arc::new((folder, path)))), size)
    }

    pub(super) fn new(source: Source, size: u64) -> Self {
        Self { source, offset: 0, size, tap: None }
    }

    /// Shows the observer `bytes`, which were read from `start` on.
    #[inline]
    pub(super) fn tell_observer(&self, start: u64, bytes: &[u8]) {
        if let Some(tap) = &self.tap {
            tap.observer.observe(tap.file, self.offset + start - tap.origin, bytes);
        }
    }
}

#[doc(hidden)]
impl FileSpan {
    /// A file of this size.
    pub fn local(path: impl Into<Arc<Path>>, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::Named(path.into())), size)
    }

    /// The start of a file that has no name, such as a temporary one.
    pub fn unnamed(file: Arc<File>, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::Unnamed(file)), size)
    }

    /// The start of a backend.
    pub fn remote(backend: Arc<dyn Backend>, size: u64) -> Self {
        Self::new(Source::Remote(backend), size)
    }

    /// The start of a container's unpacked bytes.
    pub fn packed(container: Arc<dyn Container>, size: u64) -> Self {
        Self::new(Source::Packed(container), size)
    }

    /// Bytes in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let size = bytes.len() as u64;
        Self::remote(Arc::new(Memory(bytes)), size)
    }

    /// As much of a range as the span has.
    #[must_use]
    pub fn slice(&self, range: Range<u64>) -> Self {
        let start = range.start.min(self.size);
        let size = range.end.min(self.size).saturating_sub(start);
        Self { offset: self.offset + start, size, ..self.clone() }
    }

    /// The same span, whose bytes `observer` sees as those of `file` when they are read.
    #[must_use]
    pub fn observed(self, observer: Arc<dyn Observer>, file: usize) -> Self {
        Self { tap: Some(Arc::new(Tap { observer, file, origin: self.offset })), ..self }
    }

    /// Whether any of it lies in a [`Container`], where each read out of order costs a pass.
    pub fn is_packed(&self) -> bool {
        match &self.source {
            Source::Local(_) | Source::Remote(_) => false,
            Source::Packed(_) => true,
            Source::Spliced(spliced) => spliced.sources.iter().any(Self::is_packed),
        }
    }

    /// Whether reading it means waiting for a backend.
    pub fn is_remote(&self) -> bool {
        self.remote_reads().is_some()
    }

    /// The container of the first packed byte in `range`, and the part of it that `range` needs.
    pub fn packed_range(&self, range: Range<u64>) -> Option<(&Arc<dyn Container>, Range<u64>)> {
        let range = self.offset + range.start..self.offset + range.end;
        match &self.source {
            Source::Local(_) | Source::Remote(_) => None,
            Source::Packed(container) => Some((container, range)),
            Source::Spliced(_) if !self.is_packed() => None,
            Source::Spliced(spliced) => spliced
                .runs_in(range)
                .filter_map(|run| spliced.sources[run.source].packed_range(run.in_source()))
                .reduce(|(first, a), (other, b)| match Arc::ptr_eq(first, other) {
                    true => (first, a.start.min(b.start)..a.end.max(b.end)),
                    false => (first, a),
                }),
        }
    }

    /// The bytes per read and the reads in flight that suit it, if any of it is remote.
    pub(crate) fn remote_reads(&self) -> Option<(usize, u32)> {
        match &self.source {
            Source::Local(_) | Source::Packed(_) => None,
            Source::Remote(backend) => {
                (backend.depth() > 1).then(|| (backend.read_size(), backend.depth()))
            }
            Source::Spliced(spliced) => spliced.sources.iter().filter_map(Self::remote_reads).max(),
        }
    }
}

impl Spliced {
    /// The runs that overlap `range`, cut to it.
    pub fn runs_in(&self, range: Range<u64>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        let overlapping = self.runs[first..].iter().take_while(move |run| run.start < range.end);
        overlapping.map(move |run| {
            let (start, end) = (run.start.max(range.start), run.end.min(range.end));
            Run { start, end, source: run.source, offset: run.offset + (start - run.start) }
        })
    }
}

impl Run {
    pub fn in_source(&self) -> Range<u64> {
        self.offset..self.offset + (self.end - self.start)
    }
}

impl fmt::Debug for FileSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source: &dyn fmt::Debug = match &self.source {
            Source::Local(file) => file,
            Source::Remote(_) => &"remote",
            Source::Packed(container) => container,
            Source::Spliced(_) => &"spliced",
        };
        let mut fields = f.debug_struct("FileSpan");
        fields.field("source", source).field("offset", &self.offset).field("size", &self.size);
        fields.finish_non_exhaustive()
    }
}

struct Memory(Vec<u8>);

impl Backend for Memory {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.get(offset as usize..).unwrap_or_default().read(buffer)
    }

    fn depth(&self) -> u32 {
        1
    }
}
