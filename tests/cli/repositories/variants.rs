//! Forms of backups that no fixture has. Each test converts a fixture, so its answers still apply.

use std::collections::HashMap;
use std::fs;

use serde_json::{Map, Value, json};
use testkit::runner::Run;

use super::answers::{Repository, SODIUM_KEY, assert_sound, pgscan};
use super::{PGBACKREST_FULL, WALG_FULL, run};
use crate::archives::has_programs;

#[test]
fn wal_g_may_use_gzip_and_change_the_compression_of_its_wal() {
    if !has_programs(&["gzip", "lz4"]) {
        return;
    }
    let repository = Repository::unpack("wal-g-lz4");
    // The WAL of the first two backups stays in lz4.
    repository.sh("for file in basebackups_005/*/tar_partitions/* wal_005/*15.lz4; do
                       lz4 -dc $file | gzip -1 >${file%.lz4}.gz; rm $file
                   done
                   sed -i s/.tar.lz4/.tar.gz/g basebackups_005/*/files_metadata.json");
    for label in &repository.labels()[1..] {
        repository.assert_sound(label);
    }
}

#[test]
fn a_libsodium_key_may_be_text_hex_or_base64() {
    const BASE64: &str = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
    let (repository, hex) = (Repository::unpack("wal-g-zstd-sodium"), hex::encode(SODIUM_KEY.1));
    let list = |transform: &str, key: &str| {
        let mut list = pgscan("list");
        list.env("WALG_LIBSODIUM_KEY_TRANSFORM", transform).env(SODIUM_KEY.0, key);
        let run = Run::of(list.arg(&repository.path).args(["--backup", repository.labels()[0]]));
        assert!(!run.stderr.contains(key), "{run:?}");
        run
    };
    let too_long = format!("{}, and the rest is ignored", SODIUM_KEY.1);
    for (transform, key) in [("hex", &*hex), ("base64", BASE64), ("none", &too_long)] {
        let run = list(transform, key);
        assert!(run.status == 0 && run.stdout.contains("orders_pkey"), "{transform}: {run:?}");
    }
    list("hex", BASE64).assert_could_not_run("is not 32 bytes");
    list("base64", &BASE64[4..]).assert_could_not_run("is not 32 bytes");
    list("none", BASE64).assert_could_not_run("does not decrypt");
    list("base32", BASE64).assert_could_not_run("must be none, hex or base64");
}

/// Rewrites WAL-G's full backup as a remote push, after `script` has changed the unpacked files.
///
/// In such a backup no name has a leading slash, each tablespace has a part of its own, and the
/// label and `pg_control` are in the last numbered part. A part ends right after the data of its
/// last member, and the list of files does not name the parts.
fn remote_push(compressor: &str, extension: &str, script: &str) -> Repository {
    let repository = Repository::unpack("wal-g-lz4");
    let files = repository.sh(&format!(
        "parts=$PWD/{WALG_FULL}/tar_partitions; mkdir ../data; cd ../data
         for part in $parts/*; do lz4 -dc $part | tar x --no-same-owner 2>/dev/null; rm $part; done
         {script}
         version=$(echo pg_tblspc/*/PG_*/5)/PG_VERSION; cp PG_VERSION $version
         ln -s /etc/ssl/server.crt server.crt
         tar c -b1 --exclude=PG_VERSION pg_tblspc/*/* >../first.tar; tar r -b1 -f \
             ../first.tar $version
         head -c -$((1024 + 512 - 3)) ../first.tar | {compressor} >$parts/part_001.tar{extension}
         tar c -b1 --exclude='pg_tblspc/*' * | head -c -1024 | {compressor} \
             >$parts/part_002.tar{extension}
         tar c -b1 global/pg_control | head -c -1024 | {compressor} \
             >$parts/pg_control.tar{extension}
         find * ! -type d"
    ));
    let whole = json!({"IsIncremented": false, "IsSkipped": false});
    let files: Map<_, _> = files.lines().map(|path| (path.to_owned(), whole.clone())).collect();
    let metadata = json!({"Files": files, "TarFileSets": null}).to_string();
    fs::write(repository.path.join(WALG_FULL).join("files_metadata.json"), metadata).unwrap();
    repository
}

#[test]
fn a_remote_push_of_wal_g_gives_the_same_figures() {
    if !has_programs(&["tar", "lz4"]) {
        return;
    }
    for (compressor, extension) in [("lz4", ".lz4"), ("cat", "")] {
        let repository = remote_push(compressor, extension, "");
        let label = repository.labels()[0];
        repository.assert_sound(label);
        let verify = |script: &str| {
            repository.sh(&format!("cd {WALG_FULL}/tar_partitions; {script}"));
            repository.run("verify", &["--backup", label])
        };
        assert_eq!(verify("truncate -s -2 part_001*").assert_says("is cut off").status, 1);
        assert_eq!(verify("rm part_001*").assert_says("is not in any part").status, 1);
    }
}

#[test]
fn deep_verification_finds_a_zeroed_page_in_a_compressed_repository() {
    if !has_programs(&["tar", "lz4"]) {
        return;
    }
    // This is a page of the table `orders`. A page of zeros passes the checksum test.
    let zero = "dd if=/dev/zero of=base/5/16395 bs=8k seek=20 count=1 conv=notrunc status=none";
    let repository = remote_push("lz4", ".lz4", zero);
    let run = repository.run("verify", &["--deep", "--backup", repository.labels()[0]]);
    assert_eq!((run.status, &run.json()["checks"]["deep"]["result"]), (1, &json!("failed")));
    run.assert_says("orders_pkey");
}

fn read_leb128(bytes: &mut &[u8]) -> usize {
    let len = bytes.iter().position(|&byte| byte < 0x80).unwrap() + 1;
    let digits = bytes.split_off(..len).unwrap();
    digits.iter().rfold(0, |number, byte| number << 7 | usize::from(byte & 0x7F))
}

fn leb128(number: usize) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], leb128(number >> 7)].concat(),
    }
}

/// Moves each file that is stored in blocks from its bundle to a `.pgbi` file, where pgBackRest
/// stores a file that is too large for a bundle.
///
/// Only the first run of each block map is changed. In the full backup, that is the whole map. In
/// the others, runs from other backups still point into the bundles.
fn unbundle(repository: &Repository) {
    const HAS_BUNDLE: usize = 2;
    const HAS_OFFSET: usize = 4;
    let (labels, mut starts) = (repository.labels(), HashMap::new());
    for label in &labels {
        repository.edit_manifest(&format!("backup/shop/{label}"), |name, entry| {
            if entry.get("bim").is_none() {
                return;
            }
            let entry = entry.as_object_mut().unwrap();
            let [bundle, start, size, map_size] = ["bni", "bno", "repo-size", "bim"]
                .map(|key| entry.remove(key).map_or(0, |it| it.as_u64().unwrap() as usize));
            let holder = entry.get("reference").and_then(Value::as_str).unwrap_or(label);
            starts.insert((holder.to_owned(), name.to_owned()), start);
            let folder = repository.path.join("backup/shop").join(holder);
            let bundle = fs::read(folder.join(format!("bundle/{bundle}"))).unwrap();
            let (blocks, map) = bundle[start..][..size].split_at(size - map_size);

            let mut rest = &map[1..];
            let header = read_leb128(&mut rest);
            let [_, offset] = [HAS_BUNDLE, HAS_OFFSET]
                .map(|flag| if header & flag == 0 { 0 } else { read_leb128(&mut rest) });
            let offset = offset - starts[&(labels[header >> 3].to_owned(), name.to_owned())];
            let header = header & !(HAS_BUNDLE | HAS_OFFSET);
            let head = match offset {
                0 => leb128(header),
                _ => [leb128(header | HAS_OFFSET), leb128(offset)].concat(),
            };
            let map = [&map[..1], &head, rest].concat();

            let path = folder.join(format!("{name}.pgbi"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, [blocks, &map].concat()).unwrap();
            entry.remove("rck");
            entry.insert("bim".into(), map.len().into());
            entry.insert("repo-size".into(), (blocks.len() + map.len()).into());
        });
    }
}

#[test]
fn pgbackrest_may_store_blocks_outside_bundles() {
    let repository = Repository::unpack("pgbackrest-zst");
    unbundle(&repository);
    let labels = repository.labels();
    repository.assert_sound(labels[0]);
    repository.assert_sound(labels[2]);
    repository.sh(&format!("rm {PGBACKREST_FULL}/pg_data/base/5/16395.pgbi"));
    let run = repository.run("table", &["--backup", labels[0]]);
    assert_eq!(run.assert_says("16395.pgbi, which holds bytes of this file, is missing").status, 1);
}

#[test]
fn a_folder_of_backups_in_tar_format_is_a_repository() {
    if !has_programs(&["tar", "gzip"]) {
        return;
    }
    let repository = Repository::unpack("barman");
    let [_, full, incremental] = repository.labels()[..] else { panic!("the fixture has changed") };
    // The names do not sort in the order of the backups. The third backup is still being written.
    repository.sh(&format!(
        "write() {{
             from=shop/base/$1 to=../folder/$2; mkdir -p $to; mv $from/data/backup_manifest $to
             rm $from/data/pg_tblspc/*
             tar c -C $from/data backup_label $(ls $from/data | grep -v backup_label) | \
                 $3 >$to/base.$4
             tar c -C $from/16384 . | $3 >$to/16384.$4
             tar cf $to/pg_wal.tar -C shop/wals/0* .
         }}
         write {full} sunday 'gzip -1' tar.gz; write {incremental} monday cat tar
         mkdir ../folder/friday; touch ../folder/friday/base.tar"
    ));
    let folder = repository.home.path().join("folder");
    let listed = run("backups", &folder, &[]).json()["backups"].take();
    let summary = |it: &Value| json!([it["label"], it["parent"], it["finished"]]);
    assert_eq!(
        listed.as_array().unwrap().iter().map(summary).collect::<Value>(),
        json!([["sunday", null, true], ["monday", "sunday", true], ["friday", null, false]])
    );
    fs::remove_dir_all(folder.join("friday")).unwrap();
    assert_sound(&repository.answers[incremental], |command| _ = command.arg(&folder));
    assert_sound(&repository.answers[full], |it| _ = it.arg(&folder).args(["--backup", "sunday"]));

    // An archive that `tar` has made can have its label anywhere.
    repository.sh(&format!(
        "cd shop/base/{full}/data
         tar c $(ls | grep -v backup_label) backup_label | gzip -1 >'{}'/sunday/base.tar.gz",
        folder.display()
    ));
    assert_sound(&repository.answers[incremental], |command| _ = command.arg(&folder));
}
