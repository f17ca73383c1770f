//! Damage that is found in a stopped copy must also be found in a backup during which the damaged
//! relations are written.

use std::fs;

use testkit::hot_backup::{Backup, HotCopy, start};

use super::VerifyRun;
use super::pages::BLOCK;

crate::test_each_major!(finds_the_same_damage: pg12 12, pg17 17, pg19 19);

/// Each table and its index. Block 3 of the index is zeroed, or that of the table if it has none.
const TABLES: [(&str, &str); 5] = [
    ("gin", "USING gin ((ARRAY[k]))"),
    ("gist", "USING gist (point(k, k))"),
    ("spgist", "USING spgist (point(k, k))"),
    ("brin", "USING brin (k) WITH (pages_per_range = 1)"),
    ("bare", ""),
];

fn finds_the_same_damage(major: u32) {
    let mut cluster = start(major, major > 12, &[]);
    let mut files = Vec::new();
    for (table, index) in TABLES {
        let (create_index, damaged) = match index {
            "" => (String::new(), table.to_owned()),
            _ => (format!("CREATE INDEX {table}_i ON {table} {index};"), format!("{table}_i")),
        };
        let path = cluster.sql(&format!(
            "CREATE TABLE {table} (k int) WITH (fillfactor = 10);
             INSERT INTO {table} SELECT generate_series(1, 20000); {create_index} VACUUM {table};
             SELECT pg_relation_filepath('{damaged}')"
        ));
        files.push(cluster.data_dir().join(path));
    }
    cluster.stop();
    for path in &files {
        let mut bytes = fs::read(path).unwrap();
        bytes[3 * BLOCK..][..BLOCK].fill(0);
        fs::write(path, bytes).unwrap();
    }
    let stopped = VerifyRun::of(cluster.data_dir(), &[]);

    cluster.start();
    let backup = Backup::start(&cluster);
    let copy = HotCopy::of_files(&cluster);
    for (table, ..) in TABLES {
        cluster.sql(&format!("INSERT INTO {table} SELECT generate_series(20001, 20100)"));
    }
    copy.add_label(&backup.stop());
    cluster.stop();
    copy.add_wal(&cluster);

    let busy = VerifyRun::of(&copy.path, &[]);
    assert_eq!((busy.status, busy.check("structure")), (1, "failed"));
    for (table, ..) in TABLES {
        let [stopped, busy] = [&stopped, &busy].map(|run| {
            Vec::from_iter(run.problems_of(table).iter().map(|it| (&it["kind"], &it["block"])))
        });
        assert!(!stopped.is_empty() && stopped == busy, "{table}: {stopped:?} and {busy:?}");
    }
    // Only the visibility map shows that this table has lost a page.
    for command in ["table", "report", "scan"] {
        let (status, found) = crate::run_json(command, &copy.path, &["bare"]);
        assert_eq!(
            (status, &found["relations"][0]["problems"][0]["block"]),
            (1, &3.into()),
            "{command}"
        );
    }
}
