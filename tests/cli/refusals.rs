//! System calls that fail. The failures are injected with strace.

use std::fs;
use std::process::Command;

use testkit::runner::Run;

use crate::support::{Copy, PGSCAN, has_strace, methods};

/// Returns the run and strace's log. If strace does not work here, it reports a skip and returns
/// `None`.
fn traced(copy: &Copy, strace: &[&str], args: &[&str]) -> Option<(Run, String)> {
    if !has_strace() {
        return None;
    }
    let log = copy.root.with_file_name("strace.log");
    let mut command = Command::new("strace");
    command.arg("-f").arg("-o").arg(&log).args(strace).args([PGSCAN, "index"]).arg(&copy.file);
    let run = Run::of(command.args(args).args(["--format", "json"]));
    Some((run, fs::read_to_string(log).unwrap()))
}

#[test]
fn auto_falls_back_if_io_uring_is_refused() {
    if !methods().contains(&"io_uring") {
        return;
    }
    let copy = Copy::new(18, "random");
    for call in ["io_uring_setup", "io_uring_enter"] {
        let refuse = ["-e", &format!("inject={call}:error=EPERM")];
        for (args, used) in [(&[][..], "sync"), (&["--direct"], "worker")] {
            let Some((run, _)) = traced(&copy, &refuse, args) else { return };
            run.assert_equals_server(&copy.fixture, "random")
                .assert_says("io_uring is not available");
            assert_eq!(run.json()["io"]["method"], used);
            assert!(run.json()["warnings"][0].as_str().unwrap().contains("not permitted"));
        }
        let (run, _) = traced(&copy, &refuse, &["--io-method", "io_uring"]).unwrap();
        run.assert_could_not_run("io_uring is not available");
    }
}

#[test]
fn reads_are_buffered_if_o_direct_is_refused() {
    let copy = Copy::new(18, "random");
    let (file, args) = (copy.file.to_str().unwrap(), ["--direct", "--io-method", "sync"]);
    let Some((_, log)) = traced(&copy, &["-P", file, "-e", "trace=openat"], &args) else { return };
    let opens: Vec<_> = log.lines().filter(|line| line.contains("openat(")).collect();
    let last_direct_open = 1 + opens.iter().rposition(|line| line.contains("O_DIRECT")).unwrap();
    for fault in [
        format!("inject=openat:error=EINVAL:when={last_direct_open}"),
        "inject=preadv:error=EINVAL:when=2".to_owned(),
    ] {
        let (run, _) = traced(&copy, &["-P", file, "-e", &fault], &args).unwrap();
        run.assert_equals_server(&copy.fixture, "random").assert_says("O_DIRECT was refused");
    }
}

#[test]
fn interrupted_calls_are_resumed() {
    let copy = Copy::new(18, "random");
    for method in methods() {
        let interrupt = ["-e", "inject=preadv,io_uring_enter:error=EINTR:when=1+2"];
        let args = ["--io-method", method, "--io-combine-limit", "2"];
        let Some((run, log)) = traced(&copy, &interrupt, &args) else { return };
        run.assert_equals_server(&copy.fixture, "random");
        assert!(log.contains("INJECTED"));
    }
}

#[test]
fn files_are_opened_for_reading_only() {
    let copy = Copy::new(18, "random");
    let Some((_, log)) = traced(&copy, &["-e", "trace=/^(open|creat)"], &[]) else { return };
    let opens: Vec<_> = log.lines().filter(|line| line.contains('(')).collect();
    assert!(opens.iter().any(|line| line.contains("pg_control")));
    assert!(
        opens.iter().all(|line| line.contains("O_RDONLY") && !line.contains("O_CREAT")),
        "{log}"
    );
}

#[test]
fn a_relation_map_is_read_again_after_eagain() {
    if !has_strace() {
        return;
    }
    let shop = crate::cluster::Shop::new(18);
    let (map, log) = (shop.root().join("global/pg_filenode.map"), shop.copied.home().join("log"));
    let mut command = Command::new("strace");
    command
        .args(["-f", "-e", "inject=pread64:error=EAGAIN:when=1", "-o"])
        .arg(&log)
        .arg("-P")
        .arg(map);
    let run = Run::of(command.args([PGSCAN, "list", "--format=json"]).arg(shop.root()));
    shop.assert_equals_server("list", &run);
    assert!(fs::read_to_string(log).unwrap().contains("INJECTED"));
}
