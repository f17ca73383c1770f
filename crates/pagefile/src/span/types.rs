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

/// The location of one file's bytes: in a file of their own, in an archive, or in several places.
#[derive(Clone)]
pub struct FileSpan {
    pub(super) source: Source,
    /// Where the span begins in its source.
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) observation: Option<Arc<Observation>>,
}

// A span is immutable, and so are the bytes that it refers to.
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
    /// The file is opened only when it is read, so spans do not use up file descriptors.
    Named(Arc<Path>),
    /// Like `Named`, but opened relative to an open directory, which is faster.
    InFolder(Arc<(Arc<File>, PathBuf)>),
    Unnamed(Arc<File>),
}

impl LocalFile {
    /// Returns a number that differs from that of every other `LocalFile` in memory.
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
    /// Returns the number of bytes that a whole pass reads from storage.
    fn stored_size(&self) -> u64;

    /// Returns whether a pass spends much of its time waiting for a network.
    fn is_remote(&self) -> bool {
        false
    }

    /// Starts a pass. It should read its input with a [`SpanReader`](super::SpanReader) that has
    /// these options, so that the rate limit, progress and cancellation apply.
    ///
    /// # Errors
    /// Fails if the input cannot be opened.
    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>>;
}

/// Changes blocks after they are read.
pub trait Patch: Send + Sync {
    /// Changes `bytes`, which are whole blocks of the patched span from `offset` on.
    ///
    /// # Errors
    /// Fails if a change cannot be applied to one of the blocks.
    fn apply(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Returns the size of a block in bytes.
    fn block_size(&self) -> usize {
        8192
    }
}

/// Receives the bytes of a span while they are read, so that a file's checksum needs no second
/// read.
pub trait Observer: Send + Sync {
    /// Receives a part of `file`. Parts come in any order and from any thread, and a part may come
    /// twice or not at all.
    fn observe(&self, file: usize, offset: u64, bytes: &[u8]);

    /// Confirms that `file`, whose bytes are `whole`, has not changed since it was written. This may
    /// read all of it.
    ///
    /// # Errors
    /// Fails if the file has changed or cannot be read.
    fn confirm(&self, file: usize, whole: &FileSpan) -> io::Result<()> {
        let _ = (file, whole);
        Ok(())
    }
}

pub(super) struct Observation {
    observer: Arc<dyn Observer>,
    file: usize,
    /// Where the observed file begins in the span's source.
    origin: u64,
    size: u64,
}

/// The contents of a spliced span. The gaps between its runs read as zeros.
pub(super) struct Spliced {
    pub sources: Vec<FileSpan>,
    /// The runs are sorted and do not overlap.
    pub runs: Vec<Run>,
    pub patch: Option<Patched>,
    /// The runs that a read stream can read directly from their source. They are found on first
    /// use.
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
    /// The ranges are sorted and do not overlap.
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
    /// Returns the length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn in_folder(folder: Arc<File>, path: PathBuf, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::InFolder(Arc::new((folder, path)))), size)
    }

    pub(super) fn new(source: Source, size: u64) -> Self {
        Self { source, offset: 0, size, observation: None }
    }

    /// Passes `bytes`, which were read from `start` on, to the observer.
    #[inline]
    pub(super) fn tell_observer(&self, start: u64, bytes: &[u8]) {
        if let Some(observation) = &self.observation {
            observation.observer.observe(
                observation.file,
                self.offset + start - observation.origin,
                bytes,
            );
        }
    }
}

#[doc(hidden)]
impl FileSpan {
    /// Returns the span of a local file of this size.
    pub fn local(path: impl Into<Arc<Path>>, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::Named(path.into())), size)
    }

    /// Returns the span of the first `size` bytes of an open file, such as a temporary one.
    pub fn unnamed(file: Arc<File>, size: u64) -> Self {
        Self::new(Source::Local(LocalFile::Unnamed(file)), size)
    }

    /// Returns the span of the first `size` bytes of a backend.
    pub fn remote(backend: Arc<dyn Backend>, size: u64) -> Self {
        Self::new(Source::Remote(backend), size)
    }

    /// Returns the span of the first `size` bytes of a container's decompressed contents.
    pub fn packed(container: Arc<dyn Container>, size: u64) -> Self {
        Self::new(Source::Packed(container), size)
    }

    /// Returns the span of bytes in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let size = bytes.len() as u64;
        Self::remote(Arc::new(Memory(bytes)), size)
    }

    /// Returns the part of the span within `range`.
    #[must_use]
    pub fn slice(&self, range: Range<u64>) -> Self {
        let start = range.start.min(self.size);
        let size = range.end.min(self.size).saturating_sub(start);
        Self { offset: self.offset + start, size, ..self.clone() }
    }

    /// Returns the same span. When its bytes are read, `observer` receives them as those of `file`.
    #[must_use]
    pub fn observed(self, observer: Arc<dyn Observer>, file: usize) -> Self {
        let observation = Observation { observer, file, origin: self.offset, size: self.size };
        Self { observation: Some(Arc::new(observation)), ..self }
    }

    /// Asks the observer to [confirm](Observer::confirm) the stored file that holds the byte at
    /// `offset`. Call this for contents that are valid but could also be the result of damage.
    ///
    /// # Errors
    /// Fails if that file has changed or cannot be read.
    pub fn confirm(&self, offset: u64) -> io::Result<()> {
        let offset = self.offset + offset;
        match (self.observation.as_deref(), &self.source) {
            (Some(&Observation { ref observer, file, origin, size }), source) => {
                observer.confirm(file, &Self { offset: origin, ..Self::new(source.clone(), size) })
            }
            (None, Source::Spliced(spliced)) => spliced
                .runs_in(offset..offset + 1)
                .try_for_each(|run| spliced.sources[run.source].confirm(run.offset)),
            (None, _) => Ok(()),
        }
    }

    /// Returns whether any part is in a [`Container`], where reading backwards needs a new pass.
    pub fn is_packed(&self) -> bool {
        match &self.source {
            Source::Local(_) | Source::Remote(_) => false,
            Source::Packed(_) => true,
            Source::Spliced(spliced) => spliced.sources.iter().any(Self::is_packed),
        }
    }

    /// Returns whether any part is read from a backend with high latency.
    pub fn is_remote(&self) -> bool {
        self.remote_reads().is_some()
    }

    /// Returns the container of the first packed byte in `range`, and the range of that container
    /// which must be read.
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

    /// Returns the best read size and number of reads in flight, if any part is remote.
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
    /// Returns the runs that overlap `range`, trimmed to it.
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
