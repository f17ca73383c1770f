-- The indexes are created first, so that the rows go into GIN's pending list.
CREATE TABLE other_rows (k int, tags int[], place point);
CREATE INDEX gin ON other_rows USING gin (tags) WITH (fastupdate = on);
CREATE INDEX gist ON other_rows USING gist (place);
CREATE INDEX spgist ON other_rows USING spgist (place);
CREATE INDEX brin ON other_rows USING brin (k);
INSERT INTO other_rows SELECT k, ARRAY[k, k % 7], point(k, k % 7) FROM generate_series(1, 50) k;
