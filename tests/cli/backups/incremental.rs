//! Chains of incremental backups. Each chain combines to the fixture, so the server's answers
//! apply.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use testkit::runner::{Run, as_json};

use super::manifests::write_manifest;
use super::{files_in, label};
use crate::archives::{ONLY_SHOP, small_shop};
use crate::cluster::Shop;
use crate::support::{BLOCK, WAL_OFF, writable};

const PAGE: usize = BLOCK as usize;
const DAYS: [&str; 3] = ["monday", "tuesday", "wednesday"];
const STARTS: [&str; 3] = ["0/2000028", "0/4000028", "0/6000028"];

fn incremental_file(truncation_length: usize, blocks: &[(usize, &[u8])]) -> Vec<u8> {
    let header = [0xD3AE_1F0D, blocks.len(), truncation_length].into_iter();
    let numbers = header.chain(blocks.iter().map(|(block, _)| *block));
    let mut bytes: Vec<_> = numbers.flat_map(|number| (number as u32).to_le_bytes()).collect();
    if !blocks.is_empty() {
        bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
    }
    bytes.extend(blocks.iter().flat_map(|(_, page)| *page));
    bytes
}

/// Makes a chain of three backups. Each block gets its final contents on a random day, and holds
/// filler bytes in the backups before that day.
fn chain(programs: &[&str]) -> Option<Shop> {
    let (shop, mut rng) = (small_shop(programs)?, fastrand::Rng::with_seed(1));
    shop.allow_tablespace_directories();
    shop.sh("for day in monday tuesday wednesday; do cp -a data $day; done");
    for path in files_in(shop.root()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        let is_relation = name.starts_with(|it: char| it.is_ascii_digit()) && !name.contains('_');
        if !is_relation || !["base", "global", "pg_tblspc"].iter().any(|top| path.starts_with(top))
        {
            continue;
        }
        let bytes = fs::read(shop.root().join(&path)).unwrap();
        let pages: Vec<_> = bytes.chunks(PAGE).map(|page| (rng.usize(..3), page)).collect();
        // A file that was created after the full backup is stored whole in its first backup.
        let first_day = if rng.u8(..5) == 0 { rng.usize(..3) } else { 0 };
        let on = |day: usize, (last_change, page): (usize, &[u8])| match day >= last_change {
            true => page.to_vec(),
            false => vec![0xA5; PAGE],
        };
        for (day, root) in DAYS.iter().enumerate().map(|(day, name)| (day, shop.beside(name))) {
            let file = root.join(&path);
            fs::remove_file(&file).unwrap();
            if day == first_day {
                // The file had one more block on that day, and was truncated later.
                let tail = vec![0x5A; if day < 2 { PAGE } else { 0 }];
                let contents = pages.iter().flat_map(|&page| on(day, page)).chain(tail);
                fs::write(file, contents.collect::<Vec<_>>()).unwrap();
            } else if day > first_day {
                let is_sent =
                    |(_, (last_change, _)): &(usize, &(usize, &[u8]))| *last_change >= day;
                let sent = pages.iter().enumerate().filter(is_sent);
                let sent: Vec<_> = sent.map(|(block, &page)| (block, on(day, page))).collect();
                let sent: Vec<_> = sent.iter().map(|(block, page)| (*block, &page[..])).collect();
                let changes = file.with_file_name(format!("INCREMENTAL.{name}"));
                fs::write(changes, incremental_file(pages.len(), &sent)).unwrap();
            }
        }
    }
    for (day, name) in DAYS.iter().enumerate() {
        let text = label(STARTS[day], day.checked_sub(1).map(|prior| STARTS[prior]));
        fs::write(shop.beside(name).join("backup_label"), text).unwrap();
    }
    Some(shop)
}

fn run(shop: &Shop, command: &str, newest: &str, priors: &[&str]) -> Run {
    let priors: Vec<_> =
        priors.iter().map(|it| format!("--prior={}", shop.beside(it).display())).collect();
    let args: Vec<_> =
        priors.iter().map(String::as_str).chain(ONLY_SHOP).chain([WAL_OFF]).collect();
    as_json(command, &shop.beside(newest), &args)
}

