-- Every kind of relation, and names that are hard to handle.
CREATE EXTENSION bloom;
CREATE TABLE customers (id serial PRIMARY KEY, email text UNIQUE, tags int[], home point);
INSERT INTO customers (email, tags, home)
    SELECT 'user' || n || '@example.com', ARRAY[n % 7, n % 11], point(n, n) FROM generate_series(1, 600) n;
CREATE INDEX customers_tags ON customers USING gin (tags);
CREATE INDEX customers_home ON customers USING gist (home);
CREATE INDEX customers_near ON customers USING spgist (home);
CREATE INDEX customers_range ON customers USING brin (id);
CREATE INDEX customers_bloom ON customers USING bloom (id, email);
INSERT INTO customers (email, tags) SELECT 'late' || n, ARRAY[n] FROM generate_series(1, 40) n;

CREATE TABLE orders (id bigint PRIMARY KEY, customer int, state text, note text) WITH (fillfactor = 90);
ALTER TABLE orders ALTER note SET STORAGE EXTERNAL;
GRANT SELECT ON orders TO PUBLIC;
CREATE INDEX orders_customer ON orders (customer DESC) WITH (fillfactor = '0x46');
CREATE INDEX orders_open ON orders (lower(state)) INCLUDE (id) WHERE state <> 'paid';
CREATE INDEX orders_hash ON orders USING hash (customer);
INSERT INTO orders
    SELECT n, n * 37 % 600, (ARRAY['new', 'paid', 'paid'])[n % 3 + 1], CASE WHEN n % 200 = 0 THEN repeat('x', 5000) END
    FROM generate_series(1, 4000) n;
DELETE FROM orders WHERE id BETWEEN 500 AND 1900;
VACUUM orders;
UPDATE orders SET state = 'sent' WHERE id % 5 = 0;

CREATE MATERIALIZED VIEW takings AS SELECT customer, count(*) FROM orders GROUP BY 1;
CREATE UNIQUE INDEX takings_customer ON takings (customer) TABLESPACE "Fast Disk";
CREATE VIEW paid AS SELECT * FROM orders WHERE state = 'paid';
CREATE TABLE empty (k int PRIMARY KEY);
CREATE TABLE base (k int);
CREATE TABLE heir () INHERITS (base);

CREATE TABLE events (year int, id int, body text, PRIMARY KEY (year, id)) PARTITION BY LIST (year);
CREATE TABLE events_2025 PARTITION OF events FOR VALUES IN (2025) TABLESPACE "Fast Disk";
CREATE TABLE events_2026 PARTITION OF events FOR VALUES IN (2026) PARTITION BY HASH (id);
CREATE TABLE events_2026_a PARTITION OF events_2026 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE events_2026_b PARTITION OF events_2026 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO events SELECT 2025 + n % 2, n, 'event' FROM generate_series(1, 1500) n;
DELETE FROM events WHERE id % 9 = 0;

CREATE SCHEMA "Odd Names";
CREATE TABLE "Odd Names"."a.b ""c""" (k int PRIMARY KEY);
CREATE TABLE "Odd Names"."naïve 表" (k int PRIMARY KEY);
CREATE TABLE "Odd Names".U&"=1+1\000A\001B[31m<script>" (k int PRIMARY KEY);
CREATE TABLE "Odd Names".orders (k int PRIMARY KEY);

-- Pages with the maximum number of line pointers: vacuumed, pruned, and untouched.
CREATE TABLE narrow ();
INSERT INTO narrow SELECT FROM generate_series(1, 900);
DELETE FROM narrow WHERE ctid < '(0,100)';
VACUUM narrow;
DELETE FROM narrow WHERE ctid BETWEEN '(1,1)' AND '(1,100)';
SELECT count(*) FROM narrow;

\set ON_ERROR_STOP off
CREATE UNIQUE INDEX CONCURRENTLY orders_invalid ON orders (customer);
\set ON_ERROR_STOP on
