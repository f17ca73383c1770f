//! Reads an object in S3 with ranged requests.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, Mutex};

use futures_lite::StreamExt;
use object_store::aws::AmazonS3;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore};
use pagefile::readstream::Backend;

use super::s3::{Client, lock};

/// Responses arrive in bursts, so a scan at 2 GB/s with a latency of 30 ms needs about twice the
/// 60 MB that those two figures give. With 32 reads of 2 MB, it was 20% slower.
const READ_BYTES: usize = 2 << 20;
const READS_IN_FLIGHT: u32 = 64;
/// A small read fetches this many bytes, which takes hardly longer than fetching one.
const WINDOW_BYTES: u64 = 256 << 10;
const MAX_WINDOWS: usize = 64;

pub(super) struct Object {
    pub client: Arc<Client>,
    pub path: Arc<Path>,
    pub bucket: Arc<AmazonS3>,
    pub key: Key,
    pub size: u64,
    pub etag: Option<String>,
}

/// A cache of the ranges that recent small reads have fetched. Tar headers and the files of a
/// bundle are close together, and would otherwise need one request each.
#[derive(Default)]
pub(super) struct Windows(Mutex<VecDeque<Arc<Window>>>);

struct Window {
    path: Arc<Path>,
    start: u64,
    bytes: Vec<u8>,
}

impl Object {
    /// Fills `buffer` with one request. The range must lie within the object.
    fn fetch(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let range = Some((offset..offset + buffer.len() as u64).into());
        let options = GetOptions { range, if_match: self.etag.clone(), ..GetOptions::default() };
        let len = self.client.request(&self.path, async {
            let mut body = self.bucket.get_opts(&self.key, options).await?.into_stream();
            let mut len = 0;
            while let Some(bytes) = body.try_next().await? {
                if let Some(part) = buffer.get_mut(len..len + bytes.len()) {
                    part.copy_from_slice(&bytes);
                }
                len += bytes.len();
            }
            Ok(len)
        })?;
        if len != buffer.len() {
            let (path, asked) = (self.path.display(), buffer.len());
            return Err(self.client.stop(format!("S3 sent {len} of {asked} bytes of {path}")));
        }
        Ok(())
    }

    fn window(&self, start: u64) -> io::Result<Arc<Window>> {
        let windows = &self.client.windows.0;
        let is_it = |it: &&Arc<Window>| it.start == start && it.path == self.path;
        if let Some(window) = lock(windows).iter().find(is_it) {
            return Ok(Arc::clone(window));
        }
        let mut bytes = vec![0; (self.size - start).min(WINDOW_BYTES) as usize];
        self.fetch(&mut bytes, start)?;
        let window = Arc::new(Window { path: Arc::clone(&self.path), start, bytes });
        let mut windows = lock(windows);
        windows.truncate(MAX_WINDOWS - 1);
        windows.push_front(Arc::clone(&window));
        Ok(window)
    }
}

impl Backend for Object {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        if len as u64 > WINDOW_BYTES {
            return self.fetch(&mut buffer[..len], offset).map(|()| len);
        }
        let mut done = 0;
        while done < len {
            let position = offset + done as u64;
            let window = self.window(position - position % WINDOW_BYTES)?;
            let mut bytes = &window.bytes[(position - window.start) as usize..];
            done += bytes.read(&mut buffer[done..len])?;
        }
        Ok(len)
    }

    fn read_size(&self) -> usize {
        READ_BYTES
    }

    fn depth(&self) -> u32 {
        READS_IN_FLIGHT
    }
}
