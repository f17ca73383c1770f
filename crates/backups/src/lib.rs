//! Reads the files of PostgreSQL backups in place: archives, incremental backups and manifests.

#![forbid(unsafe_code)]
