//! Tests of `verify` on the fixtures. The live tests compare it with PostgreSQL's own tools.

mod startup;
mod with_report;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use testkit::runner::{Run, as_json, pgscan};

use crate::cluster::Shop;
use crate::support::{BLOCK, unprivileged, writable};

/// Returns the results of the checks `page_checksums`, `structure` and `deep`.
fn statuses(run: &Run) -> [String; 3] {
    let checks = &run.json()["checks"];
    ["page_checksums", "structure", "deep"]
        .map(|it| checks[it]["result"].as_str().unwrap().to_owned())
}

/// Returns the relation name, kind, block and message of each problem.
fn problems(run: &Run) -> Vec<Value> {
    let of_row = |row: Value| {
        let problem = |it: &Value| json!([row["name"], it["kind"], it["block"], it["message"]]);
        row["problems"].as_array().unwrap().iter().map(problem).collect::<Vec<_>>()
    };
    run.damaged().into_iter().flat_map(of_row).collect()
}

/// Changes a page and updates its checksum.
fn edit(shop: &Shop, name: &str, block: u32, change: impl FnOnce(&mut [u8])) {
    let mut bytes = fs::read(shop.file(name)).unwrap();
    let page = &mut bytes[block as usize * BLOCK as usize..][..BLOCK as usize];
    change(page);
    let checksum = pagefile::checksum(page, block);
    page[8..10].copy_from_slice(&checksum.to_le_bytes());
    shop.patch(name, block.into(), 0, page);
}

/// Flips the lowest bit of the key of the first entry in the first leaf of `orders_pkey`.
fn change_first_key(shop: &Shop) {
    edit(shop, "orders_pkey", 1, |page| {
        // Item 1 is the high key, so this reads the offset in line pointer 2. The key follows the
        // tuple's header of 8 bytes.
        let entry = usize::from(u16::from_le_bytes([page[28], page[29]]) & 0x7FFF);
        page[entry + 8] ^= 1;
    });
}

#[test]
fn every_version_passes_the_deep_check() {
    for major in testkit::MAJORS {
        let run = Shop::new(major).json("verify", &["--deep"]);
        assert_eq!((run.status, problems(&run)), (0, vec![]), "{major}");
        assert_eq!(statuses(&run)[1..], ["passed", "passed"], "{major}");
    }
}

#[test]
fn the_last_line_says_what_was_checked() {
    let shop = Shop::new(18);
    let last_line = |args: &[&str]| {
        pgscan("verify", shop.root(), args).stdout.lines().last().unwrap().to_owned()
    };
    let line = last_line(&["shop.public.events"]);
    let (copy, checks) = line.split_once(" old). ").unwrap();
    assert!(copy.starts_with("Result: no damage found in the copy of 20"), "{copy}");
    assert_eq!(
        checks,
        "Passed: page checksums, startup, structure. Not checked: manifest (the copy has no \
         manifest), WAL (the copy needs no WAL replay), archive (there is none), deep (not requested)."
    );
    let line = last_line(&["shop.public.events", "--deep", "--checksums=off"]);
    assert!(line.contains("Passed: startup, structure, deep. "), "{line}");
    assert!(line.contains("page checksums (checksums are off)"), "{line}");
    let line = last_line(&["shop.public.orders", "--deep"]);
    assert!(line.contains("deep (incomplete for 3 relations)"), "{line}");

    // A page with a wrong checksum is not examined further, so the other checks are incomplete.
    shop.patch("orders_pkey", 1, 4000, b"noise");
    let run = shop.json("verify", &["shop.public.orders", "--deep"]);
    assert_eq!(statuses(&run), ["failed", "not_checked", "not_checked"]);
    let line = last_line(&["shop.public.orders"]);
    let expected = " old): 1 problem in 1 relation or file. Failed: page checksums.";
    assert!(line.starts_with("Result: damage found in ") && line.contains(expected), "{line}");
}

