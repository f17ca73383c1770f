//! The kinds of span, and how they are made.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use readstream::{AsyncBackend, Backend, Caching, Descriptor};

use super::remote::{Memory, Object, Remote};
use crate::options::ScanOptions;

/// The location of one file's bytes: in a file of their own, in an archive, or in several places.
#[derive(Clone)]
pub struct FileSpan {
    pub(super) holder: Holder,
    /// Where the span begins in its holder.
    pub(super) offset: u64,
    pub(super) size: u64,
    pub(super) observation: Option<Arc<ObservedFile>>,
}

// A span is immutable, and so are the bytes that it refers to.
impl UnwindSafe for FileSpan {}
impl RefUnwindSafe for FileSpan {}

/// What holds the bytes of a span.
#[derive(Clone)]
pub(super) enum Holder {
    Local(LocalFile),
    Remote(Arc<Remote>),
    Packed(Arc<dyn Container>),
    Spliced(Arc<Spliced>),
}

impl Holder {
    /// Returns a number that differs from that of every other holder in memory.
    pub fn address(&self) -> usize {
        match self {
            Self::Local(file) => file.address(),
            Self::Remote(remote) => Arc::as_ptr(remote).addr(),
            Self::Packed(container) => Arc::as_ptr(container).addr(),
            Self::Spliced(spliced) => Arc::as_ptr(spliced).addr(),
        }
    }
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

    pub fn open(&self) -> io::Result<Arc<File>> {
        match self {
            Self::Unnamed(file) => Ok(Arc::clone(file)),
            _ => self.open_again().map(Arc::new),
        }
    }

    fn open_again(&self) -> io::Result<File> {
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

    /// Returns the device and the inode, which hard links share. A temporary file has none that
    /// lasts.
    fn inode(&self) -> Option<(u64, u64)> {
        let metadata = match self {
            Self::Named(path) => path.metadata(),
            Self::InFolder(place) => place.1.metadata(),
            Self::Unnamed(_) => return None,
        };
        metadata.ok().map(|it| (it.dev(), it.ino()))
    }

    pub fn descriptor(&self, caching: Caching) -> io::Result<Descriptor> {
        match self {
            Self::Named(path) => Descriptor::open(path, caching),
            Self::InFolder(place) if caching != Caching::Buffered => {
                Descriptor::open(&place.1, caching)
            }
            _ => self.open_again().map(Descriptor::from),
        }
    }
}

/// Bytes that can only be read from their start, such as those of a compressed file.
pub trait Container: fmt::Debug + Send + Sync {
    /// Returns the bytes as they are stored.
    fn stored(&self) -> &FileSpan;

