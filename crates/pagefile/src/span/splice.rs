//! Builds a span from parts of other spans.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::types::{FileSpan, Patch, Patched, Run, Source, Spliced};

/// Builds a span from runs of zeros and of other spans, from its start to its end.
#[derive(Debug, Default)]
pub struct Splice {
    sources: Vec<FileSpan>,
    /// The position of each source, so that the runs of one source are read together.
    positions: HashMap<Identity, usize>,
    runs: Vec<Run>,
    size: u64,
}

/// The addresses of a span's source and observer. `Splice::sources` keeps both alive.
type Identity = (usize, usize);

fn identity(span: &FileSpan) -> Identity {
    let source = match &span.source {
        Source::Local(file) => file.address(),
        Source::Remote(backend) => Arc::as_ptr(backend).addr(),
        Source::Packed(container) => Arc::as_ptr(container).addr(),
        Source::Spliced(spliced) => Arc::as_ptr(spliced).addr(),
    };
    (source, span.observation.as_ref().map_or(0, |observation| Arc::as_ptr(observation).addr()))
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
        match &span.source {
            _ if held.is_empty() => {}
            // Copying the inner runs keeps a long chain of splices only one level deep.
            Source::Spliced(inner) if inner.patch.is_none() && span.observation.is_none() => {
                for run in inner.runs_in(held.clone()) {
                    self.size = start + (run.start - held.start);
                    self.push(&inner.sources[run.source], run.in_source());
                }
            }
            _ => self.push_run(span, held),
        }
        self.size = end;
    }

    /// `range` counts from the start of the span's source.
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
            _ => self.runs.push(Run { start, end, source, offset: range.start }),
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
        let spliced = Spliced { sources, runs, patch, direct_runs: OnceLock::new() };
        FileSpan::new(Source::Spliced(Arc::new(spliced)), size)
    }
}

#[doc(hidden)]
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
