-- Imitates the output of pg_controldata. The server must just have started after a clean shutdown.
SELECT label, value
FROM pg_control_system() s, pg_control_init() i, pg_control_checkpoint() c, pg_control_recovery() r,
LATERAL (VALUES
    ('Database system identifier', s.system_identifier::text),
    -- Only a shutdown checkpoint has the same location as its redo point.
    ('Database cluster state', CASE WHEN c.checkpoint_lsn = c.redo_lsn THEN 'shut down' END),
    ('Latest checkpoint location', c.checkpoint_lsn::text),
    ('Latest checkpoint''s REDO location', c.redo_lsn::text),
    ('Latest checkpoint''s TimeLineID', c.timeline_id::text),
    ('Latest checkpoint''s full_page_writes', CASE WHEN c.full_page_writes THEN 'on' ELSE 'off' END),
    ('Latest checkpoint''s NextXID', c.next_xid),
    ('Latest checkpoint''s NextMultiXactId', c.next_multixact_id::text),
    ('Latest checkpoint''s NextMultiOffset', c.next_multi_offset::text),
    ('Latest checkpoint''s oldestXID', c.oldest_xid::text),
    ('Latest checkpoint''s oldestMultiXid', c.oldest_multi_xid::text),
    ('Time of latest checkpoint', to_char(c.checkpoint_time AT TIME ZONE 'UTC', 'Dy Mon FMDD HH24:MI:SS YYYY')),
    ('Minimum recovery ending location', r.min_recovery_end_lsn::text),
    ('Backup start location', r.backup_start_lsn::text),
    ('Backup end location', r.backup_end_lsn::text),
    ('wal_level setting', current_setting('wal_level')),
    ('wal_log_hints setting', current_setting('wal_log_hints')),
    ('Database block size', i.database_block_size::text),
    ('Blocks per segment of large relation', i.blocks_per_segment::text),
    ('WAL block size', i.wal_block_size::text),
    ('Bytes per WAL segment', i.bytes_per_wal_segment::text),
    ('Data page checksum version', i.data_page_checksum_version::text)
) AS lines (label, value);
