//! `collations` without a server. The test cluster has the locale C, so these tests give a database
//! another one. The live tests compare the verdicts with amcheck.

use std::fs;

use testkit::runner::pgscan;

use super::Shop;
use crate::support::BLOCK;

/// Replaces `LC_COLLATE` of every database. In PostgreSQL 14 it has a fixed size.
fn with_locale(locale: &str) -> Shop {
    let shop = Shop::new(14);
    let path = shop.root().join(shop.answers.census.get("", "pg_database").text("path"));
    let mut page = fs::read(&path).unwrap();
    let both = [&b"C"[..], &[0; 63], b"C", &[0; 63]].concat();
    while let Some(at) = page.windows(both.len()).position(|it| it == both) {
        page[at..at + locale.len()].copy_from_slice(locale.as_bytes());
    }
    let checksum = pagefile::checksum(&page[..BLOCK as usize], 0);
    page[8..10].copy_from_slice(&checksum.to_le_bytes());
    fs::write(path, page).unwrap();
    shop
}

#[test]
fn nothing_depends_on_a_library_under_the_locale_c() {
    let shop = Shop::new(18);
    let run = pgscan("collations", shop.root(), &[]);
    let result = run.assert_succeeded().stdout.lines().last();
    assert_eq!(result, Some("Result: no index or partition depends on a collation library."));
    assert_eq!(pgscan("collations", shop.root(), &["--quiet"]).assert_succeeded().stdout, "");
}

#[test]
fn a_locale_that_is_missing_or_is_a_path_is_named() {
    for locale in ["xx_XX.UTF-8", "/usr/lib/locale/C.utf8"] {
        let (shop, words) =
            (with_locale(locale), format!("the locale \"{locale}\" is not installed"));
        let run = shop.json("collations", &[]);
        let row = run.named("customers_email_key");
        assert!(run.status == 3 && row["verdict"] == "not_checked", "{row}");
        assert!(row["reason"].as_str().unwrap().contains(&words), "{row}");
        let run = pgscan("verify", shop.root(), &["--deep"]);
        assert!(run.assert_succeeded().stdout.contains(&words), "{}", run.stdout);
        let search = ["shop.public.customers", "--index=customers_email_key", "--from=a"];
        pgscan("scan", shop.root(), &search).assert_could_not_run(&words);
    }
}

#[cfg(target_env = "gnu")]
#[test]
fn an_index_that_has_lost_a_page_is_not_unchanged() {
    let (shop, name) = (with_locale("C.UTF-8"), "customers_email_key");
    let run = shop.json("collations", &[name]);
    if run.stdout.contains("is not installed") {
        return testkit::skip("collations under C.UTF-8", "that locale is not installed");
    }
    assert_eq!(run.assert_succeeded().named(name)["verdict"], "unchanged");
    shop.patch(name, 1, 0, &[0; BLOCK as usize]);
    let run = shop.json("collations", &[name]);
    assert_eq!((run.status, &run.named(name)["verdict"]), (1, &"not_checked".into()));
}

#[test]
fn a_single_file_and_a_library_that_is_not_icu_are_refused() {
    let shop = Shop::new(18);
    pgscan("collations", &shop.file("orders_pkey"), &[])
        .assert_could_not_run("name the data directory");
    let not_icu = shop.copied.home().join("libicui18n.so.70");
    fs::write(&not_icu, "text").unwrap();
    for path in [not_icu, shop.root().join("PG_VERSION"), shop.root().into(), "missing".into()] {
        let option = format!("--icu-library={}", path.display());
        pgscan("collations", shop.root(), &[&option]).assert_could_not_run("--icu-library");
    }
}
