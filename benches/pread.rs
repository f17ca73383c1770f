//! Experiment 1: `lseek` and `read` against `pread`, after Martijn van Oosterhout (pgsql-patches,
//! October 2005), and what has come since.
//!
//! A table of three integers is read in the order of an index on them, through 1,000 buffers, and in
//! its own order. The blocks that miss those buffers are worked out beforehand, so that every cell
//! makes the same requests.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use btree_stats::Btree;
use lab::cache::State;
use lab::{BLOCK_SIZE, Lab, Order, Relation, RowShape, Sample, bare};
use pagefile::readstream::{FileStorage, IoMethod, StreamOptions};
use pagefile::{Direction, IndexDescriptor};

lab::main!("Experiment 1: pread against lseek and read", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(5000, 250_000, 1_000_000);
    let relations = LazyCell::new(|| lab.table_and_index(RowShape::Three, rows, Order::Random));
    let table_blocks = || relations[0].fork.block_count();
    let in_index_order =
        LazyCell::new(|| misses(&relations[1], table_blocks(), lab.size(25, 1000, 1000)));
    for order in ["index", "sequential"] {
        for state in State::ALL {
            let case = format!("{order} order, {state}");
            if !lab.wants(&case) {
                continue;
            }
            let mut blocks = if order == "index" {
                in_index_order.clone()
            } else {
                (0..table_blocks()).collect()
            };
            if state == State::Direct {
                // O_DIRECT imitates a table that is larger than memory. Doing all the reads would
                // take minutes.
                blocks.truncate(5000);
            }
            compare(lab, case, &relations[0], &blocks, state);
        }
    }
}

/// Returns the blocks that an index scan must read, if the least recently used buffer is replaced.
fn misses(index: &Relation, table_blocks: u32, buffers: usize) -> Vec<u32> {
    let fork = Arc::clone(&index.fork);
    let tree = Btree::open(fork, &IndexDescriptor::default(), &StreamOptions::new());
    let (mut recent, mut is_held) = (VecDeque::new(), vec![false; table_blocks as usize]);
    let mut misses = Vec::new();
    for tid in tree.expect("no B-tree").scan(Direction::Forward).flat_map(|it| it.expect("damage"))
    {
        if std::mem::replace(&mut is_held[tid.block as usize], true) {
            recent.retain(|&block| block != tid.block);
        } else {
            misses.push(tid.block);
        }
        recent.push_front(tid.block);
        recent.drain(buffers.min(recent.len())..).for_each(|old| is_held[old as usize] = false);
    }
    misses
}

fn compare(lab: &Lab, case: String, table: &Relation, blocks: &[u32], state: State) {
    let whole = std::fs::read(&table.files[0]).expect("cannot read the table");
    let pages = blocks.iter().map(|&block| &whole[block as usize * BLOCK_SIZE..]);
    let expected = pages.fold(0, digest);
    let timed = |read: &dyn Fn() -> (u64, u64)| {
        let (sample, (digest, calls)) = Sample::of(read);
        assert_eq!(digest, expected, "the wrong pages were read");
        sample.system_calls(calls)
    };

    let mut trial = state.trial(case, &table.files).bytes((blocks.len() * BLOCK_SIZE) as u64);
    trial.cell("pread", || timed(&|| by_pread(table, blocks, state)));
    trial.cell("lseek + read", || timed(&|| by_seeking(table, blocks, state)));
    let chosen = lab.methods().iter().copied().filter(|&it| it != IoMethod::Worker);
    for method in [IoMethod::Auto].into_iter().chain(chosen) {
        let options = StreamOptions::new().io_method(method).direct(state == State::Direct);
        trial.cell(format!("stream, {method}"), move || {
            timed(&|| by_stream(table, blocks, &options))
        });
    }
    lab.run(trial);
}

/// Computes a digest of a sequence of pages from their stored checksums.
fn digest(so_far: u64, page: &[u8]) -> u64 {
    so_far.wrapping_mul(65_537).wrapping_add(u16::from_le_bytes([page[8], page[9]]).into())
}

/// Reads as PostgreSQL did before version 12: it seeks only if the file is not already at the
/// block.
fn by_seeking(table: &Relation, blocks: &[u32], state: State) -> (u64, u64) {
    let (mut file, mut page) = (table.open_files(state).remove(0), bare::buffer(1));
    let (mut sum, mut calls, mut next) = (0, 0, 0);
    for &block in blocks {
        if block != next {
            file.seek(SeekFrom::Start(bare::locate(block).1 as u64)).expect("cannot seek");
            calls += 1;
        }
        file.read_exact(&mut page).expect("cannot read");
        (sum, calls, next) = (digest(sum, &page), calls + 1, block + 1);
    }
    (sum, calls)
}

fn by_pread(table: &Relation, blocks: &[u32], state: State) -> (u64, u64) {
    let (files, mut page) = (table.open_files(state), bare::buffer(1));
    let read = |sum, &block| {
        bare::read(&files, block, &mut page);
        digest(sum, &page)
    };
    (blocks.iter().fold(0, read), blocks.len() as u64)
}

/// Reads the plain file, because the other cells do not verify checksums either.
fn by_stream(table: &Relation, blocks: &[u32], options: &StreamOptions) -> (u64, u64) {
    let storage = FileStorage::open(&table.files[0], BLOCK_SIZE).expect("cannot open the table");
    let mut stream = options.open(storage, blocks.iter().copied()).expect("no stream");
    let mut sum = 0;
    while let Some(page) = stream.next_page().expect("cannot read") {
        sum = digest(sum, &page);
    }
    (sum, stream.counters().system_calls)
}
