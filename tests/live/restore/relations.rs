//! Changes the files of relations. With exit status 0, `table` and `index` must give the figures of
//! the unchanged copy, except in the cases that docs/damage.md lists as having no evidence.

use std::fs;
use std::path::Path;

use serde_json::Value;
use testkit::runner::as_json;
use testkit::{Cluster, Copied};

use super::{BLOCK, sample};

/// The number of cases for each version, unless the full sweep is wanted.
const SAMPLE: usize = 80;
const PAGE: usize = BLOCK as usize;

crate::test_each_major!(status_0_means_the_figures_of_the_unchanged_copy:
    pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    Remove,
    Cut(Part),
    Zero(Part),
    LoseLinePointer,
    CopyOtherPage,
    /// The file as it was before the last changes, or as the original has it later.
    OlderFile,
    NewerFile,
}
use Change::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    All,
    FirstPage,
    MiddlePage,
    LastPage,
    LastHalfPage,
    SecondHalf,
}
use Part::*;

fn changes() -> impl Iterator<Item = Change> {
    let cuts = [All, LastPage, SecondHalf, LastHalfPage].map(Cut);
    let zeros = [FirstPage, MiddlePage, LastPage, SecondHalf, All].map(Zero);
    [Remove, LoseLinePointer, CopyOtherPage, OlderFile, NewerFile]
        .into_iter()
        .chain(cuts)
        .chain(zeros)
}

const TABLES: [&str; 3] = ["vacuumed", "indexed", "bare"];
const OTHERS: [&str; 5] =
    ["vacuumed_pkey", "vacuumed_hash", "vacuumed_gin", "grown_gin", "pg_class"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum CopyKind {
    Stopped,
    Backup,
    BackupWithoutManifest,
}

/// The cases in which neither the manifest, the WAL, a checksum, an LSN, an index, the visibility
/// map nor `relpages` shows the change.
fn has_no_evidence(kind: CopyKind, has_checksums: bool, name: &str, change: Change) -> bool {
    match change {
        _ if kind == CopyKind::Backup => false,
        OlderFile => true,
        LoseLinePointer | CopyOtherPage => !has_checksums,
        // Its last page is a deleted page of the pending list.
        Cut(LastPage) if name == "vacuumed_gin" => true,
        Zero(_) | Cut(LastPage) => name == "bare",
        _ => false,
    }
}

fn status_0_means_the_figures_of_the_unchanged_copy(major: u32) {
    let (mut rng, has_checksums) = (crate::rng(major), major.is_multiple_of(2));
    let mut cluster = Cluster::builder(major).checksums(has_checksums).start();
    let for_tables = |sql: &str| TABLES.map(|name| sql.replace("TABLE_NAME", name)).concat();
    cluster.sql(&for_tables(
        "CREATE TABLE TABLE_NAME (k int, v text) WITH (fillfactor = 10);
         INSERT INTO TABLE_NAME SELECT k, md5(k::text) FROM generate_series(1, 14000) k;",
    ));
    cluster.sql(
        "ALTER TABLE vacuumed ADD PRIMARY KEY (k);
         CREATE INDEX vacuumed_hash ON vacuumed USING hash ((k % 50));
         CREATE INDEX vacuumed_gin ON vacuumed USING gin ((ARRAY[k % 500]));
         ALTER TABLE indexed ADD PRIMARY KEY (k);
         CREATE INDEX grown_gin ON indexed USING gin ((ARRAY[k])) WITH (fastupdate = off);
         CHECKPOINT",
    );
    let older = cluster.copy();
    let insert = |first: u32| {
        for_tables(&format!(
            "INSERT INTO TABLE_NAME SELECT generate_series({first}, {first} + 900);"
        ))
    };
    cluster.sql(&(insert(20_000) + "VACUUM vacuumed; INSERT INTO vacuumed VALUES (0); ANALYZE"));
    cluster.sql("VACUUM (INDEX_CLEANUP OFF) vacuumed; VACUUM pg_class");
    let path_of = |name: &&'static str| {
        (*name, cluster.sql(&format!("SELECT pg_relation_filepath('{name}')")))
    };
    let relations: Vec<_> = TABLES.iter().chain(&OTHERS).map(path_of).collect();
    let mut copies = vec![
        (CopyKind::Backup, cluster.base_backup(&[])),
        (CopyKind::BackupWithoutManifest, cluster.base_backup(&["--no-manifest"])),
    ];
    cluster.stop();
    copies.push((CopyKind::Stopped, Copied::of(cluster.data_dir())));
    cluster.start();
    cluster.sql(&(insert(30_000) + "CREATE TABLE later ()"));
    cluster.stop();

    let mut cases = Vec::new();
    for (kind, copy) in &copies {
        let expected = ["table", "index"].map(|command| figures(command, &copy.path).unwrap());
        for (relation, change) in
            relations.iter().flat_map(|it| changes().map(move |change| (it, change)))
        {
            cases.push((*kind, copy, expected.clone(), relation, change));
        }
    }
    let (cases, mut wrong, mut unseen) = (sample(cases, SAMPLE, &mut rng), Vec::new(), 0);
    for (kind, copy, expected, (name, path), change) in &cases {
        let (file, sound) = (copy.path.join(path), fs::read(copy.path.join(path)).unwrap());
        let read = |root: &Path| fs::read(root.join(path)).unwrap();
        match change {
            Remove => fs::remove_file(&file),
            OlderFile => fs::write(&file, read(&older.path)),
            NewerFile => fs::write(&file, read(cluster.data_dir())),
            _ => fs::write(&file, changed(sound.clone(), *change)),
        }
        .unwrap();
        for (command, expected) in ["table", "index"].into_iter().zip(expected) {
            match figures(command, &copy.path).is_some_and(|found| found != *expected) {
                true if has_no_evidence(*kind, has_checksums, name, *change) => unseen += 1,
                true => wrong.push(format!("{command} on {kind:?}: {change:?} {name}")),
                false => {}
            }
        }
        fs::write(&file, sound).unwrap();
    }
    println!("{} cases; {unseen} results were changed without evidence", cases.len());
    assert!(wrong.is_empty(), "wrong figures with exit status 0: {wrong:#?}");
}

/// Returns the rows of the user's relations, or `None` if the exit status is not 0.
fn figures(command: &str, copy: &Path) -> Option<Vec<Value>> {
    let run = as_json(command, copy, &["postgres.public.*"]);
    assert_eq!(run.status == 0, run.stderr.is_empty(), "{run:?}");
    (run.status == 0).then(|| run.rows())
}

fn changed(mut bytes: Vec<u8>, change: Change) -> Vec<u8> {
    let (len, middle) = (bytes.len(), bytes.len() / PAGE / 2 * PAGE);
    let range = |part| match part {
        All => 0..len,
        FirstPage => 0..PAGE,
        MiddlePage => middle..middle + PAGE,
        LastPage => len - PAGE..len,
        LastHalfPage => len - PAGE / 2..len,
        SecondHalf => middle..len,
    };
    match change {
        Cut(part) => bytes.truncate(range(part).start),
        Zero(part) => bytes[range(part)].fill(0),
        LoseLinePointer => {
            let lower = &mut bytes[middle + 12..][..2];
            let lowered = u16::from_le_bytes([lower[0], lower[1]]).saturating_sub(4);
            lower.copy_from_slice(&lowered.to_le_bytes());
        }
        CopyOtherPage => bytes.copy_within(len - PAGE.., middle),
        Remove | OlderFile | NewerFile => unreachable!("the caller replaces the file"),
    }
    bytes
}
