//! With `--wal on`, a missing WAL file gives exit status 2, and a damaged one gives exit status 1.

use std::fs;

use super::{CHANGED, FIRST, HISTORY, HotBackup, SECOND, SEGMENT_BYTES, assert_broken, flip};

const ON: [&str; 2] = [CHANGED, "--wal=on"];

#[test]
fn a_missing_segment_in_a_directory_or_an_archive() {
    if !crate::archives::has_programs(&["tar"]) {
        return;
    }
    let hot = HotBackup::new();
    hot.sh("mv data/pg_wal all; mkdir streamed; tar -cf streamed/base.tar -C data .");
    for (missing, kept) in [(FIRST, SECOND), (SECOND, FIRST)] {
        hot.sh(&format!(
            "rm -rf data/pg_wal; mkdir data/pg_wal; ln all/{kept} data/pg_wal
             tar -cf streamed/pg_wal.tar -C all {kept}"
        ));
        for path in ["data", "streamed"] {
            hot.run("table", path, &ON).assert_could_not_run(missing).assert_says("missing");
        }
        hot.sh("rm -rf elsewhere; mv data/pg_wal elsewhere");
        let args = [CHANGED, "--wal=on", "--wal-dir=elsewhere"];
        hot.run("table", "data", &args).assert_could_not_run(missing);
    }

    // Damage the CRC of the first record.
    flip(&hot.path("all").join(FIRST), 40 + 20);
    let damaged = hot.run("table", "data", &[CHANGED, "--wal=on", "--wal-dir=all"]);
    assert_broken(&damaged, &[FIRST, "CRC"]);
}

#[test]
fn a_missing_history_file() {
    let hot = HotBackup::with_timeline_switch();
    hot.assert_exact("table", "data", &["--wal=on"]);
    fs::remove_file(hot.wal(HISTORY)).unwrap();
    hot.run("table", "data", &ON).assert_could_not_run(HISTORY);
    assert_broken(&hot.run("table", "data", &[CHANGED]), &[HISTORY, "missing"]);
}

/// Without its label, the backup looks like a crash copy, whose WAL may end anywhere.
#[test]
fn a_gap_of_several_segments_in_a_crash_copy() {
    let hot = HotBackup::new();
    fs::remove_file(hot.path("data/backup_label")).unwrap();
    let run = |args: &[&str]| hot.run("list", "data", args);
    // A recycled segment has a later name, but still has its old page addresses.
    let mut page = fs::read(hot.wal(SECOND)).unwrap()[..8192].to_vec();
    let later = hot.wal("000000010000000000000008");
    fs::write(&later, &page).unwrap();
    assert_eq!(run(&ON).json()["cluster"]["consistent"], true);

    page[8..16].copy_from_slice(&(8 * SEGMENT_BYTES).to_le_bytes());
    fs::write(&later, &page).unwrap();
    run(&ON).assert_could_not_run("000000010000000000000005");
    run(&[CHANGED]).assert_says("more WAL follows");
}

#[test]
#[cfg(all(feature = "gzip", feature = "lz4", feature = "zstd"))]
fn a_missing_segment_or_wal_archive_in_a_repository() {
    let barman = "$(grep -h ^begin_wal repository/shop/meta/* | tail -1 | cut -d= -f2)";
    for (name, segment, wal_archive) in [
        ("pgbackrest-zst", "000000010000000000000011", "archive"),
        ("wal-g-lz4", "000000010000000000000015", "wal_005"),
        ("barman", barman, "shop/wals"),
    ] {
        let home = HotBackup(super::unpack(&format!("repositories/{name}.tar.zst")));
        let run = || home.run("list", "repository", &["--wal=on"]);
        assert_eq!(run().status, 0, "{name}");
        home.sh(&format!("find repository -type f -name \"{segment}*\" -exec rm {{}} +"));
        run().assert_could_not_run("missing");
        home.sh(&format!("rm -r repository/{wal_archive}"));
        run().assert_could_not_run("WAL");
    }
}
