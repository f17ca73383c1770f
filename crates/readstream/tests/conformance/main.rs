//! Runs the same random tests for every I/O method, for async streams and on the simulated disk.
//! They cover blocks with and without a pool, and byte ranges in all their forms.
//!
//! Set `PROPTEST_CASES=5000` to run more cases.

mod any_stream;
mod case;
#[path = "../common/mod.rs"]
mod common;
mod model;
mod prepare;
mod ranges;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future;
use proptest::test_runner::{Config, TestRunner};
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{BufferPool, IoMethod, Origin, StreamOptions};

use crate::any_stream::{AnyStream, Outcome, Script};
use crate::case::{Action, Case};
use crate::common::{Backends, Segmented, Trace};
use crate::model::{Consumer, Reference, script_from};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Blocking(IoMethod),
    Simulated,
    Async(IoMethod),
    /// Async streams on the ring of a tokio-uring runtime.
    #[cfg(with_tokio_uring)]
    TokioUring,
    /// Blocking and async streams on one pool. They cannot finish each other's reads.
    Mixed,
}

impl Kind {
    fn is_available(self) -> bool {
        match self {
            Self::Blocking(method) | Self::Async(method) if method != IoMethod::IoUring => true,
            Self::Simulated | Self::Mixed => true,
            _ => common::has_io_uring(),
        }
    }

    fn is_async(self) -> bool {
        !matches!(self, Self::Blocking(_) | Self::Simulated)
    }

    /// The reads of an async backend do not go through a simulated disk.
    fn backends(self) -> Backends {
        if self == Self::Simulated { Backends::Blocking } else { Backends::All }
    }

    fn apply(self, options: StreamOptions) -> StreamOptions {
        match self {
            Self::Blocking(method) | Self::Async(method) => options.io_method(method),
            #[cfg(with_tokio_uring)]
            Self::TokioUring => options.tokio_uring(true),
            Self::Simulated | Self::Mixed => options,
        }
    }

    fn block_on<T>(self, work: impl Future<Output = T>) -> T {
        #[cfg(with_tokio_uring)]
        if self == Self::TokioUring {
            // Creating a runtime for each call would make the tests slow.
            thread_local!(static RUNTIME: tokio_uring::Runtime = common::tokio_uring_runtime().unwrap());
            return RUNTIME.with(|runtime| runtime.block_on(work));
        }
        future::block_on(work)
    }

    /// Lets the reads of dropped streams finish.
    async fn pause(self) {
        #[cfg(with_tokio_uring)]
        if self == Self::TokioUring {
            return tokio_uring::no_op().await.unwrap();
        }
        std::thread::yield_now();
    }

    fn open(
        self,
        index: usize,
        options: StreamOptions,
        origin: Origin,
        script: Script,
    ) -> AnyStream {
        match self {
            Self::Mixed => [
                Self::Blocking(IoMethod::Sync),
                Self::Async(IoMethod::Auto),
                Self::Blocking(IoMethod::Auto),
            ][index]
                .open(index, options, origin, script),
            _ if self.is_async() => {
                AnyStream::Async(self.apply(options).open_async(origin, script).unwrap())
            }
            _ => AnyStream::Blocking(self.apply(options).open(origin, script).unwrap()),
        }
    }
}

async fn play(consumer: &mut Consumer<'_>, action: Action, reference: &Reference<'_>) {
    match action {
        Action::Take { count, keep } => {
            for _ in 0..count {
                let outcome = consumer.stream.next(keep).await.unwrap();
                consumer.check(outcome, reference);
            }
        }
        Action::AbandonCall => {
            if let Some(outcome) = consumer.stream.abandon_call().await {
                consumer.check(outcome.unwrap(), reference);
            }
        }
        Action::Resume => consumer.resume(),
        Action::Reset(share) => consumer.reset(share.index(consumer.items.len() + 1)),
    }
}

async fn finish(consumer: &mut Consumer<'_>, reference: &Reference<'_>) {
    while !consumer.is_at_end {
        // Keep every page, which must not make the stream run out of buffers.
        let outcome = consumer.stream.next(true).await.unwrap();
        let is_paused = matches!(outcome, Outcome::Paused);
        consumer.check(outcome, reference);
        if is_paused {
            consumer.resume();
        }
    }
}

