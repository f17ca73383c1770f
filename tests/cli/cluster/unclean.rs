//! Copies of a running server that have no WAL: which inconsistencies are harmless, and which are
//! damage.

use std::fs;
use std::iter::repeat_with;

use super::Shop;
use crate::support::{BLOCK, WAL_OFF, writable};

const PAGE: usize = BLOCK as usize;

/// Returns a backup that started when block 2 of `orders_pkey` was last written, or just `after`
/// that.
fn backup(after: bool) -> Shop {
    let shop = Shop::new(18);
    let page = &fs::read(shop.file("orders_pkey")).unwrap()[2 * PAGE..];
    let [high, low] = [0, 4].map(|at| u32::from_le_bytes(page[at..at + 4].try_into().unwrap()));
    let label = format!("START WAL LOCATION: {high:X}/{:X} (file x)\n", low + u32::from(after));
    shop.with_label(&label)
}

#[test]
fn a_page_that_changed_during_the_backup_may_be_torn() {
    // Either half of a torn page can be the old one, so its LSN may be from before the backup.
    for is_older in [false, true] {
        let shop = backup(is_older);
        let other = fs::read(shop.file("orders_pkey")).unwrap();
        shop.patch("orders_pkey", 2, BLOCK / 2, &other[PAGE + PAGE / 2..2 * PAGE]);
        for command in ["verify", "index"] {
            let run = shop.json(command, &["public.orders_pkey"]);
            // `--wal off` accepts that recent changes are missing, but not that a page is.
            run.assert_not_verified("block 2: the page is invalid").assert_says("is a base backup");
            assert_eq!(run.json()["cluster"]["consistent"], false);
        }
        let size = shop.json("index", &["public.orders_pkey"]).row()["index_size"].take();
        assert_eq!(size, shop.server("orders_pkey").about["size"]);
    }
}

#[test]
fn an_invalid_header_is_damage_because_no_torn_page_has_one() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<_> = repeat_with(|| random.u8(..)).take(PAGE).collect();
    // Overwrite the whole page, and all but its LSN.
    for (offset, bytes) in [(0, &noise[..]), (8, &noise[8..])] {
        let shop = backup(false);
        shop.patch("orders_pkey", 2, offset, bytes);
        let run = shop.json("verify", &["public.orders_pkey"]);
        assert_eq!(
            (run.status, run.row()["problems"][0]["block"].as_u64()),
            (1, Some(2)),
            "{run:?}"
        );
    }
}

#[test]
fn files_that_were_not_yet_written_are_skipped() {
    let shop = backup(false);
    for name in ["sessions", "takings_customer"] {
        fs::remove_file(shop.file(name)).unwrap();
    }
    for name in ["renamed_pkey", "ledger"] {
        writable(&shop.file(name)).set_len(0).unwrap();
    }
    shop.patch("ledger_pkey", 0, 0, &[0; PAGE]);
    shop.patch("customers_pkey", 1, 0, &[0; PAGE]);

    let run = shop.json("index", &[]);
    for name in ["takings_customer", "renamed_pkey", "ledger_pkey"] {
        assert_eq!(run.named(name)["status"], "skipped", "{name}");
    }
    assert_eq!((run.status, run.named("customers_pkey")["zero_pages"].as_u64()), (0, Some(1)));
    let run = shop.json("verify", &[]);
    assert!(
        run.status == 0 && run.named("sessions")["reason"].as_str().unwrap().contains("unlogged")
    );

    assert_eq!(run.named("ledger")["status"], "skipped");

    fs::remove_file(shop.root().join("backup_label")).unwrap();
    assert_eq!(shop.json("verify", &[]).damaged().len(), 6);
}

#[test]
fn transaction_logs_may_end_before_the_checkpoint_of_the_control_file() {
    let shop = backup(false);
    let ledger = || super::as_json("table", &shop.file("ledger"), &[WAL_OFF]);
    fs::remove_file(shop.root().join("pg_multixact/members/0001")).unwrap();
    writable(&shop.root().join("pg_multixact/offsets/0001")).set_len(0).unwrap();
    assert_eq!(ledger().status, 0);
    fs::remove_file(shop.root().join("pg_xact/0001")).unwrap();
    assert_eq!(ledger().status, 0);
    fs::remove_file(shop.root().join("pg_xact/0000")).unwrap();
    assert_eq!(ledger().assert_says("status of transaction").status, 1);
}

#[test]
fn problems_that_concurrent_writes_cannot_explain_are_damage() {
    let shop = backup(false);
    fs::remove_file(shop.file("sessions_pkey")).unwrap();
    fs::write(format!("{}_init", shop.file("sessions_pkey").display()), [7; PAGE]).unwrap();
    assert_eq!(
        shop.json("verify", &["sessions"]).named("sessions_pkey")["problems"][0]["fork"],
        "init"
    );

    // The manifest says where the backup ends, and this page is newer.
    let table = || shop.json("table", &["public.orders", "--checksums=off"]);
    shop.patch("orders", 2, 0, &[1]);
    assert_eq!(table().status, 0);
    let label = fs::read_to_string(shop.root().join("backup_label")).unwrap();
    let start = label.split(' ').nth(3).unwrap();
    let range = format!(r#"{{ "Timeline": 1, "Start-LSN": "{start}", "End-LSN": "0/F0000000" }}"#);
    fs::write(shop.root().join("backup_manifest"), range).unwrap();
    assert_eq!(table().assert_says("but the copy ends at 0/F0000000").status, 1);

    fs::remove_dir_all(shop.root().join("base")).unwrap();
    assert_eq!(shop.json("list", &[]).assert_says("relation map").status, 1);
}

#[test]
fn a_table_that_was_dropped_while_its_segments_were_copied_is_not_damage() {
    let shop = backup(false);
    let file = shop.file("ledger");
    writable(&file).set_len(1 << 30).unwrap();
    fs::write(file.with_extension("2"), [0; PAGE]).unwrap();
    let list = || shop.json("table", &["public.ledger"]);
    assert_eq!(list().assert_says("this segment is missing").status, 0);
    fs::remove_file(shop.root().join("backup_label")).unwrap();
    assert_eq!(list().assert_says("this segment is missing").status, 1);
}
