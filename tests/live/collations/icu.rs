//! Runs a server with the ICU of another server's package. ICU 60 does not know the characters of
//! Unicode 11 and later, so it sorts them last, and does not know their case.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{Installation, process};

use super::{Machine, named_row, names_with, unordered, verdicts};

/// U+1F970 is an emoji of Unicode 11. U+1C90 is the capital of U+10D0 since then.
const TABLES: &str = r#"
    CREATE DATABASE icu TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'tr' LOCALE 'C';
    CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN9 LOCALE_PROVIDER icu ICU_LOCALE 'sv' LOCALE 'C';
    \connect latin
    SET client_encoding = UTF8;
    CREATE EXTENSION amcheck; CREATE EXTENSION citext;
    CREATE TABLE words AS SELECT a || b AS word FROM regexp_split_to_table('aAzåÄö€Œšy', '') a, regexp_split_to_table('eÉŽ', '') b;
    CREATE INDEX valid_plain ON words (word);
    CREATE INDEX valid_citext ON words ((word::citext));
    \connect icu
    CREATE EXTENSION amcheck; CREATE EXTENSION citext;
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE COLLATION tailored (provider = icu, locale = 'de-u-co-phonebk', rules = '&z < b');
    CREATE COLLATION weak (provider = icu, locale = 'und', rules = '[strength 1]', deterministic = false);
    CREATE COLLATION numbers (provider = icu, locale = 'und-u-kn');
    CREATE COLLATION unindexed (provider = icu, locale = 'fr'); CREATE TABLE other (k text COLLATE unindexed);
    CREATE TABLE words AS
    SELECT n, (ARRAY['a', 'A', 'ä', 'af', 'b', 'I', 'ı', 'İ', 'i', 'z'])[1 + floor(random() * 10)] || n % 400 AS word,
           CASE WHEN n = :odd THEN U&'\+01F970' ELSE 'k' END || n AS emoji,
           CASE n WHEN 1 THEN U&'\10D0' WHEN 2 THEN U&'\1C90' ELSE 'k' || n END AS georgian
    FROM generate_series(1, 3000) n;
    CREATE INDEX valid_default ON words (word);
    CREATE INDEX valid_citext ON words ((word::citext));
    CREATE INDEX valid_caseless ON words (word COLLATE caseless);
    CREATE INDEX valid_tailored ON words (word COLLATE tailored);
    CREATE INDEX valid_weak ON words (word COLLATE weak);
    CREATE INDEX valid_numbers ON words (word COLLATE numbers DESC);
    CREATE UNIQUE INDEX valid_unique ON words ((word || '-' || n) COLLATE caseless);
    CREATE INDEX broken_default ON words (emoji);
    CREATE UNIQUE INDEX broken_caseless ON words (emoji COLLATE caseless);
    CREATE INDEX open_hash ON words USING hash (word COLLATE caseless);
    CREATE INDEX open_equality ON words (n) WHERE word = 'a1' COLLATE caseless;
    UPDATE words SET emoji = emoji || '!' WHERE n % 7 = 0 AND n <> :odd;"#;

/// The functions through which a server compares, hashes and lowers text.
const FUNCTIONS: &str = "ucol_open ucol_openRules ucol_close ucol_getRules ucol_getVersion ucol_strcoll \
    ucol_strcollUTF8 ucol_getSortKey ucol_nextSortKeyPart ucol_setAttribute u_strToLower";

fn library(installation: &Installation) -> (PathBuf, String) {
    let files = fs::read_dir(installation.library_dir()).unwrap().map(|it| it.unwrap().path());
    let with_major = |file: PathBuf| {
        let major =
            file.file_name()?.to_str()?.strip_prefix("libicui18n.so.")?.parse::<u32>().ok()?;
        Some((file, major.to_string()))
    };
    files.filter_map(with_major).next().expect("the server has no ICU of its own")
}

/// Builds a library that, if it is preloaded, passes the calls of the server's ICU on to `other`. The
/// names of the functions end in the version, so the two libraries cannot just be exchanged.
fn build_adapter(own: &Installation, other: &Installation, directory: &Path) -> PathBuf {
    let ((_, from), (file, to)) = (library(own), library(other));
    let forward = |name| {
        format!(
            "long {name}_{to}(long, long, long, long, long, long);
             long {name}_{from}(long a, long b, long c, long d, long e, long f) {{ return {name}_{to}(a, b, c, d, e, f); }}\n"
        )
    };
    let (source, adapter) = (directory.join("adapter.c"), directory.join("adapter.so"));
    fs::write(&source, String::from_iter(FUNCTIONS.split_whitespace().map(forward))).unwrap();
    let parts = ["i18n", "uc", "data"].map(|it| file.with_file_name(format!("libicu{it}.so.{to}")));
    // A package can bring a newer C++ library, which must then be loaded first.
    let cpp = Some(file.with_file_name("libstdc++.so.6")).filter(|it| it.exists());
    let search = format!("-Wl,--no-as-needed,-rpath,{}", other.library_dir().display());
    process::run(
        Command::new("cc")
            .args(["-shared", "-fPIC", &search, "-o"])
            .args([&adapter, &source])
            .args(parts)
            .args(cpp),
    );
    adapter
}

