//! Choosing a backup by its path or with `--backup`, listing backups, keys, and unsupported
//! formats.

use serde_json::json;
use testkit::runner::Run;

use super::answers::{PASSPHRASE, Repository, SODIUM_KEY, pgscan};
use super::run;

#[track_caller]
fn chosen(run: &Run) -> String {
    run.assert_succeeded().json()["cluster"]["backup"].as_str().unwrap().to_owned()
}

#[test]
fn backups_lists_what_the_tools_recorded() {
    let repository = Repository::unpack("pgbackrest-zst");
    let labels = repository.labels();
    let listed = repository.run("backups", &[]).json()["backups"].take();
    // These values are from `backup.info`.
    let differential = json!({
        "label": labels[1], "kind": "differential", "start": "2026-12-26T08:00:44Z",
        "end": "2026-12-26T08:00:45Z", "size": 17_942_627, "parent": labels[0], "finished": true,
        "tool": "pgBackRest", "path": repository.path.join("backup/shop").join(labels[1]),
        "stored_size": 126_334,
    });
    assert_eq!((listed.as_array().unwrap().len(), &listed[1]), (3, &differential));
    let csv = Run::of(pgscan("backups").arg(&repository.path).args(["--format", "csv"])).stdout;
    assert!(
        csv.starts_with("label,kind,start,end,size,parent,") && csv.lines().count() == 4,
        "{csv}"
    );
    let table = Run::of(pgscan("backups").arg(&repository.path)).stdout;
    assert!(labels.iter().all(|label| table.contains(label)), "{table}");

    let repository = Repository::unpack("wal-g-zstd-sodium");
    let listed = repository.run("backups", &[]).json()["backups"].take();
    assert_eq!(
        (&listed[2]["kind"], &listed[2]["parent"]),
        (&json!("incremental"), &json!(repository.labels()[1]))
    );
    // `pg_basebackup` records no size, so its files are added up.
    let repository = Repository::unpack("barman");
    let bytes = repository.sh("mkdir plain; cp -a shop/base/*T095929/data plain/monday
        find plain/monday -type f -printf '%s\\n' | awk '{ sum += $1 } END { print sum }'");
    let listed = run("backups", &repository.path.join("plain"), &[]).json()["backups"].take();
    assert_eq!(listed[0]["stored_size"].to_string(), bytes);
    let sample = testkit::fixtures::path("sample");
    run("backups", &sample, &[]).assert_could_not_run("holds no backups");
}

#[test]
fn a_path_may_be_above_a_repository_or_within_it() {
    let pgbackrest = ["..", "backup", "backup/shop", "backup/shop/latest"].as_slice();
    for (name, ways) in [
        ("pgbackrest-zst", pgbackrest),
        ("wal-g-lz4", &["..", "basebackups_005"]),
        ("barman", &["shop", "shop/base"]),
    ] {
        let repository = Repository::unpack(name);
        let labels = repository.labels();
        for way in ways {
            let here = Run::of(
                pgscan("list")
                    .args([".", "--format", "json"])
                    .current_dir(repository.path.join(way)),
            );
            assert_eq!(chosen(&here), labels[labels.len() - 1], "{name}/{way}");
        }
        let oldest = repository.run("backups", &[]).json()["backups"][0]["path"].take();
        let oldest = oldest.as_str().unwrap().as_ref();
        assert_eq!(chosen(&run("list", oldest, &[])), labels[0]);
        run("list", oldest, &["--backup", labels[1]]).assert_could_not_run("was asked for");
        repository
            .run("list", &["--backup", "nonsense"])
            .assert_could_not_run("has no backup nonsense")
            .assert_says(labels[0]);
    }
    run("list", &testkit::fixtures::path("sample"), &["--backup", "x"])
        .assert_could_not_run("holds no backups");
}

#[test]
fn an_unfinished_backup_is_skipped_with_a_warning() {
    let barman = "cd shop/meta; sed -i s/^status=.*/status=FAILED/ $(ls | tail -1); ls | \
        tail -1 | cut -d- -f1";
    for (name, script, newest) in [
        ("pgbackrest-zst", "mkdir backup/shop/20261227-020001F; echo 20261227-020001F", 1),
        ("wal-g-lz4", "cd basebackups_005; rm *15_D_*.json; echo *15_D_*", 2),
        ("barman", barman, 2),
    ] {
        let repository = Repository::unpack(name);
        let (unfinished, labels) = (repository.sh(script), repository.labels());
        let run = repository.run("list", &[]);
        assert_eq!(chosen(&run), labels[labels.len() - newest]);
        run.assert_says(&format!("{unfinished} is newer than"));
        repository
            .run("verify", &["--quiet"])
            .assert_not_verified("is still running or has failed");
        assert_eq!(repository.run("verify", &["--backup", &chosen(&run)]).stderr, "");
        repository.run("list", &["--backup", &unfinished]).assert_could_not_run("is not finished");
    }
}

#[test]
fn one_stanza_must_be_named_if_there_are_several() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh("cp -a backup/shop backup/depot");
    repository.run("list", &[]).assert_could_not_run("several stanzas").assert_says("backup/depot");
    assert_eq!(repository.run("backups", &[]).json()["backups"].as_array().unwrap().len(), 6);
    assert_eq!(
        chosen(&run("list", &repository.path.join("backup/shop"), &[])),
        repository.labels()[2]
    );
}

