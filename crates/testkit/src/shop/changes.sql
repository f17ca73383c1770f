-- Changes that leave several versions of catalog rows, and that move the catalogs to new files.
CREATE TABLE old_name (k int PRIMARY KEY);
INSERT INTO old_name SELECT generate_series(1, 300);
ALTER TABLE old_name RENAME TO renamed;
ALTER INDEX old_name_pkey RENAME TO renamed_pkey;
ALTER TABLE renamed SET TABLESPACE "Fast Disk";
ALTER INDEX takings_customer SET TABLESPACE pg_default;
CREATE TABLE dropped (k int PRIMARY KEY);
DROP TABLE dropped;
VACUUM FULL pg_class, pg_index, pg_attribute, pg_namespace, pg_am, pg_inherits, pg_database, pg_tablespace;
REINDEX INDEX customers_pkey;
REINDEX INDEX CONCURRENTLY renamed_pkey;

CREATE UNLOGGED TABLE sessions (k int PRIMARY KEY);
INSERT INTO sessions SELECT generate_series(1, 500);

BEGIN;
ALTER TABLE orders RENAME TO never_renamed;
DROP TABLE empty;
TRUNCATE events;
REINDEX TABLE customers;
CREATE TABLE never_made (k int PRIMARY KEY);
ROLLBACK;

BEGIN;
ALTER INDEX orders_hash RENAME TO orders_by_hash;
SAVEPOINT undone;
ALTER INDEX orders_by_hash RENAME TO never_kept;
ROLLBACK TO undone;
COMMIT;

BEGIN;
ALTER INDEX orders_pkey RENAME TO not_yet_renamed;
ALTER SCHEMA "Odd Names" RENAME TO not_yet;
CREATE TABLE not_yet_made (k int PRIMARY KEY);
PREPARE TRANSACTION 'ddl';
