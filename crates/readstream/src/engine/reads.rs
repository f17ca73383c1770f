//! A stream's reads, from their first item until their last page has been consumed.

use std::mem;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::task::{Poll, ready};

use super::planner::Plan;
use super::repeats::Repeats;
use super::{At, Extents};
use crate::block::{Span, Unit};
use crate::buffer::{Filled, Spares};
use crate::io::{Caller, Failure, Outcome, Reader, Request, SharedReader, Target, Ticket, Wait};
use crate::options::TraceFn;
use crate::page::Contents;
use crate::pool::{Frame, Pool};
use crate::{Cause, Error, Extent, ReadTrace, Storage, StreamOptions, memory};

pub(super) struct Reads {
    /// By ticket.
    slots: Vec<Read>,
    free: Vec<Ticket>,
    /// The read that the planner is still extending.
    pub pending: Option<Ticket>,
    /// The read whose last item was delivered last. The consumer may be borrowing its buffer.
    pub spent: Option<Ticket>,
    /// A reset has left reads that nobody wants.
    pub has_orphans: bool,
    /// Reads that have started and that the kernel may not have been told of.
    pub unflushed: u32,
    repeats: Repeats,
    pub spares: Spares,
    pub reader: Arc<SharedReader>,
    block_size: usize,
    /// Whether the storage is to check what is read. Reads then cover whole blocks.
    pub checks_blocks: bool,
    trace: Option<Arc<TraceFn>>,
}

#[derive(Default)]
pub(super) struct Read {
    pub stage: Stage,
    /// The queued items that come from this read.
    pub users: u32,
    /// Set when it starts.
    pub plan: Plan,
    /// The parts of its span that no item asked for. They are neither checked nor shared.
    pub gaps: Vec<Range<u64>>,
    /// The blocks that were queued when it started.
    distance: u32,
    /// Set when it finishes, unless it filled frames.
    buffer: Filled,
    pub failures: Vec<Failure>,
    /// Empty lists, kept for their allocations.
    target: Target,
}

#[derive(Default)]
pub(super) enum Stage {
    Pending(Extent),
    Started,
    Finished,
    #[default]
    Retired,
}

impl Read {
    /// The first byte of `span` that could not be delivered, and why.
    #[inline]
    pub fn failure_of(&self, span: Span) -> Option<(u64, Arc<Cause>)> {
        let failures = self.failures.iter().filter(|failure| span.overlaps(&failure.bytes));
        let first = failures.min_by_key(|failure| failure.bytes.start)?;
        Some((first.bytes.start.max(span.start), Arc::clone(&first.cause)))
    }
}

impl Reads {
    pub fn new(
        options: &StreamOptions,
        extents: &Extents,
        pool: Option<Arc<Pool>>,
        caller: Caller,
        unit: Unit,
    ) -> Result<Self, Error> {
        let block_size = extents.block_size;
        Ok(Self {
            slots: Vec::new(),
            free: Vec::new(),
            pending: None,
            spent: None,
            has_orphans: false,
            unflushed: 0,
            repeats: Repeats::default(),
            spares: Spares::new(options.memory_blocks(block_size) * block_size, options.caching),
            reader: SharedReader::new(caller, Reader::new(options, pool, caller)?),
            block_size,
            checks_blocks: unit == Unit::Blocks || extents.storage.has_check(),
            trace: options.trace.clone(),
        })
    }

    pub fn tickets(&self) -> Range<Ticket> {
        0..self.slots.len()
    }

