//! Reads from S3, Azure and Google Cloud Storage.
//!
//! A folder is listed once, and its listing then answers every question about the files in it. The
//! `object_store` crate signs the requests and retries them.
//!
//! Each request takes tens of milliseconds, and opening a backup needs many small files. Callers
//! therefore announce the listings and files that they expect to need, which are then fetched at the
//! same time. A failure of such a request counts only if its result is needed.

#![cfg_attr(
    not(any(feature = "azure", feature = "gcs", feature = "s3")),
    allow(unused, unreachable_code, reason = "there is no cloud to connect to")
)]

mod connect;
mod explain;
mod http;
mod listing;
mod object;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::{fmt, io};

use futures_lite::future::block_on;
use object_store::list::PaginatedListStore;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStore};
use pagefile::parallel::lock;
use pagefile::readstream::Depth;
use pagefile::{FileSpan, readstream};
use tokio::runtime::Runtime;
use tokio::sync::{OnceCell, Semaphore};
use tokio::task::JoinSet;

use self::listing::{Listing, ObjectVersion};
use self::object::{FirstRead, Object, READS_IN_FLIGHT};
use super::address::{Address, Cloud, is_url};
use crate::source::paths::FolderListing;

/// Runs the requests, so that they continue while the threads that wait for them do other work.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(4));
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
});

const ANNOUNCED_IN_FLIGHT: usize = 64;
/// The first reads of announced files are kept until they take this much memory together.
const MAX_KEPT_BYTES: usize = 32 << 20;

trait Bucket: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Bucket for T {}

/// An object or a prefix, with all that a request about it needs.
#[derive(Clone)]
struct Target {
    cloud: Cloud,
    bucket: Arc<dyn Bucket>,
    key: Key,
    path: Arc<Path>,
}

/// The answer to a request, which all who need it share.
type Shared<T> = Arc<OnceCell<T>>;

pub(super) struct Client {
    buckets: Mutex<HashMap<(Cloud, String), Arc<dyn Bucket>>>,
    folders: Mutex<HashMap<PathBuf, Shared<Result<Listing, String>>>>,
    first_reads: Mutex<HashMap<PathBuf, Shared<Option<FirstRead>>>>,
    /// The announced requests, which are cancelled when the client is dropped.
    announced: Mutex<JoinSet<()>>,
    announced_slots: Arc<Semaphore>,
    /// Has one permit for each byte that first reads may still keep.
    kept_bytes: Arc<Semaphore>,
    depth: Depth,
    /// The reason why the first request failed, if one has.
    pub failure: OnceLock<String>,
}

impl Default for Client {
    fn default() -> Self {
        Self {
            buckets: Mutex::default(),
            folders: Mutex::default(),
            first_reads: Mutex::default(),
            announced: Mutex::default(),
            announced_slots: Arc::new(Semaphore::new(ANNOUNCED_IN_FLIGHT)),
            kept_bytes: Arc::new(Semaphore::new(MAX_KEPT_BYTES)),
            depth: Depth::new(READS_IN_FLIGHT),
            failure: OnceLock::new(),
        }
    }
}

impl Client {
    pub fn find(self: &Arc<Self>, path: &Path) -> io::Result<FileSpan> {
        let (parent, name) = split(path).ok_or_else(missing)?;
        let found = self.with_folder(parent, |folder| folder.objects.get(name).cloned())?;
        self.open(path, found.ok_or_else(missing)?)
    }

    pub fn find_without_listing(self: &Arc<Self>, path: &Path) -> io::Result<FileSpan> {
        let target = self.target(path)?;
        let head = async move {
            let options = GetOptions { head: true, ..GetOptions::default() };
            match target.bucket.get_opts(&target.key, options).await {
                Ok(answer) => Ok(Some(ObjectVersion::from(answer.meta))),
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                Err(error) => Err(target.explain(&error)),
            }
        };
        self.open(path, block_on(self.request(head))?.ok_or_else(missing)?)
    }

    fn open(self: &Arc<Self>, path: &Path, version: ObjectVersion) -> io::Result<FileSpan> {
        let size = version.size;
        let object = Object { client: Arc::clone(self), target: self.target(path)?, version };
        Ok(FileSpan::remote_at(path, Arc::new(object), size))
    }

