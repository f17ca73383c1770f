//! Generates random test cases: what the sources request, the settings, and what the consumers do.

use proptest::collection::vec;
use proptest::prelude::*;
use readstream::look_ahead::{Fixed, Limits, LookAhead, Observation, Postgres18, Window};
use readstream::sim::Faults;
use readstream::{BlockId, FileId, MemoryBudget, StreamOptions};

use crate::any_stream::Item;
use crate::common::{BLOCK, Segmented};

#[derive(Clone, Debug)]
pub struct Case {
    pub settings: Settings,
    pub pool_frames: usize,
    /// One script for each stream. The streams take turns on one thread, and share the pool if
    /// there is one.
    pub scripts: Vec<Vec<Item>>,
    /// Each action, with the index of the stream that it applies to.
    pub actions: Vec<(usize, Action)>,
    /// Whether the streams are read to their ends before they are dropped.
    pub finish: bool,
    /// Whether the files are evicted from the page cache first. Cached blocks never reach a worker
    /// thread.
    pub cold: bool,
    /// Whether some segments are read through backends.
    pub backends: bool,
    pub traced: bool,
    pub faults: FaultPlan,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Take {
        count: usize,
        keep: bool,
    },
    AbandonCall,
    Resume,
    /// Resets the stream, and continues from this position in the script.
    Reset(prop::sample::Index),
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub combine: u32,
    pub concurrency: u32,
    pub memory_blocks: usize,
    policy: u32,
    open_files: u32,
    max_gap: usize,
    flags: [bool; 4],
    budget: Option<usize>,
}

impl Settings {
    pub fn options(&self) -> StreamOptions {
        let [direct, full_scan, sequential, ring] = self.flags;
        let options = StreamOptions::new()
            .io_combine_limit(self.combine)
            .io_concurrency(self.concurrency)
            .memory_limit(self.memory_blocks * BLOCK)
            .open_files(self.open_files)
            .max_gap(self.max_gap)
            .direct(direct)
            .full_scan(full_scan)
            .sequential(sequential)
            .pool_ring(ring);
        let budget = self.budget.map(MemoryBudget::new);
        let options = budget.iter().fold(options, StreamOptions::memory_budget);
        match self.policy {
            0 => options,
            1 => options.look_ahead(Postgres18::default()),
            distance if distance % 2 == 0 => options.look_ahead(ReadsGaps(distance)),
            distance => options.look_ahead(Fixed(distance - 2)),
        }
    }
}

/// A policy with a fixed distance that always reads across gaps, even on cached data.
#[derive(Clone)]
pub struct ReadsGaps(pub u32);

impl LookAhead for ReadsGaps {
    fn observe(&mut self, _: Observation, _: &Limits) -> Window {
        Window::new(self.0).bridge_gaps(true)
    }
}

#[derive(Clone, Debug)]
pub struct FaultPlan {
    pub seed: u64,
    pub bad_blocks: Vec<BlockId>,
    pub error_percent: u8,
    short_percent: u8,
    interrupt_percent: u8,
}

impl FaultPlan {
    pub fn faults(&self) -> Faults {
        let faults = Faults::new()
            .short_read_percent(self.short_percent)
            .interrupt_percent(self.interrupt_percent)
            .error_percent(self.error_percent);
        self.bad_blocks.iter().fold(faults, |faults, &block| faults.bad_block(block))
    }
}

/// Generates any block, including a few past the end. Many are near the end of one segment, so that
/// different streams request the same blocks.
fn block() -> impl Strategy<Value = BlockId> {
    let near = Segmented::SEGMENT - 12..Segmented::SEGMENT + 12;
    prop_oneof![(0..Segmented::FILES, 0..Segmented::BLOCKS + 3), (0..1_u32, near)]
        .prop_map(|(file, number)| FileId(file).block(number))
}

fn script() -> impl Strategy<Value = Vec<Item>> {
    let step = prop_oneof![3 => Just(1), 2 => Just(-1), 1 => Just(0), 2 => -4..=4];
    let len = prop_oneof![2 => 1..4, 2 => 1..40, 1 => 1..200];
    let run = (block(), step, len).prop_map(|(first, step, len)| {
        let numbers = (0..len).map_while(|index| first.number.checked_add_signed(index * step));
        numbers.map(|number| Item::Block(first.file.block(number))).collect()
    });
    let piece = prop_oneof![8 => run, 1 => Just(vec![Item::Yield]), 1 => Just(vec![Item::Pause])];
    vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

pub fn settings() -> impl Strategy<Value = Settings> {
    let combine = prop_oneof![1..=8_u32, 1..=128_u32, Just(128)];
    let concurrency = prop_oneof![1..4_u32, 1..=1000_u32];
    let memory = prop_oneof![1..24_usize, 1..600_usize];
    let policy = prop_oneof![2 => Just(0), 1 => Just(1), 2 => 2..200_u32];
    let max_gap = prop_oneof![Just(0), 0..10 * BLOCK, Just(usize::MAX)];
    let budget = prop::option::weighted(0.3, 0..100 * BLOCK);
    (combine, concurrency, memory, policy, 1..4_u32, max_gap, any::<[bool; 4]>(), budget).prop_map(
        |(combine, concurrency, memory_blocks, policy, open_files, max_gap, flags, budget)| {
            Settings {
                budget,
                combine,
                concurrency,
                memory_blocks,
                policy,
                open_files,
                max_gap,
                flags,
            }
        },
    )
}

fn action() -> impl Strategy<Value = Action> {
    let count = prop_oneof![1..4_usize, 1..60_usize];
    prop_oneof![
        6 => (count, any::<bool>()).prop_map(|(count, keep)| Action::Take { count, keep }),
        2 => Just(Action::AbandonCall),
        1 => Just(Action::Resume),
        1 => any::<prop::sample::Index>().prop_map(Action::Reset),
    ]
}

pub fn fault_plan() -> impl Strategy<Value = FaultPlan> {
    let errors = prop_oneof![3 => Just(0), 1 => 1..30_u8];
    (any::<u64>(), vec(block(), 0..5), errors, 0..60_u8, 0..60_u8).prop_map(
        |(seed, bad_blocks, error_percent, short_percent, interrupt_percent)| FaultPlan {
            seed,
            bad_blocks,
            error_percent,
            short_percent,
            interrupt_percent,
        },
    )
}

pub fn case() -> impl Strategy<Value = Case> {
    // Look-ahead and kept pages may pin three quarters of the frames. Each of up to three streams
    // needs one of the remaining frames.
    let frames = prop_oneof![12..40_usize, 12..900_usize];
    let actions = vec((0..3_usize, action()), 0..24);
    (settings(), frames, vec(script(), 1..=3), actions, any::<[bool; 4]>(), fault_plan()).prop_map(
        |(settings, pool_frames, scripts, actions, [finish, cold, backends, traced], faults)| {
            Case { settings, pool_frames, scripts, actions, finish, cold, backends, traced, faults }
        },
    )
}
