//! Replays a trace of blocks or byte ranges over any file, and compares it with a `pread` loop.

mod input;

use std::cell::LazyCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;

use lab::cache::State;
use lab::{BLOCK_SIZE, Lab, Sample, Table, Trial, bare};
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{Counters, FileStorage, StreamOptions};

use crate::input::Input;

/// The alignment that `O_DIRECT` needs.
const ALIGNMENT: u64 = 4096;

lab::main!("A trace", measure);

fn measure(lab: &Lab) {
    let input = LazyCell::new(|| Input::read(lab).unwrap_or_else(|why| lab::refuse(why)));
    for state in State::ALL.into_iter().filter(|state| lab.wants(&state.to_string())) {
        on_disk(lab, &input, state);
    }
    let (name, profile) = input::disk().unwrap_or_else(|why| lab::refuse(why));
    let case = format!("simulated, {name}");
    if lab.wants(&case) {
        simulated(lab, case, &input, profile);
    }
}

fn on_disk(lab: &Lab, input: &Input, state: State) {
    let expected = by_pread(input, State::Cached);
    let bytes = input.ranges.iter().map(|range| range.end - range.start).sum();
    let mut trial = state.trial(state.to_string(), std::slice::from_ref(&input.file)).bytes(bytes);
    trial.cell("pread loop", move || {
        let (sample, digest) = Sample::of(|| by_pread(input, state));
        assert_eq!(digest, expected, "the file has changed");
        sample.system_calls(input.ranges.len() as u64)
    });
    for (name, options) in &input.settings {
        let options = options.clone().direct(state == State::Direct);
        trial.cell(name, move || {
            let (sample, counters) = Sample::of(|| by_stream(input, &options, expected));
            sample.system_calls(counters.system_calls)
        });
    }
    lab.run(trial);
}

/// The clock is virtual, so one run of each cell is enough.
fn simulated(lab: &Lab, case: String, input: &Input, profile: Profile) {
    let expected = by_pread(input, State::Cached);
    let plain = ("one read at a time".to_owned(), StreamOptions::new().without_look_ahead());
    let columns = ["cell", "reads", "MiB read", "waits", "most in flight"];
    let (mut table, mut trial) =
        (Table::new(&format!("{case}: the reads"), columns), Trial::new(case));
    for (name, options) in [&plain].into_iter().chain(&input.settings) {
        let disk = SimulatedDisk::new(profile, 1);
        let counters = by_stream(input, &options.clone().simulated_disk(&disk), expected);
        table.row([
            name.clone(),
            counters.reads.to_string(),
            format!("{:.1}", counters.bytes as f64 / f64::from(1 << 20)),
            counters.waits.to_string(),
            counters.greatest_in_flight.to_string(),
        ]);
        trial.cell(name, move || Sample::reported(disk.elapsed()));
    }
    lab.run(trial);
    lab.table(&table);
}

/// Uses only a few bytes, so that the time is spent on reading.
fn digest(so_far: u64, bytes: &[u8]) -> u64 {
    let ends = bytes.iter().take(12).chain(bytes.iter().rev().take(4));
    ends.fold(so_far ^ bytes.len() as u64, |sum, &byte| {
        sum.wrapping_mul(257).wrapping_add(byte.into())
    })
}

fn by_pread(input: &Input, state: State) -> u64 {
    let (flags, alignment) =
        if state == State::Direct { (nix::libc::O_DIRECT, ALIGNMENT) } else { (0, 1) };
    let file = File::options()
        .read(true)
        .custom_flags(flags)
        .open(&input.file)
        .expect("cannot open the file");
    let longest = input.ranges.iter().map(|range| range.end - range.start).max().unwrap_or(0);
    let mut buffer = bare::buffer((longest / BLOCK_SIZE as u64) as u32 + 2);
    let read = |sum, range: &Range<u64>| {
        let start = range.start - range.start % alignment;
        let padded = &mut buffer[..(range.end.next_multiple_of(alignment) - start) as usize];
        let wanted = (range.start - start) as usize..(range.end - start) as usize;
        assert!(
            file.read_at(padded, start).expect("cannot read") >= wanted.end,
            "a read was short"
        );
        digest(sum, &padded[wanted])
    };
    input.ranges.iter().fold(0, read)
}

fn by_stream(input: &Input, options: &StreamOptions, expected: u64) -> Counters {
    let storage =
        FileStorage::open(&input.file, input.block_size).unwrap_or_else(|why| lab::refuse(why));
    let mut sum = 0;
    let counters = if let Some(blocks) = &input.blocks {
        let mut stream =
            options.open(storage, blocks.iter().copied()).unwrap_or_else(|why| lab::refuse(why));
        while let Some(page) = stream.next_page().expect("cannot read") {
            sum = digest(sum, &page);
        }
        stream.counters()
    } else {
        let stream = options.open_ranges(Arc::new(storage), input.ranges.iter().cloned());
        let mut stream = stream.unwrap_or_else(|why| lab::refuse(why));
        sum = stream.by_ref().fold(0, |sum, bytes| digest(sum, &bytes.expect("cannot read")));
        stream.counters()
    };
    assert_eq!(sum, expected, "the wrong bytes were read");
    counters
}
