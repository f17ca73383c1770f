-- Index keys of every type whose sort order pgscan knows, and every case in which a row and its
-- index entry have different bytes for the same value.
CREATE COLLATION other (provider = libc, locale = 'C.utf8');
CREATE FUNCTION reversed(int, int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT btint4cmp($2, $1)';
CREATE OPERATOR CLASS reversed_ops FOR TYPE int USING btree AS
    OPERATOR 1 >, OPERATOR 2 >=, OPERATOR 3 =, OPERATOR 4 <=, OPERATOR 5 <, FUNCTION 1 reversed(int, int);
CREATE TABLE keys (
    gone text, b bool, i2 smallint, i4 int, i8 bigint, o oid, f4 real, f8 float8, num numeric, cash money,
    d date, t time, ts timestamp, tz timestamptz, span interval, u uuid, mac macaddr, ch "char", nm name,
    raw bytea, txt text, vc varchar(20), bp char(9), arr int[], js jsonb, long text, outside text, v int
) WITH (fillfactor = 80);
ALTER TABLE keys ALTER outside SET STORAGE EXTERNAL;

CREATE FUNCTION add_keys(rows int) RETURNS void LANGUAGE sql AS $$
    INSERT INTO keys SELECT
        'gone', n % 3 = 0, nullif(r % 50, 0), nullif(r, 7), r * 1e10, r & 2147483647,
        CASE n % 40 WHEN 0 THEN 'NaN' WHEN 1 THEN '-0' WHEN 2 THEN '0' ELSE r / 7.0::real END,
        CASE n % 40 WHEN 0 THEN 'NaN' WHEN 1 THEN '-Infinity' ELSE r / 7.0::float8 END,
        CASE n % 20 WHEN 0 THEN 'NaN' WHEN 1 THEN 0 WHEN 2 THEN 1.0 WHEN 3 THEN 1.000
            WHEN 4 THEN r * 1e300 WHEN 5 THEN r * 1e-300 ELSE r / 7.0 * 10::numeric ^ (n % 13 - 6) END,
        r::money, date '2000-01-01' + r, time '12:00' + r * interval '1 s',
        timestamp '2000-01-01' + r * interval '1 h', timestamptz '2000-01-01' + r * interval '1 h',
        r * interval '1 h', md5(r::text)::uuid, left(md5(r::text), 12)::macaddr, (r % 128)::"char",
        'n' || r, decode(left(md5(r::text), 2 * (n % 9)), 'hex'), repeat('é', n % 3) || r, r, r || repeat(' ', n % 3),
        ARRAY[r % 9, n], jsonb_build_object('r', r),
        -- Some values are compressed only in the index, and some in the table too.
        r || repeat('long', CASE n % 50 WHEN 0 THEN 150 WHEN 1 THEN 900 ELSE 1 END),
        r || repeat('outside', CASE n % 50 WHEN 2 THEN 350 ELSE 1 END), 0
    FROM (SELECT n, (random() * 20000)::int - 10000 AS r FROM generate_series(1, rows) n) numbers
$$;
SELECT add_keys(300);

SELECT format('CREATE INDEX ON keys (%s) WITH (fillfactor = 20)', key) FROM unnest(ARRAY[
    'b', 'i2 DESC', 'i4 NULLS FIRST', 'i8', 'o', 'f4', 'f8 DESC NULLS LAST', 'num', 'cash', 'd', 't', 'ts', 'tz', 'u',
    'mac', 'ch', 'nm', 'raw', 'txt', 'vc varchar_pattern_ops', 'bp', 'arr', 'js', 'long', 'outside',
    'b, i2 DESC, txt', 'i2, span, i8', '(i4 % 10), vc'
]) key \gexec
CREATE INDEX keys_collated ON keys (i4 reversed_ops, txt COLLATE other);
CREATE INDEX keys_included ON keys (i2) INCLUDE (nm, long, js);
CREATE INDEX keys_partial ON keys (i4) WHERE b;
CREATE INDEX ON keys USING hash (i2);
CREATE INDEX ON keys USING hash (outside);
CREATE INDEX keys_hash_of_expression ON keys USING hash (nullif(i2, 3));
CREATE INDEX ON keys USING gist (point(i2, i4));
CREATE INDEX ON keys USING spgist (txt);

SELECT add_keys(500);
DROP FUNCTION add_keys;
ALTER TABLE keys DROP gone;
DELETE FROM keys WHERE i4 BETWEEN 0 AND 4000;
UPDATE keys SET v = 1 WHERE i4 % 3 = 0;
VACUUM keys;
BEGIN; UPDATE keys SET v = 2 WHERE i4 % 4 = 0; ROLLBACK;
UPDATE keys SET v = 3 WHERE i4 % 5 = 0;
DELETE FROM keys WHERE i4 % 11 = 0;

-- Rows that are older than a column, and HOT chains whose versions have different keys in an index
-- that was created later.
CREATE TABLE grown (k int PRIMARY KEY, v int) WITH (fillfactor = 30);
INSERT INTO grown SELECT n, n FROM generate_series(1, 500) n;
UPDATE grown SET v = -v WHERE k % 2 = 0;
ALTER TABLE grown ADD with_default int DEFAULT 5, ADD without int;
INSERT INTO grown SELECT n, n, n, nullif(n % 2, 0) FROM generate_series(501, 600) n;
CREATE INDEX ON grown (v, with_default, without);
CREATE INDEX ON grown USING hash (without);
INSERT INTO grown SELECT generate_series(590, 610) ON CONFLICT DO NOTHING;

CREATE UNLOGGED TABLE unlogged (k serial PRIMARY KEY, p point, r int4range);
CREATE INDEX ON unlogged USING hash (k);
CREATE INDEX ON unlogged USING gist (p);
CREATE INDEX ON unlogged USING spgist (r);
INSERT INTO unlogged (p) SELECT point(n, n) FROM generate_series(1, 500) n;

BEGIN;
UPDATE grown SET k = k WHERE k BETWEEN 510 AND 520;
INSERT INTO grown SELECT generate_series(701, 720);
DELETE FROM grown WHERE k IN (1, 2, 701);
PREPARE TRANSACTION 'open';
