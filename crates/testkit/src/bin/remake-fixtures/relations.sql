-- The B-trees and the table. Each has just enough pages to show its feature.
CREATE EXTENSION pgstattuple;

CREATE TABLE ordered_rows (k int);
CREATE INDEX ordered ON ordered_rows (k);
INSERT INTO ordered_rows SELECT generate_series(1, 1700);

CREATE TABLE random_rows (k int);
CREATE INDEX random ON random_rows (k);
INSERT INTO random_rows SELECT k FROM generate_series(1, 1800) k ORDER BY md5(k::text);

-- Wide, uncompressed keys give three levels in ten pages. Emptying all but the
-- right edge also deletes an internal page and moves the fast root off the root.
CREATE TABLE deleted_rows (k text);
ALTER TABLE deleted_rows ALTER k SET STORAGE PLAIN;
INSERT INTO deleted_rows SELECT rpad(k::text, 1800, '.') FROM generate_series(10, 27) k;
CREATE INDEX deleted ON deleted_rows (k);
DELETE FROM deleted_rows WHERE k < '23';
VACUUM deleted_rows;

-- remake-fixtures interrupts the VACUUM of this table.
CREATE TABLE half_dead_rows AS SELECT k FROM generate_series(1, 1700) k;
CREATE INDEX half_dead ON half_dead_rows (k);
DELETE FROM half_dead_rows WHERE k BETWEEN 300 AND 1500;

-- remake-fixtures appends zero pages to the file of this index.
CREATE TABLE zero_pages_rows AS SELECT k FROM generate_series(1, 600) k;
CREATE INDEX zero_pages ON zero_pages_rows (k);

CREATE TABLE empty_rows (k int);
CREATE INDEX empty ON empty_rows (k);

CREATE TABLE duplicates_rows (k int);
CREATE INDEX duplicates ON duplicates_rows (k);
INSERT INTO duplicates_rows SELECT k % 3 FROM generate_series(1, 1800) k;

CREATE TABLE fillfactor_rows AS SELECT k FROM generate_series(1, 450) k;
CREATE INDEX fillfactor ON fillfactor_rows (k) WITH (fillfactor = 30);

-- VACUUM writes the free space map and the visibility map.
CREATE TABLE "table" AS SELECT k, md5(k::text) AS v FROM generate_series(1, 200) k;
DELETE FROM "table" WHERE k % 10 = 0;
VACUUM "table";
