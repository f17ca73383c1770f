//! Creates page states that SQL alone cannot produce, because they only remain after a crash.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::cluster::quote;
use crate::{Cluster, process};

impl Cluster {
    /// Vacuums `table`, but discards everything after the first step of one page deletion.
    ///
    /// This leaves a half-dead page in one of the table's B-trees until the next `VACUUM`. At least
    /// one B-tree must have leaves that can be deleted. The cluster is recovered from a copy of its
    /// data directory, so it must have no tablespaces yet, and unlogged tables lose their rows.
    pub fn vacuum_until_half_dead(&mut self, table: &str) {
        let data_dir = self.data_dir().to_owned();
        let copy = data_dir.with_extension("before-vacuum");
        self.stop();
        process::run(Command::new("cp").arg("-a").arg(&data_dir).arg(&copy));

        self.start();
        let start = self.sql("SELECT pg_current_wal_insert_lsn()");
        let end = self.sql(&format!("VACUUM {table}; SELECT pg_current_wal_insert_lsn()"));
        self.sql("SELECT pg_switch_wal()");
        let target = self.middle_half_dead_record(&start, &end);
        // A shutdown checkpoint would recycle the WAL that the copy needs.
        self.crash();

        fs::remove_dir_all(copy.join("pg_wal")).expect("cannot remove the copy's WAL");
        fs::rename(data_dir.join("pg_wal"), copy.join("pg_wal")).expect("cannot move the WAL");
        fs::remove_dir_all(&data_dir).expect("cannot remove the data directory");
        fs::rename(&copy, &data_dir).expect("cannot move the copy into place");
        self.recover_to(&target);
    }

    /// Extends `relation` with all-zero pages, as a crash during a page split can do.
    ///
    /// The pages are holes in a sparse file, and continue into further segments if necessary. The
    /// server is restarted.
    pub fn append_zero_pages(&mut self, relation: &str, pages: u64) {
        let relation = quote(relation);
        let number = |query: &str| self.sql(query).parse::<u64>().expect("not a number");
        let page_bytes = number("SHOW block_size");
        let segment_bytes = number("SELECT pg_size_bytes(current_setting('segment_size'))");
        let old_bytes = number(&format!("SELECT pg_relation_size({relation})"));
        let new_bytes = old_bytes + pages * page_bytes;
        let path = self.sql(&format!("SELECT pg_relation_filepath({relation})"));

        self.stop();
        for segment in old_bytes / segment_bytes..new_bytes.div_ceil(segment_bytes) {
            let bytes = segment_bytes.min(new_bytes - segment * segment_bytes);
            let path = self.segment_path(&path, segment);
            let file = File::options().append(true).create(true).open(&path);
            file.and_then(|file| file.set_len(bytes)).expect("cannot extend the relation");
            process::give_to_server(&path);
        }
        self.start();
    }

    fn segment_path(&self, first_segment: &str, segment: u64) -> PathBuf {
        assert!(!self.is_running(), "the files of a running server must not be changed");
        match segment {
            0 => self.data_dir().join(first_segment),
            _ => self.data_dir().join(format!("{first_segment}.{segment}")),
        }
    }

    /// Returns the LSN of the middle one of the `MARK_PAGE_HALFDEAD` records, so that the index has
    /// deleted pages and empty leaves as well as the half-dead page.
    fn middle_half_dead_record(&self, start: &str, end: &str) -> String {
        let records = if self.installation().has("pg_waldump") {
            let mut waldump = self.installation().command("pg_waldump");
            waldump.args(["--rmgr=Btree", "--start", start, "--end", end, "--path"]);
            process::run(waldump.arg(self.data_dir().join("pg_wal")))
        } else {
            // The recovery discards this extension, like everything else after the record.
            self.sql(&format!(
                "CREATE EXTENSION IF NOT EXISTS pg_walinspect;
                 SELECT format('lsn: %s, %s', start_lsn, record_type)
                 FROM pg_get_wal_records_info('{start}', '{end}')"
            ))
        };
        let positions: Vec<&str> = records
            .lines()
            .filter(|record| record.contains("MARK_PAGE_HALFDEAD"))
            .filter_map(|record| record.split_once("lsn: ")?.1.split(',').next())
            .collect();
        positions.get(positions.len() / 2).expect("VACUUM deleted no B-tree page").to_string()
    }

    fn recover_to(&mut self, lsn: &str) {
        let signal = self.data_dir().join("recovery.signal");
        File::create(&signal).expect("cannot create recovery.signal");
        process::give_to_server(&signal);
        // `restore_command` always fails, so the server reads the WAL from its own `pg_wal`.
        let settings = [
            ("restore_command", "false"),
            ("recovery_target_lsn", lsn),
            ("recovery_target_action", "promote"),
        ];
        for (name, value) in settings {
            self.set(name, value);
        }
        self.start();
        self.wait_until("NOT pg_is_in_recovery()");
        for (name, _) in settings {
            self.reset(name);
        }
    }
}
