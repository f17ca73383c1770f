//! Reads a file backwards on Tokio, though any runtime would do:
//! `cargo run --release --example async -- FILE`.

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
    let blocks = (0..storage.block_count(FileId(0))).rev();
    let options = StreamOptions::new();

    let runtime = tokio::runtime::Runtime::new()?;
    let task = runtime.spawn(count_bytes(options.open_async(storage, blocks)?));
    println!("Tokio: {} bytes", runtime.block_on(task)??);
    Ok(())
}
