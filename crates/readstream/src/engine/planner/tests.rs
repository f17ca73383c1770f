//! Unit tests of the planner. Blocks are 1,000 bytes long, so that the numbers are easy to follow.

use super::*;
use crate::FileId;
use crate::look_ahead::Fixed;

const BLOCK: usize = 1000;

#[derive(Clone)]
struct Always(Window);

impl LookAhead for Always {
    fn observe(&mut self, _: Observation, _: &Limits) -> Window {
        self.0
    }
}

fn planner(options: StreamOptions) -> Planner {
    Planner::new(&options, BLOCK, Unit::Blocks, None, None, Lease::new(None))
}

fn deep() -> StreamOptions {
    StreamOptions::new().look_ahead(Fixed(1000))
}

fn block(number: u32) -> Span {
    Span::of_block(number.into(), BLOCK)
}

fn file_of(blocks: u64) -> Location {
    Location { extent: 0..blocks * BLOCK as u64, backend_limits: None, direct_offset: None }
}

fn backend(read_blocks: usize, depth: u32) -> Location {
    Location {
        backend_limits: Some(BackendLimits {
            read_size: read_blocks * BLOCK,
            max_gap: None,
            depth,
            is_inline: depth == 1,
        }),
        ..file_of(9999)
    }
}

fn start(planner: &mut Planner) -> PlannedRead {
    let plan = planner.take_pending(&mut Vec::new());
    planner.started(&plan);
    plan
}

/// Queues blocks in the same way as `Queue`, until the planner refuses one. Returns the first block
/// and the end block of each read, including the pending read.
fn plan(
    planner: &mut Planner,
    location: &Location,
    blocks: impl IntoIterator<Item = u32>,
) -> Vec<(u64, u64)> {
    let mut reads = Vec::new();
    for number in blocks {
        if !planner.wants_item() {
            break;
        }
        match planner.join(block(number), 1) {
            Fit::Joined | Fit::Repeat => {}
            Fit::NoMemory => break,
            Fit::Separate => {
                reads.extend(planner.pending().map(|_| start(planner).span));
                if !planner.open(block(number), 1, location.clone()) {
                    break;
                }
            }
        }
        planner.enqueued(1);
    }
    reads.extend(planner.pending());
    reads.iter().map(|span| (span.start / BLOCK as u64, span.end / BLOCK as u64)).collect()
}

#[test]
fn adjacent_blocks_are_combined_in_either_direction_up_to_the_limit() {
    let blocks = [7, 8, 9, 10, 21, 20, 20, 33];
    let reads = plan(&mut planner(deep().io_combine_limit(3)), &file_of(100), blocks);
    assert_eq!(reads, [(7, 10), (10, 11), (20, 22), (33, 34)]);

    let window = Window::new(99).merge_descending(false).share_repeats(false);
    let reads = plan(&mut planner(deep().look_ahead(Always(window))), &file_of(100), [21, 20, 20]);
    assert_eq!(reads, [(21, 22), (20, 21), (20, 21)]);
}

#[test]
fn a_read_stays_within_its_extent_and_its_file() {
    let mut planner = planner(deep());
    plan(&mut planner, &file_of(10), [9]);
    assert_eq!(planner.join(block(10), 1), Fit::Separate);
    assert_eq!(planner.join(Span { file: FileId(1), ..block(8) }, 1), Fit::Separate);
    assert_eq!(planner.join(block(8), 1), Fit::Joined);
}