    pub fn list(&self, path: &Path) -> io::Result<FolderListing> {
        let listing = self.with_folder(path, |folder| FolderListing {
            files: folder.objects.keys().cloned().collect(),
            folders: folder.folders.iter().cloned().collect(),
        })?;
        if listing.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "no object has this prefix"));
        }
        Ok(listing)
    }

    pub fn forget_listings(&self, below: &Path) {
        lock(&self.folders).retain(|path, _| !path.starts_with(below));
    }

    /// Starts to list a folder.
    pub fn announce_folder(&self, path: &Path) {
        if let Ok(target) = self.target(path)
            && let (listing, true) = self.listing_of(path)
        {
            self.announce(async move { _ = listing.get_or_init(|| target.list()).await });
        }
    }

    /// Starts to list the folder of a file, and to read the start of that file if it exists.
    pub fn announce_file(&self, path: &Path) {
        let (Some((parent, name)), Ok(target)) = (split(path), self.target(path)) else { return };
        self.announce_folder(parent);
        let (listing, _) = self.listing_of(parent);
        let size = |it: &Listing| it.objects.get(name).map_or(0, |it| it.size);
        let is_useless = listing.get().is_some_and(|it| it.as_ref().map_or(0, size) == 0);
        let mut first_reads = lock(&self.first_reads);
        if !is_useless && !first_reads.contains_key(path) {
            let read = Arc::clone(first_reads.entry(path.to_owned()).or_default());
            let budget = Arc::clone(&self.kept_bytes);
            self.announce(async move { _ = read.get_or_init(|| target.first_read(budget)).await });
        }
    }

    fn announce(&self, request: impl Future<Output = ()> + Send + 'static) {
        let (Ok(runtime), None) = (&*RUNTIME, self.failure.get()) else { return };
        let (mut tasks, slots) = (lock(&self.announced), Arc::clone(&self.announced_slots));
        while tasks.try_join_next().is_some() {}
        let in_turn = async move {
            let _slot = slots.acquire().await;
            request.await;
        };
        tasks.spawn_on(in_turn, runtime.handle());
    }

    /// Returns the place for a folder's listing, and whether nobody has asked for it yet.
    fn listing_of(&self, path: &Path) -> (Shared<Result<Listing, String>>, bool) {
        let mut folders = lock(&self.folders);
        if let Some(known) = folders.get(path) {
            return (Arc::clone(known), false);
        }
        // If a folder above has been listed without the way here, no request is needed.
        let is_absent = path.ancestors().filter_map(split).any(|(parent, name)| {
            let listed = folders.get(parent).and_then(|it| it.get()?.as_ref().ok());
            listed.is_some_and(|it| !it.folders.contains(name))
        });
        let listing = Arc::new(OnceCell::new_with(is_absent.then(|| Ok(Listing::default()))));
        folders.insert(path.to_owned(), Arc::clone(&listing));
        (listing, !is_absent)
    }

    fn with_folder<R>(&self, path: &Path, look: impl FnOnce(&Listing) -> R) -> io::Result<R> {
        let (target, (listing, _)) = (self.target(path)?, self.listing_of(path));
        let list = || self.request(async move { Ok(target.list().await) });
        match block_on(listing.get_or_try_init(list))? {
            Ok(listing) => Ok(look(listing)),
            Err(why) => Err(self.stop(why.clone())),
        }
    }

    fn target(&self, path: &Path) -> io::Result<Target> {
        let invalid = |why: &dyn fmt::Display| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("not a valid address: {why}"))
        };
        let Address { cloud, bucket: name, key, .. } = Address::of(path).ok_or_else(missing)?;
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || ".-_".contains(it);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(invalid(&"the name of a bucket or container must follow ://"));
        }
        let key = Key::parse(key).map_err(|error| invalid(&error))?;
        let (mut buckets, id) = (lock(&self.buckets), (cloud, name.to_owned()));
        if !buckets.contains_key(&id) {
            let bucket = connect::connect(cloud, name).map_err(|why| self.stop(why))?;
            buckets.insert(id.clone(), bucket);
        }
        Ok(Target { cloud, bucket: Arc::clone(&buckets[&id]), key, path: path.into() })
    }

    /// Makes a request whose result is needed. After one has failed, all later ones fail too.
    async fn request<T: Send + 'static>(
        &self,
        request: impl Future<Output = Result<T, String>> + Send + 'static,
    ) -> io::Result<T> {
        if self.failure.get().is_some() {
            return Err(self.stop(String::new()));
        }
        let runtime = RUNTIME.as_ref().map_err(|error| self.stop(error.to_string()))?;
        // Dropping the set cancels the request.
        let mut task = JoinSet::new();
        task.spawn_on(request, runtime.handle());
        let answer = task.join_next().await.expect("the set has a task");
        answer.map_err(|error| error.to_string()).flatten().map_err(|why| self.stop(why))
    }

    /// Records the first failure, and returns an error that stops the work and is not reported as
    /// damage.
    fn stop(&self, why: String) -> io::Error {
        io::Error::other(readstream::Error::Source(self.failure.get_or_init(|| why).clone().into()))
    }
}

/// Returns the folder and the name of anything within a bucket.
fn split(path: &Path) -> Option<(&Path, &str)> {
    Some((path.parent().filter(|parent| is_url(parent))?, path.file_name()?.to_str()?))
}

fn missing() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "there is no such object")
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("failure", &self.failure).finish_non_exhaustive()
    }
}
