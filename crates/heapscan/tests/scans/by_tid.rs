//! Tests of fetching rows in the order of an index.

use std::cell::Cell;
use std::collections::HashSet;

use fastrand::Rng;
use heapscan::pagefile::readstream::StreamOptions;
use heapscan::pagefile::readstream::sim::{Profile, SimulatedDisk};
use heapscan::pagefile::{Problem, ReadError, Tid};

use crate::pages::{HEAP_ONLY, HOT_UPDATED, Item, LIVE, TableFile, mixed_pages, table, tid};

/// A simulated disk so slow that the scan waits for every read. The look-ahead distance then grows
/// as far as it is allowed to.
pub fn slow_disk() -> (SimulatedDisk, StreamOptions) {
    let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
    (disk.clone(), StreamOptions::new().simulated_disk(&disk))
}

fn batches(tids: &[Tid], size: usize) -> impl Iterator<Item = Result<Vec<Tid>, ReadError>> {
    tids.chunks(size).map(|batch| Ok(batch.to_vec()))
}

#[test]
fn rows_come_in_tid_order_and_consecutive_tids_on_a_block_cost_one_access() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let pages = mixed_pages(200, &mut random);
        let (file, mut tids) = (TableFile::new(&pages), Vec::new());
        for block in (0..600).map(|_| random.u32(..200)) {
            tids.extend((1..=pages[block as usize].len() as u16).map(|offset| tid(block, offset)));
        }
        // Batches have 0 to 3 TIDs, so the TIDs of one block span several batches and the stream
        // has to pause.
        let (mut rest, mut cut) = (&tids[..], Vec::new());
        while !rest.is_empty() {
            cut.push(Ok(rest.split_off(..random.usize(..4).min(rest.len())).unwrap().to_vec()));
        }
        let options =
            [slow_disk().1, StreamOptions::new(), StreamOptions::new().without_look_ahead()];
        let frames = random.choice([None, Some(1), Some(16), Some(1000)]).unwrap();
        let table = table(file.source(frames));
        let mut scan = table.fetch(cut, &options[seed as usize % 3]).unwrap();

        for &expected in tids.iter().filter(|tid| file.rows.contains(tid)) {
            assert_eq!(scan.next_row().unwrap().map(|row| row.tid), Some(expected), "seed {seed}");
        }
        assert!(scan.next_row().unwrap().is_none());
        let (counters, runs) = (scan.finish().counters, tids.chunk_by(|a, b| a.block == b.block));
        let accesses = counters.blocks + counters.hits;
        assert_eq!(accesses, runs.count() as u64, "seed {seed}");
    }
}

#[test]
fn stopping_early_costs_at_most_twice_the_blocks_needed() {
    let file = TableFile::new(&vec![vec![LIVE; 4]; 1500]);
    let mut shuffled = file.rows.clone();
    Rng::with_seed(1).shuffle(&mut shuffled);
    // Many accesses to a few blocks must not raise the look-ahead distance for the other blocks.
    let few_then_many = (0..500).map(|turn| tid(turn % 12 * 100, 1)).chain(shuffled.clone());
    for tids in [file.rows.clone(), shuffled.clone(), few_then_many.collect()] {
        for limit in [1, 2, 4, 5, 20, 100, 500] {
            let table = table(file.source(Some(4096)));
            let mut scan = table.fetch(batches(&tids, 300), &slow_disk().1).unwrap();
            let needed: HashSet<_> =
                (0..limit).map(|_| scan.next_row().unwrap().unwrap().tid.block).collect();
            let (needed, read) = (needed.len() as u64, scan.finish().counters.blocks);
            assert!(read <= if needed <= 4 { needed } else { 2 * needed }, "{read} for {needed}");
        }
    }
}

