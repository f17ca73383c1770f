//! Repositories whose parts are moved, lost or unreadable. The live tests let the tools make such
//! layouts, and restore from them.

use std::path::Path;

use testkit::runner::Run;

use super::answers::{Repository, assert_sound, pgscan};
use super::run;

const NOT_FOUND: &str = "the WAL archive was not found in";

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn an_archive_elsewhere_is_no_damage_and_wal_dir_reads_it() {
    let pgbackrest = ["", "shop", "shop/18-1", "shop/18-1/0000000100000000"];
    for (name, archive, ways) in [
        ("pgbackrest-gz-aes", "archive", pgbackrest.as_slice()),
        ("wal-g-zstd-sodium", "wal_005", &[""]),
        ("barman", "shop/wals", &[""]),
    ] {
        let repository = Repository::unpack(name);
        repository.sh(&format!("mv {archive} ../moved"));
        let (lost, moved) = (repository.run("verify", &[]), repository.home.path().join("moved"));
        lost.assert_not_verified(&format!("{NOT_FOUND} {}", text(&repository.path.join(archive))));
        assert!(lost.assert_says("--wal-dir").damaged().is_empty());

        let (_, answers) = repository.answers.iter().next_back().unwrap();
        assert_sound(answers, |it| _ = it.arg(&repository.path).arg("--wal-dir").arg(&moved));
        for way in ways {
            let found = repository.run("verify", &["orders", "--wal-dir", text(&moved.join(way))]);
            assert_eq!(found.assert_succeeded().json()["checks"]["archive"]["result"], "passed");
        }
    }
}

#[test]
fn a_segment_that_a_named_archive_lacks_is_still_damage() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh("mv archive ../moved; rm ../moved/shop/18-1/*/*0011-*");
    let moved = repository.home.path().join("moved");
    let run = repository.run("verify", &["orders", "--wal-dir", text(&moved)]);
    assert_eq!(run.assert_says("000000010000000000000011").status, 1);
}

#[test]
fn barmans_backups_elsewhere_are_found_with_base_dir_or_by_their_own_path() {
    let repository = Repository::unpack("barman");
    repository.sh("mv shop/base ../moved");
    let (moved, wals) = (repository.home.path().join("moved"), repository.path.join("shop"));
    let lost = repository.run("verify", &[]);
    lost.assert_could_not_run(text(&wals.join("base"))).assert_says("--base-dir");
    assert_eq!(repository.run("backups", &[]).json()["backups"][2]["finished"], true);

    let answers = &repository.answers[repository.labels()[2]];
    assert_sound(answers, |it| _ = it.arg(&repository.path).arg("--base-dir").arg(&moved));
    assert_sound(answers, |it| _ = it.arg(&moved).arg("--wal-dir").arg(&wals));
    run("verify", &moved, &[]).assert_not_verified("WAL");
    let other = Repository::unpack("wal-g-lz4").run("list", &["--base-dir", text(&moved)]);
    other.assert_could_not_run("not a server's folder of Barman");
}

#[test]
fn an_older_barman_has_its_descriptions_in_the_base_dir() {
    let repository = Repository::unpack("barman");
    repository.sh("cd shop; for id in $(ls base); do mv meta/$id-* base/$id/backup.info; done
         rmdir meta; mv base ../../moved");
    repository.run("verify", &[]).assert_could_not_run("--base-dir");
    let moved = repository.home.path().join("moved");
    let all = repository.run("verify", &["--all", "--base-dir", text(&moved)]);
    for label in repository.labels() {
        assert!(all.assert_succeeded().stdout.contains(label), "{all:?}");
    }
}

#[test]
fn a_barman_server_that_has_lost_its_descriptions_is_not_sound() {
    let repository = Repository::unpack("barman");
    repository.sh("rm -r shop/meta");
    repository.run("verify", &[]).assert_could_not_run("no finished backup");
}

#[test]
fn a_manifest_that_barman_has_copied_from_the_server_is_ignored() {
    let repository = Repository::unpack("barman");
    let [rsync, streamed, _] = repository.labels()[..] else { panic!() };
    repository.sh(&format!("cd shop/base; cp {streamed}/data/backup_manifest {rsync}/data"));
    repository
        .run("verify", &["--backup", rsync])
        .assert_succeeded()
        .assert_says("backup_manifest");
}

#[test]
fn a_named_archive_comes_before_the_copys_own_wal() {
    let repository = Repository::unpack("barman");
    let data = repository.path.join("shop/base").join(repository.labels()[0]).join("data");
    repository.sh(&format!(
        "mv shop/wals ../moved; mkdir -p {0}/pg_wal
         for file in ../moved/*/*[0-9A-F]; do truncate -s 1M {0}/pg_wal/${{file##*/}}; done",
        text(&data)
    ));
    assert_eq!(run("verify", &data, &["orders"]).status, 1);
    let moved = repository.home.path().join("moved");
    run("verify", &data, &["orders", "--wal-dir", text(&moved)]).assert_succeeded();
}

