//! Reads the blocks of a file backwards on Tokio. Any other runtime would work too.
//!
//! Run it with `cargo run -p readstream --example async -- FILE`.

use std::env;

use futures_lite::{Stream, StreamExt};
use readstream::{BoxError, Error, FileId, FileStorage, OwnedPage, StreamOptions};

async fn count_bytes(
    mut pages: impl Stream<Item = Result<OwnedPage, Error>> + Unpin,
) -> Result<usize, Error> {
    let mut bytes = 0;
    while let Some(page) = pages.try_next().await? {
        bytes += page.into_bytes().len();
    }
    Ok(bytes)
}

fn main() -> Result<(), BoxError> {
    let path = env::args_os().nth(1).ok_or("usage: async FILE")?;
    let storage = FileStorage::open(path, 8192)?;
    // An incomplete last block can be read only as a byte range, so leave it out.
    let block_count = u32::try_from(storage.byte_count(FileId(0)) / 8192)?;
    let blocks = (0..block_count).rev();
    let options = StreamOptions::new();

    let runtime = tokio::runtime::Runtime::new()?;
    let task = runtime.spawn(count_bytes(options.open_async(storage, blocks)?));
    println!("Tokio: {} bytes", runtime.block_on(task)??);
    Ok(())
}
