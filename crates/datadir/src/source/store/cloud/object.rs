//! Reads an object with ranged requests.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use object_store::GetOptions;
use pagefile::parallel::lock;
use pagefile::readstream::bytes::Bytes;
use pagefile::readstream::{AsyncBackend, BackendRead, Depth};
use tokio::sync::Semaphore;

use super::listing::ObjectVersion;
use super::{Client, Target};

/// Responses arrive in bursts, so a scan at 2 GB/s with a latency of 30 ms needs about twice the
/// 60 MB that those two figures give. With 32 reads of 2 MB, it was 20% slower.
const READ_BYTES: usize = 2 << 20;
pub(super) const READS_IN_FLIGHT: u32 = 64;

/// The start of an announced file.
pub(super) struct FirstRead {
    version: ObjectVersion,
    bytes: Bytes,
}

impl Target {
    /// Reads the start of an object that has not been listed yet, if that fits in the `budget`. An
    /// error is dropped, because the ordinary read will meet it again if the file is needed.
    pub(super) async fn first_read(self, budget: Arc<Semaphore>) -> Option<FirstRead> {
        if budget.available_permits() < READ_BYTES {
            return None;
        }
        let range = Some((0..READ_BYTES as u64).into());
        let options = GetOptions { range, ..GetOptions::default() };
        let answer = self.bucket.get_opts(&self.key, options).await.ok()?;
        budget.try_acquire_many(answer.range.end.try_into().ok()?).ok()?.forget();
        let version = answer.meta.clone().into();
        // A part of the connection's buffer would keep all of that buffer alive.
        Some(FirstRead { version, bytes: Bytes::copy_from_slice(&answer.bytes().await.ok()?) })
    }
}

#[derive(Clone)]
pub(super) struct Object {
    pub client: Arc<Client>,
    pub target: Target,
    pub version: ObjectVersion,
}

impl Object {
    async fn fetch(self, range: Range<u64>) -> io::Result<Bytes> {
        let range = range.start..range.end.min(self.version.size);
        if range.is_empty() {
            return Ok(Bytes::new());
        } else if let Some(bytes) = self.announced(&range).await? {
            return Ok(bytes);
        }
        let (Self { client, target, version }, asked) = (self, range.end - range.start);
        let options =
            GetOptions { range: Some(range.into()), if_match: version.etag, ..Default::default() };
        let get = async move {
            let get = async { target.bucket.get_opts(&target.key, options).await?.bytes().await };
            let bytes = get.await.map_err(|error| target.explain(&error))?;
            if bytes.len() as u64 != asked {
                let (store, len, path) = (target.store(), bytes.len(), target.path.display());
                return Err(format!("{store} sent {len} of {asked} bytes of {path}"));
            }
            Ok(bytes)
        };
        client.request(get).await
    }

    /// Returns the range from the first read, if the file was announced and has not changed since.
    async fn announced(&self, range: &Range<u64>) -> io::Result<Option<Bytes>> {
        let read = lock(&self.client.first_reads).get(&*self.target.path).cloned();
        let Some(read) = read.filter(|_| range.end <= READ_BYTES as u64) else { return Ok(None) };
        let (target, budget) = (self.target.clone(), Arc::clone(&self.client.kept_bytes));
        let request = || self.client.request(async move { Ok(target.first_read(budget).await) });
        let read = read.get_or_try_init(request).await?.as_ref();
        let read =
            read.filter(|it| it.version == self.version && range.end <= it.bytes.len() as u64);
        Ok(read.map(|it| it.bytes.slice(range.start as usize..range.end as usize)))
    }
}

impl AsyncBackend for Object {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        Box::pin(self.clone().fetch(range))
    }

    fn read_size(&self) -> usize {
        READ_BYTES
    }

    fn depth(&self) -> Depth {
        self.client.depth.clone()
    }
}
