-- The filler makes the planner expect few rows, so both indexes start with two buckets.
CREATE TABLE hash_empty_rows (k int, filler char(500));
CREATE INDEX hash_empty ON hash_empty_rows USING hash (k);

-- Five of the eight allocated buckets are in use. The repeated key needs an overflow page.
CREATE TABLE hash_rows (k int, filler char(500));
CREATE INDEX hash ON hash_rows USING hash (k);
INSERT INTO hash_rows SELECT generate_series(1, 900);
INSERT INTO hash_rows SELECT 0 FROM generate_series(1, 500);

-- A plain index scan marks the entries of dead rows LP_DEAD.
DELETE FROM hash_rows WHERE k BETWEEN 1 AND 40;
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SELECT (SELECT count(*) FROM hash_rows WHERE k = wanted) FROM generate_series(1, 40) wanted;
