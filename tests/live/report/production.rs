//! Runs the script on a server that has timeouts, open transactions and unusual encodings.

use std::thread;
use std::time::Duration;

use testkit::Cluster;

use super::{json, psql, rows, run};

/// Each encoding, with a name as escaped bytes in that encoding. Both the database and its bloated
/// index get that name.
const ENCODED: [(&str, &str); 4] = [
    ("LATIN1", "caf\\351"),
    // These bytes happen to be valid UTF-8 too.
    ("EUC_TW", "tw\\304\\241"),
    ("EUC_JIS_2004", "jis\\217\\241\\241"),
    ("KOI8U", "koi\\256"),
];

fn bloated(table: &str) -> String {
    format!(
        "CREATE TABLE {table} (k int PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 9000);
         DELETE FROM {table} WHERE k > 10;"
    )
}

crate::test_each_major!(the_script_is_safe: pg12 12, pg17 17, pg19 19);

fn the_script_is_safe(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    let mut script = ["busy", "dropped", "later"].map(bloated).concat();
    script +=
        &format!("CREATE SCHEMA _timescaledb_catalog; {}", bloated("_timescaledb_catalog.chunk"));
    script += "CREATE TABLE parent (k int); CREATE TABLE child () INHERITS (parent);
        CREATE DATABASE a_gone;";
    cluster.sql(&script);
    cluster.sql_in("a_gone", &bloated("t"));
    for (encoding, name) in ENCODED {
        // The client encoding SQL_ASCII lets the name through without conversion.
        let database = encoding.to_lowercase();
        cluster.sql(&format!(
            "CREATE DATABASE {database} ENCODING '{encoding}' TEMPLATE template0;
             \\connect {database}
             \\encoding SQL_ASCII
             {}
             SELECT E'ALTER INDEX t_pkey RENAME TO \"{name}\"' \\gexec
             UPDATE pg_database SET datname = E'{name}' WHERE datname = '{database}';",
            bloated("t")
        ));
    }
    cluster.stop();
    let args = ["*.public.*", "*._timescaledb_catalog.*", "--min-size=100kB"];
    let script = run(cluster.data_dir(), &[&args[..], &["--sql=-"]].concat()).1;
    let before = json(cluster.data_dir(), &args);
    let advised = |report| -> Vec<String> {
        let advised = rows(report).iter().filter(|row| row["action"] == "reindex");
        advised.map(|row| row["name"].as_str().unwrap().to_owned()).collect()
    };
    for name in ["café", "tw\\xC4\\xA1", "jis\\x8F\\xA1\\xA1", "koi╝"] {
        assert!(advised(&before).contains(&name.to_owned()), "{:?}", advised(&before));
    }
    let parent = json(cluster.data_dir(), &["postgres.public.parent"]);
    assert!(parent["warnings"].to_string().contains("public.child inherits from"), "{parent}");

    let other = psql(&Cluster::builder(major).start(), &script, &[]);
    assert!(other.status == 3 && other.stderr.contains("system identifier"), "{other:?}");
    assert!(!other.stdout.contains("REINDEX"), "{other:?}");

    cluster.start();
    cluster.sql("DROP DATABASE a_gone; DROP TABLE dropped;");
    let writer = cluster.session("postgres", "BEGIN; INSERT INTO busy VALUES (0);");
    let timeouts = ["lock_timeout", "statement_timeout", "transaction_timeout"];
    for timeout in &timeouts[..if major >= 17 { 3 } else { 2 }] {
        cluster.sql(&format!("ALTER ROLE postgres IN DATABASE postgres SET {timeout} = '1s'"));
    }
    let outcome = thread::scope(|scope| {
        let script = scope.spawn(|| psql(&cluster, &script, &["--set=AUTOCOMMIT=off"]));
        let has_waited = "SELECT count(*) FROM pg_stat_activity
            WHERE query LIKE 'REINDEX%' AND clock_timestamp() > query_start + '1.2 s'";
        while !script.is_finished() && cluster.sql_in("template1", has_waited) == "0" {
            thread::sleep(Duration::from_millis(200));
        }
        drop(writer);
        script.join().unwrap()
    });
    // Only the rebuild of the dropped index fails, and the script still rebuilds all later ones.
    // The second error is the one that sets the exit status.
    assert_eq!((outcome.status, outcome.stderr.matches("ERROR").count()), (3, 2), "{outcome:?}");
    for words in ["[1/", "a_gone: it was dropped", "-v blocking=on", "-v rewrite=on"] {
        assert!(outcome.stdout.contains(words), "no {words} in {outcome:?}");
    }
    cluster.stop();
    let after = json(cluster.data_dir(), &args);
    assert_eq!(advised(&after), ["chunk_pkey"]);
    assert!(rows(&after).iter().all(|row| row["valid"] != false), "{after}");
}

crate::test_each_major!(a_skipped_rewrite_is_a_failure: rewrite_pg12 12, rewrite_pg18 18);

fn a_skipped_rewrite_is_a_failure(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    cluster.sql(
        "CREATE TABLE t AS SELECT generate_series(1, 9000) AS k; DELETE FROM t WHERE k > 10;
         CREATE ROLE stranger LOGIN;",
    );
    cluster.stop();
    let script = run(cluster.data_dir(), &["postgres.public.t", "--min-size=100kB", "--sql=-"]).1;
    cluster.start();
    let size = || cluster.sql("SELECT pg_relation_size('t')");
    let before = size();
    let skipped = psql(&cluster, &script, &["--set=rewrite=on", "--username=stranger"]);
    assert!(
        skipped.stderr.contains("WARNING") && skipped.stderr.contains("skipping"),
        "{skipped:?}"
    );
    assert_eq!((skipped.status, size()), (3, before), "{skipped:?}");
    let done = psql(&cluster, &script, &["--set=rewrite=on"]);
    assert_eq!((done.status, size()), (0, "8192".into()), "{done:?}");
}
