//! Compares the check of a plain WAL archive with a real restore. `repositories/archive.rs` damages
//! the archives of backup tools.

use std::fs;

use testkit::{Cluster, Copied, process};

crate::test_each_major!(ends_where_the_server_does: pg12 12, pg19 19);

fn ends_where_the_server_does(major: u32) {
    let mut cluster = Cluster::builder(major)
        .setting("archive_mode", "on")
        .setting("archive_command", "mkdir -p ../wal; cp %p ../wal/%f")
        .start();
    let archive = cluster.data_dir().with_file_name("wal");
    let backup = cluster.base_backup(&["--wal-method=stream"]);
    let commit_and_archive = |cluster: &Cluster, table: &str| {
        let last = cluster
            .sql(&format!("CREATE TABLE {table} (); SELECT pg_walfile_name(pg_switch_wal())"));
        cluster.wait_until(&format!("last_archived_wal = '{last}' FROM pg_stat_archiver"));
    };
    let verify = || {
        crate::run_json("verify", &backup.path, &["pg_am", "--wal-dir", archive.to_str().unwrap()])
    };
    // Returns the start of the last record, and the tables that exist afterwards.
    let restore = |cluster: &Cluster, target: &str| {
        let copy = Copied::of(&backup.path);
        let settings = format!(
            "restore_command = 'cp {}/%f %p'\nrecovery_target_action = promote\n{target}\n",
            archive.display()
        );
        fs::write(copy.path.join("postgresql.auto.conf"), settings).unwrap();
        process::sh(&copy.path, "touch recovery.signal");
        let query = "DO $$ BEGIN WHILE pg_is_in_recovery() LOOP PERFORM pg_sleep(0.02); END LOOP; END $$;
                     SELECT string_agg(tablename, ' ' ORDER BY tablename) FROM pg_tables WHERE schemaname = 'public'";
        let tables = copy.try_query(cluster.installation(), query)?;
        let log = fs::read_to_string(copy.home().join("server.log")).unwrap();
        let lsn = log.split_once("redo done at ").unwrap().1.split_whitespace().next().unwrap();
        Ok::<_, String>((pagefile::Lsn::parse(lsn).unwrap().to_string(), tables))
    };

    commit_and_archive(&cluster, "a");
    let (status, found) = verify();
    let to_lsn = found["recoverable"]["to_lsn"].as_str().unwrap().to_owned();
    assert_eq!((status, restore(&cluster, "")), (0, Ok((to_lsn, "a".into()))));

    cluster.sql("CREATE TABLE b ()");
    for (level, senders, archiving) in [("minimal", "0", "off"), ("replica", "10", "on")] {
        cluster.stop();
        cluster.set("wal_level", level);
        cluster.set("max_wal_senders", senders);
        cluster.set("archive_mode", archiving);
        cluster.start();
    }
    commit_and_archive(&cluster, "c");
    let (status, found) = verify();
    let problems = found["relations"].to_string();
    assert!(
        status == 1 && problems.contains("wal_level=minimal; a default restore fails"),
        "{problems}"
    );
    assert!(restore(&cluster, "").unwrap_err().contains("wal_level"));
    let to_lsn = found["recoverable"]["to_lsn"].as_str().unwrap().to_owned();
    assert_eq!(
        restore(&cluster, &format!("recovery_target_lsn = '{to_lsn}'")),
        Ok((to_lsn, "a b".into()))
    );
}
