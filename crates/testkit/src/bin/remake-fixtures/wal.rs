//! Remakes `fixtures/wal/pg18.tar.zst`: a backup with torn pages, and the files that a server
//! recovered from it.

use std::fs;
use std::process::Command;

use fastrand::Rng;
use testkit::fixtures;
use testkit::hot_backup::{Backup, HotCopy, recover, start, walk, workload};

pub const MAJOR: u32 = 18;
const SEED: u64 = 1 | (MAJOR as u64) << 32;
/// `FirstNormalObjectId`. The files of the catalogs have smaller numbers.
const FIRST_USER_OID: u32 = 16384;

pub fn remake() {
    let mut rng = Rng::with_seed(SEED);
    let mut cluster = start(MAJOR, true, &[]);
    workload::prepare(&mut cluster, &mut rng);
    let backup = Backup::start(&cluster);
    let before = HotCopy::of_files(&cluster);
    cluster.sql(&workload::first_half(MAJOR, &mut rng));
    // This gives page images with each compression method, and a second WAL segment.
    for (method, work) in [
        ("pglz", workload::hash_index(&mut rng) + &workload::other_indexes()),
        ("lz4", workload::random_steps(&mut rng) + "SELECT pg_switch_wal();"),
        ("zstd", workload::random_steps(&mut rng) + &workload::transactions()),
    ] {
        cluster.sql(&format!("CHECKPOINT; SET wal_compression = {method};\n{work}"));
    }
    let after = HotCopy::of_files(&cluster);
    let copy = HotCopy::mixed([&before, &before, &after], &mut rng);
    // Take all catalogs from the same moment, so that tests can also read the backup without its
    // WAL.
    for path in walk(&before.path) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let is_catalog =
            name == "pg_filenode.map" || name.parse::<u32>().is_ok_and(|it| it < FIRST_USER_OID);
        if is_catalog && before.path.join(&path).is_file() {
            fs::copy(before.path.join(&path), copy.path.join(&path)).unwrap();
        }
    }
    let label = backup.stop();
    cluster.crash();
    copy.add_label(&label);
    copy.add_wal(&cluster);

    let recovered = recover(&copy.path, MAJOR);
    for directory in ["pg_wal", "log"] {
        fs::remove_dir_all(recovered.path.join(directory)).unwrap();
    }
    fs::rename(&recovered.path, copy.home.path().join("recovered")).unwrap();
    // Keep only the two WAL segments that the backup needs.
    let first = &label.split_once("(file ").unwrap().1[..24];
    let mut segments: Vec<_> =
        fs::read_dir(copy.path.join("pg_wal")).unwrap().map(|it| it.unwrap().path()).collect();
    segments.retain(|path| path.file_name().unwrap().len() == first.len());
    segments.sort();
    let needed = segments.iter().position(|path| path.ends_with(first)).unwrap();
    segments.drain(needed..needed + 2);
    segments.iter().for_each(|path| fs::remove_file(path).unwrap());

    let target = fixtures::path("wal/pg18.tar.zst");
    let mut tar = Command::new("tar");
    tar.args(["--create", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .args(["--use-compress-program=zstd -17 --long=27", "--file"])
        .arg(&target)
        .args(["data", "recovered"])
        .current_dir(copy.home.path());
    assert!(tar.status().expect("cannot run tar").success(), "{tar:?} failed");
    println!("fixtures/wal/pg18.tar.zst: {} kB", fs::metadata(target).unwrap().len() / 1024);
}
