//! Checks against `backup_manifest`. The checksums come from coreutils and the `crc32c` crate.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use testkit::runner::{Run, as_json};

use super::{files_in, label};
use crate::archives::{ONLY_SHOP, small_shop};
use crate::cluster::Shop;
use crate::support::{BLOCK, WAL_OFF, writable};

const START: &str = "0/2000028";

fn sha(bits: &str, root: &Path, files: &[impl AsRef<std::ffi::OsStr>]) -> Vec<String> {
    let run = Run::of(Command::new(format!("sha{bits}sum")).args(files).current_dir(root));
    run.stdout.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

pub fn write_manifest(root: &Path, algorithm: &str) {
    let label = fs::read_to_string(root.join("backup_label")).unwrap();
    let start = label.split(' ').nth(3).unwrap();
    let manifest = root.join("backup_manifest");
    _ = fs::remove_file(&manifest);
    let files = files_in(root);
    let crc = |path| crc32c::crc32c(&fs::read(root.join(path)).unwrap()).swap_bytes();
    let checksums = match algorithm.strip_prefix("SHA") {
        Some(bits) => sha(bits, root, &files),
        None => files.iter().map(|path| format!("{:08x}", crc(path))).collect(),
    };
    let entries = files.iter().zip(checksums).map(|(path, checksum)| {
        let (size, path) = (fs::metadata(root.join(path)).unwrap().len(), path.display());
        let checksum = format!(r#", "Checksum-Algorithm": "{algorithm}", "Checksum": "{checksum}""#);
        let checksum = if algorithm == "NONE" { "" } else { &checksum };
        format!(r#"{{ "Path": "{path}", "Size": {size}, "Last-Modified": "2026-01-01 00:00:00 GMT"{checksum} }}"#)
    });
    let text = format!(
        "{{ \"PostgreSQL-Backup-Manifest-Version\": 1,\n\"Files\": [\n{}\n],\n\"WAL-Ranges\": [\n\
         {{ \"Timeline\": 1, \"Start-LSN\": \"{start}\", \"End-LSN\": \"FF/0\" }}\n],\n",
        entries.collect::<Vec<_>>().join(",\n")
    );
    fs::write(&manifest, &text).unwrap();
    let checksum = &sha("256", root, &[&manifest])[0];
    fs::write(&manifest, format!("{text}\"Manifest-Checksum\": \"{checksum}\"}}\n")).unwrap();
}

/// Turns the fixture into a base backup of a running server.
fn backup(programs: &[&str]) -> Option<Shop> {
    let shop = small_shop(programs)?;
    let control = shop.root().join("global/pg_control");
    let mut bytes = fs::read(&control).unwrap();
    // Set the state to `DB_IN_PRODUCTION`, and update the CRC.
    bytes[16] = 6;
    let crc = crc32c::crc32c(&bytes[..292]);
    bytes[292..296].copy_from_slice(&crc.to_le_bytes());
    fs::write(control, bytes).unwrap();
    _ = fs::remove_file(shop.root().join("postmaster.opts"));
    let shop = shop.with_label(&label(START, None));
    // Make one file so large that two threads read different chunks of it.
    writable(&shop.file("ledger")).set_len(5000 * BLOCK).unwrap();
    write_manifest(shop.root(), "CRC32C");
    Some(shop)
}

fn verdict(run: &Run) -> (i32, Value) {
    (run.status, run.json()["checks"]["manifest"]["result"].take())
}

fn kinds(row: &Value) -> Vec<&str> {
    row["problems"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

#[test]
fn every_command_reports_a_missing_or_short_listed_file_as_damage() {
    let Some(shop) = backup(&[]) else { return };
    fs::remove_file(shop.file("orders_pkey")).unwrap();
    writable(&shop.file("orders")).set_len(2 * BLOCK).unwrap();
    for (command, name, kind) in [
        ("index", "orders_pkey", "missing"),
        ("table", "orders", "file_length"),
        ("report", "orders_pkey", "missing"),
        ("verify", "orders", "file_length"),
    ] {
        let run = shop.json(command, &ONLY_SHOP);
        assert_eq!((run.status, kinds(&run.named(name))), (1, vec![kind]), "{command}");
    }
    fs::remove_dir_all(shop.file("orders").parent().unwrap()).unwrap();
    assert_eq!(shop.json("list", &ONLY_SHOP).assert_says("but the manifest lists it").status, 1);
}

#[test]
fn each_algorithm_finds_a_flipped_bit_that_page_checks_cannot_judge() {
    let Some(shop) = backup(&[]) else { return };
    let flip = |path: &Path, offset: u64| {
        let byte = fs::read(path).unwrap()[offset as usize];
        writable(path).write_all_at(&[byte ^ 1], offset).unwrap();
    };
    for algorithm in ["CRC32C", "SHA224", "SHA256", "SHA384", "SHA512"] {
        write_manifest(shop.root(), algorithm);
        assert_eq!(verdict(&shop.json("verify", &[])), (0, "passed".into()), "{algorithm}");
        for (path, offset) in
            [(shop.file("orders"), BLOCK + 4), (shop.root().join("PG_VERSION"), 2)]
        {
            flip(&path, offset);
            let run = shop.json("verify", &[]);
            assert_eq!(verdict(run.assert_says(algorithm)), (1, "failed".into()));
            let [row] = &run.damaged()[..] else { panic!("{run:?}") };
            assert_eq!(kinds(row), ["file_checksum"]);
            assert!(row["name"] == "orders" || row["path"] == "PG_VERSION", "{row}");
            flip(&path, offset);
        }
    }
    write_manifest(shop.root(), "NONE");
    assert_eq!(verdict(&shop.json("verify", &[])), (0, "not_checked".into()));
}

#[test]
fn every_command_compares_what_it_reads_with_the_manifest() {
    let Some(shop) = backup(&["tar", "zstd"]) else { return };
    let sound = shop.json("table", &ONLY_SHOP);
    assert_eq!((sound.status, &sound.named("ledger")["status"]), (0, &"ok".into()));
    assert!(sound.named("ledger")["zero_pages"].as_u64() > Some(4000));

    // A zeroed page needs no checksum, and `--checksums=off` stands for a cluster without them.
    let files = ["orders", "orders_pkey", "ledger"].map(|it| shop.file(it));
    let contents = files.each_ref().map(|it| fs::read(it).unwrap());
    for algorithm in ["CRC32C", "SHA256"] {
        files.iter().zip(&contents).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        write_manifest(shop.root(), algorithm);
        shop.patch("orders", 1, 0, &[0; BLOCK as usize]);
        shop.patch("orders_pkey", 1, 12, &[28, 0]);
        shop.patch("ledger", 4000, 0, &contents[2][..BLOCK as usize]);
        shop.sh("tar cSf backup.tar data; zstd -1qf backup.tar");
        for path in ["data", "backup.tar", "backup.tar.zst"] {
            for line in [
                "table orders",
                "table ledger",
                "index orders_pkey",
                "report orders_pkey",
                "verify orders",
                "table orders --sample=100000",
                "scan orders",
                "scan orders --limit=1000000",
            ] {
                let words = Vec::from_iter(line.split(' '));
                if path.ends_with("zst") && (words[0] == "scan" || words.len() > 2) {
                    continue;
                }
                let pattern = format!("shop.public.{}", words[1]);
                let args = [&[&*pattern, WAL_OFF, "--checksums=off"], &words[2..]].concat();
                let run = as_json(words[0], &shop.beside(path), &args);
                let row = run.named(words[1]);
                assert_eq!((run.status, kinds(&row)), (1, vec!["file_checksum"]), "{path}: {line}");
                let figures = ["tuple_count", "leaf_pages", "rows", "estimated_live_rows"];
                assert!(figures.iter().all(|it| row[it].is_null()), "{path}: {line}: {row}");
            }
        }
    }
}

#[test]
fn a_changed_catalog_is_damage_for_every_command() {
    let Some(shop) = backup(&[]) else { return };
    let pg_class = shop.json("list", &["shop.pg_catalog.pg_class"]).row()["path"].take();
    let path = shop.root().join(pg_class.as_str().unwrap());
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(8).rposition(|it| it == b"ledger\0\0").unwrap();
    bytes[at] = b'h';
    fs::write(path, bytes).unwrap();
    for command in ["list", "index", "table", "report"] {
        let run = shop.json(command, &["shop.public.orders", "--checksums=off"]);
        assert_eq!(run.assert_says("the file has changed since the backup").status, 1, "{command}");
    }
}

#[test]
fn a_manifest_is_found_within_an_archive_and_beside_it() {
    let Some(shop) = backup(&["tar", "zstd"]) else { return };
    let without_orders = format!("--exclude=./{}", shop.server("orders").text("path"));
    for (exclusion, expected) in [("", (0, "passed")), (&without_orders, (1, "failed"))] {
        shop.sh(&format!(
            "rm -rf b; mkdir b; cp data/backup_manifest b; cd data
             tar cS {exclusion} . | zstd -1 >../within
             tar cf ../b/base.tar --exclude=backup_manifest {exclusion} ."
        ));
        for archive in ["within", "b", "b/base.tar"] {
            let run = as_json("verify", &shop.beside(archive), &[WAL_OFF]);
            assert_eq!(verdict(&run), (expected.0, expected.1.into()), "{archive}: {}", run.stderr);
        }
    }
}

#[test]
fn a_file_that_is_not_listed_gets_a_warning() {
    let Some(shop) = backup(&[]) else { return };
    for name in ["notes.txt", "standby.signal", "postgresql.auto.conf"] {
        fs::write(shop.root().join(name), "# new\n").unwrap();
    }
    shop.allow_tablespace_directories();
    let run = shop.json("verify", &[]);
    assert_eq!(verdict(run.assert_says("notes.txt")), (0, "passed".into()));
    assert!(!run.stderr.contains("standby.signal"), "{}", run.stderr);
}

/// Barman's rsync method writes such a manifest.
#[test]
fn a_relation_that_the_manifest_does_not_list_is_an_omission() {
    let Some(shop) = backup(&[]) else { return };
    shop.sh("mv data/pg_tblspc .");
    write_manifest(shop.root(), "SHA256");
    shop.sh("mv pg_tblspc data");
    let run = shop.json("verify", &ONLY_SHOP);
    assert_eq!(verdict(&run), (0, "passed".into()));
    let omissions = run.json()["omissions"].take();
    let omitted = omissions.as_array().unwrap().iter().filter(|it| it["check"] == "manifest");
    let moved = run.rows().into_iter().filter(|row| row["tablespace"] == "Fast Disk");
    let expected = Vec::from_iter(moved.map(|row| row["path"].clone()));
    assert!(!expected.is_empty());
    assert_eq!(Vec::from_iter(omitted.map(|it| it["path"].clone())), expected);
    let text = testkit::runner::pgscan("verify", shop.root(), &["-dshop", WAL_OFF]).stdout;
    assert!(text.contains("Passed: manifest (incomplete for "), "{text}");
}

#[test]
fn a_lost_label_is_damage_but_a_server_that_has_run_makes_the_manifest_stale() {
    let Some(shop) = backup(&[]) else { return };
    let label = shop.root().join("backup_label");
    fs::rename(&label, shop.beside("label")).unwrap();
    for command in ["verify", "index"] {
        assert_eq!(shop.json(command, &ONLY_SHOP).assert_says("without its label").status, 1);
    }
    fs::rename(shop.beside("label"), label.with_extension("old")).unwrap();
    fs::remove_file(shop.root().join("pg_ident.conf")).unwrap();
    let stale = || {
        let run = shop.json("verify", &[]);
        assert_eq!(verdict(run.assert_says("a server has run")), (0, "not_checked".into()));
    };
    stale();
    // If a tool without manifests backs up that server later, it copies the old manifest too.
    fs::write(&label, super::label("0/9000028", None)).unwrap();
    stale();
    fs::remove_file(label.with_extension("old")).unwrap();
    assert_eq!(shop.json("verify", &[]).assert_says("that of another backup").status, 1);
}

#[test]
fn a_damaged_manifest_is_named_and_the_pages_are_still_checked() {
    let Some(shop) = backup(&[]) else { return };
    shop.patch("orders", 1, 12, &[0xFF; 4]);
    let path = shop.root().join("backup_manifest");
    let sound = fs::read_to_string(&path).unwrap();
    for (text, words) in [
        (String::new(), "it is empty"),
        (sound[..sound.len() / 2].trim_end().to_owned(), "it is cut off"),
        (sound.replacen("GMT", "UTC", 1), "its own checksum does not match"),
        (sound.replace('\n', "\r\n"), "its own checksum does not match"),
        (sound.replacen("\": 1,", "\": 3,", 1), "its version is 3"),
        (sound.replacen("PG_VERSION", "../PG_VERSION", 1), "outside the data directory"),
        (sound.replacen("CRC32C", "MD5", 1), "MD5 is not known"),
        (sound.replacen("\"Size\": ", "\"Size\": -", 1), "at line 3"),
    ] {
        fs::write(&path, text).unwrap();
        let run = shop.json("verify", &ONLY_SHOP);
        assert_eq!(verdict(run.assert_says(words)), (1, "failed".into()));
        assert_eq!(kinds(&run.named("orders")), ["invalid_page"]);
    }
    shop.json("index", &ONLY_SHOP).assert_not_verified("the manifest cannot be used");
    writable(&path).set_len(5 << 30).unwrap();
    shop.json("index", &ONLY_SHOP).assert_not_verified("it is larger than 4 GB");
}