    /// Starts a pass. It should read its input with a [`SpanReader`](super::SpanReader) that has
    /// these options, so that the rate limit, progress and cancellation apply.
    ///
    /// # Errors
    /// Fails if the input cannot be opened.
    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>>;
}

/// Changes blocks after they are read.
pub trait Patch: Send + Sync {
    /// Changes `bytes`, which are whole blocks of the patched span from `offset` on. Calls `reject`
    /// with the offset of each block to which a change cannot be applied.
    fn apply(&self, offset: u64, bytes: &mut [u8], reject: &mut dyn FnMut(u64, io::Error));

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
    /// read all of it, or put that off until the observer has seen more of the file.
    ///
    /// # Errors
    /// Fails if the file has changed or cannot be read.
    fn confirm(&self, file: usize, whole: &FileSpan) -> io::Result<()> {
        let _ = (file, whole);
        Ok(())
    }
}

pub(super) struct ObservedFile {
    observer: Arc<dyn Observer>,
    file: usize,
    /// Where the observed file begins in the span's holder.
    origin: u64,
    size: u64,
}

/// The contents of a spliced span. The gaps between its runs read as zeros.
pub(super) struct Spliced {
    pub sources: Vec<FileSpan>,
    /// The runs are sorted and do not overlap.
    pub runs: Vec<SpliceRun>,
    pub patch: Option<Patched>,
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) struct SpliceRun {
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

impl FileSpan {
    /// Returns the length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub(crate) fn in_folder(folder: Arc<File>, path: PathBuf, size: u64) -> Self {
        Self::new(Holder::Local(LocalFile::InFolder(Arc::new((folder, path)))), size)
    }

    pub(super) fn new(holder: Holder, size: u64) -> Self {
        Self { holder, offset: 0, size, observation: None }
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

impl FileSpan {
    /// Returns the span of a local file of this size.
    pub fn local(path: impl Into<Arc<Path>>, size: u64) -> Self {
        Self::new(Holder::Local(LocalFile::Named(path.into())), size)
    }

    /// Returns the span of the first `size` bytes of an open file, such as a temporary one.
    pub fn unnamed(file: Arc<File>, size: u64) -> Self {
        Self::new(Holder::Local(LocalFile::Unnamed(file)), size)
    }

    /// Returns the span of the first `size` bytes of an object in a remote store. Make one span for
    /// each object, and [slice](Self::slice) it, so that its parts are known to be stored together.
    pub fn remote(backend: Arc<dyn AsyncBackend>, size: u64) -> Self {
        Self::of_object(Object::new(backend, None), size)
    }

    /// Like [`remote`](Self::remote), for an object with an address that no other object has. The
    /// span then has a [fingerprint](Self::fingerprint).
    pub fn remote_at(address: &Path, backend: Arc<dyn AsyncBackend>, size: u64) -> Self {
        Self::of_object(Object::new(backend, Some(address.to_owned())), size)
    }

    fn of_object(object: Object, size: u64) -> Self {
        Self::new(Holder::Remote(Arc::new(Remote::Object(Arc::new(object)))), size)
    }

    /// Returns the span of the first `size` bytes of a backend that needs no network.
    pub fn from_backend(backend: Arc<dyn Backend>, size: u64) -> Self {
        Self::new(Holder::Remote(Arc::new(Remote::Local { backend, is_memory: false })), size)
    }

    /// Returns the span of the first `size` bytes of a container's decompressed contents.
    pub fn packed(container: Arc<dyn Container>, size: u64) -> Self {
        Self::new(Holder::Packed(container), size)
    }

    /// Returns the span of bytes in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let size = bytes.len() as u64;
        Self::new(
            Holder::Remote(Arc::new(Remote::Local {
                backend: Arc::new(Memory(bytes)),
                is_memory: true,
            })),
            size,
        )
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
        let observation = ObservedFile { observer, file, origin: self.offset, size: self.size };
        Self { observation: Some(Arc::new(observation)), ..self }
    }

    /// Asks the observer to [confirm](Observer::confirm) the stored file that holds the byte at
    /// `offset`. Call this for contents that are valid but could also be the result of damage.
    ///
    /// # Errors
    /// Fails if that file has changed or cannot be read.
    pub fn confirm(&self, offset: u64) -> io::Result<()> {
        let offset = self.offset + offset;
        match (self.observation.as_deref(), &self.holder) {
            (Some(&ObservedFile { ref observer, file, origin, size }), holder) => {
                observer.confirm(file, &Self { offset: origin, ..Self::new(holder.clone(), size) })
            }
            (None, Holder::Spliced(spliced)) => spliced
                .runs_in(offset..offset + 1)
                .try_for_each(|run| spliced.sources[run.source].confirm(run.offset)),
            (None, _) => Ok(()),
        }
    }

    /// Returns a hash of where the bytes are stored. Spans with the same fingerprint have the same
    /// bytes, even if they were found separately. There is none for bytes that are patched, in
    /// memory or in a temporary file.
    pub fn fingerprint(&self) -> Option<u64> {
        let hasher = &mut DefaultHasher::new();
        (std::mem::discriminant(&self.holder), self.offset, self.size).hash(hasher);
        match &self.holder {
            Holder::Local(file) => file.inode()?.hash(hasher),
            Holder::Remote(remote) => remote.object()?.address.as_ref()?.hash(hasher),
            Holder::Packed(container) => container.stored().fingerprint()?.hash(hasher),
            Holder::Spliced(spliced) if spliced.patch.is_some() => return None,
            Holder::Spliced(spliced) => {
                spliced.runs.hash(hasher);
                for source in &spliced.sources {
                    source.fingerprint()?.hash(hasher);
                }
            }
        }
        Some(hasher.finish())
    }

    /// Returns whether any part is in a [`Container`], where reading backwards needs a new pass.
    pub fn is_packed(&self) -> bool {
        match &self.holder {
            Holder::Local(_) | Holder::Remote(_) => false,
            Holder::Packed(_) => true,
            Holder::Spliced(spliced) => spliced.sources.iter().any(Self::is_packed),
        }
    }

    /// Returns whether any part is read from a backend with high latency.
    pub fn is_remote(&self) -> bool {
        self.remote_reads().is_some()
    }

    /// Returns whether dropping the span would free memory or temporary space.
    pub fn is_temporary(&self) -> bool {
        match &self.holder {
            Holder::Local(file) => {
                matches!(file, LocalFile::Unnamed(file) if Arc::strong_count(file) == 1)
            }
            Holder::Remote(remote) => matches!(**remote, Remote::Local { is_memory: true, .. }),
            Holder::Packed(_) => false,
            Holder::Spliced(spliced) => spliced.sources.iter().any(Self::is_temporary),
        }
    }

    /// Returns the container of the first packed byte in `range`, and the range of that container
    /// which must be read.
    pub fn packed_range(&self, range: Range<u64>) -> Option<(&Arc<dyn Container>, Range<u64>)> {
        match self.held_in(range, |holder| matches!(holder, Holder::Packed(_)))? {
            (Holder::Packed(container), range) => Some((container, range)),
            _ => None,
        }
    }

    /// Returns the first wanted holder that has a byte of `range`, and the range of that holder
    /// which must be read. This looks through splices.
    pub(super) fn held_in(
        &self,
        range: Range<u64>,
        is_wanted: fn(&Holder) -> bool,
    ) -> Option<(&Holder, Range<u64>)> {
        let range = self.offset + range.start..self.offset + range.end;
        let Holder::Spliced(spliced) = &self.holder else {
            return is_wanted(&self.holder).then_some((&self.holder, range));
        };
        spliced
            .runs_in(range)
            .filter_map(|run| spliced.sources[run.source].held_in(run.in_source(), is_wanted))
            .reduce(|(first, a), (other, b)| match first.address() == other.address() {
                true => (first, a.start.min(b.start)..a.end.max(b.end)),
                false => (first, a),
            })
    }

    /// Returns the best read size and number of reads in flight, if any part is remote.
    pub(crate) fn remote_reads(&self) -> Option<(usize, u32)> {
        match &self.holder {
            Holder::Local(_) | Holder::Packed(_) => None,
            Holder::Remote(remote) => {
                remote.object().map(|object| (object.read_size(), object.depth().get()))
            }
            Holder::Spliced(spliced) => spliced.sources.iter().filter_map(Self::remote_reads).max(),
        }
    }
}

impl Spliced {
    /// Returns the runs that overlap `range`, trimmed to it.
    pub fn runs_in(&self, range: Range<u64>) -> impl Iterator<Item = SpliceRun> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        let overlapping = self.runs[first..].iter().take_while(move |run| run.start < range.end);
        overlapping.map(move |run| {
            let (start, end) = (run.start.max(range.start), run.end.min(range.end));
            SpliceRun { start, end, source: run.source, offset: run.offset + (start - run.start) }
        })
    }
}

impl SpliceRun {
    pub fn in_source(&self) -> Range<u64> {
        self.offset..self.offset + (self.end - self.start)
    }
}

impl fmt::Debug for FileSpan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holder: &dyn fmt::Debug = match &self.holder {
            Holder::Local(file) => file,
            Holder::Remote(_) => &"remote",
            Holder::Packed(container) => container,
            Holder::Spliced(_) => &"spliced",
        };
        let mut fields = f.debug_struct("FileSpan");
        fields.field("holder", holder).field("offset", &self.offset).field("size", &self.size);
        fields.finish_non_exhaustive()
    }
}

