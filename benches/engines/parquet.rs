//! Compares the readers of `examples/parquet` with the parquet crate's usual ones. They run in a
//! program of their own, which is built only on request.

use std::cell::RefCell;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use lab::cache::State;
use lab::{Goal, Lab, Sample};

use crate::{Data, build_peer};

pub fn measure(lab: &Lab, case: &str, _: &Data) {
    let Some(programs) = build_peer(lab, "parquet", "examples/parquet") else { return };
    let files = [lab.directory("engines").join("columns.parquet")];
    let mut peer = Command::new(programs.join("peer"));
    let peer = peer.arg(&files[0]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut peer = peer.expect("cannot run the peer");
    let answers = BufReader::new(peer.stdout.take().expect("no pipe")).lines();
    let pipes = RefCell::new((peer.stdin.take().expect("no pipe"), answers));
    let ask = |job: String| {
        let (jobs, answers) = &mut *pipes.borrow_mut();
        writeln!(jobs, "{job}").expect("the peer has gone");
        let answer = answers.next().and_then(Result::ok).expect("the peer has failed");
        Sample::reported(Duration::from_nanos(answer.parse().expect("no time")))
    };

    // These are the default sizes of a row group in DuckDB and in the parquet crate.
    for rows_per_group in [122_880, 1 << 20] {
        _ = ask(format!("write {} {rows_per_group}", lab.size(300_000, 4 << 20, 4 << 20)));
        let case = format!("{case}, groups of {rows_per_group} rows");
        let mut trial = State::Cached.trial(format!("{case}, cached"), &files);
        trial.cell("File", || ask("file all".into()));
        trial.cell("object_store", || ask("store all".into()));
        trial
            .cell("AsyncFileReader", || ask("reader all".into()))
            .against("File", Goal::Speed(1.0));
        trial.cell("scan_plan", || ask("plan all".into()));
        lab.run(trial);

        for rows in ["all", "some"] {
            let mut trial = State::Cold.trial(format!("{case}, cold, {rows} rows"), &files);
            trial.cell("object_store", || ask(format!("store {rows}")));
            trial.cell("AsyncFileReader", || ask(format!("reader {rows}")));
            for (name, way, goal) in
                [("scan_plan", "plan", 2.5), ("scan_plan, direct", "direct_plan", 4.0)]
            {
                let cell = trial.cell(name, move || ask(format!("{way} {rows}")));
                cell.against("object_store", Goal::Speed(goal));
            }
            lab.run(trial);
        }
    }
    drop(pipes);
    peer.wait().expect("cannot wait for the peer");
    fs::remove_file(&files[0]).expect("cannot remove the file");
}
