//! Implements an `AsyncBackend` that is as slow as a remote store, and shows that its reads run
//! concurrently on one thread.
//!
//! Run it with `cargo run -p readstream --example backend`.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use readstream::bytes::Bytes;
use readstream::{AsyncBackend, BackendRead, BoxError, Depth, FileStorage, StreamOptions};

struct Object {
    bytes: Bytes,
    /// The limit on the requests to the whole store. Each of its objects has a clone.
    depth: Depth,
}

impl AsyncBackend for Object {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let within = |offset: u64| self.bytes.len().min(offset as usize);
        let bytes = self.bytes.slice(within(range.start)..within(range.end));
        Box::pin(async {
            // A real store would send a request for this range here.
            tokio::time::sleep(Duration::from_millis(10)).await;
            Ok(bytes)
        })
    }

    fn depth(&self) -> Depth {
        self.depth.clone()
    }
}

fn main() -> Result<(), BoxError> {
    let object = Object { bytes: vec![1; 64 << 20].into(), depth: Depth::new(64) };
    let storage = Arc::new(FileStorage::default());
    let file = storage.add_async_backend("bucket/object", Arc::new(object), 64 << 20)?;

    let ranges = (0..256).map(|index| (file, index * 7_654_321 % (63 << 20), 1000));
    let (options, began) = (StreamOptions::new(), Instant::now());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let parts = runtime.block_on(options.read_ranges_async(storage, ranges))?;
    println!("{} ranges in {:.0?}; one at a time would take 2.6 s", parts.len(), began.elapsed());
    Ok(())
}