#[test]
fn a_subfolder_does_not_hide_the_wal_beside_it() {
    let repository = Repository::unpack("barman");
    repository.sh("mkdir -p ../flat/incoming; mv shop/wals/0*/* ../flat; rm -r shop/wals");
    let flat = repository.home.path().join("flat");
    repository.run("verify", &["orders", "--wal-dir", text(&flat)]).assert_succeeded();
}

#[test]
fn encrypted_wal_without_its_key_is_no_damage() {
    let repository = Repository::unpack("pgbackrest-gz-aes");
    repository.sh("mv archive/shop/18-1 ../moved; rm -r archive");
    let moved = repository.home.path().join("moved");
    let run = repository.run("verify", &["orders", "--wal-dir", text(&moved)]);
    assert!(run.assert_not_verified("archive.info that has its key").damaged().is_empty());

    // The files of this backup are not encrypted, so only its WAL needs the key.
    let (plain, encrypted) =
        (Repository::unpack("wal-g-lz4"), Repository::unpack("wal-g-zstd-sodium"));
    encrypted.sh("mkdir ../moved; mv $(ls wal_005/*.zst | tail -1) ../moved");
    let (variable, mut verify) = (super::answers::SODIUM_KEY.0, pgscan("verify"));
    verify.arg(&plain.path).arg("--wal-dir").arg(encrypted.home.path().join("moved"));
    Run::of(verify.env_remove(variable)).assert_could_not_run("is encrypted");
    Run::of(verify.env(variable, "wrong")).assert_could_not_run("does not decrypt");
}

#[test]
fn empty_or_zeroed_wal_is_not_taken_for_encrypted() {
    let repository = Repository::unpack("barman");
    let flat = repository.home.path().join("flat");
    repository.sh("mkdir ../flat; mv shop/wals/*/*0[9A] ../flat; rm -r shop/wals");
    for size in [0, 5000] {
        repository.sh(&format!("truncate -s 0 ../flat/*; truncate -s {size} ../flat/*"));
        let run = repository.run("verify", &["orders", "--wal-dir", text(&flat)]);
        assert!(run.status == 1 && !run.stderr.contains("encrypted"), "{run:?}");
    }
}

#[test]
fn only_a_backup_that_waits_may_lack_its_last_wal() {
    let repository = Repository::unpack("barman");
    let verify = |script: &str| {
        repository.sh(&format!("cd shop; {script}"));
        repository.run("verify", &["orders"])
    };
    assert_eq!(verify("mkdir ../../later; mv wals/*/*0[A-F] ../../later").status, 1);
    let waiting =
        verify("sed -i s/^status=.*/status=WAITING_FOR_WALS/ $(ls meta/*.info | tail -1)");
    waiting.assert_not_verified("waits for the WAL file 00000001000000000000000A");
    // With a later segment in the archive, this one will never come.
    assert_eq!(verify("cp ../../later/*B wals/0*/").status, 1);
    verify("mkdir -p incoming; cp ../../later/*A incoming").assert_succeeded();
    let partial = "streaming/00000001000000000000000A.partial";
    verify(&format!(
        "rm incoming/* wals/0*/*B; mkdir -p streaming; zcat ../../later/*A >{partial}"
    ))
    .assert_succeeded()
    .assert_says("--get-wal");
}

