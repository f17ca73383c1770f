//! WAL replay, held to two judges: the files of a server that recovered the same copy, and the page
//! images that `wal_consistency_checking` logs. Each finds faults that the other misses.

mod consistency;
mod copies;
mod figures;
mod fixture;
mod recovered;
mod situations;
mod workload;

use testkit::Cluster;

use self::copies::{Backup, Copy};

mod equals_the_recovered_server {
    use super::files_equal_the_recovered_servers;
    crate::test_each_major!(files_equal_the_recovered_servers);
}

mod gives_the_logged_pages {
    use super::records_give_the_logged_pages;
    crate::test_each_major!(records_give_the_logged_pages);
}

/// A server that keeps all its WAL, and takes no checkpoint that a test did not ask for.
fn start(major: u32, checksums: bool, settings: &[(&str, &str)]) -> Cluster {
    let keep = if major >= 13 { "wal_keep_size" } else { "wal_keep_segments" };
    let common = [(keep, "10000"), ("max_wal_size", "10GB"), ("max_prepared_transactions", "10")];
    let builder = Cluster::builder(major).checksums(checksums);
    common.iter().chain(settings).fold(builder, |it, (name, value)| it.setting(name, value)).start()
}

/// The files are copied before the work, after it, and bit by bit during it.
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
    let before = Copy::of_files(&cluster);
    cluster.sql(&workload::first_half(major, &mut rng));
    cluster.sql("CHECKPOINT");
    let between = Copy::of_files(&cluster);
    cluster.sql(&workload::second_half(major, &mut rng));
    let _open = cluster.session("postgres", workload::LEFT_OPEN);
    cluster.sql("CHECKPOINT");
    let after = Copy::of_files(&cluster);
    let label = backup.stop();
    cluster.crash();

    let during = Copy::mixed([&before, &between, &after], &mut rng);
    for (name, copy) in [("before", before), ("during", during), ("after", after)] {
        println!("the files were copied {name} the work");
        copy.add_label(&label);
        copy.add_wal(&cluster);
        let replayed = recovered::assert_equal(&copy, major);
        // One index each of GiST, SP-GiST, BRIN and GIN.
        assert_eq!(replayed.unapplied.len(), 4, "{:?}", replayed.unapplied);
        assert_eq!(replayed.unapplied.iter().filter(|it| it.has_exact_metapage).count(), 1);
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

/// Checksums change what is logged. Each version gets one judge with them and one without, and
/// another seed may swap the two.
fn has_checksums(major: u32) -> bool {
    crate::rng(12).bool() == major.is_multiple_of(2)
}
