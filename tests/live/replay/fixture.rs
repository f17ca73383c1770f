//! Makes `fixtures/wal/pg18.tar.zst`, if `PGSCAN_REMAKE_WAL_FIXTURE` is set.

use std::fs;
use std::path::Path;
use std::process::Command;

use pagefile::FIRST_USER_OID;

use super::copies::{Backup, Copy, run, walk};
use super::{recovered, start, workload};

const MAJOR: u32 = 18;

#[test]
#[ignore = "needs PostgreSQL 18: see scripts/install-postgres"]
fn remake_if_asked() {
    if std::env::var_os("PGSCAN_REMAKE_WAL_FIXTURE").is_none() {
        return println!("SKIPPED: PGSCAN_REMAKE_WAL_FIXTURE is not set");
    }
    let mut rng = crate::rng(MAJOR);
    let mut cluster = start(MAJOR, true, &[]);
    workload::prepare(&mut cluster, &mut rng);
    let backup = Backup::start(&cluster);
    let before = Copy::of_files(&cluster);
    cluster.sql(&workload::first_half(MAJOR, &mut rng));
    // Each compression method gets some images, and the WAL gets a second segment.
    for (method, work) in [
        ("pglz", workload::hash_index(&mut rng) + &workload::other_indexes()),
        ("lz4", workload::random_steps(&mut rng) + "SELECT pg_switch_wal();"),
        ("zstd", workload::random_steps(&mut rng) + &workload::transactions()),
    ] {
        cluster.sql(&format!("CHECKPOINT; SET wal_compression = {method};\n{work}"));
    }
    let after = Copy::of_files(&cluster);
    let copy = Copy::mixed([&before, &before, &after], &mut rng);
    // Catalogs of one moment let the tests read this backup without its WAL too.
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

    let recovered = recovered::recover(&copy.path, MAJOR);
    for directory in ["pg_wal", "log"] {
        fs::remove_dir_all(recovered.path.join(directory)).unwrap();
    }
    fs::rename(&recovered.path, copy.home.path().join("recovered")).unwrap();
    let first = &label.split_once("(file ").unwrap().1[..24];
    let mut segments: Vec<_> =
        fs::read_dir(copy.path.join("pg_wal")).unwrap().map(|it| it.unwrap().path()).collect();
    segments.retain(|path| path.file_name().unwrap().len() == first.len());
    segments.sort();
    let needed = segments.iter().position(|path| path.ends_with(first)).unwrap();
    segments.drain(needed..needed + 2);
    segments.iter().for_each(|path| fs::remove_file(path).unwrap());

    let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/wal/pg18.tar.zst");
    run(Command::new("tar")
        .args(["--create", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .args(["--use-compress-program=zstd -17 --long=27", "--file"])
        .arg(target)
        .args(["data", "recovered"])
        .current_dir(copy.home.path()));
}
