//! Builds a test cluster with the cases that make it hard to resolve names and decide visibility.

use crate::counters::MEMBERS_PER_SEGMENT;
use crate::{Cluster, Counters};

/// The database with most of the relations.
pub const SHOP: &str = "shop";
/// A database in the encoding LATIN1, whose default tablespace is `Fast Disk`.
pub const LATIN1: &str = "Café";
/// A database that looks as if `DROP DATABASE` had been interrupted.
pub const HALF_DROPPED: &str = "half_dropped";

/// Builds the cluster and leaves it running. `more` is called before the last changes, and can add
/// relations.
///
/// No query has read the last changes, so few of their hint bits are set.
pub fn build(major: u32, checksums: bool, more: impl FnOnce(&Cluster)) -> Cluster {
    let builder = Cluster::builder(major).checksums(checksums);
    let mut cluster = builder.setting("max_prepared_transactions", "10").start();
    approach_segment_ends(&mut cluster);
    cluster.sql("ALTER DATABASE template0 ALLOW_CONNECTIONS true");
    for database in ["template0", "template1", "postgres"] {
        cluster.sql_in(database, "CREATE EXTENSION pgstattuple; CREATE EXTENSION pageinspect;");
    }
    cluster.create_tablespace("Fast Disk");
    cluster.sql(&format!(
        "CREATE DATABASE market;
         ALTER DATABASE market RENAME TO {SHOP};
         CREATE DATABASE \"{LATIN1}\" TEMPLATE template0 ENCODING LATIN1;
         ALTER DATABASE \"{LATIN1}\" SET TABLESPACE \"Fast Disk\";
         CREATE DATABASE {HALF_DROPPED};
         UPDATE pg_database SET datconnlimit = -2 WHERE datname = '{HALF_DROPPED}';"
    ));
    cluster.sql_in(
        LATIN1,
        "CREATE SCHEMA \"été\";
         CREATE TABLE \"été\".\"Crème brûlée\" (k int PRIMARY KEY) TABLESPACE pg_default;
         INSERT INTO \"été\".\"Crème brûlée\" SELECT generate_series(1, 500);",
    );
    cluster.sql_in(SHOP, include_str!("relations.sql"));
    cluster.sql_in(
        SHOP,
        "CREATE TABLE ledger (k int PRIMARY KEY, v int);
         INSERT INTO ledger SELECT generate_series(1, 1000);
         VACUUM FREEZE ledger;",
    );
    let lost = cluster.session(
        SHOP,
        "BEGIN;
         INSERT INTO ledger SELECT generate_series(3001, 3041);
         DELETE FROM ledger WHERE k BETWEEN 951 AND 993;
         CREATE TABLE lost_in_a_crash (k int PRIMARY KEY);
         ALTER INDEX ledger_pkey RENAME TO lost_name;
         CHECKPOINT;",
    );
    cluster.crash();
    drop(lost);
    cluster.start();
    more(&cluster);
    cluster.sql_in(SHOP, include_str!("changes.sql"));
    cluster.sql_in(SHOP, include_str!("locks.sql"));
    cluster
}

/// Moves the counters to just before the end of a segment of `pg_xact` and of both parts of
/// `pg_multixact`. Since PostgreSQL 19, the member offsets also exceed 32 bits.
fn approach_segment_ends(cluster: &mut Cluster) {
    let is_wide = cluster.installation().major() >= 19;
    let segments = if is_wide { (1 << 32) / MEMBERS_PER_SEGMENT + 1 } else { 1 };
    cluster.set_counters(Counters {
        next_xid: 1_048_400,
        next_multi: 65_500,
        next_multi_offset: segments * MEMBERS_PER_SEGMENT - 252,
    });
}
