//! The README's output is what its commands print.

use std::process::Command;

use testkit::runner::Run;

use crate::support::PGSCAN;

/// A copy's age is the one thing that changes.
fn without_age(line: &str) -> &str {
    line.rsplit_once("Z, ").filter(|_| line.starts_with("A copy of")).map_or(line, |it| it.0)
}

#[test]
fn each_example_prints_what_is_shown() {
    let examples = include_str!("../../README.md").split("\n$ cargo run --release -- ").skip(1);
    let mut commands = Vec::new();
    for example in examples {
        let (arguments, shown) = example.split_once("```").unwrap().0.split_once('\n').unwrap();
        let mut pgscan = Command::new(PGSCAN);
        let run =
            Run::of(pgscan.args(arguments.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")));
        assert_eq!((run.status, &*run.stderr), (0, ""), "{arguments}");
        let lines = |text| str::lines(text).map(without_age).collect::<Vec<_>>();
        assert!(lines(&run.stdout) == lines(shown), "{arguments} prints:\n{}", run.stdout);
        commands.extend(arguments.split(' ').next());
    }
    assert_eq!(commands, ["report", "index"]);
}
