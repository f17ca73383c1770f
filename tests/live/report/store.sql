-- The database of a shop, with many kinds of index. The test then changes its rows to create bloat.
CREATE TABLE orders (id bigint PRIMARY KEY, token uuid UNIQUE, customer int, state text, note text);
INSERT INTO orders SELECT n, md5(n::text)::uuid, skewed(5000), 'state ' || skewed(6), repeat('n', n % 90)
FROM generate_series(1, 30000) n;
CREATE INDEX ON orders (customer, id);
CREATE INDEX ON orders (id) WHERE state = 'state 1';
CREATE INDEX ON orders USING hash (token);

CREATE TABLE products (id int PRIMARY KEY, title text, details jsonb, tags int[], manual text, place point);
INSERT INTO products
SELECT n, format('item %s %s', skewed(300), left(md5(n::text), 10)),
    jsonb_build_object('colour', skewed(20), 'code', n), ARRAY[skewed(10), skewed(1000)],
    CASE WHEN n % 15 = 0 THEN noise(2500 + n % 5000) END, point(random(), random())
FROM generate_series(1, 12000) n;
CREATE INDEX ON products USING gin (title gin_trgm_ops);
CREATE INDEX ON products USING gin (to_tsvector('simple', title));
CREATE INDEX ON products USING gin (details);
CREATE INDEX ON products USING gin (tags);
CREATE INDEX ON products USING gist (place);

CREATE TABLE events (id int, kind int, payload text) PARTITION BY HASH (id);
CREATE TABLE events_0 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE events_1 PARTITION OF events FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO events SELECT n, skewed(30), repeat('p', 100) FROM generate_series(1, 30000) n;
CREATE INDEX ON events (id);
CREATE INDEX ON events (kind);
ANALYZE;
