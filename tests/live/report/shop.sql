-- One case for each kind of advice. The tests refer to the cases by the names of their relations.
CREATE ROLE keeper LOGIN;
CREATE DATABASE shop OWNER keeper;
\connect shop
CREATE EXTENSION pgstattuple;
SET ROLE keeper;

-- Creates a table with 30,000 keys in ascending order, and the index name_k on them.
CREATE PROCEDURE make(name text, key text = 'n', index text = '') LANGUAGE plpgsql AS $$ BEGIN
    EXECUTE format('CREATE TABLE %I AS SELECT %s AS k, n FROM generate_series(1, 30000) n', name, key);
    EXECUTE format('CREATE INDEX %I ON %I (k) %s', name || '_k', name, index);
END $$;

CALL make('fresh');

CALL make('queue');
DELETE FROM queue WHERE k < 25000;

CALL make('sparse');
DELETE FROM sparse WHERE k % 5 > 0;

CALL make('enlarged');
ALTER INDEX enlarged_k SET (fillfactor = 50);

CREATE TABLE scattered (k uuid);
CREATE INDEX scattered_k ON scattered (k);
INSERT INTO scattered SELECT md5(n::text)::uuid FROM generate_series(1, 50000) n;

SELECT current_setting('server_version_num')::int >= 130000 AS deduplicates \gset
\if :deduplicates
    -- The test clears allequalimage in the "upgraded" indexes, as after pg_upgrade from 12.
    CALL make('unmerged', 'n % 10', 'WITH (deduplicate_items = off)');
    CALL make('upgraded', 'n % 10', 'WITH (deduplicate_items = off)');
    CREATE TYPE mood AS ENUM ('good', 'bad');
    CREATE DOMAIN code AS int;
    CREATE COLLATION bytes FROM "C";
    CREATE TABLE upgraded_types AS
    SELECT 'good'::mood AS a, (n % 3)::code AS b, 'n'::name AS c, 1::money AS d, '10/8'::cidr AS e,
        't'::text COLLATE bytes AS f
    FROM generate_series(1, 5000) n;
    CREATE INDEX upgraded_types_k ON upgraded_types (a, b, c, d, e, f) WITH (deduplicate_items = off);
    ALTER INDEX unmerged_k RESET (deduplicate_items);
    ALTER INDEX upgraded_k RESET (deduplicate_items);
    ALTER INDEX upgraded_types_k RESET (deduplicate_items);
    -- The test sets allequalimage in this index, as servers did for intervals until November 2023.
    CALL make('spans', 'n % 3 * interval ''1 day''');
\endif

CREATE TABLE events (k int) PARTITION BY RANGE (k);
CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (20000);
CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (20000) TO (40000);
CREATE TABLE events_3 PARTITION OF events DEFAULT;
INSERT INTO events SELECT generate_series(0, 59999);
CREATE INDEX events_k ON events (k);
DELETE FROM events WHERE k < 40000 AND k % 10 > 0;

CREATE TABLE documents (body text);
ALTER TABLE documents ALTER body SET STORAGE EXTERNAL;
INSERT INTO documents SELECT repeat('x', 2100 + n % 10) FROM generate_series(1, 5000) n;
DELETE FROM documents WHERE length(body) > 2100;

CREATE TABLE bookings (k int, CONSTRAINT bookings_k EXCLUDE (k WITH =));
INSERT INTO bookings SELECT generate_series(1, 15000);
DELETE FROM bookings WHERE k > 1000;

CREATE TABLE places AS SELECT point(n, n) AS place, ARRAY[n] AS tags FROM generate_series(1, 999) n;
CREATE INDEX places_gist ON places USING gist (place);
CREATE INDEX places_gin ON places USING gin (tags);

