//! Reads all complete blocks of a file, and prints the stream's counters.
//!
//! Run it with `cargo run -p readstream --example range -- FILE`.

use std::env;

use readstream::{BoxError, FileId, FileStorage, StreamOptions};

fn main() -> Result<(), BoxError> {
    let path = env::args_os().nth(1).ok_or("usage: range FILE")?;
    let storage = FileStorage::open(path, 8192)?;
    // An incomplete last block can be read only as a byte range, so leave it out.
    let block_count = u32::try_from(storage.byte_count(FileId(0)) / 8192)?;
    let blocks = 0..block_count;
    let mut stream = StreamOptions::new().full_scan(true).open(storage, blocks)?;

    let mut zero_pages = 0;
    while let Some(page) = stream.next_page()? {
        zero_pages += u32::from(page.iter().all(|&byte| byte == 0));
    }
    println!("{zero_pages} pages are all zeros");
    println!("{}: {:#?}", stream.io_method(), stream.counters());
    Ok(())
}
