//! `index` on thousands of indexes of two blocks, under `ulimit -n 256`.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use lab::process::checked;
use lab::{Goal, Lab, Sample, Server, Trial};
use serde_json::Value;

const INDEXES_PER_TABLE: u64 = 10;
/// The server keeps running, because it is also the peer.
const ARGUMENTS: &str = "postgres.public.* --wal off";
const QUERY: &str = "SELECT sum((pgstatindex(oid::regclass)).leaf_pages) FROM pg_class
                     WHERE relkind = 'i' AND relnamespace = 'public'::regnamespace";

pub fn measure(lab: &Lab) {
    let count = lab.size(100, 0, 20_000);
    let [few, many] = [count / 10, count].map(|count| build(lab, count));
    let files = crate::files("index", &many.data_dir(), ARGUMENTS);
    let check = |server: &Server| {
        let leaves = server.sql(QUERY);
        move |document: &Value| {
            assert_eq!(document["totals"]["databases"][0]["leaf_pages"].to_string(), leaves);
        }
    };
    let [check_few, check_many] = [&few, &many].map(check);

    let case = format!("{} indexes", lab::short(count));
    let mut trial = Trial::new(&case);
    trial.cell("pgstatindex of each", || many.time(QUERY).0);
    trial.cell("bare loop", || read_each(&files));
    trial.cell("a tenth of them", || checked(index(&few), &check_few));
    trial
        .cell("pgscan index", || checked(index(&many), &check_many))
        .against("pgstatindex", Goal::Speed(5.0))
        .against("bare loop", Goal::Time(2.0))
        .against("a tenth", Goal::Time(11.0));
    lab.run(trial);
    let peak = lab.peak(&index(&many), &check_many);
    lab.peaks(&case, crate::MAX_MEBIBYTES, [("pgscan index".into(), peak)]);
}

pub fn build(lab: &Lab, count: u64) -> Server {
    let (server, tables) =
        (lab.start_server(&format!("{count}-indexes")), count / INDEXES_PER_TABLE);
    // One transaction could not hold all the locks.
    server.sql(&format!(
        "SELECT format('CREATE TABLE t%s AS SELECT generate_series(1, 100) AS k; ', n)
             || repeat(format('CREATE INDEX ON t%s (k); ', n), {INDEXES_PER_TABLE})
         FROM generate_series(1, {tables}) n WHERE to_regclass('t' || n) IS NULL \\gexec"
    ));
    server.settle();
    server
}

/// The fastest possible way to read small files: it knows their names, and ignores their contents.
fn read_each(files: &[PathBuf]) -> Sample {
    let read_share = |share: &[PathBuf]| {
        for path in share {
            let read = File::open(path).and_then(|mut file| file.read(&mut [0; 16384]));
            assert_eq!(read.expect("cannot read an index"), 16384);
        }
    };
    let shares = files.chunks(files.len().div_ceil(lab::cpus()));
    Sample::of(|| thread::scope(|scope| shares.for_each(|it| drop(scope.spawn(|| read_share(it))))))
        .0
}

fn index(server: &Server) -> Command {
    let (inner, mut shell) =
        (lab::pgscan!("index", server.data_dir(), ARGUMENTS), Command::new("sh"));
    shell.args(["-c", "ulimit -n 256 && exec \"$@\"", "sh"]);
    lab::process::wrap(&mut shell, &inner);
    shell
}
