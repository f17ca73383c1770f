//! `--prior` where it is missing or wrong. The live tests read real chains of backups.

use std::fs;

use testkit::runner::pgscan;

use crate::cluster::Shop;

#[test]
fn every_command_refuses_a_prior_backup_with_a_single_file() {
    let shop = Shop::new(18);
    let (file, root) = (shop.file("orders_pkey"), shop.root().to_str().unwrap());
    for line in [
        "list",
        "index",
        "table",
        "report",
        "verify",
        "prewarm",
        "scan",
        "page --block=0",
        "lookup orders_pkey --pool-size=1MB",
    ] {
        let words: Vec<_> = line.split(' ').chain(["--prior", root, "--prior", root]).collect();
        pgscan(words[0], &file, &words[1..])
            .assert_could_not_run("a single file cannot be combined with prior backups")
            .assert_says("leave out --prior");
    }
}

#[test]
fn a_missing_or_wrong_prior_backup_gets_a_hint() {
    let (shop, other) = (Shop::new(18), Shop::new(17));
    let label = "START WAL LOCATION: 0/4000028 (file x)\nINCREMENTAL FROM LSN: 0/2000028\n";
    fs::write(shop.root().join("backup_label"), label).unwrap();
    pgscan("index", shop.root(), &[])
        .assert_could_not_run("this is an incremental backup")
        .assert_says("give --prior PATH");
    pgscan("index", shop.root(), &["--prior", other.root().to_str().unwrap()])
        .assert_could_not_run("do not make a chain")
        .assert_says("give --prior PATH");
}
