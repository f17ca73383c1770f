//! Tests the features for storage engines: backends, many files, sources that wait, and failing
//! system calls.

mod async_backends;
mod backends;
#[path = "../common/mod.rs"]
mod common;
mod files;
#[cfg(with_io_uring)]
mod kernel_faults;
mod services;
mod waiting;