async fn run(kind: Kind, pooled: bool, case: &Case, storage: &Arc<Segmented>) {
    if case.cold {
        storage.evict();
    }
    let trace = Trace::default();
    // A trace disables the fast path for cached data, so only some cases have one.
    let mut options = case.settings.options();
    if case.traced {
        options = trace.attach(options);
    }
    let mut reference = Reference { storage, bad_blocks: &[], any_read_may_fail: false };
    if kind == Kind::Simulated {
        let disk = SimulatedDisk::new(Profile::NVME, case.faults.seed);
        disk.set_faults(case.faults.faults());
        options = options.simulated_disk(&disk);
        reference.bad_blocks = &case.faults.bad_blocks;
        reference.any_read_may_fail = case.faults.error_percent > 0;
    }
    let pool = pooled.then(|| BufferPool::new(storage.clone(), case.pool_frames).unwrap());
    let origin = pool.as_ref().map_or_else(|| storage.clone().into(), Origin::from);
    let mut consumers = Vec::new();
    for (index, items) in case.scripts.iter().enumerate() {
        let stream = kind.open(index, options.clone(), origin.clone(), script_from(items, 0));
        consumers.push(Consumer::new(stream, items));
    }

    for &(index, action) in &case.actions {
        play(&mut consumers[index % case.scripts.len()], action, &reference).await;
    }
    let mut kept = Vec::new();
    for mut consumer in consumers {
        if case.finish {
            finish(&mut consumer, &reference).await;
        }
        let counters = consumer.stream.counters();
        assert!(counters.greatest_distance as usize <= case.settings.memory_blocks);
        // A frame that another stream has abandoned is read immediately, beyond the limit.
        assert!(counters.greatest_in_flight <= case.settings.concurrency + u32::from(pooled));
        kept.append(&mut consumer.kept);
    }

    for blocks in trace.ranges() {
        assert!(blocks.len() <= case.settings.combine as usize, "{blocks:?} is too large");
        assert!(blocks.end <= Segmented::segment(blocks.start).end, "{blocks:?} crosses segments");
    }
    for page in kept {
        assert!(*page == storage.pread(page.file().block(page.block())), "a kept page has changed");
    }
    let Some(pool) = pool else { return };
    // The reads of a dropped async stream finish in the background.
    let deadline = Instant::now() + Duration::from_secs(20);
    while kind.is_async() && pool.pinned_frames() > 0 && Instant::now() < deadline {
        kind.pause().await;
    }
    assert_eq!(pool.pinned_frames(), 0);
}

/// Returns a runner for the configured number of cases divided by `one_in`.
fn runner(one_in: u32) -> TestRunner {
    let config = Config { failure_persistence: None, max_shrink_time: 20_000, ..Config::default() };
    TestRunner::new(Config { cases: config.cases.div_ceil(one_in), ..config })
}

fn conform(kind: Kind, pooled: bool) {
    if !kind.is_available() {
        return;
    }
    let storages = [Backends::None, kind.backends()]
        .map(|backends| Arc::new(Segmented::with_backends(backends)));
    let outcome = runner(1).run(&case::case(), |case| {
        kind.block_on(run(kind, pooled, &case, &storages[usize::from(case.backends)]));
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

macro_rules! suites {
    ($($name:ident: $kind:expr,)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn without_pool() {
                conform($kind, false);
            }

            #[test]
            fn with_pool() {
                conform($kind, true);
            }

            #[test]
            fn byte_ranges() {
                ranges::conform($kind);
            }

            #[test]
            fn prepares_each_block_once() {
                prepare::conform($kind);
            }
        }
    )+};
}

suites! {
    auto: Kind::Blocking(IoMethod::Auto),
    sync: Kind::Blocking(IoMethod::Sync),
    worker: Kind::Blocking(IoMethod::Worker),
    io_uring: Kind::Blocking(IoMethod::IoUring),
    simulated: Kind::Simulated,
    async_auto: Kind::Async(IoMethod::Auto),
    async_worker: Kind::Async(IoMethod::Worker),
    async_io_uring: Kind::Async(IoMethod::IoUring),
}

#[cfg(with_tokio_uring)]
suites! {
    runtime_ring: Kind::TokioUring,
}

/// There is no such test without a pool, because the streams would share nothing.
#[test]
fn mixed_with_pool() {
    conform(Kind::Mixed, true);
}