#[test]
fn a_chain_gives_the_figures_of_the_combined_backup_in_any_format_and_order() {
    let Some(shop) = chain(&["tar", "zstd"]) else { return };
    let shop = shop.with_label(&label(STARTS[2], None));
    shop.sh("tar cf monday.tar monday; tar cSf tuesday.tar tuesday
             for day in monday tuesday wednesday; do tar c $day | zstd -1 >$day.tar.zst; done");
    let index = run(&shop, "index", "wednesday", &["monday", "tuesday"]);
    let server = shop.server("orders_pkey").stats.as_ref().unwrap();
    assert!(testkit::differences(server, &index.named("orders_pkey")).is_empty(), "{index:?}");
    for command in ["index", "table", "verify"] {
        let expected = shop.json(command, &ONLY_SHOP).rows();
        for [newest, a, b] in [
            ["wednesday", "tuesday", "monday"],
            ["wednesday.tar.zst", "monday.tar", "tuesday.tar"],
            ["wednesday", "monday.tar.zst", "tuesday.tar.zst"],
        ] {
            let found = run(&shop, command, newest, &[a, b]);
            assert_eq!(found.status, 0, "{command} {newest} {a} {b}: {}", found.stderr);
            assert!(found.rows() == expected, "{command} {newest} {a} {b}");
        }
    }
}

#[test]
fn a_broken_chain_is_refused_and_the_needed_backup_is_named() {
    let Some(shop) = chain(&[]) else { return };
    let refused = |newest, priors: &[&str], words: &str| {
        run(&shop, "list", newest, priors).assert_could_not_run(words).stderr.clone()
    };
    let needs =
        |start| format!("needs the backup that started at WAL location {start} on timeline 1");
    assert!(refused("wednesday", &[], &needs(STARTS[1])).contains("--prior"));
    refused("wednesday", &["tuesday"], &needs(STARTS[0]));
    assert!(
        refused("wednesday", &["monday"], &needs(STARTS[1]))
            .contains("monday started at 0/2000028")
    );
    refused("tuesday", &["monday", "wednesday"], "wednesday is not a part of its chain");
    refused("monday", &["tuesday"], "this is not an incremental backup");
    refused("wednesday", &["tuesday", "sunday"], "sunday: No such file");
    refused("tuesday", &["data"], "data has no backup_label");
    refused("tuesday", &["monday"; 1000], "the chain has more than 1000 backups");
    assert_eq!(
        run(&shop, "list", "tuesday", &["monday", "monday"]).stderr.matches("chain").count(),
        0
    );

    let ranges = format!(r#""WAL-Ranges": [{{ "Timeline": 1, "Start-LSN": "{}" }}]"#, STARTS[1]);
    fs::write(shop.beside("tuesday/backup_manifest"), ranges).unwrap();
    refused("wednesday", &[], &format!("which seems to be {}", shop.beside("tuesday").display()));

    let other = Shop::new(17);
    fs::write(other.root().join("backup_label"), label(STARTS[0], None)).unwrap();
    refused("tuesday", &[other.root().to_str().unwrap()], "is a backup of another cluster");
}

#[test]
fn a_damaged_file_in_the_chain_is_named_and_affects_only_its_relation() {
    let Some(shop) = chain(&[]) else { return };
    let changes_of = |path: &Path| {
        path.with_file_name(format!("INCREMENTAL.{}", path.file_name().unwrap().display()))
    };
    let is_in_all =
        |name: &&str| shop.beside("monday").join(shop.server(name).text("path")).exists();
    let name = ["orders", "ledger", "customers"].into_iter().find(is_in_all).unwrap();
    let path = Path::new(shop.server(name).text("path"));
    let (whole, changes) =
        (shop.beside("monday").join(path), changes_of(&shop.beside("tuesday").join(path)));
    let sound = fs::read(&changes).unwrap();
    let assert_lost = |file: &Path, words: &str| {
        let run = run(&shop, "table", "wednesday", &["monday", "tuesday"]);
        run.assert_says(&file.display().to_string()).assert_says(words);
        assert_eq!((run.status, run.damaged()), (1, vec![run.named(name)]));
    };
    for (offset, bytes, words) in [
        (0, [0; 4], "wrong magic number"),
        (4, [0xFF; 4], "more blocks than a segment"),
        (8, [0xFF; 4], "more blocks than a segment"),
        (12, [0xFF; 4], "impossible list of blocks"),
        (sound.len() as u64, [1; 4], "but its header says"),
    ] {
        writable(&changes).write_all_at(&bytes, offset).unwrap();
        assert_lost(&changes, words);
        fs::write(&changes, &sound).unwrap();
    }
    fs::remove_file(&whole).unwrap();
    assert_lost(&whole, "No such file");
}

#[test]
fn the_manifest_shows_a_changed_length_and_a_zeroed_page_of_a_prior_backup() {
    let Some(shop) = chain(&[]) else { return };
    let path = Path::new(shop.server("orders").text("path"));
    let pages = fs::read(shop.file("orders")).unwrap();
    let (count, name) = (pages.len() / PAGE, path.file_name().unwrap().display());
    let changes = path.with_file_name(format!("INCREMENTAL.{name}"));
    let [whole, newest] =
        [shop.beside("monday").join(path), shop.beside("wednesday").join(&changes)];
    let table = || run(&shop, "table", "wednesday", &["monday", "tuesday"]);
    // The table does not change on Tuesday. On Wednesday, no block or only the first one changes.
    for sent in [vec![], vec![(0, &pages[..PAGE])]] {
        fs::write(&whole, &pages).unwrap();
        for (day, sent) in [("tuesday", &[][..]), ("wednesday", &sent)] {
            _ = fs::remove_file(shop.beside(day).join(path));
            fs::write(shop.beside(day).join(&changes), incremental_file(count, sent)).unwrap();
        }
        DAYS.iter().for_each(|day| write_manifest(&shop.beside(day), "CRC32C"));
        // Most other files of the chain were truncated, and must still be accepted.
        let (sound, server) = (table(), shop.server("orders").stats.as_ref().unwrap());
        assert_eq!(sound.status, 0, "{}", sound.stderr);
        assert_eq!(sound.named("orders")["table_len"], server["table_len"]);

        let assert_damaged = |words: &str| {
            let run = table();
            run.assert_says(words).assert_says("the file has changed since the backup");
            assert_eq!((run.status, run.damaged()), (1, vec![run.named("orders")]));
        };
        for length in [0, count - 1, count + 1] {
            fs::write(&newest, incremental_file(length, &sent)).unwrap();
            assert_damaged(&newest.display().to_string());
        }
        fs::write(&newest, incremental_file(count, &sent)).unwrap();
        writable(&whole).write_all_at(&[0; PAGE], BLOCK).unwrap();
        assert_damaged(&whole.display().to_string());
    }
}
