//! Runs programs and shell scripts, if necessary under the account that the servers use.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use nix::unistd::{Uid, User};

/// Runs `command` with `input` as its stdin. Returns its stdout, or a description of its failure.
pub(crate) fn try_run(command: &mut Command, input: &str) -> Result<String, String> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let mut stdin = child.stdin.take().expect("stdin is piped");
    let output = thread::scope(|scope| {
        // If the child stops reading, it has failed, and its exit status shows that.
        scope.spawn(move || stdin.write_all(input.as_bytes()).ok());
        child.wait_with_output()
    })
    .map_err(|error| format!("cannot wait for {command:?}: {error}"))?;
    if !output.status.success() {
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        return Err(format!("{command:?} failed ({}):\n{stdout}{stderr}{input}", output.status));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Runs `command` and returns its stdout, without white space at either end. Panics if it fails.
pub fn run(command: &mut Command) -> String {
    try_run(command, "").unwrap_or_else(|failure| panic!("{failure}")).trim().to_owned()
}

/// Returns whether `command` can be started and succeeds.
pub fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

/// Returns whether a program is installed.
pub fn exists(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}

/// Returns a command that runs a bash script in `directory`, and stops at its first failure.
pub fn shell(directory: &Path, script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script]).current_dir(directory).env("LC_ALL", "C");
    bash
}

/// Runs a script with [`shell`], and returns its stdout as [`run`] does.
pub fn sh(directory: &Path, script: &str) -> String {
    run(&mut shell(directory, script))
}

/// Returns the user `nobody` if we are root, because PostgreSQL refuses to run as root. Otherwise,
/// servers run under our own account.
fn server_user() -> Option<User> {
    Uid::effective().is_root().then(|| {
        let user = User::from_name("nobody").expect("cannot read the user database");
        user.expect("PostgreSQL does not run as root, and there is no user `nobody`")
    })
}

/// Makes `command` run under the servers' account.
pub(crate) fn run_as_server(command: &mut Command) {
    if let Some(user) = server_user() {
        // That account may have no access to our working directory.
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).current_dir("/");
    }
}

/// Makes the servers' account the owner of a file or directory.
pub(crate) fn give_to_server(path: &Path) {
    if let Some(user) = server_user() {
        std::os::unix::fs::chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
            .unwrap_or_else(|error| panic!("cannot chown {}: {error}", path.display()));
    }
}
