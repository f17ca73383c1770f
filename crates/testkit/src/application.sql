-- A shop with `rows` orders. The indexes exist before the rows, as they do in a running application.
CREATE EXTENSION citext;
CREATE TYPE order_status AS ENUM ('new', 'paid', 'shipped');
ALTER TYPE order_status ADD VALUE 'packed' BEFORE 'shipped';

-- Returns one of many words of two to four syllables, some of them with accents.
CREATE FUNCTION word(n int) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT string_agg(
        (string_to_array('an be cha do el fi gor ha in jo ka lé mü no os pe qui ra son ta ul vi wen ya', ' '))
            [1 + (hashint4(n * 4 + part) & 2147483647) % 24], '')
    FROM generate_series(0, 1 + (hashint4(n) & 2147483647) % 3) part
$$;

CREATE TABLE customers (
    id bigint PRIMARY KEY,
    public_id uuid UNIQUE,
    email text UNIQUE,
    login citext UNIQUE,
    last_name text COLLATE "de-x-icu",
    first_name text COLLATE "de-x-icu",
    country char(2),
    last_address inet,
    interests text[]
);
CREATE INDEX ON customers (last_name, first_name);
CREATE UNIQUE INDEX ON customers (lower(email));
CREATE INDEX ON customers (country);
CREATE INDEX ON customers (last_address);
CREATE INDEX ON customers USING gin (interests);

CREATE TABLE products (
    id int PRIMARY KEY,
    sku varchar(20) UNIQUE,
    title text COLLATE "und-x-icu",
    price numeric(10, 2),
    variant jsonb,
    description text
);
CREATE INDEX ON products (title);
CREATE INDEX ON products (price);
CREATE INDEX ON products (variant);

CREATE TABLE orders (
    id uuid PRIMARY KEY,
    customer_id bigint,
    reference text UNIQUE,
    status order_status,
    total numeric(12, 2),
    placed_at timestamptz,
    details jsonb
);
CREATE INDEX ON orders (customer_id);
CREATE INDEX ON orders (status, placed_at);
CREATE INDEX ON orders (total);
CREATE INDEX ON orders ((details ->> 'city'));
CREATE INDEX ON orders (placed_at) WHERE status = 'new';

INSERT INTO customers
SELECT n, md5('c' || n)::uuid, word(n) || '.' || word(-n) || n || '@example.com', initcap(word(n)) || n,
       initcap(word(-n)), initcap(word(n)), chr(65 + n % 7) || chr(65 + n % 5),
       '10.0.0.0'::inet + (hashint4(n) & 16777215), ARRAY[word(n % 50), word(n % 333)]
FROM generate_series(1, :rows / 4) n;

INSERT INTO products
SELECT n, 'SKU-' || upper(left(md5(n::text), 6)) || n, initcap(word(n)) || ' ' || word(n + 1) || ' ' || n % 100,
       hashint4(n) % 50000 / 100.0 + 500, jsonb_build_object('size', n % 40),
       (SELECT string_agg(md5(n || '-' || part), ' ') FROM generate_series(1, CASE n % 10 WHEN 0 THEN 150 ELSE 2 END) part)
FROM generate_series(1, :rows / 20) n;

INSERT INTO orders
SELECT md5('o' || n)::uuid, 1 + (hashint4(n) & 2147483647) % (:rows / 4), 'ORD-2026-' || lpad(n::text, 8, '0'),
       (enum_range(NULL::order_status))[least(4, 1 + n % 16)], (hashint4(-n) & 1048575) / 100.0,
       timestamptz '2026-01-01' + n * interval '7 s', jsonb_build_object('city', initcap(word(n % 5000)), 'items', n % 9)
FROM generate_series(1, :rows) n;

VACUUM ANALYZE;
UPDATE orders SET status = 'paid' WHERE status = 'new' AND total < 2000;
UPDATE customers SET last_address = last_address + 1 WHERE id % 50 = 0;