/// Builds a span from runs of zeros and of other spans, from its start to its end.
#[derive(Debug, Default)]
pub struct Splice {
    sources: Vec<FileSpan>,
    /// The position of each source, so that the runs of one source are read together.
    positions: HashMap<SourceKey, usize>,
    runs: Vec<SpliceRun>,
    size: u64,
}

/// The addresses of a span's holder and observer. `Splice::sources` keeps both alive.
type SourceKey = (usize, usize);

fn identity(span: &FileSpan) -> SourceKey {
    (span.holder.address(), span.observation.as_ref().map_or(0, |it| Arc::as_ptr(it).addr()))
}

impl Splice {
    /// Returns an empty splice.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the number of bytes that have been appended.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Appends zeros.
    pub fn push_zeros(&mut self, len: u64) {
        self.size += len;
    }

    /// Appends a range of `span`, with zeros for the part that lies past the span's end.
    pub fn push(&mut self, span: &FileSpan, range: Range<u64>) {
        let (start, end) = (self.size, self.size + range.end.saturating_sub(range.start));
        let held = span.offset + range.start.min(span.size)..span.offset + range.end.min(span.size);
        match &span.holder {
            _ if held.is_empty() => {}
            // Copying the inner runs keeps a long chain of splices only one level deep.
            Holder::Spliced(inner) if inner.patch.is_none() && span.observation.is_none() => {
                for run in inner.runs_in(held.clone()) {
                    self.size = start + (run.start - held.start);
                    self.push(&inner.sources[run.source], run.in_source());
                }
            }
            _ => self.push_run(span, held),
        }
        self.size = end;
    }

