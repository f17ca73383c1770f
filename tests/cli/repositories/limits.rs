//! Repositories that exceed a limit are refused with a message that states it.
//!
//! The large files here are sparse, so they take no space.

use std::fs;

use serde_json::json;

use super::answers::Repository;
use super::{PGBACKREST_INCREMENTAL, WALG_FULL, run};

impl Repository {
    #[track_caller]
    fn assert_exceeds(&self, script: &str, limit: &str) {
        self.sh(script);
        self.run("list", &[]).assert_could_not_run(&format!("exceeds a limit of pgscan: {limit}"));
    }
}

#[test]
fn the_files_of_pgbackrest_have_maximum_sizes() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.edit_manifest(PGBACKREST_INCREMENTAL, |name, entry| {
        if name == "pg_data/postgresql.conf" {
            *entry = json!({
                "size": entry["size"], "checksum": entry["checksum"],
                "bi": 1, "bim": 17 << 20, "repo-size": 17 << 20,
            });
        }
    });
    let blocks = format!("{PGBACKREST_INCREMENTAL}/pg_data/postgresql.conf.pgbi");
    repository.sh(&format!("truncate -s 17M {blocks}"));
    let run = repository.run("verify", &[]);
    assert_eq!(run.assert_says("its block map is larger than 16 MB").status, 1);

    let manifest = format!("{PGBACKREST_INCREMENTAL}/backup.manifest");
    repository
        .assert_exceeds(&format!("truncate -s 17M {manifest}"), "a line is longer than 16 MB");
    repository.assert_exceeds(&format!("truncate -s 5G {manifest}"), "it is larger than 4096 MB");
    repository.assert_exceeds("truncate -s 65M backup/shop/*.info*", "it is larger than 64 MB");
}

#[test]
fn the_files_of_wal_g_have_a_maximum_size() {
    let script = format!("truncate -s 2G {WALG_FULL}/files_metadata.json");
    Repository::unpack("wal-g-lz4").assert_exceeds(&script, "it is larger than 1024 MB");
}

#[test]
fn a_chain_has_a_maximum_length_and_no_loop() {
    let home = tempfile::tempdir().unwrap();
    let backups = home.path().join("basebackups_005");
    fs::create_dir(&backups).unwrap();
    let write = |number: u32, parent: u32| {
        let path = backups.join(format!("base_{number:04}_backup_stop_sentinel.json"));
        fs::write(path, json!({"DeltaFrom": format!("base_{parent:04}")}).to_string()).unwrap();
    };
    (1..=1001).for_each(|number| write(number, number - 1));
    run("list", home.path(), &[]).assert_could_not_run("the chain has more than 1000 backups");
    write(999, 1001);
    run("list", home.path(), &[]).assert_could_not_run("is based on that backup itself");
}

#[test]
fn barmans_files_and_folders_of_backups_have_limits() {
    let repository = Repository::unpack("barman");
    let (full, folder) = (repository.labels()[1], repository.home.path().join("folder"));
    repository.sh(&format!(
        "mkdir ../folder; mv shop/base/{full}/data ../folder/0; cd ../folder; mkdir $(seq 2000)"
    ));
    run("backups", &folder, &[]).assert_could_not_run("it has more than 2000 folders");
    repository.assert_exceeds("truncate -s 2M shop/meta/*", "it is larger than 1 MB");
    repository.assert_exceeds("mkdir $(seq -f z%g 200)", "it has more than 200 folders to search");
}
