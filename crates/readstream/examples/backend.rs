//! Implements a `Backend` that is as slow as a remote store, and shows that its reads run
//! concurrently.
//!
//! Run it with `cargo run -p readstream --example backend`.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use readstream::{Backend, BoxError, FileStorage, ReadStream};

struct Remote(Vec<u8>);

impl Backend for Remote {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        // A real store would send a request for this range here.
        thread::sleep(Duration::from_millis(10));
        let mut rest = self.0.get(offset as usize..).unwrap_or_default();
        io::Read::read(&mut rest, buffer)
    }

    fn read_size(&self) -> usize {
        1 << 20
    }

    fn depth(&self) -> u32 {
        64
    }
}

fn main() -> Result<(), BoxError> {
    let object = vec![1; 64 << 20];
    let (storage, len) = (FileStorage::new(8192), object.len() as u64);
    let file = storage.add_backend("bucket/object", Arc::new(Remote(object)), len)?;

    let blocks = (0..256).map(|index| file.block(index * 997 % 8192));
    let mut stream = ReadStream::open(storage, blocks)?;
    let (began, mut sum) = (Instant::now(), 0);
    while let Some(page) = stream.next_page()? {
        sum += u32::from(page[0]);
    }
    println!("{sum} blocks in {:.0?}; one at a time would take 2.6 s", began.elapsed());
    Ok(())
}
