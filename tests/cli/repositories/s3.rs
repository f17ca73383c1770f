//! Backups in S3, read from a mock server that simulates failures.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use testkit::mock_s3::{Behaviour, MockS3, SECRET};
use testkit::runner::Run;

use super::answers::{Repository, assert_sound, pgscan};
use crate::cluster::Shop;

pub const URL: &str = "s3://backups/repository";

pub fn run(server: &MockS3, command: &str, args: &[&str]) -> Run {
    let mut command = pgscan(command);
    server.configure(&mut command).env("AWS_MAX_ATTEMPTS", "2");
    let run = Run::of(command.args(args).args(["--format", "json"]));
    assert!(!run.stdout.contains(SECRET) && !run.stderr.contains(SECRET), "{run:?}");
    run
}

#[test]
fn status_503_dropped_connections_and_paged_listings_change_no_figure() {
    for (name, every) in [("pgbackrest-gz-aes", 11), ("wal-g-zstd-sodium", 11), ("barman", 97)] {
        let repository = Repository::unpack(name);
        let behaviour = Behaviour {
            page_size: Some(every as usize / 2),
            busy_every: Some(every),
            cut_every: Some(every - 2),
            marks_folders: true,
            ..Behaviour::default()
        };
        let server = MockS3::start(repository.home.path(), behaviour);
        let (_, answers) = repository.answers.iter().next_back().unwrap();
        assert_sound(answers, |command| _ = server.configure(command).arg(URL));
        let counts = &server.counts;
        assert!(
            [&counts.busy, &counts.cut, &counts.later_pages].iter().all(|it| it.load(Relaxed) > 0)
        );
    }
}

#[test]
fn directories_and_archives_are_read_as_on_disk() {
    if !crate::archives::has_programs(&["tar", "zstd"]) {
        return;
    }
    let shop = Shop::new(18);
    shop.sh("tar -chf copy.tar data; zstd -q1 copy.tar");
    let server = MockS3::start(shop.copied.home(), Behaviour::default());
    for command in ["index", "table"] {
        let expected = shop.json(command, &["-d", "shop"]).rows();
        for url in ["s3://backups/data/", "s3://backups/copy.tar", "s3://backups/copy.tar.zst"] {
            let run = run(&server, command, &[url, "-d", "shop"]);
            assert!(
                expected.len() > 50 && run.status == 0 && run.rows() == expected,
                "{url}: {}",
                run.stderr
            );
        }
    }
}

#[test]
fn a_network_failure_is_never_reported_as_damage() {
    for (name, targets) in [
        (
            "pgbackrest-zst",
            ["list-type", "backup.info", "F/bundle/1", "I/bundle/2", "0000000011-"].as_slice(),
        ),
        ("wal-g-lz4", &["sentinel", "part_002", "0000000015.lz4"]),
        ("barman", &["pg_xact", "pg_filenode.map", "/1259", "pg_hba.conf", "PG_18"]),
    ] {
        let repository = Repository::unpack(name);
        for (target, (status, words)) in
            targets.iter().zip([(403, "refused"), (500, "kept failing")].iter().cycle())
        {
            let behaviour = Behaviour::failing(target, *status, "Code");
            let server = MockS3::start(repository.home.path(), behaviour);
            let run = run(&server, "verify", &[URL]);
            run.assert_could_not_run(words).assert_says(&status.to_string());
            assert!(!run.stderr.contains("damage"), "{target}: {run:?}");
        }
    }
}

#[test]
fn replay_does_not_list_the_wal_folder_of_wal_g() {
    let repository = Repository::unpack("wal-g-lz4");
    let behaviour = Behaviour::failing("prefix=repository%2Fwal_005", 403, "AccessDenied");
    let server = MockS3::start(repository.home.path(), behaviour);
    run(&server, "verify", &[URL, "--no-archive"]).assert_succeeded();
    // Only a segment that is not where it should be makes pgscan list the folder.
    std::fs::remove_file(repository.path.join("wal_005/000000010000000000000015.lz4")).unwrap();
    run(&server, "index", &[URL]).assert_could_not_run("refused");
}

#[test]
fn the_json_names_the_backup_that_was_read() {
    let repository = Repository::unpack("pgbackrest-zst");
    let server = MockS3::start(repository.home.path(), Behaviour::default());
    let label = repository.labels()[0];
    assert_eq!(run(&server, "list", &[URL, "--backup", label]).json()["cluster"]["backup"], label);
}

#[test]
fn a_wrong_address_is_explained() {
    let repository = Repository::unpack("pgbackrest-zst");
    let server = MockS3::start(repository.home.path(), Behaviour::default());
    run(&server, "list", &["s3://other/repository"]).assert_could_not_run("NoSuchBucket");
    run(&server, "list", &["s3://backups/nothing"]).assert_could_not_run("no object");
    run(&server, "list", &["s3:///repository"]).assert_could_not_run("the name of a bucket");
    assert_eq!(
        run(&server, "backups", &["s3://backups"]).json()["backups"].as_array().unwrap().len(),
        3
    );
}

#[test]
fn the_rate_limit_holds() {
    let repository = Repository::unpack("wal-g-lz4");
    let server = MockS3::start(repository.home.path(), Behaviour::default());
    let (start, label) = (Instant::now(), repository.labels()[0]);
    assert_eq!(run(&server, "index", &[URL, "--backup", label, "--max-rate", "4MB"]).status, 0);
    // The three parts have 3.4 MB, and each stream can be one read ahead of the limit.
    assert!(start.elapsed().as_millis() > 300);
}
