//! Incremental backups and manifests, against `pg_combinebackup` and `pg_verifybackup`.
