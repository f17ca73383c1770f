//! The behavior that is expected of any Unix command: pipes, signals, full disks and help.

mod full_disk;
mod help;
mod signals;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::runner::Run;

use crate::cluster::Shop;
use crate::support::{PGSCAN, methods, unprivileged};

/// Each command that reads a cluster, with the arguments that it needs after the path.
const READERS: [&str; 11] = [
    "index shop.public.orders",
    "table shop.public.orders",
    "table shop.public.orders --sample=5",
    "report shop.public.orders",
    "report shop.public.orders --verify",
    "list shop.public.orders",
    "verify shop.public.orders",
    "page shop.public.orders_pkey --block=1",
    "scan shop.public.orders --index=orders_pkey",
    "lookup shop.public.orders_pkey --keys=keys --pool-size=1MB",
    "prewarm shop.public.orders",
];

/// Returns the arguments for every kind of output. Run them in the directory above the copy.
fn every_output(shop: &Shop) -> Vec<String> {
    let in_formats = |it| ["table", "json", "csv"].map(|format| format!("{it} --format={format}"));
    let documents = ["json", "sql", "html"].map(|it| format!("report data -d shop --{it}=-"));
    let others = [
        // These outputs are longer than any buffer.
        "verify data --format=json",
        "verify data --format=csv",
        "list data",
        "report data -d shop --json=/dev/stdout",
        "scan data shop.public.orders --tids",
        "completions bash",
        "man",
        "--help",
        "index --help",
        "--version",
    ];
    let readers = readers(shop).into_iter().flat_map(in_formats);
    readers.chain(documents).chain(others.map(String::from)).collect()
}

fn readers(shop: &Shop) -> [String; READERS.len()] {
    fs::write(shop.home().join("keys"), "1\n2000\n").unwrap();
    READERS.map(|it| it.replacen(' ', " data ", 1))
}

impl Shop {
    fn home(&self) -> &Path {
        self.copied.home()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(PGSCAN);
        command.args(arguments.split(' ')).current_dir(self.home());
        command
    }
}

/// Creates a directory `out` that anyone may write to, with a file `last.json`.
fn earlier_output(shop: &Shop) -> PathBuf {
    let out = shop.home().join("out");
    fs::create_dir(&out).unwrap();
    fs::write(out.join("last.json"), "old").unwrap();
    fs::set_permissions(out.join("last.json"), Permissions::from_mode(0o666)).unwrap();
    fs::set_permissions(&out, Permissions::from_mode(0o777)).unwrap();
    out
}

/// Returns the names of the files in a directory, each with its contents.
fn files_in(directory: &Path) -> Vec<(String, String)> {
    let read = |it: fs::DirEntry| {
        (it.file_name().into_string().unwrap(), fs::read_to_string(it.path()).unwrap())
    };
    let mut files: Vec<_> = fs::read_dir(directory).unwrap().map(|it| read(it.unwrap())).collect();
    files.sort();
    files
}

fn closed_pipe() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

#[test]
fn a_closed_pipe_is_quiet() {
    let shop = Shop::new(18);
    for arguments in every_output(&shop) {
        let run = Run::of(shop.command(&arguments).stdout(closed_pipe()));
        assert_eq!((run.status, &*run.stderr), (0, ""), "{arguments}");
    }
}

#[test]
fn a_closed_stderr_changes_nothing() {
    let shop = Shop::new(18);
    shop.patch("customers", 0, 5000, b"rot");
    for (arguments, status) in [
        ("scan data shop.public.orders --tids --io-stats", 0),
        ("index data shop.public.orders --format=csv --io-stats", 0),
        ("verify data shop.public.customers", 1),
        ("list data no_such_table", 2),
        ("list --no-such-option", 2),
    ] {
        let open = Run::of(&mut shop.command(arguments));
        let closed = Run::of(shop.command(arguments).stderr(closed_pipe()));
        assert!(!open.stderr.is_empty(), "{arguments}");
        assert_eq!((closed.status, closed.stdout), (status, open.stdout), "{arguments}");
    }
}

#[test]
fn no_command_needs_privileges_or_locked_memory() {
    let shop = Shop::new(18);
    let readers = readers(&shop);
    let limited = |arguments: &str| {
        let mut command = unprivileged(shop.home(), "ulimit -l 0");
        Run::of(command.args(arguments.split(' ')).arg("--format=json"))
    };
    // Some kernels count the ring itself as locked memory.
    let ring = limited("index data --io-method=io_uring");
    let mut methods = [methods(), vec!["auto"]].concat();
    if ring.status != 0 && methods.contains(&"io_uring") {
        ring.assert_could_not_run("io_uring is not available");
        methods.retain(|&it| it != "io_uring");
    }
    for method in methods {
        for direct in ["", " --direct"] {
            let run = limited(&format!("index data --io-method={method}{direct}"));
            shop.assert_equals_server("index", &run);
        }
        for reader in &readers {
            let run = limited(&format!("{reader} --io-method={method}"));
            assert!(run.status == 0 && run.row()["status"] == "ok", "{reader} {method}: {run:?}");
        }
    }
}
