//! Fetches records in batches, as an index scan does. The source pauses after each batch. One
//! record is past the end of the file, to show how a block fails.
//!
//! Run it with `cargo run -p readstream --example callback -- FILE`.

use std::collections::VecDeque;
use std::env;

use readstream::{
    BlockNumber, BlockSource, BoxError, Event, FileId, FileStorage, Next, ReadStream,
};

/// Each record is a block number and an offset in that block. The offset is the per-block data,
/// which the stream returns with the page.
#[derive(Default)]
struct Records(VecDeque<(BlockNumber, usize)>);

impl BlockSource for Records {
    type Data = usize;

    fn next_block(&mut self) -> Result<Next<usize>, BoxError> {
        Ok(self.0.pop_front().map_or(Next::Pause, |(block, offset)| Next::block(block, offset)))
    }
}

fn main() -> Result<(), BoxError> {
    let path = env::args_os().nth(1).ok_or("usage: callback FILE")?;
    let storage = FileStorage::open(path, 8192)?;
    let end = storage.block_count(FileId(0));
    let mut batches = [vec![(0, 12), (0, 14), (end / 2, 12)], vec![(end, 0), (1, 12)]].into_iter();

    let mut stream = ReadStream::open(storage, Records::default())?;
    loop {
        match stream.next_event()? {
            Event::Page(page) => {
                println!("block {}, byte {}: {}", page.block(), page.data(), page[*page.data()]);
            }
            Event::Failed(error, offset) => println!("no record at byte {offset}: {error}"),
            _ => {
                let Some(batch) = batches.next() else { return Ok(()) };
                stream.source_mut().0.extend(batch);
                stream.resume();
            }
        }
    }
}