#[test]
fn a_lost_backup_info_is_named() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh("rm backup/shop/backup.info*");
    for command in ["backups", "verify"] {
        repository.run(command, &[]).assert_could_not_run("backup.info is missing");
    }
}

#[test]
fn pgbackrests_format_6_is_refused_by_name() {
    for (name, script) in [
        ("pgbackrest-zst", "sed -i s/^backrest-format=5/backrest-format=6/ $file"),
        ("pgbackrest-gz-aes", "printf PGBR006_ | dd of=$file conv=notrunc status=none"),
    ] {
        let repository = Repository::unpack(name);
        repository.sh(&format!("for file in backup/shop/backup.info*; do {script}; done"));
        let run = repository.run("verify", &[]);
        assert!(!run.assert_could_not_run("format 6").stderr.contains("damaged"), "{run:?}");
    }
}

#[test]
fn a_missing_permission_is_named_and_is_no_damage() {
    for (name, paths) in [
        (
            "pgbackrest-zst",
            "backup backup/shop backup/shop/backup.info archive/shop archive/*/*/*/*0011-* archive/*/*/*/*0014-*",
        ),
        (
            "wal-g-lz4",
            ". basebackups_005 */*15_D*.json */*15_D*/tar_partitions wal_005 wal_005/*15.*",
        ),
        (
            "barman",
            "shop shop/base shop/meta shop/meta/*T095929-backup.info shop/wals shop/wals/0*/",
        ),
    ] {
        let repository = Repository::unpack(name);
        for path in paths.split(' ') {
            let mut verify = crate::support::unprivileged(repository.home.path(), "");
            let full = repository.sh(&format!("realpath {path}; chmod 0 {path}"));
            let run = Run::of(verify.arg("verify").arg(&repository.path).arg("orders"));
            testkit::process::sh(repository.home.path(), &format!("chmod 755 {full}"));
            assert!(matches!(run.status, 2 | 4), "{path}: {run:?}");
            // A WAL file is named as the server knows it, without a folder or a suffix.
            let name = full.rsplit_once("/0000000100000000000000").map_or(&*full, |it| &it.1[..2]);
            run.assert_says("Permission denied").assert_says(name);
        }
    }
}

#[test]
fn a_bundle_that_may_not_be_read_is_named_and_is_not_called_damaged() {
    let repository = Repository::unpack("pgbackrest-zst");
    for bundle in ["*F/bundle/1", "*D/bundle/1", "*I/bundle/1", "*I/bundle/2"] {
        let mut verify = crate::support::unprivileged(repository.home.path(), "");
        let full = repository.sh(&format!("cd backup/shop; realpath {bundle}; chmod 0 {bundle}"));
        let run = Run::of(verify.arg("verify").arg(&repository.path));
        repository.sh(&format!("chmod 644 {full}"));
        run.assert_says(&format!("{full}: Permission denied"));
        assert!(run.status != 0 && !run.stdout.contains("damage found"), "{run:?}");
    }
}

#[test]
fn a_libsodium_key_in_a_file_is_trimmed() {
    let repository = Repository::unpack("wal-g-zstd-sodium");
    let ((variable, key), file) = (super::answers::SODIUM_KEY, repository.home.path().join("key"));
    let list = || {
        let mut list = pgscan("list");
        list.arg(&repository.path).env_remove(variable).env("WALG_LIBSODIUM_KEY_PATH", &file);
        list
    };
    Run::of(&mut list()).assert_could_not_run("WALG_LIBSODIUM_KEY_PATH names");
    std::fs::write(&file, format!(" {key}\r\n")).unwrap();
    Run::of(&mut list()).assert_succeeded();
    // The variable has priority, and WAL-G takes its spaces as part of the key.
    Run::of(list().env(variable, format!(" {key}"))).assert_could_not_run("does not decrypt");
}
