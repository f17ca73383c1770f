//! Shares a buffer pool between a bulk scan and lookups of single blocks.
//!
//! Run it with `cargo run -p readstream --example pool -- FILE`.

use std::sync::Arc;
use std::{env, thread};

use readstream::{
    AccessClass, BoxError, BufferPool, Error, FileId, FileStorage, PoolReader, StreamOptions,
};

const LOOKUP: AccessClass = AccessClass(1);

fn main() -> Result<(), BoxError> {
    let path = env::args_os().nth(1).ok_or("usage: pool FILE")?;
    let storage = Arc::new(FileStorage::open(path, 8192)?);
    // An incomplete last block can be read only as a byte range, so leave it out.
    let block_count = u32::try_from(storage.byte_count(FileId(0)) / 8192)?;
    let pool = BufferPool::new(storage, 1024)?;

    // The buffer ring keeps the scan from evicting the blocks that the lookups need.
    let mut scan =
        StreamOptions::new().full_scan(true).pool_ring(true).open(&pool, 0..block_count)?;
    let scanning = thread::spawn(move || -> Result<(), Error> {
        while scan.next_page()?.is_some() {}
        Ok(())
    });

    let mut reader = PoolReader::new(&pool, &StreamOptions::new())?;
    for block in (0..block_count.min(500)).cycle().take(100_000) {
        reader.read(block, LOOKUP)?;
    }
    scanning.join().map_err(|_| "the scan panicked")??;

    println!("lookups: {:?}", pool.class_counters(FileId(0), LOOKUP));
    println!("scan:    {:?}", pool.class_counters(FileId(0), AccessClass::default()));
    Ok(())
}
