//! The part of the workload that makes a server write every kind of record for GIN, GiST, SP-GiST
//! and BRIN indexes. Wide keys give deep trees and full pages with few rows.

/// Creates the relations that exist before the backup begins.
pub(super) const PREPARE: &str = "
    -- A text that cannot be compressed.
    CREATE FUNCTION noise(seed int, size int) RETURNS text LANGUAGE sql IMMUTABLE AS
        'SELECT left(string_agg(md5(seed || ''.'' || n), ''''), size)
         FROM generate_series(0, size / 32) n';

    -- One key has a posting tree with full leaves. The table has holes for new rows in between, and
    -- the rows of a whole leaf are waiting for VACUUM.
    CREATE TABLE postings (n int, keys int[]);
    INSERT INTO postings SELECT n, '{1}' FROM generate_series(1, 32000) n;
    DELETE FROM postings WHERE n % 8 = 0 AND n < 2000; VACUUM postings;
    CREATE INDEX ON postings USING gin (keys) WITH (fastupdate = off);
    DELETE FROM postings WHERE n BETWEEN 7000 AND 25000 OR n % 1000 = 1;";

const GIN: &str = "
    INSERT INTO postings SELECT 0, '{1}' FROM generate_series(1, 150); VACUUM postings;

    CREATE TABLE entries (n int, keys text[]);
    CREATE INDEX ON entries USING gin (keys) WITH (fastupdate = off);
    INSERT INTO entries SELECT n, ARRAY[noise(n, 1500), 'common'] FROM generate_series(1, 60) n;
    -- Such a long key leaves no room for a posting list, so it soon needs a posting tree.
    INSERT INTO entries SELECT n, ARRAY[noise(0, 2670)] FROM generate_series(1, 40) n;
    DELETE FROM entries WHERE n % 4 = 0; VACUUM entries;

    CREATE TABLE pending (keys int[]); CREATE INDEX pending_gin ON pending USING gin (keys);
    INSERT INTO pending SELECT ARRAY(SELECT generate_series(1, n)) FROM unnest('{5,5,300,300,900,5}'::int[]) n;
    SELECT gin_clean_pending_list('pending_gin');
    INSERT INTO pending VALUES ('{1}'), ('{2}');";

const GIST: &str = "
    CREATE TABLE boxes (n int, p point);
    CREATE INDEX ON boxes USING gist (p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p, p);
    INSERT INTO boxes SELECT n, point(n, n % 10) FROM generate_series(1, 150) n ORDER BY random();
    DELETE FROM boxes WHERE n BETWEEN 20 AND 80; VACUUM boxes;
    -- The scan marks entries as dead, and an insertion into their full page removes them.
    DELETE FROM boxes WHERE n % 2 = 0; SELECT sum(n) FROM boxes WHERE p <@ box '(0,0),(999,999)';
    INSERT INTO boxes SELECT n, point(n, n % 10) FROM generate_series(60, 150) n ORDER BY random();";

const SPGIST: &str = "
    CREATE TABLE words (n int, word text); CREATE INDEX ON words USING spgist (word);
    INSERT INTO words VALUES (0, 'a'), (0, NULL), (1, NULL); DELETE FROM words WHERE n = 0; VACUUM words;
    -- Words of one family share a long prefix, which a word that leaves it earlier must split.
    CREATE FUNCTION word(family int, shared int, n int) RETURNS text LANGUAGE sql AS
        'SELECT ''root'' || chr(64 + family) || noise(family, shared) || chr(48 + n % 70) || noise(n, 900)';
    INSERT INTO words SELECT n, word(n % 10, 1560, n / 10) FROM generate_series(1, 250) n;
    INSERT INTO words SELECT n, word(n % 10, 1560 - n, n) FROM generate_series(1, 60) n;
    DELETE FROM words WHERE n % 3 = 0 OR word LIKE 'rootB%'; VACUUM words; SELECT txid_current(); VACUUM words;
    INSERT INTO words SELECT n, word(n % 10, 1560, n / 10) FROM generate_series(1, 90) n ORDER BY random();
    INSERT INTO words VALUES (0, 'rose');

    -- Two of these prefixes fill an inner page, so more nodes make a tuple move.
    CREATE TABLE long_words (word text);
    CREATE INDEX ON long_words USING spgist (word) WITH (fillfactor = 100);
    INSERT INTO long_words SELECT word(n % 4, 3900, n / 4) FROM generate_series(1, 80) n;";

const BRIN: &str = "
    CREATE TABLE ranges (n int, word text) WITH (fillfactor = 10);
    INSERT INTO ranges SELECT n, noise(n, 500) FROM generate_series(1, 30) n;
    CREATE INDEX ranges_brin ON ranges USING brin (word) WITH (pages_per_range = 1);
    -- Longer values make the summaries grow, until they must move to other pages.
    UPDATE ranges SET word = 'x' || noise(n, 1200) WHERE n % 2 = 0;
    SELECT brin_desummarize_range('ranges_brin', n) FROM generate_series(22, 29) n;
    SELECT brin_summarize_new_values('ranges_brin');";

/// Returns the script that runs during the backup.
pub(super) fn changes() -> String {
    [GIN, GIST, SPGIST, BRIN].concat()
}