    /// `range` counts from the start of the span's holder.
    fn push_run(&mut self, span: &FileSpan, range: Range<u64>) {
        let source = *self.positions.entry(identity(span)).or_insert(self.sources.len());
        if source == self.sources.len() {
            self.sources.push(FileSpan { offset: 0, size: 0, ..span.clone() });
        }
        self.sources[source].size = self.sources[source].size.max(range.end);
        let (start, end) = (self.size, self.size + (range.end - range.start));
        match self.runs.last_mut() {
            Some(last)
                if (last.source, last.end, last.in_source().end)
                    == (source, start, range.start) =>
            {
                last.end = end;
            }
            _ => self.runs.push(SpliceRun { start, end, source, offset: range.start }),
        }
    }

    /// Returns the finished span.
    pub fn finish(self) -> FileSpan {
        match self.runs[..] {
            [run] if (run.start, run.end) == (0, self.size) => {
                self.sources[run.source].slice(run.in_source())
            }
            _ => self.into_span(None),
        }
    }

    fn into_span(mut self, patch: Option<Patched>) -> FileSpan {
        self.runs.shrink_to_fit();
        let Self { sources, runs, size, .. } = self;
        let spliced = Spliced { sources, runs, patch };
        FileSpan::new(Holder::Spliced(Arc::new(spliced)), size)
    }
}

impl FileSpan {
    /// Returns the same span, with `patch` applied to each read that overlaps one of `ranges`.
    #[must_use]
    pub fn patched(self, mut ranges: Vec<Range<u64>>, patch: Arc<dyn Patch>) -> Self {
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        let mut splice = Splice::new();
        splice.push(&self, 0..self.size);
        splice.into_span(Some(Patched { ranges, patch }))
    }
}
