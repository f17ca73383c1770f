//! Running a program to its end.

use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;

/// Feeds `input` to `command`. Returns its stdout, or a description of its failure.
pub(crate) fn try_run(command: &mut Command, input: &str) -> Result<String, String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let output = thread::scope(|scope| {
        // A child that stops reading has failed, and its exit status will say so.
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output()
    })
    .map_err(|error| format!("cannot wait for {command:?}: {error}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(format!("{command:?} failed ({}):\n{stderr}{input}", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The stdout of a command that must succeed.
pub(crate) fn run(command: &mut Command) -> String {
    try_run(command, "").unwrap_or_else(|failure| panic!("{failure}"))
}
