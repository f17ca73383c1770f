//! Measures reads from the disk at several queue depths, and compares them with fio's best.

use fastrand::Rng;
use lab::cache::State;
use lab::{BLOCK_SIZE, Goal, Index, Lab, Outcome, Plot, Sample, process};
use pagefile::readstream::StreamOptions;

use crate::time_command;

const DEPTHS: [u32; 5] = [1, 4, 16, 64, 256];
const SHARE_OF_FIO: Goal = Goal::Speed(0.9);

pub fn sequential(lab: &Lab, index: &Index) {
    let (relation, cpus) = (&index.relation, lab::cpus());
    let bytes = relation.fork.size();
    let mut trial = State::Cold.trial("sequential, cold", &relation.files).bytes(bytes);
    trial.cell("bare loop", move || {
        let (sample, blocks) = Sample::of(|| relation.read_bare(State::Cold, cpus, 32, true));
        assert_eq!(blocks, relation.fork.block_count());
        sample
    });
    trial
        .cell("pgscan index", || time_command(index, ""))
        .against("bare loop", None)
        .against("fio", SHARE_OF_FIO)
        .against("fio, buffered", None)
        .against("PostgreSQL", Goal::Speed(1.9));
    trial
        .cell("pgscan index --direct", || time_command(index, "--direct"))
        .against("fio", SHARE_OF_FIO);
    for depth in &DEPTHS[..4] {
        let options = format!("-j1 --direct --io-concurrency {depth}");
        trial.cell(format!("direct, depth {depth}"), move || time_command(index, &options));
    }
    if let Some(engine) = lab.fio_engine() {
        let mebibytes = bytes.min(1 << 30) >> 20;
        let jobs = mebibytes.clamp(1, cpus as u64);
        let share = mebibytes / jobs;
        let on_all_cpus = format!("--numjobs={jobs} --size={share}m --offset_increment={share}m");
        for (name, options) in [
            ("fio, buffered, 128 kB", "--bs=128k --ioengine=psync".into()),
            (
                "fio, buffered, 128 kB, all CPUs",
                format!("--bs=128k --ioengine=psync {on_all_cpus}"),
            ),
            (
                "fio, direct, 128 kB, depth 64",
                format!("--bs=128k --direct=1 --ioengine={engine} --iodepth=64"),
            ),
            (
                "fio, direct, 1 MB, depth 16",
                format!("--bs=1m --direct=1 --ioengine={engine} --iodepth=16"),
            ),
        ] {
            let options = format!("--rw=read {options}");
            trial.cell(name, move || process::time_fio(&relation.files[0], bytes, &options));
        }
    }
    if let Some(server) = index.server(lab) {
        server.add_cells(&mut trial, &index.query(), |row| index.check_text(row));
    }
    plot(lab, "sequential", &lab.run(trial), &["direct"], &DEPTHS[..4]);
}

pub fn random(lab: &Lab, index: &Index) {
    let relation = &index.relation;
    // No block is read twice, and only the part of the file that fio reads is used.
    let mut blocks: Vec<_> = (0..relation.fork.block_count().min(131_072)).collect();
    Rng::with_seed(1).shuffle(&mut blocks);
    blocks.truncate(lab.size(100, 10_000, 10_000));
    let (blocks, bytes) = (&blocks, (blocks.len() * BLOCK_SIZE) as u64);

    let mut trial = State::Cold.trial("random, cold", &relation.files).bytes(bytes);
    let direct = StreamOptions::new().direct(true);
    for depth in DEPTHS {
        let options = direct.clone().io_concurrency(depth);
        let cell =
            trial.cell(format!("stream, depth {depth}"), move || read(index, blocks, &options));
        cell.against(
            &format!("fio, depth {depth}"),
            (4..=64).contains(&depth).then_some(SHARE_OF_FIO),
        );
    }
    for (name, options) in
        [("default, direct", direct), ("default, buffered", StreamOptions::new())]
    {
        let cell = trial.cell(name, move || read(index, blocks, &options));
        cell.against("fio", SHARE_OF_FIO).against("fio, buffered", None);
    }
    let mut lines = vec!["stream"];
    if let Some(engine) = lab.fio_engine() {
        lines.push("fio");
        let options =
            format!("--rw=randread --bs=8k --ioengine={engine} --iodepth=32 --io_size={bytes}");
        trial.cell("fio, buffered", move || process::time_fio(&relation.files[0], bytes, &options));
        for depth in DEPTHS {
            let options = format!(
                "--rw=randread --bs=8k --direct=1 --ioengine={engine} --iodepth={depth} --io_size={bytes}"
            );
            trial.cell(format!("fio, depth {depth}"), move || {
                process::time_fio(&relation.files[0], bytes, &options)
            });
        }
    }
    plot(lab, "random", &lab.run(trial), &lines, &DEPTHS);
}

/// The checksums show that each page is the one that was named.
fn read(index: &Index, blocks: &[u32], options: &StreamOptions) -> Sample {
    let (sample, calls) = Sample::of(|| {
        let source = blocks.iter().copied();
        let mut stream = options.open(index.relation.fork.clone(), source).expect("no stream");
        for &block in blocks {
            assert_eq!(stream.next_page().expect("cannot read").map(|it| it.block()), Some(block));
        }
        stream.counters().system_calls
    });
    sample.system_calls(calls)
}

fn plot(lab: &Lab, order: &str, outcome: &Outcome, lines: &[&str], depths: &[u32]) {
    let title = format!("Throughput by depth, {order}, O_DIRECT");
    let mut plot = Plot::new(title, "reads in flight", "MiB/s").doubling();
    for line in lines {
        let point =
            |&depth: &u32| (depth.into(), outcome.throughput(&format!("{line}, depth {depth}")));
        plot.line(*line, depths.iter().map(point));
    }
    lab.plot(&plot);
}
