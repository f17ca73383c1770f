//! What storage engines need beyond blocks of one file.

mod backends;
#[path = "../common/mod.rs"]
mod common;
mod files;
#[cfg(with_io_uring)]
mod kernel_faults;
mod waiting;
