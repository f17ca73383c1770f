-- Returns one line of JSON for each relation that has files, with pgscan's field names.
SET extra_float_digits = 3;
SET jit = off;
WITH named AS (
    SELECT c.oid, nspname, format('%I.%I', nspname, relname) AS qualified
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
)
SELECT json_build_object(
    'about', json_build_object(
        'database', CASE WHEN NOT relisshared THEN 'this' END,
        'schema', own.nspname,
        'name', relname,
        'kind', CASE relkind WHEN 'r' THEN 'table' WHEN 'i' THEN 'index' WHEN 't' THEN 'toast'
                             WHEN 'm' THEN 'materialized_view' WHEN 'S' THEN 'sequence' END,
        'access_method', amname,
        'table', (SELECT qualified FROM named WHERE oid = indrelid),
        'parent', (SELECT qualified FROM named, pg_inherits
                   WHERE relispartition AND inhrelid = c.oid AND oid = inhparent),
        'toast_of', (SELECT qualified FROM named JOIN pg_class owner USING (oid)
                     WHERE owner.reltoastrelid = coalesce(indrelid, c.oid)),
        'tablespace', (SELECT spcname FROM pg_tablespace t, pg_database WHERE datname = current_database()
                       AND t.oid = coalesce(nullif(reltablespace, 0), dattablespace)),
        'valid', indisvalid,
        'path', pg_relation_filepath(c.oid),
        'size', pg_relation_size(c.oid)),
    'options', coalesce(reloptions, '{}'),
    'unique', indisunique,
    'partial', indpred IS NOT NULL,
    'columns', (SELECT coalesce(json_agg(json_build_array(attname, atttypid::bigint) ORDER BY attnum), '[]')
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
    'blocks', (SELECT sum(pg_relation_size(c.oid, fork)) / 8192 FROM unnest('{main,fsm,vm,init}'::text[]) fork)::bigint,
    'stats', CASE
        WHEN NOT indisvalid THEN NULL
        WHEN amname = 'btree' THEN to_jsonb(pgstatindex(c.oid::regclass))
        WHEN amname = 'hash' THEN to_jsonb(pgstathashindex(c.oid::regclass))
        WHEN amname = 'gin' THEN to_jsonb(pgstatginindex(c.oid::regclass))
        WHEN amname = 'heap' THEN to_jsonb(pgstattuple(c.oid::regclass)) || jsonb_build_object(
            'dead_line_pointers',
            (SELECT count(*) FROM generate_series(0, pg_relation_size(c.oid)::int / 8192 - 1) block,
                heap_page_items(get_raw_page(own.qualified, block)) WHERE lp_flags = 3))
    END)
FROM pg_class c
    JOIN named own USING (oid)
    LEFT JOIN pg_am ON pg_am.oid = relam
    LEFT JOIN pg_index ON indexrelid = c.oid
WHERE relkind IN ('r', 'i', 't', 'm', 'S') AND (NOT relisshared OR current_database() = 'postgres');
