//! Compares each command on a directory with the same command of the binary that
//! `PGSCAN_BENCH_OTHER` names, such as the last release.

use std::env;
use std::path::Path;
use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab};
use serde_json::Value;

const COMMANDS: [&str; 6] = ["list", "index", "table", "verify", "verify --deep", "report"];

pub fn measure(lab: &Lab) {
    // Under `cargo test`, this binary stands in for the other one.
    let own = lab.size(Some(testkit::runner::program()), None, None);
    let Some(other) = env::var_os("PGSCAN_BENCH_OTHER").map(Into::into).or(own) else {
        return lab.skip("another binary", "PGSCAN_BENCH_OTHER names none");
    };
    let mixed = crate::passes::mixed_cluster(lab).join("data");
    for line in COMMANDS.into_iter().chain(["scan postgres.public.orders"]) {
        compare(lab, &other, "a mixed cluster", &mixed, line);
    }
    let count = lab.size(100, 0, 20_000);
    let server = crate::small::build(lab, count);
    server.cluster().stop();
    let small = server.data_dir();
    for line in COMMANDS {
        compare(lab, &other, &format!("{} indexes", lab::short(count)), &small, line);
    }
}

fn compare(lab: &Lab, other: &Path, name: &str, directory: &Path, line: &str) {
    let own = || crate::pgscan(line, directory);
    let theirs = || {
        let mut command = Command::new(other);
        command.args(own().get_args());
        command
    };
    let (_, expected) = process::time_json(&mut theirs());
    // A release may add fields, and change its advice.
    let check = |document: &Value| {
        let [ours, theirs] = [document, &expected].map(|it| it["relations"].as_array().unwrap());
        let is_same = |(ours, theirs): (&Value, &Value)| {
            let mut fields = theirs.as_object().unwrap().iter();
            fields.all(|(name, value)| matches!(&**name, "action" | "sql") || ours[name] == *value)
        };
        let are_same = ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same);
        assert!(are_same, "{line}: the answers differ");
    };
    let files = crate::files("list", directory, "postgres.public.*");
    let mut trial = State::Cached.trial(format!("another binary, {name}, {line}"), &files).finer(3);
    trial.cell("the other binary", || checked(theirs(), check));
    trial.cell("this binary", || checked(own(), check)).against("the other", Goal::Time(1.03));
    lab.run(trial);
}