#[test]
fn gaps_are_read_only_if_the_policy_asks_and_they_are_short() {
    let blocks = [10, 13, 17, 15];
    let bridging = deep().look_ahead(Always(Window::new(99).bridge_gaps(true)));
    let reads = |options| plan(&mut planner(options), &file_of(100), blocks);
    assert_eq!(reads(deep()).len(), 4);
    assert_eq!(reads(bridging.clone().max_gap(0)).len(), 4);
    assert_eq!(reads(bridging.clone().max_gap(2 * BLOCK)), [(10, 14), (15, 18)]);

    let mut planner = planner(bridging.max_gap(3 * BLOCK));
    assert_eq!(plan(&mut planner, &file_of(100), blocks), [(10, 18)]);
    let mut gaps = Vec::new();
    assert_eq!(planner.take_pending(&mut gaps).blocks, 4);
    gaps.sort_by_key(|gap| gap.start);
    assert_eq!(gaps, [11_000..13_000, 14_000..15_000, 16_000..17_000]);
}

#[test]
fn look_ahead_stops_at_the_distance_the_io_slots_and_the_memory() {
    let scattered = |options| plan(&mut planner(options), &file_of(999), (0..999).step_by(2)).len();
    assert_eq!(scattered(deep().look_ahead(Fixed(5))), 5);
    // Three reads have started, and a fourth is pending until an I/O slot is free.
    assert_eq!(scattered(deep().io_concurrency(3)), 3 + 1);
    assert_eq!(scattered(deep().memory_limit(7 * BLOCK)), 7);
}

#[test]
fn a_read_grows_only_into_memory_that_is_free() {
    let mut planner = planner(deep().memory_limit(10 * BLOCK));
    // A read of three blocks needs a buffer of four, and a read of five would need a buffer of
    // eight.
    assert_eq!(plan(&mut planner, &file_of(99), (0..3).chain(50..99)), [(0, 3), (50, 54)]);
    assert!(!planner.is_due(false));
    planner.released(4 * BLOCK);
    assert_eq!(planner.join(block(54), 1), Fit::Joined);
}

#[test]
fn the_pending_read_is_due_when_full_or_needed_or_when_the_source_runs_out() {
    let mut planner = planner(deep().io_combine_limit(2));
    plan(&mut planner, &file_of(99), [0, 5]);
    assert!(!planner.is_due(false) && planner.is_due(true));
    planner.delivered(1);
    assert!(planner.is_needed() && planner.is_due(false));
    plan(&mut planner, &file_of(99), [9, 10]);
    assert!(!planner.is_needed() && planner.is_full() && planner.is_due(false));
}

#[test]
fn the_read_that_is_needed_next_grows_beyond_the_distance() {
    let mut planner = planner(deep().look_ahead(Always(Window::new(1).read_blocks(4))));
    assert_eq!(plan(&mut planner, &file_of(99), 0..99), [(0, 4)]);
}

#[test]
fn a_backend_sets_the_read_size_and_depth_within_the_users_limits() {
    let reads = |options| {
        let reads = plan(&mut planner(options), &backend(200, 2), 0..9999);
        (reads[0].1, reads.len() - 1)
    };
    assert_eq!(reads(deep()), (200, 2));
    assert_eq!(reads(deep().io_combine_limit(50).io_concurrency(1)), (50, 1));
    assert_eq!(reads(deep().memory_limit(400 * BLOCK)), (100, 2));
}

#[test]
fn a_backend_of_depth_one_takes_no_slot_and_leaves_the_limits_alone() {
    let mut planner = planner(deep().io_concurrency(3));
    assert_eq!(plan(&mut planner, &backend(16, 1), (0..40).step_by(2)).len(), 20);
    start(&mut planner);
    assert_eq!(plan(&mut planner, &file_of(999), (100..999).step_by(2)).len(), 3 + 1);
}

#[test]
fn a_direct_range_is_padded_by_its_position_in_the_file() {
    let mut planner = Planner::new(&deep(), BLOCK, Unit::Bytes, None, None, Lease::new(None));
    let range = Span { file: FileId(0), start: 3500, end: 3600 };
    // The extent begins at byte 512 of its file, so the range crosses the physical offset 4,096.
    planner.open(range, 1, Location { direct_offset: Some(512), ..file_of(99) });
    let plan = start(&mut planner);
    assert_eq!((plan.front_padding, plan.len, plan.buffer_len), (4012, 8192, 8192));
}