crate::test_each_major!(agrees_with_amcheck: pg18 18, pg19 19);

/// PostgreSQL 18 has ICU 78, and 19 has ICU 60.
fn agrees_with_amcheck(major: u32) {
    let (mut machine, mut rng) = (Machine::new(major), crate::rng(major));
    let (own, other) =
        (machine.cluster.installation().clone(), Installation::find(18 + 19 - major).unwrap());
    let [with_own, with_other] =
        [&own, &other].map(|it| format!("--icu-library={}", library(it).0.display()));
    machine.cluster.sql(&format!(
        "SELECT setseed({}); \\set odd {}\n{TABLES}",
        rng.f64(),
        rng.u32(3..=3000)
    ));
    // Only the older ICU finds these keys distinct.
    let georgian =
        "CREATE UNIQUE INDEX broken_georgian ON words (georgian COLLATE caseless) WHERE n < 3";
    machine.cluster.sql_in("icu", if major == 19 { georgian } else { "" });
    let version = machine.cluster.sql(
        "SELECT pg_collation_actual_version(oid) FROM pg_collation WHERE collname = 'tr-x-icu'",
    );
    machine.compare_scans(
        "latin",
        &[("valid_plain", "word", "åe"), ("valid_citext", "word::citext", "ŒÉ")],
        &[&with_own],
    );
    machine.cluster.start();
    let cases = [
        ("valid_default", "word", "ı2"),
        ("valid_citext", "word::citext", "I2"),
        ("valid_caseless", "word COLLATE caseless", "A20"),
        ("valid_tailored", "word COLLATE tailored", "b"),
        ("valid_weak", "word COLLATE weak", "ä1"),
        ("valid_numbers", "word COLLATE numbers", "b30"),
    ];
    machine.compare_scans("icu", &cases, &[&with_other]);

    let before = machine.pgscan("collations", &[&with_own]);
    assert_eq!(names_with(&verdicts(&before, "icu"), "rebuild"), [""; 0]);
    assert_eq!(
        names_with(&verdicts(&before, "icu"), "not_checked"),
        ["open_equality", "open_hash"]
    );
    let collation = &named_row(&before, "valid_default")["collations"][0];
    assert_eq!([&collation["recorded_version"], &collation["current_version"]], [&*version; 2]);
    assert_eq!(unordered(machine.pgscan("verify", &["--deep", &with_own]).assert_succeeded()), []);

    // Under another library, the order proves no damage, and a search would miss keys.
    let checked = machine.pgscan("verify", &["--deep", &with_other]);
    assert!(checked.status == 4 && checked.damaged().is_empty(), "{}", checked.stderr);
    checked.assert_says(&format!("the cluster records version {version}"));
    machine.pgscan("verify", &["--deep", &with_other, "--exclude=broken_*"]).assert_succeeded();
    let search = ["icu.public.words", "--index=broken_default", "--from=k", &with_other];
    machine.pgscan("scan", &search).assert_could_not_run("a search would miss some");

    let script = machine.locales.path().join("rebuild.sql");
    let only_valid = script.with_file_name("valid.sql");
    machine
        .pgscan("collations", &[&with_other, "-dlatin", "--sql", only_valid.to_str().unwrap()])
        .assert_succeeded();
    let after = machine.pgscan("collations", &[&with_other, "--sql", script.to_str().unwrap()]);
    machine.cluster.start();
    let too_early = machine.run_script(&only_valid, &[]);
    assert!(
        too_early.status == 3 && too_early.stdout.contains("does not have version"),
        "{too_early:?}"
    );
    machine.cluster.stop();
    let adapter = build_adapter(&own, &other, machine.locales.path());
    machine.cluster.set_variable("LD_PRELOAD", &adapter);
    machine.cluster.start();
    assert_eq!(
        names_with(&machine.compare("latin", &after), "unchanged"),
        ["valid_citext", "valid_plain"]
    );
    let found = machine.compare("icu", &after);
    for (name, verdict) in &found {
        let expected = [("valid", "unchanged"), ("broken", "rebuild"), ("open", "not_checked")];
        assert!(
            expected.iter().any(|it| name.starts_with(it.0) && verdict == it.1),
            "{name}: {verdict}"
        );
    }
    if major == 19 {
        assert_eq!(
            named_row(&after, "broken_georgian")["duplicates"].to_string(),
            r#"[["(0,1)","(0,2)"]]"#
        );
        machine.cluster.sql_in("icu", "DELETE FROM words WHERE n = 2");
    }

    let outdated = "SELECT count(*) FROM pg_database WHERE datcollversion <> pg_database_collation_actual_version(oid)
        UNION ALL SELECT count(*) FROM pg_collation WHERE oid > 16383 AND collversion <> pg_collation_actual_version(oid)";
    assert_eq!(machine.cluster.sql_in("icu", outdated), "2\n5");
    let repair = machine.run_script(&script, &["--set=duplicates_removed=on"]);
    assert_eq!(
        (repair.status, &*machine.cluster.sql_in("icu", outdated)),
        (0, "0\n0"),
        "{repair:?}"
    );
    machine.cluster.stop();
    assert_eq!(
        unordered(machine.pgscan("verify", &["--deep", &with_other]).assert_succeeded()),
        []
    );
}
