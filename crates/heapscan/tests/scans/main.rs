//! Tests of the scans, on tables that the tests build and whose rows they therefore know.

mod by_tid;
mod pages;
mod running_server;

use std::os::unix::fs::FileExt;

use fastrand::Rng;
use heapscan::SampleOptions;
use heapscan::pagefile::Direction::{Backward, Forward};
use heapscan::pagefile::PageReader;
use heapscan::pagefile::readstream::{AccessClass, StreamOptions};
use heapscan::pagefile::{ProblemKind, ReadError, ScanOptions};

use crate::pages::{DELETED, Item, LIVE, TableFile, mixed_pages, payload, table, tid};

#[test]
fn a_scan_that_changes_direction_moves_like_a_scrollable_cursor() {
    for seed in 0..40 {
        let mut random = Rng::with_seed(seed);
        let file = TableFile::new(&mixed_pages(random.usize(..60), &mut random));
        let frames = random.choice([None, Some(1), Some(64)]).unwrap();
        let mut scan = table(file.source(frames)).scan(&StreamOptions::new()).unwrap();
        let (past_end, mut place) = (file.rows.len() as isize, None);
        for _ in 0..30 {
            let (direction, step) = random.choice([(Forward, 1), (Backward, -1)]).unwrap();
            for _ in 0..random.choice([1, 2, 10, 100]).unwrap() {
                let from = place.unwrap_or(if step == 1 { -1 } else { past_end });
                let to = *place.insert((from + step).clamp(-1, past_end));
                let expected = usize::try_from(to).ok().and_then(|to| file.rows.get(to));
                let row = scan.next_row(direction).unwrap();
                assert_eq!(row.map(|row| row.tid).as_ref(), expected, "seed {seed}");
                assert!(row.is_none_or(|row| row.tuple.data() == payload(row.tid)));
            }
        }
    }
}

#[test]
fn a_scan_combines_reads_in_both_directions_and_does_not_evict_other_pages() {
    let file = TableFile::new(&vec![vec![LIVE]; 1000]);
    for direction in [Forward, Backward] {
        let source = file.source(Some(256));
        let mut reader = PageReader::open(&source, &StreamOptions::new()).unwrap();
        (0..200).for_each(|block| drop(reader.read(block, AccessClass::default()).unwrap()));

        let mut scan = table(source.clone()).scan(&StreamOptions::new()).unwrap();
        while scan.next_row(direction).unwrap().is_some() {}
        let counters = scan.io().counters;
        assert_eq!(counters.blocks, 800);
        assert!(counters.reads < 100, "{counters:?}");
        let pool = source.pool().unwrap();
        assert!((0..200).all(|block| pool.get(block, AccessClass::default()).is_some()));
    }
}

#[test]
fn a_scan_that_stops_early_has_read_at_most_twice_what_it_needed() {
    let file = TableFile::new(&vec![vec![LIVE]; 1000]);
    for needed in [1, 4, 30, 100, 300] {
        let mut scan = file.table().scan(&by_tid::slow_disk().1).unwrap();
        (0..needed).for_each(|_| assert!(scan.next_row(Forward).unwrap().is_some()));
        assert!(scan.finish().counters.blocks < 2 * needed);
    }
}

