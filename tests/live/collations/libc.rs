//! Compiles Czech rules under the name `en_US`. They sort "ch" after "h", and digits after letters.

use testkit::runner;

use super::{Machine, named_row, names_with, unordered, verdicts};

/// `word` and what is made from it change their order. `plain` and `code` keep theirs.
const TABLES: &str = r#"
    CREATE EXTENSION citext; CREATE EXTENSION pg_trgm; CREATE EXTENSION hstore;
    CREATE COLLATION named (locale = 'xx_XX.UTF-8');
    CREATE FUNCTION is_early(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1::text COLLATE public.named < ''a''';
    CREATE TYPE pair AS (a text, b int);
    CREATE TABLE words AS
    SELECT n, initcap((ARRAY['ca', 'cha', 'da', 'ha', 'ia', 'éa'])[1 + floor(random() * 6)]) || translate(n::text, '0123456789', 'abdefgklmn') AS word,
           translate(lpad(n::text, 6, '0'), '0123456789', 'abdefgklmn') AS plain, lpad((n % 900)::text, 4, '0') AS code
    FROM generate_series(1, 3000) n;
    ALTER TABLE words ADD one text, ADD pairs hstore;
    UPDATE words SET one = CASE WHEN n = :odd THEN 'ch' WHEN n % 2 = 0 THEN 'a' ELSE 'd' END || plain;
    VACUUM FULL words;
    CREATE UNIQUE INDEX broken_unique ON words (word);
    CREATE INDEX broken_one_key ON words (one) WITH (fillfactor = 10);
    CREATE INDEX broken_second ON words ((n % 3), word DESC);
    CREATE INDEX broken_named ON words (word COLLATE named);
    CREATE INDEX broken_padded ON words ((word::char(12)));
    CREATE INDEX broken_array ON words ((ARRAY[code, word]));
    CREATE INDEX broken_citext ON words ((word::citext));
    CREATE INDEX broken_lower ON words (lower(word));
    CREATE INDEX broken_partial ON words (word) WHERE word > 'B';
    CREATE TABLE guests AS SELECT word FROM words;
    ALTER TABLE guests ADD CONSTRAINT broken_exclusion EXCLUDE (word WITH =);
    CREATE UNIQUE INDEX valid_plain ON words (plain);
    CREATE INDEX valid_digits ON words (code);
    CREATE INDEX valid_decided_earlier ON words (n, word);
    CREATE INDEX valid_concatenated ON words ((left(plain, 3) || 'a')) WHERE code <> '0001' AND plain LIKE 'a%';
    CREATE INDEX open_lower ON words (lower(plain));
    CREATE INDEX open_predicate ON words (n) WHERE word > 'd';
    CREATE INDEX open_row_predicate ON words (n) WHERE (word, n) > ('d', 0);
    CREATE INDEX open_jsonb ON words ((('"' || word || '"')::jsonb));
    CREATE INDEX open_record ON words ((ROW(word, n)::pair));
    CREATE INDEX open_gin ON words USING gin ((ARRAY[word]));
    CREATE INDEX open_trigrams ON words USING gin (word COLLATE "C" gin_trgm_ops);
    CREATE INDEX open_text_search ON words USING gin (to_tsvector('simple', word COLLATE "C"));
    CREATE INDEX open_hstore ON words USING gin (pairs);
    CREATE INDEX open_record_predicate ON words (n) WHERE ROW(word, n)::pair < '(d,0)'::pair;
    CREATE INDEX open_function ON words (is_early(n));
    CREATE INDEX open_brin ON words USING brin (word);
    CREATE INDEX free_number ON words (n) INCLUDE (word) WHERE code = '0001';
    CREATE INDEX free_pattern ON words (word text_pattern_ops);
    CREATE INDEX free_c ON words (lower(word COLLATE "C"));
    CREATE INDEX free_hash ON words USING hash (word);
    CREATE INDEX free_spgist ON words USING spgist (word);
    CREATE TABLE ranged (k text COLLATE "C") PARTITION BY RANGE (k COLLATE "default");
    CREATE TABLE open_low PARTITION OF ranged FOR VALUES FROM (MINVALUE) TO ('d');
    CREATE TABLE open_high PARTITION OF ranged FOR VALUES FROM ('d') TO (MAXVALUE);
    INSERT INTO ranged VALUES ('a'), ('cha'), ('e');
    CREATE TABLE listed (k text) PARTITION BY LIST (k);
    CREATE TABLE free_part PARTITION OF listed FOR VALUES IN ('cha');"#;

/// A database with one byte for each character.
const LATIN: &str = "
    CREATE DATABASE latin TEMPLATE template0 ENCODING LATIN2 LC_COLLATE 'cs_CZ.ISO-8859-2' LC_CTYPE 'cs_CZ.ISO-8859-2';
    \\connect latin
    SET client_encoding = UTF8;
    CREATE EXTENSION citext; CREATE EXTENSION amcheck;
    CREATE TABLE words AS SELECT a || b AS word FROM regexp_split_to_table('acCčČhHřŽ', '') a, regexp_split_to_table('hčČ', '') b;
    CREATE INDEX valid_plain ON words (word);
    CREATE INDEX valid_citext ON words ((word::citext));";

crate::test_each_major!(agrees_with_amcheck);

fn agrees_with_amcheck(major: u32) {
    let (mut machine, mut rng) = (Machine::new(major), crate::rng(major));
    let seed = format!("SELECT setseed({}); \\set odd {}\n", rng.f64(), rng.u32(1..=3000));
    machine.locales.install("cs_CZ", "cs_CZ.ISO-8859-2");
    machine.locales.install("en_US", "xx_XX.UTF-8");
    machine.cluster.sql_in("app", &[&seed, TABLES, LATIN].concat());
    let named = |prefixes: &[&str]| -> Vec<_> {
        let words =
            TABLES.split([' ', '\n']).filter(|word| prefixes.iter().any(|it| word.starts_with(it)));
        std::collections::BTreeSet::from_iter(words).into_iter().collect()
    };
    machine.compare_scans(
        "latin",
        &[("valid_plain", "word", "ch"), ("valid_citext", "word::citext", "ČČ")],
        &[],
    );
    machine.cluster.start();
    let cases = [("broken_unique", "word", "chab"), ("broken_citext", "word::citext", "ÉAK")];
    machine.compare_scans("app", &cases, &[]);

    let before = machine.pgscan("collations", &[]);
    let untestable = named(&["open_", "broken_lower", "broken_partial"]);
    assert_eq!(
        (before.status, names_with(&verdicts(&before, "app"), "not_checked")),
        (3, untestable)
    );
    assert_eq!(names_with(&verdicts(&before, "latin"), "unchanged").len(), 2);
    assert!(verdicts(&before, "app").keys().eq(named(&["broken_", "valid_", "open_"])));
    machine.pgscan("collations", &["app.public.valid_*", "broken_unique"]).assert_succeeded();
    let omitted = unordered(machine.pgscan("verify", &["--deep"]).assert_succeeded());
    assert_eq!(Vec::from_iter(omitted.iter().map(|it| &*it.0)), ["open_jsonb", "open_record"]);
    without_the_locale(&machine);

    ["en_US.UTF-8", "xx_XX.UTF-8"].iter().for_each(|name| machine.locales.install("cs_CZ", name));
    let after = machine.pgscan("collations", &[]);
    // Only since PostgreSQL 15 does a database record that it has had this C library.
    let checked = machine.pgscan("verify", &["--deep", "app.public.broken_unique"]);
    let records_version =
        named_row(&before, "broken_unique")["collations"][0]["recorded_version"].is_string();
    assert!(records_version || major < 15);
    assert_eq!(checked.status, if records_version { 1 } else { 4 }, "{}", checked.stderr);
    machine.cluster.start();
    let found = machine.compare("app", &after);
    assert_eq!(names_with(&found, "rebuild"), named(&["broken_"]));
    assert_eq!(names_with(&found, "unchanged"), named(&["valid_"]));
    assert_eq!(names_with(&found, "not_checked"), named(&["open_"]));
    finds_duplicates_and_repairs(&mut machine);
}

fn without_the_locale(machine: &Machine) {
    let run = |command, args| runner::as_json(command, machine.cluster.data_dir(), args);
    let omitted = unordered(run("verify", &["--deep", "app.public.words"]).assert_succeeded());
    let reason = &omitted.iter().find(|it| it.0 == "broken_named").unwrap().1;
    assert!(reason.contains("the locale \"xx_XX.UTF-8\" is not installed"), "{reason}");
    let row = named_row(&run("collations", &[]), "broken_named");
    assert_eq!([&row["verdict"], &row["reason"]], ["not_checked", reason]);
}

/// The broken index no longer finds some of its keys, so it accepts them again.
fn finds_duplicates_and_repairs(machine: &mut Machine) {
    let count = machine.cluster.sql_in(
        "app",
        "DROP INDEX broken_one_key, broken_second, broken_padded, broken_array, broken_partial, open_jsonb, open_record;
         INSERT INTO words (word) SELECT word FROM words WHERE n % 5 = 0 ON CONFLICT DO NOTHING;
         DELETE FROM words WHERE n % 15 = 0;
         SELECT count(*) - count(DISTINCT word COLLATE \"C\") FROM words",
    );
    machine.cluster.stop();
    let script = machine.locales.path().join("rebuild.sql");
    let found = named_row(
        &machine.pgscan("collations", &["--sql", script.to_str().unwrap()]),
        "broken_unique",
    );
    assert_eq!(found["duplicate_rows"].to_string(), count);
    // Equal bytes are damage under any library, and even without one.
    let data_dir = machine.cluster.data_dir();
    let args = ["--deep", "app.public.broken_unique"];
    for checked in [machine.pgscan("verify", &args), runner::as_json("verify", data_dir, &args)] {
        assert!(
            checked.status == 1 && checked.stdout.contains("duplicate_key"),
            "{}",
            checked.stderr
        );
    }

    machine.cluster.start();
    let [a, b] = [0, 1].map(|at| found["duplicates"][0][at].as_str().unwrap());
    let distinct =
        format!("SELECT count(DISTINCT word), count(*) FROM words WHERE ctid IN ('{a}', '{b}')");
    assert_eq!(machine.cluster.sql_in("app", &distinct), "1|2");
    let first = machine.run_script(&script, &[]);
    assert!(
        first.status == 3 && first.stdout.contains("do not belong in public.open_low: 1"),
        "{first:?}"
    );
    assert!(
        first.stdout.contains("Skipped public.broken_unique")
            && first.stdout.contains("Skipped public.broken_exclusion")
            && first.stdout.contains("are not refreshed")
    );
    machine
        .cluster
        .sql_in("app", "DELETE FROM words WHERE n IS NULL; DELETE FROM open_low WHERE k = 'cha'");
    let second = machine.run_script(&script, &["--set=duplicates_removed=on", "--set=blocking=on"]);
    assert_eq!(second.status, 0, "{second:?}");
    assert!(machine.sound_indexes("app").values().all(|&is_sound| is_sound));
    machine.cluster.stop();
    assert_eq!(
        names_with(&verdicts(&machine.pgscan("collations", &[]), "app"), "rebuild"),
        [""; 0]
    );
}
