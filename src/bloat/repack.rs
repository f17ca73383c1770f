//! The parts of the psql script that decide whether `REPACK (CONCURRENTLY)` can rewrite a table.
//!
//! The script asks the server just before each rewrite, because every condition can change after
//! the copy was taken.

/// The first major version that has the command `REPACK`.
pub(super) const SINCE: u32 = 19;

pub(super) const NOTE: &str = "\
-- With -v repack=on, tables are rewritten with REPACK (CONCURRENTLY), which holds that lock only
-- briefly at its end. WARNING: it is not MVCC-safe. A REPEATABLE READ or SERIALIZABLE transaction
-- that began before it, and has not used the table yet, afterwards sees an EMPTY table.
-- If the server cannot repack a table, VACUUM FULL is used only if you also give -v rewrite=on.
-- REPACK extends the file by more pages than it needs, so a VACUUM follows to remove the empty ones.
";

/// Prepares the statement `pgscan_can_repack`, which takes the name of a table. It returns whether
/// the table can be repacked as `pgscan_online`, and otherwise the reason as `pgscan_obstacle`.
///
/// Follows `check_concurrent_repack_requirements` and `repack_is_permitted_for_relation`. It reads
/// only catalogs, so it never waits for a lock on the table.
pub(super) const PREPARE_CHECK: &str = "\
\\if :repack
PREPARE pgscan_can_repack(text) AS
SELECT obstacle = '' AS pgscan_online, obstacle AS pgscan_obstacle FROM (SELECT CASE
  WHEN c.oid IS NULL THEN 'it does not exist'
  WHEN NOT pg_catalog.has_table_privilege(c.oid, 'MAINTAIN') THEN 'this role lacks the MAINTAIN privilege on it'
  WHEN pg_catalog.current_setting('wal_level') = 'minimal' THEN 'wal_level is minimal'
  WHEN c.relkind <> 'r' THEN 'it is not an ordinary table'
  WHEN c.relpersistence <> 'p' THEN 'it is unlogged'
  WHEN (SELECT amhandler FROM pg_catalog.pg_am WHERE oid = c.relam) <> 'pg_catalog.heap_tableam_handler'::pg_catalog.regproc
    THEN 'its access method is not heap'
  WHEN (SELECT option_value::boolean FROM pg_catalog.pg_options_to_table(c.reloptions) WHERE option_name = 'user_catalog_table')
    THEN 'it is a user catalog table'
  WHEN EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND NOT indisvalid) THEN 'it has an invalid index'
  WHEN NOT EXISTS (SELECT FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indimmediate
      AND CASE c.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END)
    THEN 'its replica identity is not an index, or is a deferrable key'
  WHEN (SELECT pg_catalog.count(*) FROM pg_catalog.pg_replication_slots WHERE plugin = 'pgrepack')
      >= pg_catalog.current_setting('max_repack_replication_slots')::integer
    THEN 'max_repack_replication_slots leaves no free slot'
  ELSE '' END
  FROM (SELECT) one LEFT JOIN pg_catalog.pg_class c ON c.oid = pg_catalog.to_regclass($1)) found (obstacle);
\\endif
";

/// Follows the `REPACK` statement. No view shows whether a background worker is free, and another
/// session can take the last slot after the check. Both give `configuration_limit_exceeded`, which
/// therefore counts as an obstacle and not as a failure.
pub(super) const READ_OUTCOME: &str = "\
SELECT NOT :ERROR AS pgscan_repacked, :'SQLSTATE' <> '53400' AS pgscan_online,
  'the server has reached a configured limit' AS pgscan_obstacle \\gset
";

/// Returns the commands that set `pgscan_online` and `pgscan_obstacle`. `name` is the table's name
/// as an SQL string, or `None` for a catalog.
pub(super) fn check(name: Option<&str>) -> String {
    let reset = "\\set pgscan_online off\n\\set pgscan_obstacle";
    match name {
        None => format!("{reset} 'it is a catalog'\n"),
        Some(name) => format!(
            "{reset} 'the check has failed'\n\
             \\if :repack\nEXECUTE pgscan_can_repack({name}) \\gset\n\\endif\n"
        ),
    }
}
