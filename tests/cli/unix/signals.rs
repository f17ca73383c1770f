//! Ctrl-C and the other signals that end the process.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use testkit::cluster_fixtures;

use super::{earlier_output, files_in};
use crate::cluster::Shop;
use crate::support::{PGSCAN, has_strace, methods, writable};

const OUTPUTS: [&str; 3] = ["--json=last.json", "--sql=new.sql", "--html=new.html"];

/// A child process that is killed when this is dropped, so that a failed test does not leave it
/// running.
struct Running(Child);

impl Running {
    /// Starts the command in `directory`, which also holds its temporary files.
    fn start(mut command: Command, directory: &Path) -> Self {
        command.current_dir(directory).env("TMPDIR", directory).stdout(Stdio::null());
        Self(command.spawn().unwrap())
    }

    fn send(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    fn wait_until_it_opens(&self, path: &Path) {
        wait_for("an open file", || {
            let open = fs::read_dir(format!("/proc/{}/fd", self.0.id())).unwrap().flatten();
            open.flat_map(|it| fs::read_link(it.path())).find(|it| it.starts_with(path))
        });
    }

    fn fatal_signal(&mut self) -> Option<i32> {
        wait_for("its end", || self.0.try_wait().unwrap()).signal()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(200), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A test that a script runs in the background inherits an ignored SIGINT. `env` resets that.
fn with_signals(option: &str) -> Command {
    let mut env = Command::new("env");
    env.args(["--default-signal", option]);
    env
}

/// Starts a report that would take minutes, and waits until it has reached the table.
fn long_report(mut command: Command, shop: &Shop, out: &Path, method: &str) -> Running {
    let table = shop.file("orders");
    writable(&table).set_len(1 << 30).unwrap();
    command.args([PGSCAN, "report"]).arg(shop.root()).arg("shop.public.orders").args(OUTPUTS);
    command.args(["--io-method", method, "--max-rate=4MB"]);
    let pgscan = Running::start(command, out);
    pgscan.wait_until_it_opens(&table);
    pgscan
}

#[test]
fn a_signal_ends_a_scan_and_leaves_no_file() {
    let shop = Shop::new(18);
    let out = earlier_output(&shop);
    let before = files_in(&out);
    for method in methods() {
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            let mut pgscan = long_report(with_signals("--"), &shop, &out, method);
            pgscan.send(signal);
            assert_eq!(pgscan.fatal_signal(), Some(signal as i32), "{method}");
            assert_eq!(files_in(&out), before, "{method}, {signal}");
        }
    }
}

#[test]
fn a_signal_while_reading_a_compressed_archive_leaves_no_temporary_file() {
    let temporary = tempfile::tempdir().unwrap();
    let temporary = temporary.path().canonicalize().unwrap();
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut command = with_signals("--");
        command.args([PGSCAN, "verify", "--max-rate=512kB"]).arg(cluster_fixtures::archive(18));
        let mut pgscan = Running::start(command, &temporary);
        pgscan.wait_until_it_opens(&temporary);
        pgscan.send(signal);
        assert_eq!(pgscan.fatal_signal(), Some(signal as i32));
        assert_eq!(files_in(&temporary), []);
    }
}

#[test]
fn nohup_is_obeyed() {
    let shop = Shop::new(18);
    let mut pgscan = long_report(with_signals("--ignore-signal=HUP"), &shop, shop.home(), "sync");
    pgscan.send(Signal::SIGHUP);
    pgscan.send(Signal::SIGTERM);
    assert_eq!(pgscan.fatal_signal(), Some(Signal::SIGTERM as i32));
}

/// strace stops the process while the first file still has its temporary name. The worker method
/// has idle threads at that point, and the signal could be delivered to any of them.
#[test]
fn a_signal_while_writing_leaves_only_complete_files() {
    if !has_strace() {
        return;
    }
    let shop = Shop::new(18);
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let (out, log) =
            (shop.home().join(signal.as_str()), shop.home().join(format!("{signal}.log")));
        fs::create_dir(&out).unwrap();
        let mut command = with_signals("--");
        command.args(["strace", "-f", "--trace=fsync", "--inject=fsync:signal=STOP:when=1", "-o"]);
        command.arg(&log).args([PGSCAN, "report", "../data", "-d", "shop", "--io-method=worker"]);
        command.args(OUTPUTS);
        let mut strace = Running::start(command, &out);
        let pgscan = wait_for("the stop", || {
            let log = fs::read_to_string(&log).ok().filter(|it| it.contains("stopped by"))?;
            let line = log.lines().find(|line| line.contains("fsync("))?;
            Some(Pid::from_raw(line.split(' ').next()?.parse().unwrap()))
        });
        let while_stopped = files_in(&out);
        kill(pgscan, signal).and_then(|()| kill(pgscan, Signal::SIGCONT)).unwrap();
        assert_eq!(strace.fatal_signal(), Some(signal as i32));

        assert!(matches!(&while_stopped[..], [(name, _)] if name.starts_with(".pgscan-")));
        let (names, contents): (Vec<_>, Vec<_>) = files_in(&out).into_iter().unzip();
        assert_eq!(names, ["last.json", "new.html", "new.sql"]);
        assert!(contents[0].ends_with("\n}\n") && contents[1].ends_with("</html>\n"));
    }
}