#[test]
fn every_kind_of_scan_reports_a_damaged_block_and_continues() {
    let file = TableFile::new(&vec![vec![LIVE, LIVE]; 4]);
    // Damage the header of block 1, and the length in the second line pointer of block 2.
    file.file.as_file().write_all_at(&[0xFF; 2], 8192 + 12).unwrap();
    file.file.as_file().write_all_at(&[0xFE, 0xFF], 2 * 8192 + 30).unwrap();
    let blocks = |findings: &heapscan::pagefile::Findings| {
        findings.problems.listed().iter().flat_map(|it| it.block).collect::<Vec<_>>()
    };

    let (count, _) = file.table().count(&ScanOptions::new()).unwrap();
    assert_eq!((count.fold.rows(), blocks(&count.findings)), (4, vec![1, 2]));
    let sample = file.table().sample(&SampleOptions::new(9), &StreamOptions::new()).unwrap();
    assert_eq!((sample.rows().len(), blocks(&sample.findings)), (4, vec![1, 2]));

    let mut scan = file.table().scan(&StreamOptions::new()).unwrap();
    let answers = [Forward, Forward, Forward, Forward, Forward, Backward, Backward, Backward].map(
        |direction| match scan.next_row(direction) {
            Err(ReadError::Damaged(problem)) => Err(problem.block.unwrap()),
            row => Ok(row.unwrap().unwrap().tid),
        },
    );
    let row = |block, offset| Ok(tid(block, offset));
    assert_eq!(
        answers,
        [row(0, 1), row(0, 2), Err(1), Err(2), row(3, 1), Err(2), Err(1), row(0, 2)]
    );
}

#[test]
fn every_kind_of_scan_reports_a_malformed_tuple_as_a_tuple_problem() {
    let file = TableFile::new(&[vec![LIVE]]);
    // Make the length in the line pointer larger than the page.
    file.file.as_file().write_all_at(&[0xFE, 0xFF], 26).unwrap();
    let (table, options) = (file.table(), StreamOptions::new());
    let kind_of = |error| match error {
        ReadError::Damaged(problem) => problem.kind,
        other => panic!("{other:?}"),
    };
    let kinds = [
        table.count(&ScanOptions::new()).unwrap().0.findings.problems.listed()[0].kind,
        table.sample(&SampleOptions::new(1), &options).unwrap().findings.problems.listed()[0].kind,
        kind_of(table.scan(&options).unwrap().next_row(Forward).unwrap_err()),
        kind_of(table.reader(&options).unwrap().fetch(tid(0, 1)).unwrap_err()),
    ];
    assert_eq!(kinds, [ProblemKind::Tuple; 4]);
}

#[test]
fn a_count_and_a_sample_that_covers_the_table_are_exact() {
    let pages = mixed_pages(300, &mut Rng::with_seed(1));
    let file = TableFile::new(&pages);
    let dead = pages.concat().iter().filter(|&&item| item != LIVE).count() as u64;
    assert_eq!(
        file.table().count(&ScanOptions::new()).unwrap().0.fold.rows(),
        file.rows.len() as u64
    );

    let sample = file.table().sample(&SampleOptions::new(2000), &StreamOptions::new()).unwrap();
    assert_eq!(sample.sampled_blocks, 300);
    assert_eq!(sample.estimated_live_rows, file.rows.len() as u64);
    assert_eq!(sample.estimated_dead_rows, dead);
    assert_eq!(sample.rows().map(|row| row.tid).collect::<Vec<_>>(), file.rows);
}

#[test]
fn a_small_sample_reads_only_its_blocks_and_scales_what_it_finds() {
    let file = TableFile::new(&vec![vec![LIVE, DELETED, LIVE, Item::DeadPointer, LIVE]; 500]);
    let take = |options| file.table().sample(&options, &StreamOptions::new()).unwrap();
    let tids = |options| take(options).rows().map(|row| row.tid).collect::<Vec<_>>();
    let forty = SampleOptions::new(40);

    let sample = take(forty);
    assert_eq!((sample.sampled_blocks, sample.io.counters.blocks), (40, 40));
    assert_eq!((sample.estimated_live_rows, sample.estimated_dead_rows), (1500, 1000));
    assert_eq!(sample.rows().filter(|row| row.tuple.data() == payload(row.tid)).count(), 40);
    assert!(tids(forty).is_sorted());
    assert_eq!(tids(forty.seed(7)), tids(forty.seed(7)));
    assert_ne!(tids(forty.seed(7)), tids(forty.seed(8)));
    assert_eq!(tids(forty.estimates_only()), []);
}
