//! PostgreSQL's on-disk layouts. Each is defined here once, and statistics, checks and WAL replay
//! all use these definitions.
//!
//! Nothing here does I/O. Raw layouts keep the names that they have in PostgreSQL's headers.

pub mod brin;
pub mod btree;
pub mod gin;
pub mod gist;
pub mod hash;
pub mod heap;
pub mod index_page;
pub mod index_tuple;
pub mod numeric;
pub mod page;
pub mod pglz;
pub mod spgist;
pub mod two_phase;
pub mod varlena;
pub mod visibility_map;
pub mod xact;