#[test]
fn a_folder_of_plain_backups_is_a_repository_too() {
    let repository = Repository::unpack("barman");
    let [_, full, incremental] = repository.labels()[..] else { panic!("the fixture has changed") };
    // The names do not sort in the order of the backups.
    repository.sh(&format!(
        "mkdir ../folder; for pair in {full}:sunday {incremental}:monday; do
             from=shop/base/${{pair%:*}} to=../folder/${{pair#*:}}
             mv $from/data $to; rm $to/pg_tblspc/*; ln -s $PWD/$from/[0-9]* $to/pg_tblspc
             cp shop/wals/0*/* $to/pg_wal
         done; ln -s monday ../folder/latest"
    ));
    let folder = repository.home.path().join("folder");
    let listed = run("backups", &folder, &[]).json()["backups"].take();
    assert_eq!((listed.as_array().unwrap().len(), &listed[1]["parent"]), (2, &json!("sunday")));
    super::assert_sound(&repository.answers[incremental], |command| _ = command.arg(&folder));
    super::assert_sound(&repository.answers[full], |command| {
        _ = command.arg(&folder).args(["--backup", "sunday/"])
    });
}

#[test]
fn a_key_that_is_absent_or_wrong_is_named_and_never_shown() {
    const WRONG: &str = "not-the-key-not-the-key-not-the-";
    for (name, (variable, _)) in
        [("pgbackrest-gz-aes", PASSPHRASE), ("wal-g-zstd-sodium", SODIUM_KEY)]
    {
        let repository = Repository::unpack(name);
        let absent = Run::of(pgscan("verify").arg(&repository.path).env_remove(variable));
        absent.assert_could_not_run("is encrypted").assert_says(&format!("set {variable}"));
        let wrong = Run::of(pgscan("verify").arg(&repository.path).env(variable, WRONG));
        wrong.assert_could_not_run(&format!("{variable} does not decrypt"));
        assert!(!wrong.stderr.contains(WRONG));
    }
}

#[test]
fn an_unsupported_format_is_refused_with_the_restore_command() {
    let repository = Repository::unpack("wal-g-lz4");
    repository.sh("for f in basebackups_005/*/tar_partitions/*; do mv $f ${f%.lz4}.lzo; done");
    repository
        .run("list", &[])
        .assert_could_not_run("WAL-G backup uses lzo")
        .assert_says("wal-g backup-fetch");
    let repository = Repository::unpack("barman");
    repository.sh("sed -i s/^encryption=.*/encryption=gpg/ shop/meta/*");
    repository
        .run("list", &[])
        .assert_could_not_run("Barman backup uses GnuPG")
        .assert_says("barman restore shop");
}
