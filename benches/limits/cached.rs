//! Compares a cached scan with a bare loop that only reads and verifies checksums, and with a scan
//! of a tenth of the data.

use lab::cache::{self, State};
use lab::{Goal, Index, Lab, Sample};
use pagefile::ScanOptions;

use crate::{command, time_command};

/// 256 kB.
const BARE_READ_BLOCKS: u32 = 32;
const MAX_MEBIBYTES: f64 = 32.0;

pub fn measure(lab: &Lab, index: &Index) {
    let relation = &index.relation;
    let mut trial =
        State::Cached.trial("cached", &relation.files).finer(3).bytes(relation.fork.size());
    let loops = [
        ("bare loop, all CPUs", lab::cpus(), true),
        ("bare loop, one CPU", 1, true),
        ("bare loop, no checksums", lab::cpus(), false),
    ];
    for (name, threads, verify) in loops {
        trial.cell(name, move || {
            let read = || relation.read_bare(State::Cached, threads, BARE_READ_BLOCKS, verify);
            let (sample, blocks) = Sample::of(read);
            assert_eq!(blocks, relation.fork.block_count());
            sample
        });
    }
    let in_process = || {
        let (sample, scanned) =
            Sample::of(|| relation.fork.scan(&ScanOptions::new(), || index.fold()));
        index.check(&scanned.expect("cannot scan").0.fold);
        sample
    };
    trial.cell("the library", in_process).against("bare loop, all", Goal::Time(1.1));
    trial
        .cell("pgscan index", || time_command(index, ""))
        .against("bare loop, all", Goal::Time(1.1))
        .against("PostgreSQL", Goal::Speed(7.0));
    trial
        .cell("pgscan index -j1", || time_command(index, "-j1"))
        .against("bare loop, one", Goal::Time(1.1))
        .against("PostgreSQL", Goal::Speed(4.0));
    if let Some(server) = index.server(lab) {
        server.add_cells(&mut trial, &index.query(), |row| index.check_text(row));
    }
    lab.run(trial);

    let methods = lab.methods().iter().map(|method| format!("--io-method {method}"));
    let choices = ["-j1", "-j64", "-j1024"].map(String::from).into_iter().chain(methods);
    let choices = [String::new()].into_iter().chain(choices);
    let choices = choices.flat_map(|it| [format!("{it} --direct"), it]);
    let peak =
        |options: String| (format!("pgscan index {}", options.trim()), peak(lab, index, &options));
    lab.peaks("cached", MAX_MEBIBYTES, choices.map(peak));
}

pub fn growth(lab: &Lab, small: &Index, large: &Index) {
    let files = [&small.relation.files[..], &large.relation.files].concat();
    // The small index has too little work for more threads.
    let options = "-j2";
    let mut trial = State::Cached.trial("growth", &files);
    trial.cell("a tenth", || time_command(small, options));
    trial.cell("the whole", || time_command(large, options)).against("a tenth", Goal::Time(11.0));
    lab.run(trial);

    cache::load(&files);
    let [tenth, whole] = [small, large].map(|index| peak(lab, index, options));
    // Runs of one command differ by nearly this much.
    lab.peaks("growth", tenth + 1.0, [("a tenth".into(), tenth), ("the whole".into(), whole)]);
}

fn peak(lab: &Lab, index: &Index, options: &str) -> f64 {
    lab.peak(&command(index, options), |document| index.check_row(&document["relations"][0]))
}
