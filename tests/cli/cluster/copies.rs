//! Copies of a data directory, in the forms in which people make them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use testkit::runner::{as_json, pgscan};
use testkit::shop::SHOP;

use super::{Shop, file_states};

fn make(path: &Path, contents: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

#[test]
fn the_data_directory_is_found_from_nearby_paths() {
    let shop = Shop::new(18);
    let top = shop.copied.home().join("mes données");
    let root = top.join("18/main");
    fs::create_dir_all(top.join("18")).unwrap();
    fs::rename(shop.root(), &root).unwrap();
    symlink(&root, top.join("latest")).unwrap();
    for path in [root.join(""), top.join("latest"), top.clone(), root.join("base/..")] {
        shop.assert_equals_server("index", &as_json("index", &path, &[]));
    }

    let folder = root.join(shop.server("orders").text("path")).with_file_name("");
    let run = as_json("table", &folder, &[]);
    assert!(run.assert_says("one database").rows().iter().all(|row| row["database"] == SHOP));
    assert_eq!(
        run.named("ledger")["tuple_count"],
        shop.server("ledger").stats.as_ref().unwrap()["tuple_count"]
    );
    pgscan("list", &root.join("pg_xact"), &[])
        .assert_could_not_run(&format!("name {}", root.display()));

    make(&top.join("17/main/global/pg_control"), b"");
    pgscan("list", &top, &[]).assert_could_not_run("17/main").assert_says("18/main");
    fs::rename(&folder, top.join("16384")).unwrap();
    pgscan("list", &top.join("16384"), &[]).assert_could_not_run("directory of one database");
}

#[test]
fn unrelated_files_are_ignored_and_nothing_is_changed() {
    let shop = Shop::new(17);
    let (file, tablespace) = (shop.file("orders_pkey"), shop.tablespace());
    for junk in [
        shop.root().join("lost+found/#1234"),
        shop.root().join("base/.DS_Store"),
        shop.root().join("base/pgsql_tmp/pgsql_tmp77.0"),
        shop.root().join("pg_tblspc/.DS_Store"),
        shop.root().join("pg_twophase/.keep"),
        file.with_extension("bak"),
        file.with_extension("20260131"),
        file.with_file_name("pg_tde.map"),
        file.with_file_name("._16384"),
        tablespace.join("PG_13_202007201/16384/16385"),
    ] {
        make(&junk, &[0xAB; 20_000]);
    }
    let before = file_states(shop.root());
    for command in ["list", "index", "table", "verify"] {
        let run = shop.json(command, &[]);
        shop.assert_equals_server(command, &run);
        assert_eq!(run.stderr, "");
    }
    assert!(file_states(shop.root()) == before && before.len() > 100);
}

#[test]
fn a_moved_tablespace_is_read_through_a_mapping() {
    let shop = Shop::new(15);
    let (link, home) = (shop.tablespace(), shop.copied.home());
    let (old, new) = (home.join("old disk"), home.join("new=disk"));
    fs::rename(&link, &new).unwrap();
    symlink(&old, &link).unwrap();

    let dangling = shop.json("table", &[]);
    assert_eq!(dangling.assert_says("old disk").assert_says("--tablespace-mapping").status, 1);
    assert_eq!(
        [&dangling.named("renamed")["status"], &dangling.named("orders")["status"]],
        ["damaged", "ok"]
    );

    let mapping = format!("{}/={}/new\\=disk", old.display(), home.display());
    let mapped = || {
        let run = shop.json("verify", &["--tablespace-mapping", &mapping]);
        shop.assert_equals_server("verify", &run);
        assert_eq!(run.stderr, "");
    };
    mapped();
    shop.json("list", &["-T", "/no/such=/place"]).assert_says("no tablespace is in /no/such");
    // An unpacked tar backup has a `tablespace_map` and no symbolic link.
    fs::remove_file(&link).unwrap();
    let oid = link.file_name().unwrap().display();
    make(&shop.root().join("tablespace_map"), format!("{oid} {}\n", old.display()).as_bytes());
    mapped();
}

#[test]
fn a_tablespace_link_into_the_original_cluster_gives_a_warning() {
    let shop = Shop::new(13);
    let (link, home) = (shop.tablespace(), shop.copied.home());
    let (original, disk) = (home.join("original"), home.join("disk"));
    fs::rename(&link, &disk).unwrap();
    symlink(&disk, &link).unwrap();
    let started_in = |path: &Path| {
        make(
            &shop.root().join("postmaster.opts"),
            format!("postgres \"-D\" \"{}\"\n", path.display()).as_bytes(),
        );
        shop.json("index", &[])
    };
    assert_eq!(started_in(shop.root()).stderr, "");
    fs::create_dir_all(original.join("pg_tblspc")).unwrap();
    symlink(&disk, original.join("pg_tblspc").join(link.file_name().unwrap())).unwrap();
    shop.assert_equals_server(
        "index",
        started_in(&original).assert_says("original cluster's files"),
    );
}

#[test]
fn only_a_server_that_runs_on_the_copy_itself_gives_a_warning() {
    let shop = Shop::new(12);
    let with_pid_file_of = |path: &Path| {
        let text = format!("{}\n{}\n", std::process::id(), path.display());
        make(&shop.root().join("postmaster.pid"), text.as_bytes());
        shop.json("list", &["orders"])
    };
    with_pid_file_of(shop.root()).assert_says("is running on this directory");
    assert_eq!(with_pid_file_of(shop.copied.home()).stderr, "");
}

#[test]
fn unsupported_inputs_are_refused_with_the_reason() {
    let shop = Shop::new(18);
    let refused = |words: &str| _ = pgscan("index", shop.root(), &[]).assert_could_not_run(words);
    let (label, control) =
        (shop.root().join("backup_label"), shop.root().join("global/pg_control"));
    make(&label, b"START WAL LOCATION: 0/4000028 (file x)\nINCREMENTAL FROM LSN: 0/2000028\n");
    refused("needs the backup that started at WAL location 0/2000028");
    fs::remove_file(&label).unwrap();

    let mut bytes = fs::read(&control).unwrap();
    bytes[8..12].reverse();
    make(&control, &bytes);
    refused("big-endian");
    bytes[8..12].copy_from_slice(&2000_u32.to_le_bytes());
    make(&control, &bytes);
    refused("PostgreSQL 20");
    let single = as_json("index", &shop.file("orders_pkey"), &[]).row();
    assert!(
        testkit::differences(shop.server("orders_pkey").stats.as_ref().unwrap(), &single)
            .is_empty()
    );
    fs::remove_file(&control).unwrap();
    refused("global/pg_control is missing");

    for (name, contents) in [
        ("shop.dump", &b"PGDMP\x01\x10"[..]),
        ("shop.sql", b"--\n-- PostgreSQL database dump\n--\n"),
        ("dump/toc.dat", b"PGDMP\x01\x10"),
    ] {
        make(&shop.copied.home().join(name), contents);
        let named = shop.copied.home().join(name.split('/').next().unwrap());
        pgscan("list", &named, &[]).assert_could_not_run("a pg_dump");
    }
}

#[test]
fn a_tablespace_within_the_original_is_read_from_the_copy() {
    let shop = Shop::new(16);
    let (link, original) = (shop.tablespace(), shop.copied.home().join("original"));
    let versioned = fs::read_dir(&link).unwrap().next().unwrap().unwrap().file_name();
    // The tablespace of the original cluster has lost its files since the copy was made.
    fs::create_dir_all(original.join("tbs").join(versioned)).unwrap();
    fs::rename(&link, shop.root().join("tbs")).unwrap();
    symlink(original.join("tbs"), &link).unwrap();
    let run = shop.json("table", &[]);
    shop.assert_equals_server("table", &run);
    assert_eq!(run.stderr, "");
}

#[test]
fn a_backslash_in_a_tablespace_map_is_read_as_the_version_wrote_it() {
    for (major, written) in [(13, r"a\b"), (14, r"a\\b")] {
        let shop = Shop::new(major);
        let (link, home) = (shop.tablespace(), shop.copied.home());
        fs::rename(&link, home.join(r"a\b")).unwrap();
        let line =
            format!("{} {}/{written}\n", link.file_name().unwrap().display(), home.display());
        make(&shop.root().join("tablespace_map"), line.as_bytes());
        shop.assert_equals_server("table", &shop.json("table", &[]));
    }
}
