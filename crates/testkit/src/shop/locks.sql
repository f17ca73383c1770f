-- Rows whose visibility can be decided only with pg_xact, pg_twophase and pg_multixact. Each change
-- affects a different number of rows, so that two mistakes cannot cancel each other out.
BEGIN; INSERT INTO ledger SELECT generate_series(2001, 2003); ROLLBACK;
BEGIN; DELETE FROM ledger WHERE k BETWEEN 1 AND 5; ROLLBACK;
DELETE FROM ledger WHERE k BETWEEN 11 AND 17;
BEGIN; SELECT FROM ledger WHERE k BETWEEN 21 AND 31 FOR UPDATE; COMMIT;

BEGIN;
INSERT INTO ledger SELECT generate_series(2101, 2113);
DELETE FROM ledger WHERE k BETWEEN 41 AND 57 OR k = 2101;
SAVEPOINT kept; INSERT INTO ledger SELECT generate_series(2201, 2219); RELEASE kept;
SAVEPOINT undone; INSERT INTO ledger SELECT generate_series(2301, 2323); ROLLBACK TO undone;
PREPARE TRANSACTION 'rows, under a name of no round length';

BEGIN; SELECT FROM ledger WHERE k BETWEEN 101 AND 900 FOR KEY SHARE; PREPARE TRANSACTION 'holds';
BEGIN; SELECT FROM ledger WHERE k BETWEEN 101 AND 900 FOR KEY SHARE; PREPARE TRANSACTION 'held';
BEGIN; SELECT FROM ledger WHERE k BETWEEN 101 AND 129 FOR SHARE; COMMIT;
BEGIN; UPDATE ledger SET v = 1 WHERE k BETWEEN 201 AND 231; ROLLBACK;
BEGIN; UPDATE ledger SET v = 2 WHERE k BETWEEN 301 AND 337; PREPARE TRANSACTION 'updates';
-- Each update creates a multixact, so that the counters cross the ends of their segments.
SELECT format('UPDATE ledger SET v = 3 WHERE k = %s', k) FROM generate_series(401, 559) k \gexec
COMMIT PREPARED 'held';
-- The newest multixact. The end of its members may be recorded only in pg_control.
UPDATE ledger SET v = 4 WHERE k = 900;
