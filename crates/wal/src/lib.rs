//! Replays PostgreSQL's WAL over a copy of a cluster, without a server and without writing.

#![forbid(unsafe_code)]
