//! Carries out the planner's decisions: everything about a stream that does not depend on its source.
//!
//! [`admit`] turns a named block into a [`Place`] and starts reads; [`resolve`] waits until a place
//! holds its page.

mod admit;
mod extents;
mod reads;
mod resolve;

use std::collections::VecDeque;
use std::sync::Arc;

use self::extents::Extents;
use self::reads::Reads;
use crate::buffer::Spares;
use crate::io::{Reader, Selected, SharedReader, Ticket};
use crate::look_ahead::Limits;
use crate::options::TraceFn;
use crate::planner::Planner;
use crate::pool::{Frame, Ring, Tenancy};
use crate::{
    BlockError, BlockId, Counters, Fallback, IoMethod, Origin, RateLimit, Storage, StreamOptions,
};

/// Where a queued block's page is, or will be.
pub(crate) enum Place {
    /// In the buffer of one of the stream's reads.
    Read(Ticket),
    /// In the pool; with the stream's read that is to fill it, if there is one.
    Frame(Arc<Frame>, Option<Ticket>),
    Failed(BlockError),
}

pub(crate) struct Fetcher {
    pub planner: Planner,
    pub tenancy: Option<Tenancy>,
    pub storage: Arc<dyn Storage>,
    block_size: usize,
    combine_limit: u32,
    /// The combine limit and the concurrency that bound what a backend asks for.
    backend_bounds: (u32, u32),
    reader: Arc<SharedReader>,
    extents: Extents,
    reads: Reads,
    spares: Spares,
    /// The read that the planner's pending run belongs to, and that run's frames.
    pending: Ticket,
    pending_epoch: u64,
    pending_frames: VecDeque<Arc<Frame>>,
    /// A read with no queued blocks left. It is kept while its last page may be in use.
    spent: Option<Ticket>,
    /// The source has yielded since, so a repeat must not be served from it.
    pub spent_is_stale: bool,
    /// The greatest block queued so far. Anything above it is no repeat, which spares a search.
    high_water: Option<BlockId>,
    /// Reads that the kernel may not have been told of.
    unflushed: u32,
    /// A reset has left reads that nobody wants.
    pub has_orphans: bool,
    rate_limit: Option<RateLimit>,
    trace: Option<Arc<TraceFn>>,
    counters: Counters,
}

impl Fetcher {
    /// `options` have been validated.
    pub fn new(origin: Origin, options: &StreamOptions, selected: Selected) -> Self {
        let Origin { storage, pool } = origin;
        let block_size = storage.block_size();
        let memory_blocks = (options.memory_limit / block_size).min(1 << 20);
        let (mut distance, mut ring) = (memory_blocks, None);
        if let Some(pool) = &pool
            && options.pool_ring
        {
            let frames = (distance * 2).min(pool.frame_count / 8).max(1);
            // The other half gives the consumer time to let go of its pages.
            distance = distance.min(frames.div_ceil(2));
            ring = Some(Ring::new(frames));
        }
        let limits = Limits {
            io_combine_limit: options.combine_limit().min(distance as u32),
            io_concurrency: options.concurrency(),
            distance: distance as u32,
            full_scan: options.full_scan,
            always_waits: false,
        };
        let timed = options.trace.is_some();
        let domain = selected.domain;
        let reader = Reader::new(selected, Arc::clone(&storage), pool.clone(), timed);
        Self {
            planner: Planner::new((options.look_ahead)(), limits, memory_blocks as u32),
            tenancy: pool.map(|pool| Tenancy::new(pool, ring)),
            storage,
            block_size,
            combine_limit: limits.io_combine_limit,
            backend_bounds: (
                options
                    .io_combine_limit
                    .unwrap_or((limits.distance / 4).max(limits.io_combine_limit)),
                options.io_concurrency.unwrap_or(StreamOptions::MAX_IO_CONCURRENCY),
            ),
            reader: SharedReader::new(domain, reader),
            extents: Extents::new(options),
            reads: Reads::default(),
            spares: Spares::new(memory_blocks * block_size, options.slabs.clone()),
            pending: 0,
            pending_epoch: 0,
            pending_frames: VecDeque::new(),
            spent: None,
            spent_is_stale: false,
            high_water: None,
            unflushed: 0,
            has_orphans: false,
            rate_limit: options.rate_limit.clone(),
            trace: options.trace.clone(),
            counters: Counters::default(),
        }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        counters += self.reader.lock().counters();
        counters
    }

    pub fn fallbacks(&self) -> Vec<Fallback> {
        self.reader.lock().fallbacks()
    }

    pub fn io_method(&self) -> IoMethod {
        self.reader.lock().io_method()
    }

    /// Gives up every queued block. The reads that have begun become orphans.
    pub fn reset(&mut self) {
        self.planner.reset();
        self.pending_frames.clear();
        self.spent = None;
        self.high_water = None;
        self.has_orphans = true;
        self.reader.lock().withdraw_all();
    }

    /// Recycles the read whose pages have all been delivered.
    #[inline]
    pub fn retire_spent(&mut self) {
        if let Some(ticket) = self.spent.take() {
            self.retire(ticket);
        }
    }

    fn retire(&mut self, ticket: Ticket) {
        self.planner.released(self.reads[ticket].buffer_blocks);
        if let Some(filled) = self.reads.close(ticket) {
            filled.release(&mut self.spares);
        }
    }
}
