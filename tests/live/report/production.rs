//! The script on a server that has timeouts, open transactions and odd encodings.

use std::thread;
use std::time::Duration;

use testkit::Cluster;

use super::{json, psql, rows, run};

/// The name of each database and of its bloated table, as bytes in the database's encoding.
const ENCODED: [(&str, &str); 4] = [
    ("LATIN1", "caf\\351"),
    // This one is valid UTF-8 by chance.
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

crate::test_each_major!(is_safe: pg12 12, pg17 17, pg19 19);

fn is_safe(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    let mut script = ["busy", "dropped", "later"].map(bloated).concat();
    script +=
        &format!("CREATE SCHEMA _timescaledb_catalog; {}", bloated("_timescaledb_catalog.chunk"));
    script += "CREATE TABLE parent (k int); CREATE TABLE child () INHERITS (parent);
        CREATE DATABASE a_gone;";
    cluster.sql(&script);
    cluster.sql_in("a_gone", &bloated("t"));
    for (encoding, name) in ENCODED {
        // The database gets its name from a session in that encoding.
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
    // Only the dropped index fails, and all that follows it is still rebuilt.
    assert_eq!((outcome.status, outcome.stderr.matches("ERROR").count()), (3, 2), "{outcome:?}");
    for words in ["[1/", "a_gone is gone", "-v blocking=on", "-v rewrite=on"] {
        assert!(outcome.stdout.contains(words), "no {words} in {outcome:?}");
    }
    cluster.stop();
    let after = json(cluster.data_dir(), &args);
    assert_eq!(advised(&after), ["chunk_pkey"]);
    assert!(rows(&after).iter().all(|row| row["valid"] != false), "{after}");
}
