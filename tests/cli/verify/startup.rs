//! The check `startup`, exit status 4, and the options of `verify` for cron. The live tests let a
//! server judge the same kinds of damage.

use std::fs;

use testkit::runner::{as_json, pgscan};

use crate::archives::small_shop;
use crate::cluster::Shop;

const ONE_TABLE: &str = "shop.public.events";

/// Runs `script` in a new copy, and returns the exit status and the messages of `verify --quiet`.
fn verify_after(script: &str) -> (i32, String) {
    let shop = Shop::new(18);
    shop.sh(&format!("cd data; {script}"));
    let run = as_json("verify", shop.root(), &[ONE_TABLE, "--quiet"]);
    assert_eq!(run.json()["checks"]["startup"]["result"] == "failed", run.status == 1, "{script}");
    (run.status, run.stderr)
}

#[test]
fn what_stops_a_server_is_damage() {
    for (script, words) in [
        ("find . -type d -empty -delete", "pg_notify: the directory is missing"),
        ("rmdir pg_notify; touch pg_notify", "pg_notify: the directory is missing"),
        (
            "rmdir pg_dynshmem; echo 'dynamic_shared_memory_type = mmap' >postgresql.auto.conf",
            "pg_dynshmem: the directory is missing",
        ),
        ("echo 17 >PG_VERSION", "does not hold the version number 18"),
        ("rm pg_multixact/members/0001", "the next member of a multixact"),
        ("truncate -s 100 pg_multixact/offsets/0001", "the next multixact"),
        ("head -c 8 /dev/zero >pg_logical/replorigin_checkpoint", "its magic number"),
        ("mkdir pg_replslot/standby", "the state of this replication slot is missing"),
        ("truncate -s -1 pg_twophase/*", "its length or its CRC is wrong"),
        ("truncate -s 30 pg_wal/*", "the segment is truncated"),
        ("touch postmaster.pid", "no process ID"),
        ("touch recovery.conf", "refuse this file"),
        ("rm postgresql.conf", "although pg_hba.conf is there"),
        ("rm pg_hba.conf", "no setting names another one"),
        ("echo '# nobody' >pg_hba.conf", "has no entries"),
        ("echo 'host all all 127.0.0.1/32' >pg_hba.conf", "line 1 is not a complete entry"),
        ("echo 'work_mem = 4 MB' >postgresql.auto.conf", "line 1 has a syntax error"),
        ("echo \"include_dir 'conf.d'\" >>postgresql.conf", "conf.d: the configuration includes"),
        ("echo \"include './a.conf'\" >>postgresql.conf", "a.conf: the configuration includes"),
        (
            "echo \"include_dir = d\" >postgresql.conf; mkdir d; echo \\' >d/a.conf",
            "d/a.conf: line 1",
        ),
    ] {
        let (status, messages) = verify_after(script);
        assert!(status == 1 && messages.contains(words), "{script}: {status}: {messages}");
    }
}

#[test]
fn only_servers_before_15_need_the_directories_of_the_statistics() {
    for (major, status) in [(14, 1), (15, 0)] {
        for directory in ["pg_stat", "pg_stat_tmp"] {
            let shop = Shop::new(major);
            shop.sh(&format!("rm -r data/{directory}"));
            assert_eq!(pgscan("verify", shop.root(), &[ONE_TABLE]).status, status, "{directory}");
        }
    }
}

#[test]
fn configuration_may_be_kept_elsewhere_and_typed_in_any_valid_way() {
    for script in [
        "rm *.conf",
        "rm postgresql.conf; echo '\"-c\" \"config_file=/etc/postgresql.conf\"' >postmaster.opts",
        "rm pg_hba.conf; echo \"HBA_FILE = '/etc/pg_hba.conf'\" >>postgresql.conf",
        "rm pg_hba.conf; echo \"include '/etc/more.conf'\" >>postgresql.conf",
        "printf \"data_directory = '/data'\\ninclude_dir = 'conf.d'\\n\" >>postgresql.conf",
        "echo \"include_if_exists 'none.conf'\" >>postgresql.conf",
        "sed -i 's/$/\\r/' postgresql.conf pg_hba.conf",
        r"printf '%s\n' 'a.b 1.5e3#c' 'x=-1' $'y\'it\'\'s # \\\'\'' $'z = \'\xe9\' # \xe9' >>postgresql.conf",
        r#"printf 'local "a #b" all \\\n  trust' >pg_hba.conf"#,
        "rmdir pg_serial pg_snapshots pg_stat_tmp pg_dynshmem; mkdir pg_replslot/new.tmp",
    ] {
        assert_eq!(verify_after(script), (0, String::new()), "{script}");
    }
}

