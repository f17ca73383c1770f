//! Measures the time of some work, and the time and peak memory of other programs.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode, Output};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::Value;

/// The cost of one run.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sample {
    pub(crate) elapsed: Duration,
    /// User and system time, of all threads and child processes.
    pub(crate) cpu: Option<[Duration; 2]>,
    pub(crate) system_calls: Option<u64>,
}

impl Sample {
    /// Times `work`. Check its answer afterwards, so that the check is not timed.
    pub fn of<T>(work: impl FnOnce() -> T) -> (Self, T) {
        let (before, began) = (cpu_times(), Instant::now());
        let answer = work();
        let (elapsed, after) = (began.elapsed(), cpu_times());
        let cpu = Some([0, 1].map(|kind| after[kind].saturating_sub(before[kind])));
        (Self { elapsed, cpu, system_calls: None }, answer)
    }

    /// Wraps a time that something else measured: a server, fio or a simulated disk.
    pub fn reported(elapsed: Duration) -> Self {
        Self { elapsed, cpu: None, system_calls: None }
    }

    /// Adds the system calls that the reading took.
    pub fn system_calls(self, calls: u64) -> Self {
        Self { system_calls: Some(calls), ..self }
    }
}

fn cpu_times() -> [Duration; 2] {
    let usages = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN]
        .map(|who| getrusage(who).expect("getrusage failed"));
    let [own, children] = usages.map(|it| [it.user_time(), it.system_time()]);
    [0, 1].map(|kind| Duration::from_micros((own[kind] + children[kind]).num_microseconds() as u64))
}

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

fn json(output: &Output) -> Value {
    serde_json::from_slice(&output.stdout).expect("the program printed no JSON")
}

/// Returns the time that reading `bytes` would take at fio's rate on `file`, without fio's
/// start-up.
pub fn time_fio(file: &Path, bytes: u64, options: &str) -> Sample {
    let mut fio = Command::new("fio");
    fio.args(["--name=peer", "--readonly", "--thread", "--group_reporting", "--gtod_reduce=1"]);
    // The trial prepares the cache itself, before the timing starts.
    fio.args(["--invalidate=0", "--output-format=json"]).args(options.split_whitespace());
    // Its buffers get huge pages, as ours do.
    fio.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1").arg("--iomem_align=4096");
    // fio reads a colon as the separator between two file names.
    fio.arg(format!("--filename={}", file.display()).replace(':', "\\:"));
    let read = &time_json(&mut fio).1["jobs"][0]["read"];
    assert!(read["io_bytes"].as_u64() > Some(0), "{fio:?} read nothing");
    let [done, millis] = ["io_bytes", "runtime"].map(|it| read[it].as_f64().expect("no figure"));
    Sample::reported(Duration::from_secs_f64(millis.max(1.0) / 1000.0 * bytes as f64 / done))
}

/// As the first argument, makes this program the launcher of the command that follows.
pub(crate) const LAUNCHER_FLAG: &str = "--report-peak-of";

/// Returns a command's peak resident memory in MiB, and its JSON.
///
/// On Linux, a child's `ru_maxrss` starts at the size of its parent. To keep that small, the
/// command is started by a fresh copy of this program, which then reports the peak of its only
/// child.
pub(crate) fn peak(command: &Command) -> (f64, Value) {
    let mut launcher = Command::new(env::current_exe().expect("cannot find this program"));
    let (_, output) = time(wrap(launcher.arg(LAUNCHER_FLAG), command));
    let stderr = String::from_utf8_lossy(&output.stderr);
    let kibibytes = stderr.lines().last().and_then(|line| line.parse::<f64>().ok());
    let kibibytes = kibibytes.unwrap_or_else(|| panic!("the launcher gave no size: {stderr}"));
    (kibibytes / 1024.0, json(&output))
}

/// Appends `inner` to the arguments of `outer`, and gives `outer` its environment.
pub fn wrap<'a>(outer: &'a mut Command, inner: &Command) -> &'a mut Command {
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    outer.arg(inner.get_program()).args(inner.get_args())
}

/// Runs a command, then prints its peak in KiB as the last line of stderr.
pub(crate) fn launch(command: &[OsString]) -> ExitCode {
    let status = Command::new(&command[0]).args(&command[1..]).status().expect("cannot launch");
    eprintln!("\n{}", getrusage(UsageWho::RUSAGE_CHILDREN).expect("getrusage failed").max_rss());
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
