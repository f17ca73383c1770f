//! Reads byte ranges as a Parquet reader does: first the footer, then the chunks that it lists.
//!
//! The file contains the chunks, then the end offset of each chunk, and then the number of chunks.
//! Each number is a little-endian `u64`.
//!
//! Run it with `cargo run -p readstream --example footer`.

use std::io::Write;
use std::sync::Arc;

use bytes::Buf;
use readstream::{BoxError, FileStorage, StreamOptions};

fn main() -> Result<(), BoxError> {
    let mut file = tempfile::tempfile()?;
    file.write_all(b"onetwothreefour")?;
    [3, 6, 11, 15, 4_u64].iter().try_for_each(|number| file.write_all(&number.to_le_bytes()))?;

    let storage = Arc::new(FileStorage::default());
    let id = storage.add_file("numbers", file)?;
    // Ranges need no alignment, even with `O_DIRECT`.
    let options = StreamOptions::new().direct(true);
    let read = |offset: u64, length: u64| options.read_range(storage.clone(), (id, offset, length));

    let count_at = storage.byte_count(id) - 8;
    let count = read(count_at, 8)?.get_u64_le();
    let mut footer = read(count_at - count * 8, count * 8)?;
    let mut bounds = vec![0];
    bounds.extend((0..count).map(|_| footer.get_u64_le()));

    // Adjacent ranges are combined into one read, and separate reads run concurrently.
    let wanted = [0, 1, 3].map(|chunk| (id, bounds[chunk]..bounds[chunk + 1]));
    for chunk in options.read_ranges(storage.clone(), wanted)? {
        println!("{}", String::from_utf8_lossy(&chunk));
    }
    Ok(())
}