    pub fn open(&mut self, extent: Extent) -> Ticket {
        let ticket = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Read::default());
            self.slots.len() - 1
        });
        self.slots[ticket].stage = Stage::Pending(extent);
        ticket
    }

    /// Finds a read that has started and that a repeat of `span` can share. If that is the spent
    /// one, it is spent no longer.
    #[inline]
    pub fn share(&mut self, span: Span) -> Option<Ticket> {
        let slots = &self.slots;
        let ticket = self.repeats.find(span, |ticket| {
            let Read { failures, gaps, .. } = &slots[ticket];
            failures.is_empty() && !gaps.iter().any(|gap| span.overlaps(gap))
        })?;
        self.spent.take_if(|spent| *spent == ticket);
        Some(ticket)
    }

    /// Hands a read to the I/O method, and returns what it will read. That may be less than was
    /// planned, or nothing, since other streams may have claimed some of the frames by now.
    pub fn start(
        &mut self,
        ticket: Ticket,
        mut plan: Plan,
        frames: &[Arc<Frame>],
        distance: u32,
        urgent: bool,
    ) -> Option<Plan> {
        // Whoever sees one of the claims will lock the reader, and must then find the read.
        let mut reader = self.reader.lock();
        let (read, block_size) = (&mut self.slots[ticket], self.block_size);
        let Stage::Pending(extent) = mem::replace(&mut read.stage, Stage::Finished) else {
            unreachable!("a read starts once");
        };
        let target = &mut read.target;
        if frames.is_empty() {
            target.buffers.push(self.spares.take(plan.buffer_len));
            self.repeats.insert(ticket, plan.span);
        } else {
            // Take the first stretch that is left. Any frame that is still empty when the consumer
            // reaches it is read then.
            let claims = frames.iter().map(|it| Some((it, it.claim(&self.reader, ticket)?)));
            for (frame, buffer) in claims.skip_while(Option::is_none).map_while(|claim| claim) {
                let was_lost = buffer.len() != block_size;
                target.buffers.push(if was_lost { memory::aligned(block_size) } else { buffer });
                target.frames.push(Arc::clone(frame));
            }
            plan.span = Span::of_block(target.frames.first()?.block, block_size);
            plan.blocks = target.frames.len() as u32;
            plan.len = target.frames.len() * block_size;
            plan.span.end = plan.span.start + plan.len as u64;
        }
        (read.stage, read.plan, read.distance) = (Stage::Started, plan, distance);
        self.unflushed += 1;
        reader.start(Request {
            ticket,
            span: plan.span,
            blocks: plan.blocks,
            block_size,
            is_padded: plan.is_padded,
            lead: plan.lead,
            len: plan.len,
            offset: extent.position_of(plan.span.start, block_size) - plan.lead as u64,
            descriptor: extent.descriptor,
            target: mem::take(&mut read.target),
            window: 0..plan.len,
            urgent,
            avoids_ring: false,
        });
        Some(plan)
    }

    /// Hands the reads that were started since the last call to the kernel, as one batch.
    #[inline]
    pub fn flush(&mut self) -> Result<(), Error> {
        if mem::take(&mut self.unflushed) == 0 {
            return Ok(());
        }
        let mut reader = self.reader.lock();
        reader.flush().map_err(|cause| reader.error(cause))
    }

    /// Waits for a started read, which is then finished. Call [`inspect`](Self::inspect) next.
    pub fn wait(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<Result<Outcome, Error>> {
        let mut reader = self.reader.lock();
        ready!(reader.drive(ticket, wait)).map_err(|cause| reader.error(cause))?;
        let read = &mut self.slots[ticket];
        let outcome = reader.take(ticket, &mut read.target, &mut read.failures);
        read.buffer = read.target.buffers.pop().map(Filled::Owned).unwrap_or_default();
        read.stage = Stage::Finished;
        Poll::Ready(Ok(outcome))
    }

    /// Runs the caller's code on a finished read: the storage's check, and the trace.
    pub fn inspect(&mut self, ticket: Ticket, storage: &dyn Storage, outcome: &Outcome) {
        if outcome.was_withdrawn {
            return;
        }
        let (read, block_size) = (&mut self.slots[ticket], self.block_size as u64);
        // Frames were checked before they were published.
        if self.checks_blocks && read.plan.buffer_len > 0 {
            check(read, storage, block_size);
        }
        if let Some(trace) = &self.trace {
            let Span { file, start, end } = read.plan.span;
            trace(&ReadTrace {
                file,
                blocks: (start / block_size) as u32..end.div_ceil(block_size) as u32,
                started: outcome.started,
                elapsed: outcome.ended.saturating_sub(outcome.started),
                waited: outcome.waited,
                distance: read.distance,
            });
        }
    }

    /// Where a span lies in a finished read.
    #[inline(always)]
    pub fn locate(&self, ticket: Ticket, span: Span) -> At {
        let plan = &self.slots[ticket].plan;
        let start = plan.lead + (span.start - plan.span.start) as usize;
        At::Read(ticket, start..start + span.len())
    }

    #[inline(always)]
    pub fn contents(&mut self, ticket: Ticket, bytes: Range<usize>) -> Contents<'_> {
        Contents::Read(&mut self.slots[ticket].buffer, bytes, &self.spares)
    }

    /// Recycles a read's ticket and buffer, and returns the size of that buffer.
    pub fn retire(&mut self, ticket: Ticket) -> usize {
        let read = &mut self.slots[ticket];
        debug_assert!(!matches!(read.stage, Stage::Started | Stage::Retired));
        (read.stage, read.users) = (Stage::Retired, 0);
        read.gaps.clear();
        read.failures.clear();
        self.spares.put(mem::take(&mut read.buffer));
        self.repeats.remove(ticket);
        self.free.push(ticket);
        mem::take(&mut read.plan).buffer_len
    }

    /// Gives up all reads, and calls off those on which no work has been done.
    pub fn orphan_all(&mut self) {
        (self.pending, self.spent, self.has_orphans) = (None, None, true);
        self.reader.lock().withdraw_all();
    }
}

/// Has the storage check each stretch of blocks that was asked for and could be read.
fn check(read: &mut Read, storage: &dyn Storage, block_size: u64) {
    let Read { plan: Plan { span, lead, .. }, gaps, buffer, failures, .. } = read;
    let whole_blocks = |bytes: &Range<u64>| {
        bytes.start - bytes.start % block_size..bytes.end.next_multiple_of(block_size)
    };
    let mut unread: Vec<_> = failures.iter().map(|it| whole_blocks(&it.bytes)).collect();
    // The list of gaps serves as it is in the usual case, which then allocates nothing.
    let skipped = if unread.is_empty() {
        gaps
    } else {
        unread.extend_from_slice(gaps);
        &mut unread
    };
    skipped.sort_unstable_by_key(|bytes| bytes.start);

    let mut from = span.start;
    for skip in skipped.iter().chain([&(span.end..span.end)]) {
        if from < skip.start {
            let at = *lead + (from - span.start) as usize;
            let pages = &buffer.bytes()[at..][..(skip.start - from) as usize];
            storage.check(
                span.file.block((from / block_size) as u32),
                pages,
                &mut |number, why| {
                    let start = u64::from(number) * block_size;
                    let cause = Arc::new(Cause::Rejected(why));
                    failures.push(Failure { bytes: start..start + block_size, cause });
                },
            );
        }
        from = from.max(skip.end);
    }
}

impl Index<Ticket> for Reads {
    type Output = Read;

    #[inline]
    fn index(&self, ticket: Ticket) -> &Read {
        &self.slots[ticket]
    }
}

impl IndexMut<Ticket> for Reads {
    #[inline]
    fn index_mut(&mut self, ticket: Ticket) -> &mut Read {
        &mut self.slots[ticket]
    }
}
