-- A small shop with the usual kinds of bloat. Its values repeat, so that it compresses well.

-- A table without bloat.
CREATE TABLE customers (id bigint PRIMARY KEY, email text NOT NULL UNIQUE);
INSERT INTO customers SELECT n, 'customer' || 10000 + n || '@example.com' FROM generate_series(1, 5000) n;

-- Each order goes through three states, which leaves the index pages of the old states nearly
-- empty.
CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint, state text, reference text);
CREATE INDEX orders_state_reference_idx ON orders (state, reference);
INSERT INTO orders
    SELECT n, n / 5, 'awaiting payment', 'web-shop/europe/2026/order-' || 100000 + n FROM generate_series(1, 16000) n;
UPDATE orders SET state = 'being packed' WHERE id % 40 <> 0;
VACUUM orders;
UPDATE orders SET state = 'delivered' WHERE id % 40 > 1;
VACUUM orders;

-- A job queue. The few failed jobs remain, and they keep almost every page in use.
CREATE TABLE jobs (id bigint PRIMARY KEY, task text, failed boolean);
CREATE INDEX jobs_task_idx ON jobs (task, id);
INSERT INTO jobs
    SELECT n, 'shop.notifications.email.send_order_confirmation', n % 50 = 0 FROM generate_series(1, 70000) n;
DELETE FROM jobs WHERE NOT failed;
VACUUM jobs;

-- Old rows have been deleted, which leaves deleted pages in the index.
CREATE TABLE page_views (id bigint, url text);
CREATE INDEX page_views_id_url_idx ON page_views (id, url);
INSERT INTO page_views
    SELECT n, 'https://shop.example.com/catalogue/kitchen/kettles?page=' || n / 500 % 9 FROM generate_series(1, 30000) n;
DELETE FROM page_views WHERE id <= 21000;
VACUUM page_views;

-- Expired sessions have been deleted, but the table has not been vacuumed.
CREATE TABLE sessions (token text PRIMARY KEY, customer_id bigint);
INSERT INTO sessions SELECT 'session-' || lpad(n::text, 56, '0'), n / 5 FROM generate_series(1, 20000) n;
ANALYZE;
DELETE FROM sessions WHERE customer_id % 5 <> 0;

-- A failed CREATE INDEX CONCURRENTLY, which leaves an invalid index.
\set ON_ERROR_STOP off
CREATE UNIQUE INDEX CONCURRENTLY orders_customer_id_key ON orders (customer_id);