#[test]
fn look_ahead_crosses_batches_but_holds_a_bounded_number() {
    let file = TableFile::new(&vec![vec![LIVE]; 1500]);
    let mut tids = file.rows.clone();
    Rng::with_seed(1).shuffle(&mut tids);
    let run = |(disk, options): (SimulatedDisk, StreamOptions)| {
        let (given, mut max_held) = (Cell::new(0), 0);
        let counted = batches(&tids, 1).inspect(|_| given.set(given.get() + 1));
        let mut scan = file.table().fetch(counted, &options.io_concurrency(200)).unwrap();
        for finished in 0..tids.len() {
            assert!(scan.next_row().unwrap().is_some());
            max_held = max_held.max(given.get() - finished);
        }
        (max_held, disk.elapsed())
    };
    let (disk, options) = slow_disk();
    let (without, with) = (run((disk, options.without_look_ahead())), run(slow_disk()));
    assert_eq!((without.0, with.0), (1, 64));
    // The disk's clock is simulated, so this comparison does not depend on the machine.
    assert!(with.1 * 10 < without.1, "{with:?} against {without:?}");
}

fn version(xmin: u32, xmax: u32, next: u16, flags: u16) -> Item {
    Item::Tuple { xmin, xmax, next, flags }
}

/// Fetches `(0,1)` with both a `TidScan` and a `RowReader`, and returns their common result.
fn follow(items: &[Item]) -> Result<Option<u16>, String> {
    let file = TableFile::new(&[items.to_vec()]);
    let (table, options, tids) = (file.table(), StreamOptions::new(), [tid(0, 1)]);
    let mut scan = table.fetch(batches(&tids, 1), &options).unwrap();
    let mut reader = table.reader(&options).unwrap();
    let [scanned, fetched] = [scan.next_row(), reader.fetch(tids[0])].map(|row| match row {
        Err(ReadError::Damaged(Problem { block: Some(0), message, .. })) => Err(message),
        row => Ok(row.unwrap().map(|row| row.tid.offset)),
    });
    assert_eq!(scanned, fetched);
    scanned
}

#[test]
fn a_hot_chain_leads_to_its_visible_version() {
    let (first, middle) = (version(10, 11, 3, HOT_UPDATED), HOT_UPDATED | HEAP_ONLY);
    let (second, last) = (version(11, 12, 2, middle), version(12, 0, 2, HEAP_ONLY));
    assert_eq!(follow(&[first, last, second]), Ok(Some(2)));
    assert_eq!(follow(&[Item::Redirect(3), last, second]), Ok(Some(2)));
    // Another row has reused the line pointer of the next version.
    assert_eq!(follow(&[first, Item::Unused, last]), Ok(None));
    // This update was not HOT, so the new version has an index entry of its own.
    assert_eq!(follow(&[version(10, 11, 2, 0), version(11, 0, 2, 0)]), Ok(None));
}

#[test]
fn a_broken_chain_is_an_error() {
    let circling = |next| version(10, 10, next, HOT_UPDATED | HEAP_ONLY);
    for (items, cause) in [
        (&[Item::Redirect(2), circling(3), circling(2)][..], "line pointer 1 loops"),
        (&[version(10, 10, 1, HOT_UPDATED)], "line pointer 1 loops"),
        (&[Item::Redirect(1)], "its target is not a heap-only tuple"),
        (&[Item::Redirect(900)], "its target is not a heap-only tuple"),
        (&[version(10, 0, 1, HEAP_ONLY)], "(0,1), which is a heap-only tuple"),
        (&[Item::Unused], "(0,1), which is an unused line pointer"),
        (&[], "(0,1), which is past the page's last line pointer"),
    ] {
        let message = follow(items).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn errors_are_returned_in_order_with_the_rows() {
    let file = TableFile::new(&vec![vec![LIVE]; 20]);
    let tids = [&file.rows[..], &[tid(u32::MAX, 1), tid(3, 1)]].concat();
    let broken = Err(ReadError::Damaged(Problem::of_file("index", "broken")));
    let index = batches(&tids, 7).chain([broken]).chain(batches(&tids, 7));
    let mut scan = file.table().fetch(index, &slow_disk().1).unwrap();
    let mut next = || scan.next_row().map(|row| Some(row?.tid)).map_err(|it| it.to_string());

    file.rows.iter().for_each(|&row| assert_eq!(next(), Ok(Some(row))));
    assert!(
        next().unwrap_err().contains("(4294967295,1), past the end of the table, which has 20")
    );
    assert_eq!(
        [next(), next(), next()],
        [Ok(Some(tid(3, 1))), Err("index: broken".into()), Ok(None)]
    );
}
