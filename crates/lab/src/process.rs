//! Timing other programs.

use std::process::{Command, Output};

use serde_json::Value;

use crate::Sample;

/// Times a whole process, from before its start until after its exit. It must succeed.
pub fn time(command: &mut Command) -> (Sample, Output) {
    let (sample, output) = Sample::of(|| command.output());
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    (sample, output)
}

/// Times a program that prints JSON, and returns the JSON too.
pub fn time_json(command: &mut Command) -> (Sample, Value) {
    let (sample, output) = time(command);
    (sample, json(&output))
}

/// Times a program that prints JSON. `check` must panic if the JSON is wrong.
pub fn checked(mut command: Command, check: impl Fn(&Value)) -> Sample {
    let (sample, document) = time_json(&mut command);
    check(&document);
    sample
}

pub(crate) fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).expect("the program printed no JSON")
}

/// Whether a program is installed.
pub fn exists(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}
