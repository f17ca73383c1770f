//! The passes, temporary space and memory that a compressed archive needs.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use pgscan::pagefile::ScanOptions;
use pgscan::pagefile::readstream::{self, CancelToken, StreamOptions};
use pgscan::{Error, Input, Job, OpenOptions, ReportOptions, Selection, Status, VerifyOptions};
use testkit::cluster_fixtures;
use testkit::runner::Run;

use super::small_shop;
use crate::support::{PGSCAN, writable};

fn only(database: &str) -> Selection {
    Selection::new().database(database.parse().unwrap())
}

#[test]
fn rewritten_catalogs_take_one_more_pass_and_a_job_takes_one() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let (passes, archive) = (Arc::new(AtomicU32::new(0)), cluster_fixtures::archive(18));
    let counted = Arc::clone(&passes);
    let options = ScanOptions::new().progress(move |done, _| {
        counted.fetch_add(u32::from(done == 0), Ordering::Relaxed);
    });
    let opening = OpenOptions::new().scan_options(options.clone());
    // `VACUUM FULL` has rewritten the catalogs of the database shop, and the shared catalogs.
    let input = Input::open_with(&archive, &opening).unwrap();
    assert_eq!(passes.swap(0, Ordering::Relaxed), 2);
    // The indexes of the database shop need the dead rows of their tables.
    let (report, deep) = (ReportOptions::new(), VerifyOptions::new().deep(true));
    let job = Job::new(&input).scan_options(options.clone());
    let jobs: [&dyn Fn() -> bool; 4] = [
        &|| job.report(&report).unwrap().found_damage(),
        &|| job.verify(&deep).unwrap().report.found_damage(),
        &|| job.report_and_verify(&report, &deep).unwrap().0.found_damage(),
        &|| job.fold(|_, _| ()).unwrap().found_damage(),
    ];
    for (number, found_damage) in jobs.into_iter().enumerate() {
        assert_eq!((found_damage(), passes.swap(0, Ordering::Relaxed)), (false, 1), "job {number}");
    }

    let home = shop.file("orders").parent().unwrap().file_name().unwrap().display().to_string();
    shop.sh(&format!("rm -r data; tar xf {}; rm -r data/base/{home}", archive.display()));
    shop.sh("tar c data | zstd -1 >copy");
    let input = Input::open_with(shop.beside("copy"), &opening).unwrap();
    assert_eq!(passes.load(Ordering::Relaxed), 1);
    // All catalogs are now in temporary space, so `list` works without the archive.
    fs::remove_file(shop.beside("copy")).unwrap();
    let report = Job::new(&input).selection(only("postgres")).list().unwrap();
    assert!(report.rows.len() > 100 && !report.found_damage());
}

#[test]
fn a_later_pass_can_be_cancelled_and_notices_a_changed_archive() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    shop.sh("tar c data | zstd -1 >copy");
    let input = Input::open(shop.beside("copy")).unwrap();
    let job = Job::new(&input).selection(only("shop"));
    let sample = job.sample(&pgscan::heapscan::SampleOptions::new(10));
    for error in [job.page(0).err(), job.prewarm().err(), sample.err()] {
        assert!(error.unwrap().to_string().contains("needs random access"));
    }

    let token = CancelToken::new();
    let options = ScanOptions::new().stream_options(StreamOptions::new().cancel_token(&token));
    let options = options.progress(move |done, _| {
        if done == 0 {
            token.cancel()
        }
    });
    let outcome = job.clone().scan_options(options).index();
    assert!(matches!(outcome, Err(Error::Stream(readstream::Error::Cancelled))), "{outcome:?}");

    writable(&shop.beside("copy")).set_len(1 << 30).unwrap();
    let report = job.index().unwrap();
    assert!(report.found_damage());
    for row in report.rows.iter().filter(|row| row.size > 0) {
        let Status::Damaged(problems) = &row.status else {
            assert!(row.figures.is_none(), "{row:?}");
            continue;
        };
        assert!(problems.to_string().contains("the archive has changed"), "{problems}");
    }
}

#[test]
fn temporary_space_is_private_small_and_gone_after_a_kill() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let temporary = shop.beside("temporary");
    writable(&shop.file("orders")).set_len(32 << 20).unwrap();
    shop.sh("mkdir temporary; tar cP data --transform 's,^,../../,' | zstd -1 >copy");
    let before = shop.sh("find . | sort");
    let verify = |max_kilobytes: u32, more: &str| {
        let script =
            format!("ulimit -f {max_kilobytes}; exec \"$0\" verify ../copy -d shop {more}");
        let mut bash = Command::new("bash");
        bash.args(["-c", &script, PGSCAN]).current_dir(&temporary).env("TMPDIR", &temporary);
        bash
    };
    assert_eq!(Run::of(&mut verify(4096, "")).status, 0);
    Run::of(verify(4096, "").env("TMPDIR", "absent")).assert_could_not_run("set TMPDIR");

    let mut child = verify(4096, "--max-rate=1MB").stdout(Stdio::null()).spawn().unwrap();
    let spool = loop {
        assert!(child.try_wait().unwrap().is_none(), "no temporary file was seen");
        let open = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap().flatten();
        let is_it = |it: &_| fs::read_link(it).is_ok_and(|it| it.starts_with(&temporary));
        let spool = open.map(|it| it.path()).find(is_it).and_then(|it| fs::metadata(it).ok());
        match spool {
            Some(spool) if spool.is_file() && spool.len() > 0 => break spool,
            _ => std::thread::sleep(Duration::from_millis(2)),
        }
    };
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!((spool.nlink(), spool.permissions().mode() & 0o777), (0, 0o600));
    assert_eq!(shop.sh("find . | sort"), before);
}

#[test]
fn a_full_temporary_disk_is_an_error_and_never_damage() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    // The index is stored before its table, so it is copied. Its 16 MB cannot be left out as zeros.
    let index = fs::read(shop.file("orders_pkey")).unwrap();
    fs::write(shop.file("orders_pkey"), index.repeat((16 << 20) / index.len())).unwrap();
    let first = shop.file("orders_pkey").strip_prefix(shop.copied.home()).unwrap().to_owned();
    shop.sh(&format!(
        "mv {0} first; tar c --transform 's,^first$,{0},' first data | zstd -1 >copy",
        first.display()
    ));
    let script = "trap '' XFSZ; ulimit -f 8192; exec \"$0\" report \"$1\" -d shop --verify";
    Run::of(Command::new("bash").args(["-c", script, PGSCAN]).arg(shop.beside("copy")))
        .assert_could_not_run("cannot be written: File too large")
        .assert_says("set TMPDIR");
}

#[test]
fn too_little_memory_is_a_refusal_and_never_a_crash_or_damage() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    shop.sh("tar c data | zstd -1 >copy; tar c data | zstd -1 --long=30 >long");
    let limited = |kilobytes: u32, archive: &str| {
        let script = format!("ulimit -v {kilobytes}; exec \"$0\" index \"$1\" -d shop");
        Run::of(Command::new("bash").args(["-c", &script, PGSCAN]).arg(shop.beside(archive)))
    };
    limited(40_000, "copy").assert_could_not_run("not enough memory");
    limited(500_000, "long").assert_could_not_run("no memory for zstd's window");
    for kilobytes in (50_000..=150_000).step_by(20_000) {
        let run = limited(kilobytes, "copy");
        assert!(run.status == 0 || run.assert_says("memory").status == 2, "{kilobytes}: {run:?}");
    }
    assert_eq!(limited(500_000, "copy").status, 0);
}