#[test]
fn a_cut_off_tablespace_map_is_damage() {
    let shop = Shop::new(18).with_label("START WAL LOCATION: 0/1000028\n");
    for (text, status) in [("1 /mnt/fast\n", 0), ("1 /mnt/fa", 1), ("\0\0\0\n", 1)] {
        fs::write(shop.root().join("tablespace_map"), text).unwrap();
        assert_eq!(shop.json("verify", &[ONE_TABLE]).status, status, "{text:?}");
    }
}

#[test]
fn a_stopped_cluster_without_its_checkpoint_is_not_verified_but_has_exact_figures() {
    let shop = Shop::new(18);
    shop.sh("mv data/pg_wal wal");
    let run = pgscan("verify", shop.root(), &[ONE_TABLE]);
    run.assert_not_verified("no server starts without it").assert_says("--wal-dir");
    let lines = Vec::from_iter(run.stdout.lines());
    assert!(lines[0].starts_with("Not verified: the last checkpoint was not read"), "{lines:?}");
    assert!(lines[lines.len() - 1].contains("old) is not verified."), "{lines:?}");
    pgscan("verify", shop.root(), &[ONE_TABLE, "-q"]).assert_not_verified("last checkpoint");
    pgscan("verify", shop.root(), &[ONE_TABLE, "--wal=on"]).assert_could_not_run("is missing");

    let elsewhere = format!("--wal-dir={}", shop.beside("wal").display());
    for (command, option) in [("verify", "--wal=off"), ("verify", &elsewhere), ("table", "-j2")] {
        let run = pgscan(command, shop.root(), &[ONE_TABLE, "--quiet", option]);
        assert_eq!((run.status, &*run.stdout, &*run.stderr), (0, "", ""), "{command} {option}");
    }
}

#[test]
fn every_command_says_that_a_backup_without_wal_is_not_verified() {
    let Some(shop) = small_shop(&[]) else { return };
    let shop = shop.with_label(
        "START WAL LOCATION: 0/1000028\nCHECKPOINT LOCATION: 0/1000060\nSTART TIMELINE: 1\n",
    );
    for line in ["verify", "table", "index", "report", "list", "prewarm", "scan", "page --block=0"]
    {
        let words = Vec::from_iter(line.split(' '));
        let run = |option| {
            pgscan(words[0], shop.root(), &[&words[1..], &["shop.public.ledger", option]].concat())
        };
        assert_eq!(run("--quiet").assert_not_verified("no WAL was found").stdout, "");
        assert!(
            run("-j2").stdout.starts_with("Not verified: the cluster is a base backup"),
            "{line}"
        );
        assert!(!run("--wal=off").assert_succeeded().stdout.contains("Not verified"), "{line}");
    }
}

#[test]
fn verify_writes_its_files_and_tests_the_age() {
    let shop = Shop::new(18);
    let [json, metrics] = ["out.json", "out.prom"].map(|it| shop.beside(it));
    let files =
        [format!("--json={}", json.display()), format!("--prometheus={}", metrics.display())];
    let verify = |age| pgscan("verify", shop.root(), &[ONE_TABLE, "-q", &files[0], &files[1], age]);
    let value = |series: &str| {
        let text = fs::read_to_string(&metrics).unwrap();
        text.lines().find(|it| !it.starts_with('#') && it.contains(series)).unwrap().ends_with(" 1")
    };
    let passed = r#"check="startup",result="passed""#;
    assert_eq!(verify("--max-age=100y").assert_succeeded().stderr, "");
    assert_eq!((value(passed), value("pgscan_not_verified{")), (true, false));
    let written: serde_json::Value = serde_json::from_slice(&fs::read(&json).unwrap()).unwrap();
    assert_eq!(written["relations"], shop.json("verify", &[ONE_TABLE]).json()["relations"]);

    // Damage comes before the age, and the age before missing evidence.
    shop.sh("rm -r data/pg_wal");
    assert_eq!(verify("--max-age=100y").status, 4);
    assert_eq!((value(passed), value("pgscan_not_verified{")), (false, true));
    assert_eq!(verify("--max-age=1s").assert_says("older than --max-age 1s").status, 3);
    shop.sh("rmdir data/pg_notify");
    assert_eq!(verify("--max-age=1s").status, 1);
    let inside = format!("--json={}", shop.root().join("out.json").display());
    assert_eq!(pgscan("verify", shop.root(), &[&inside]).status, 2);
}
