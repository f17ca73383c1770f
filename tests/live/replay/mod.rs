//! Tests WAL replay against two references, each of which finds bugs that the other misses: the
//! files of a server that recovered the same copy (`recovered.rs`), and the page images that
//! `wal_consistency_checking` logs (`consistency.rs`).

mod consistency;
mod extensions;
mod figures;
mod recovered;
mod situations;

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use pagefile::{Directory, Files, ScanOptions};
use testkit::hot_backup::{Backup, HotCopy, start, workload};
use wal::{ReplayError, Replayed, WalDirectory};

mod equals_the_recovered_server {
    use super::files_equal_the_recovered_servers;
    crate::test_each_major!(files_equal_the_recovered_servers);
}

mod gives_the_logged_pages {
    use super::records_give_the_logged_pages;
    crate::test_each_major!(records_give_the_logged_pages);
}

/// Returns the arguments that the `wal` crate needs to replay a data directory's own WAL.
fn open(data_dir: &Path) -> (Arc<dyn Files>, pagefile::Cluster, WalDirectory) {
    let files: Arc<dyn Files> = Arc::new(Directory::new(data_dir));
    let cluster = pagefile::Cluster::read(&*files).unwrap();
    (Arc::clone(&files), cluster, WalDirectory::new(files, "pg_wal"))
}

fn replay(data_dir: &Path) -> Result<Replayed, ReplayError> {
    let (files, cluster, wal) = open(data_dir);
    wal::replay(files, &cluster, &wal, &ScanOptions::new())
}

/// Tests three backups, whose files are copied before the workload, during it, and after it.
fn files_equal_the_recovered_servers(major: u32) {
    let mut rng = crate::rng(major);
    let settings = match major {
        13 | 19 => [("wal_compression", "on")],
        14 | 16 => [("wal_level", "logical")],
        17 => [("wal_compression", "lz4")],
        18 => [("wal_compression", "zstd")],
        _ => [("wal_compression", "off")],
    };
    let mut cluster = start(major, has_checksums(major), &settings);
    workload::prepare(&mut cluster, &mut rng);

    let backup = Backup::start(&cluster);
    let before = HotCopy::of_files(&cluster);
    cluster.sql(&workload::first_half(major, &mut rng));
    cluster.sql("CHECKPOINT");
    let between = HotCopy::of_files(&cluster);
    cluster.sql(&workload::second_half(major, &mut rng));
    let _open = cluster.session("postgres", workload::LEFT_OPEN);
    cluster.sql("CHECKPOINT");
    let after = HotCopy::of_files(&cluster);
    let label = backup.stop();
    cluster.crash();

    let during = HotCopy::mixed([&before, &between, &after], &mut rng);
    for (name, copy) in [("before", before), ("during", during), ("after", after)] {
        println!("the files were copied {name} the work");
        copy.add_label(&label);
        copy.add_wal(&cluster);
        if let Some(directory) = std::env::var_os("PGSCAN_REPLAY_KEEP").filter(|_| name == "before")
        {
            let kept = Path::new(&directory).join(major.to_string());
            testkit::process::run(Command::new("cp").arg("-a").args([&copy.path, &kept]));
        }
        // The three copies give the same files, so running the commands on one is enough.
        let replayed = match name {
            "during" => recovered::assert_equal(&copy, major),
            _ => recovered::assert_equal_files(&copy, major).0,
        };
        assert!(replayed.partly_replayed.is_empty(), "{:?}", replayed.partly_replayed);
    }
}

fn records_give_the_logged_pages(major: u32) {
    let mut rng = crate::rng(major);
    let mut cluster = start(major, !has_checksums(major), &[]);
    workload::prepare(&mut cluster, &mut rng);
    let backup = Backup::start(&cluster);
    cluster.sql("ALTER DATABASE postgres SET wal_consistency_checking = 'all'");
    cluster.sql(&workload::first_half(major, &mut rng));
    cluster.sql(&workload::second_half(major, &mut rng));
    let label = backup.stop();
    cluster.crash();
    std::fs::write(cluster.data_dir().join("backup_label"), label).unwrap();
    consistency::check(cluster.data_dir(), major);
}

/// Checksums change what is logged, so each version is compared with one reference with checksums
/// and with the other without. Another seed may swap the two.
fn has_checksums(major: u32) -> bool {
    crate::rng(12).bool() == major.is_multiple_of(2)
}
