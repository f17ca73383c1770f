//! Tracks each read of a stream, from its first item until its last page has been consumed.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::mem;
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;
use std::task::{Poll, ready};

use super::planner::PlannedRead;
use super::repeats::Repeats;
use crate::block::{Span, Ticket};
use crate::buffer::{Buffer, ReadBuffer};
use crate::descriptor::Medium;
use crate::error::FailedRange;
use crate::io::{ReadOutcome, ReadTarget, Request, SharedReader};
use crate::page::Contents;
use crate::pool::{Frame, Pool};
use crate::wait::{Caller, Wait};
use crate::{Cause, Error, Extent, IoMethod, ReadTrace, Storage, StreamOptions, memory};

pub(super) struct Reads {
    /// The reads, indexed by ticket.
    slots: Vec<Read>,
    free: Vec<Ticket>,
    /// The read that the planner is still extending.
    pub pending: Option<Ticket>,
    /// The read whose last item has just been delivered. The consumer may still be borrowing its
    /// buffer.
    pub consumed: Option<Ticket>,
    /// Whether a reset has left reads that no item needs.
    pub has_orphans: bool,
    /// The number of started reads that may not have been submitted to the kernel yet.
    pub unflushed: u32,
    repeats: Repeats,
    /// This is created for the first read, so a stream that stays on a fast path does without it.
    reader: OnceCell<Arc<SharedReader>>,
    pub options: StreamOptions,
    pool: Option<Arc<Pool>>,
    caller: Caller,
    block_size: usize,
    /// Whether the storage checks what is read. If so, reads cover whole blocks.
    pub checks_blocks: bool,
}

#[derive(Default)]
pub(super) struct Read {
    pub stage: Stage,
    /// The number of queued items that this read supplies.
    pub users: u32,
    /// This is set when the read starts.
    pub plan: PlannedRead,
    /// The parts of the span that no item requested. They are neither prepared nor shared.
    pub gaps: Vec<Range<u64>>,
    /// With a pool, the frames that a pending read will fill, in block order.
    pub frames: VecDeque<Arc<Frame>>,
    /// The number of blocks that were queued when the read started.
    distance: u32,
    /// This is set when the read finishes, unless the read filled frames.
    buffer: ReadBuffer,
    pub failures: Vec<FailedRange>,
    /// This is empty here. It is kept so that its list of frames needs no new allocation.
    target: ReadTarget,
}

#[derive(Default)]
pub(super) enum Stage {
    Pending(Extent),
    Started,
    Finished,
    #[default]
    Released,
}

/// Where the bytes of the next page are.
pub(super) enum At {
    /// In the buffer of a finished read.
    Read(Ticket, Range<usize>),
    /// In the buffer of the fast path for cached data.
    Cached(Range<usize>),
    Frame(Arc<Frame>),
    Empty,
}

impl Read {
    /// Returns the first byte of `span` that cannot be delivered, and the cause.
    #[inline]
    pub fn failure_of(&self, span: Span) -> Option<(u64, Arc<Cause>)> {
        let failures = self.failures.iter().filter(|failure| span.overlaps(&failure.bytes));
        let first = failures.min_by_key(|failure| failure.bytes.start)?;
        Some((first.bytes.start.max(span.start), Arc::clone(&first.cause)))
    }
}

impl Reads {
    #[inline(always)]
    pub fn new(
        options: StreamOptions,
        reader: Option<Arc<SharedReader>>,
        pool: Option<Arc<Pool>>,
        caller: Caller,
        block_size: usize,
        checks_blocks: bool,
    ) -> Self {
        Self {
            slots: Vec::new(),
            free: Vec::new(),
            pending: None,
            consumed: None,
            has_orphans: false,
            unflushed: 0,
            repeats: Repeats::default(),
            reader: reader.map(OnceCell::from).unwrap_or_default(),
            options,
            pool,
            caller,
            block_size,
            checks_blocks,
        }
    }