#[test]
fn checks_that_cannot_cover_a_relation_are_listed_as_omissions() {
    let run = Shop::new(18).json("verify", &["shop.public.*", "--deep"]);
    let omissions = run.json()["omissions"].take();
    let omitted: Vec<_> =
        omissions.as_array().unwrap().iter().map(|it| json!([it["name"], it["check"]])).collect();
    let expected = [
        ["customers_bloom", "structure"],
        ["customers_home", "key_values"],
        ["customers_near", "key_values"],
        ["customers_range", "index_entries"],
        ["customers_tags", "key_values"],
        ["orders_by_hash", "key_values"],
        ["orders_invalid", "structure"],
        ["orders_open", "index_entries"],
    ];
    assert_eq!(json!(omitted), json!(expected));
}

#[test]
fn a_changed_key_is_found_when_only_the_index_is_selected() {
    let shop = Shop::new(18);
    change_first_key(&shop);
    assert_eq!(shop.json("verify", &["shop.public.orders_pkey"]).status, 0);
    let run = shop.json("verify", &["shop.public.orders_pkey", "--deep"]);
    let message = "item 2 points to the row at (0,1), which has a different key";
    assert_eq!(problems(&run), [json!(["orders_pkey", "index_entries", 1, message])]);
    assert_eq!((run.status, run.rows().len()), (1, 1));
    assert_eq!(statuses(&run), ["passed", "passed", "failed"]);
}

#[test]
fn a_compressed_archive_gives_the_same_problems() {
    if !crate::archives::has_programs(&["tar", "gzip"]) {
        return;
    }
    let shop = Shop::new(18);
    change_first_key(&shop);
    shop.patch("orders_customer", 2, 0, &[0; BLOCK as usize]);
    shop.patch("customers_home", 1, 0, &[0; BLOCK as usize]);
    shop.sh("tar -czf copy.tar.gz -C data .");
    let archive = shop.beside("copy.tar.gz");
    let unpacked = problems(&shop.json("verify", &["--deep"]));
    for name in ["orders_pkey", "orders_customer", "customers_home"] {
        assert!(unpacked.iter().any(|it| it[0] == name), "{name}: {unpacked:?}");
    }
    assert_eq!(problems(&as_json("verify", &archive, &["--deep"])), unpacked);
}

#[test]
fn inconsistent_pages_in_a_running_servers_copy_are_not_damage() {
    let shop = Shop::new(18);
    change_first_key(&shop);
    shop.patch("orders_customer", 2, 0, &[0; BLOCK as usize]);
    let shop = shop.with_label("START WAL LOCATION: 0/1000028 (file 0)\n");
    let run = shop.json("verify", &["shop.public.orders", "--deep"]);
    assert_eq!(run.status, 0, "{}", run.stderr);
    assert_eq!(statuses(&run), ["passed", "not_checked", "not_checked"]);
}

#[test]
fn a_single_file_has_its_structure_checked() {
    let shop = Shop::new(18);
    shop.patch("orders_pkey", 1, 0, &[0; BLOCK as usize]);
    let run = as_json("verify", &shop.file("orders_pkey"), &["--deep"]);
    assert_eq!((run.status, &problems(&run)[0][2]), (1, &json!(1)));
    assert_eq!(statuses(&run), ["passed", "failed", "not_checked"]);
}

#[test]
fn a_truncated_table_is_damage_for_every_command() {
    let shop = Shop::new(18);
    writable(&shop.file("orders")).set_len(10 * BLOCK).unwrap();
    for command in ["table", "report", "scan", "verify"] {
        let run = shop.json(command, &["shop.public.orders"]);
        assert_eq!(run.assert_says("the table is truncated: it has 10 blocks").status, 1);
    }
}

#[test]
fn a_directory_that_cannot_be_listed_is_damage() {
    let shop = Shop::new(18);
    let mut command = unprivileged(shop.copied.home(), "");
    let directory = shop.file("orders").parent().unwrap().to_owned();
    let chmod = |mode| fs::set_permissions(&directory, Permissions::from_mode(mode)).unwrap();
    chmod(0o111);
    let run = Run::of(command.arg("verify").arg(shop.root()));
    chmod(0o755);
    assert_eq!(run.assert_says("the directory cannot be listed").status, 1);
}
