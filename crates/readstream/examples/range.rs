//! Reads a whole file: `cargo run --release --example range -- FILE`.

use std::env;

use readstream::{BoxError, FileId, FileStorage, StreamOptions};

fn main() -> Result<(), BoxError> {
    let path = env::args_os().nth(1).ok_or("usage: range FILE")?;
    let storage = FileStorage::open(path, 8192)?;
    let blocks = 0..storage.block_count(FileId(0));
    let mut stream = StreamOptions::new().full_scan(true).open(storage, blocks)?;

    let mut zero_pages = 0;
    while let Some(page) = stream.next_page()? {
        zero_pages += u32::from(page.iter().all(|&byte| byte == 0));
    }
    println!("{zero_pages} pages are all zeros");
    println!("{}: {:#?}", stream.io_method(), stream.counters());
    Ok(())
}
