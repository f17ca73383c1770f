//! Damages a base backup, and checks that both `verify` and `pg_verifybackup` reject it.

use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use testkit::Cluster;

use super::pages::{BLOCK, Pages};
use super::{VerifyRun, checksum_settings};

crate::test_each_major!(rejects_what_the_server_rejects: pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);

/// The files of a backup that a fault may change. They are restored after each fault.
struct Files {
    root: PathBuf,
    table: PathBuf,
    index: PathBuf,
    /// The content of the table's file before its last update.
    old_table: Vec<u8>,
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// The fault's name, the table that must be reported as damaged (if any), and the change.
type Fault = (&'static str, Option<&'static str>, fn(&Files, &mut Rng));

const FAULTS: [Fault; 15] = [
    ("table lost", Some("t"), |it, _| fs::remove_file(&it.table).unwrap()),
    ("database lost", None, |it, _| {
        fs::rename(it.root.join("base/1"), it.root.join("../1")).unwrap()
    }),
    ("pg_xact lost", None, |it, _| fs::remove_file(it.root.join("pg_xact/0000")).unwrap()),
    ("label lost", None, |it, _| fs::remove_file(it.root.join("backup_label")).unwrap()),
    ("table truncated", Some("t"), |it, rng| {
        edit(&it.table, |bytes| bytes.truncate(BLOCK * rng.usize(..10)))
    }),
    ("table extended", Some("t"), |it, _| edit(&it.table, |bytes| bytes.extend([0; BLOCK]))),
    ("pages zeroed", Some("t"), |it, rng| {
        edit(&it.table, |bytes| bytes[BLOCK * rng.usize(..5)..][..5 * BLOCK].fill(0));
    }),
    ("half a page zeroed", Some("t"), |it, rng| {
        edit(&it.table, |bytes| bytes[BLOCK * rng.usize(..10)..][..BLOCK / 2].fill(0));
    }),
    ("a page's LSN changed", Some("t"), |it, rng| {
        edit(&it.table, |bytes| bytes[BLOCK * rng.usize(..10)] ^= 1);
    }),
    ("files swapped", Some("t"), |it, _| {
        let (table, index) = (fs::read(&it.table).unwrap(), fs::read(&it.index).unwrap());
        fs::write(&it.table, index).and_then(|()| fs::write(&it.index, table)).unwrap();
    }),
    ("stale table", Some("t"), |it, _| fs::write(&it.table, &it.old_table).unwrap()),
    ("key changed and checksum updated", Some("t"), |it, rng| {
        let mut pages = Pages::read(&it.index);
        let leaf = pages.inner_leaf(rng);
        let key = pages.item(leaf, 3).start + 8;
        pages.page(leaf)[key] ^= 1;
        pages.save();
    }),
    ("bit flipped in pg_xact", None, |it, rng| {
        edit(&it.root.join("pg_xact/0000"), |bytes| bytes[rng.usize(4000..8000)] ^= 1);
    }),
    ("configuration changed", None, |it, rng| {
        edit(&it.root.join("postgresql.conf"), |bytes| bytes[rng.usize(..1000)] ^= 1);
    }),
    ("manifest changed", None, |it, rng| {
        edit(&it.root.join("backup_manifest"), |bytes| bytes[rng.usize(1000..50_000)] ^= 1);
    }),
];

fn rejects_what_the_server_rejects(major: u32) {
    let mut rng = crate::rng(major);
    for checksums in checksum_settings(major % 2 == 1) {
        damage_and_compare(major, checksums, &mut rng);
    }
}

fn damage_and_compare(major: u32, checksums: bool, rng: &mut Rng) {
    let cluster = Cluster::builder(major).checksums(checksums).start();
    let paths = cluster.sql(
        "CREATE TABLE t (k int PRIMARY KEY, v int) WITH (fillfactor = 50);
         INSERT INTO t SELECT generate_series(1, 3000), 0;
         CHECKPOINT;
         SELECT pg_relation_filepath('t'), pg_relation_filepath('t_pkey');",
    );
    let (table, index) = paths.split_once('|').unwrap();
    let old_table = fs::read(cluster.data_dir().join(table)).unwrap();
    cluster.sql("UPDATE t SET v = 1 WHERE k = 1");
    let algorithm = rng.choice(["CRC32C", "SHA224", "SHA256", "SHA384", "SHA512"]).unwrap();
    let backup = cluster.base_backup(&[&format!("--manifest-checksums={algorithm}")]);
    let root = backup.path.clone();
    let files = Files { table: root.join(table), index: root.join(index), root, old_table };

    let has_verifybackup = cluster.installation().has_or_skips("pg_verifybackup");
    let verifybackup_accepts = || {
        let mut command = cluster.installation().command("pg_verifybackup");
        has_verifybackup
            .then(|| command.arg("-n").arg(&files.root).output().unwrap().status.success())
    };
    let sound = VerifyRun::of(&files.root, &[]);
    sound.assert_sound("the backup");
    assert_eq!(sound.check("manifest"), "passed");

    let others =
        ["pg_xact/0000", "backup_label", "postgresql.conf", "backup_manifest", table, index];
    let saved =
        others.map(|name| files.root.join(name)).map(|path| (fs::read(&path).unwrap(), path));
    for (name, relation, apply) in FAULTS {
        assert_ne!(
            verifybackup_accepts(),
            Some(false),
            "the backup was not restored before: {name}"
        );
        apply(&files, rng);
        assert_ne!(verifybackup_accepts(), Some(true), "pg_verifybackup accepts the fault: {name}");
        let found = VerifyRun::of(&files.root, &[]);
        assert_eq!((found.status, found.check("manifest")), (1, "failed"), "{name}");
        let is_reported = relation.is_none_or(|table| !found.problems_of(table).is_empty());
        assert!(is_reported, "{name}: {:#?}", found.damaged().collect::<Vec<_>>());
        saved.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
        fs::rename(files.root.join("../1"), files.root.join("base/1")).ok();
    }
}