    /// Creates the reader now if that can fail, or if its clock has to start.
    #[inline]
    pub fn start_method(
        options: &StreamOptions,
        pool: &Option<Arc<Pool>>,
        caller: Caller,
    ) -> Result<Option<Arc<SharedReader>>, Error> {
        let StreamOptions { io_method, simulated_disk, trace, .. } = options;
        let is_needed = *io_method != IoMethod::Auto || simulated_disk.is_some() || trace.is_some();
        is_needed.then(|| SharedReader::new(options, pool.clone(), caller)).transpose()
    }

    pub fn reader(&self) -> &Arc<SharedReader> {
        let new = || SharedReader::new(&self.options, self.pool.clone(), self.caller);
        self.reader.get_or_init(|| new().expect("the method `auto` always starts"))
    }

    pub fn reader_if_started(&self) -> Option<&Arc<SharedReader>> {
        self.reader.get()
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

    /// Finds a started or finished read that already covers `span`. If that is the consumed read,
    /// it is put back into use.
    #[inline]
    pub fn share(&mut self, span: Span) -> Option<Ticket> {
        let slots = &self.slots;
        let ticket = self.repeats.find(span, |ticket| {
            let Read { failures, gaps, .. } = &slots[ticket];
            failures.is_empty() && !gaps.iter().any(|gap| span.overlaps(gap))
        })?;
        self.consumed.take_if(|consumed| *consumed == ticket);
        Some(ticket)
    }

    /// Passes a read to the I/O method, and returns the plan of what will really be read. With a
    /// pool, that may be less than `plan`, or nothing, because other streams may have claimed some
    /// of the frames in the meantime.
    pub fn start(
        &mut self,
        ticket: Ticket,
        mut plan: PlannedRead,
        distance: u32,
        urgent: bool,
    ) -> Option<PlannedRead> {
        // Lock the reader before claiming frames. A stream that sees a claim locks this reader, and
        // must then find the read in it.
        self.reader();
        let shared = self.reader.get().expect("it has just been created");
        let mut reader = shared.lock();
        let (read, block_size) = (&mut self.slots[ticket], self.block_size);
        let Stage::Pending(extent) = mem::replace(&mut read.stage, Stage::Finished) else {
            unreachable!("a read starts once");
        };
        let target = &mut read.target;
        if read.frames.is_empty() {
            if !matches!(extent.descriptor.medium(), Medium::AsyncBackend(..)) {
                target.buffer = Buffer::new(plan.buffer_len, extent.descriptor.is_direct());
            }
            self.repeats.insert(ticket, plan.span);
        } else {
            // Claim the first run of frames that are still empty. If a later frame is still empty
            // when the consumer reaches it, it is read at that time.
            let claims = read.frames.drain(..).map(|it| Some((it.claim(shared, ticket)?, it)));
            for (buffer, frame) in claims.skip_while(Option::is_none).map_while(|claim| claim) {
                let was_lost = buffer.len() != block_size;
                target
                    .frames
                    .push((frame, if was_lost { memory::aligned(block_size) } else { buffer }));
            }
            plan.span = Span::of_block(target.frames.first()?.0.block, block_size);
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
            front_padding: plan.front_padding,
            len: plan.len,
            offset: extent.position_of(plan.span.start, block_size) - plan.front_padding as u64,
            descriptor: extent.descriptor,
            target: mem::take(&mut read.target),
            window: 0..plan.len,
            urgent,
            avoids_ring: false,
            is_offloaded: false,
        });
        Some(plan)
    }

    /// Submits the reads that were started since the last call to the kernel, as one batch.
    #[inline]
    pub fn flush(&mut self) -> Result<(), Error> {
        if mem::take(&mut self.unflushed) == 0 {
            return Ok(());
        }
        let mut reader = self.reader().lock();
        reader.flush().map_err(|cause| reader.error(cause))
    }