-- An index named a_by_b is made redundant by the index b. The "kept" ones are not redundant.
CREATE TABLE twins (a int CONSTRAINT kept_key PRIMARY KEY, b int NOT NULL, c text, d int[]);
CREATE INDEX plain_by_kept_key ON twins (a);
CREATE UNIQUE INDEX unique_by_kept_key ON twins (a);
ALTER TABLE twins ADD CONSTRAINT kept_constraint UNIQUE (a);
CREATE UNIQUE INDEX kept_identity ON twins (a);
ALTER TABLE twins REPLICA IDENTITY USING INDEX kept_identity;
CREATE INDEX short_by_kept_long ON twins (b);
CREATE INDEX middle_by_kept_long ON twins (b, c) INCLUDE (a);
CREATE INDEX kept_long ON twins (b, c, a);
CREATE UNIQUE INDEX kept_stricter ON twins (b, c) WHERE a > 0;
CREATE INDEX kept_looser ON twins (b, c, a) WHERE a > 0;
CREATE INDEX kept_descending ON twins (c DESC);
CREATE INDEX kept_ascending ON twins (c);
CREATE INDEX kept_collated ON twins (c COLLATE "POSIX");
CREATE INDEX kept_class ON twins (c text_pattern_ops);
CREATE INDEX kept_hash ON twins USING hash (c);
CREATE INDEX kept_lower ON twins (lower(c)) WHERE b IN (1, 2);
CREATE INDEX kept_upper ON twins (upper(c)) WHERE b IN (1, 2);
CREATE INDEX kept_predicate ON twins (lower(c)) WHERE b IN (1, 3);
CREATE INDEX expression_by_kept_lower ON twins (lower( c )) WHERE b IN (1,2);
CREATE INDEX kept_gin ON twins USING gin (d);
CREATE INDEX gin_by_kept_gin ON twins USING gin (d);
CREATE TABLE referenced (a int, b int);
CREATE UNIQUE INDEX kept_referenced ON referenced (a);
ALTER TABLE referenced ADD FOREIGN KEY (b) REFERENCES referenced (a);
ALTER TABLE referenced ADD CONSTRAINT kept_later PRIMARY KEY (a);
CREATE TABLE parted (a int, b int) PARTITION BY LIST (a);
CREATE TABLE parted_1 PARTITION OF parted DEFAULT;
CREATE INDEX kept_parted ON parted (a, b);
CREATE INDEX parted_by_kept_parted ON parted (a);

-- This concurrent build fails on the duplicate keys, and leaves an invalid index.
CALL make('failed', 'n % 100');
\set ON_ERROR_STOP off
CREATE UNIQUE INDEX CONCURRENTLY U&"failed\000ADROP TABLE fresh; --" ON failed (k);
\set ON_ERROR_STOP on

CALL make('select');
DELETE FROM "select" WHERE k > 1000;
CREATE SCHEMA "<script>alert(1)</script>";
ALTER TABLE "select" SET SCHEMA "<script>alert(1)</script>";
ALTER INDEX "<script>alert(1)</script>".select_k
    RENAME TO U&"=1+1 '""; \005C! :x\000A\001B[31m\202Eé<img src=x>";

-- Bloat one catalog of this database and one shared catalog.
RESET ROLE;
SELECT count(lo_create(n)) FROM generate_series(100000, 115000) n;
DELETE FROM pg_largeobject_metadata;
INSERT INTO pg_shdescription SELECT n, 1260, '' FROM generate_series(100000, 115000) n;
DELETE FROM pg_shdescription WHERE description = '';
VACUUM ANALYZE;

-- Nothing below is vacuumed.
SET ROLE keeper;
CALL make('dead_rows');
DELETE FROM dead_rows WHERE k % 10 > 0;

CALL make('pruned');
DELETE FROM pruned WHERE k % 10 > 0;
VACUUM (INDEX_CLEANUP OFF) pruned;

CALL make('marked');
DELETE FROM marked WHERE k % 10 > 0;
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SELECT sum(n) FROM marked WHERE k > 0;

-- Few of the table's rows are dead, but they include every row of the partial index.
CREATE TABLE jobs AS SELECT n, n % 12 = 0 AS waits FROM generate_series(1, 120000) n;
CREATE INDEX jobs_k ON jobs (n) WHERE waits;
DELETE FROM jobs WHERE waits;

-- Half of the tuples are dead, but no index entry is.
CREATE TABLE hot (k int, n int) WITH (fillfactor = 40);
INSERT INTO hot SELECT n, n FROM generate_series(1, 30000) n;
CREATE INDEX hot_k ON hot (k);
CREATE INDEX hot_partial ON hot (k) WHERE k > 0;
UPDATE hot SET n = 0;
RESET ROLE;

-- From 19 on, the name of a database cannot contain a newline.
SELECT current_setting('server_version_num')::int < 190000 AS allows_newline \gset
\if :allows_newline
    CREATE DATABASE U&"host=x 'a' \005C""\000Ab" ENCODING 'LATIN1' TEMPLATE template0;
    \connect -reuse-previous=on '"dbname=''host=x \\''a\\'' \\\\""\nb''"'
\else
    CREATE DATABASE U&"host=x 'a' \005C""b" ENCODING 'LATIN1' TEMPLATE template0;
    \connect -reuse-previous=on '"dbname=''host=x \\''a\\'' \\\\""b''"'
\endif
\encoding UTF8
CREATE TABLE "café" AS SELECT generate_series(1, 15000) AS k;
CREATE INDEX "café_k" ON "café" (k);
DELETE FROM "café" WHERE k > 1000;
VACUUM "café";

CREATE DATABASE closed;
\connect closed
CREATE TABLE shut AS SELECT generate_series(1, 15000) AS k;
CREATE INDEX shut_k ON shut (k);
DELETE FROM shut WHERE k > 1000;
VACUUM shut;
\connect postgres
ALTER DATABASE closed ALLOW_CONNECTIONS false;