    /// Waits for a started read and marks it as finished. Call [`inspect`](Self::inspect) next.
    pub fn wait(&mut self, ticket: Ticket, wait: Wait<'_>) -> Poll<Result<ReadOutcome, Error>> {
        let mut reader = self.reader.get().expect("a read has started").lock();
        ready!(reader.drive(ticket, wait)).map_err(|cause| reader.error(cause))?;
        let read = &mut self.slots[ticket];
        let outcome = reader.take(ticket, &mut read.target, &mut read.failures);
        read.buffer = ReadBuffer::Owned(mem::take(&mut read.target.buffer));
        read.stage = Stage::Finished;
        Poll::Ready(Ok(outcome))
    }

    /// Runs the caller's code for a finished read: [`Storage::prepare`] and the trace function.
    pub fn inspect(&mut self, ticket: Ticket, storage: &dyn Storage, outcome: &ReadOutcome) {
        if outcome.was_withdrawn {
            return;
        }
        let (read, block_size) = (&mut self.slots[ticket], self.block_size as u64);
        // A read without a buffer filled frames, and those were prepared when they were published.
        if self.checks_blocks && read.plan.buffer_len > 0 {
            prepare(read, storage, block_size);
        }
        if let Some(trace) = &self.options.trace {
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

    /// Returns where `span` is in the buffer of a finished read.
    #[inline(always)]
    pub fn locate(&self, ticket: Ticket, span: Span) -> At {
        let plan = &self.slots[ticket].plan;
        let start = plan.front_padding + (span.start - plan.span.start) as usize;
        At::Read(ticket, start..start + span.len())
    }

    #[inline(always)]
    pub fn contents(&mut self, ticket: Ticket, bytes: Range<usize>) -> Contents<'_> {
        Contents::Read(&mut self.slots[ticket].buffer, bytes)
    }

    /// Frees a read's ticket and buffer for reuse, and returns the size of the buffer.
    pub fn release(&mut self, ticket: Ticket) -> usize {
        let read = &mut self.slots[ticket];
        debug_assert!(!matches!(read.stage, Stage::Started | Stage::Released));
        (read.stage, read.users) = (Stage::Released, 0);
        read.gaps.clear();
        read.failures.clear();
        read.frames.clear();
        read.buffer = ReadBuffer::default();
        self.repeats.remove(ticket);
        self.free.push(ticket);
        mem::take(&mut read.plan).buffer_len
    }

    /// Turns all reads into orphans, and cancels those that have not been submitted.
    pub fn orphan_all(&mut self) {
        if let Some(pending) = self.pending.take() {
            self.slots[pending].frames.clear();
        }
        (self.consumed, self.has_orphans) = (None, true);
        self.reader.get().inspect(|reader| reader.lock().withdraw_all());
    }
}

/// Passes each run of blocks that was requested and successfully read to [`Storage::prepare`].
fn prepare(read: &mut Read, storage: &dyn Storage, block_size: u64) {
    let Read { plan: PlannedRead { span, front_padding, .. }, gaps, buffer, failures, .. } = read;
    let whole_blocks = |bytes: &Range<u64>| {
        bytes.start - bytes.start % block_size..bytes.end.next_multiple_of(block_size)
    };
    let mut unread: Vec<_> = failures.iter().map(|it| whole_blocks(&it.bytes)).collect();
    // Usually nothing has failed. The list of gaps can then be used directly, without an
    // allocation.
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
            let at = *front_padding + (from - span.start) as usize;
            let bytes = buffer.bytes_mut().expect("no page of this read has been delivered");
            let pages = &mut bytes[at..][..(skip.start - from) as usize];
            storage.prepare(
                span.file.block((from / block_size) as u32),
                pages,
                &mut |number, why| {
                    let start = u64::from(number) * block_size;
                    let cause = Arc::new(Cause::Rejected(why));
                    failures.push(FailedRange { bytes: start..start + block_size, cause });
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
