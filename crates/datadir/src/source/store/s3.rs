//! Lists the buckets of S3, and reads their objects with ranged requests.
//!
//! A folder is listed once, and its listing then answers every question about the files in it. The
//! `object_store` crate signs the requests, follows the pages of a listing, and retries.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::time::Duration;
use std::{env, fmt, io};

use futures_lite::future::block_on;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path as Key;
use object_store::{BackoffConfig, GetOptions, ObjectStore, RetryConfig};
use pagefile::parallel::lock;
use pagefile::readstream::bytes::Bytes;
use pagefile::readstream::{AsyncBackend, BackendRead, Depth};
use pagefile::{FileSpan, readstream};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::source::paths::{FolderListing, SCHEME, is_url};

/// With the pauses below, a request fails for good after about half a minute.
const DEFAULT_ATTEMPTS: usize = 10;
const BACKOFF: BackoffConfig = BackoffConfig {
    init_backoff: Duration::from_millis(100),
    max_backoff: Duration::from_secs(10),
    base: 3.0,
};
const RETRY_TIMEOUT: Duration = Duration::from_secs(180);

/// Runs the requests, so that they continue while the threads that wait for them do other work.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(4));
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()
});

pub(super) struct Client {
    buckets: Mutex<HashMap<String, Arc<AmazonS3>>>,
    /// Each listing has its own lock, so that threads which need the same one share a single
    /// request.
    folders: Mutex<HashMap<PathBuf, Arc<OnceLock<Option<CachedListing>>>>>,
    depth: Depth,
    /// The reason why the first request failed, if one has.
    pub failure: OnceLock<String>,
}

impl Default for Client {
    fn default() -> Self {
        let (buckets, folders, failure) = Default::default();
        Self { buckets, folders, depth: Depth::new(READS_IN_FLIGHT), failure }
    }
}

#[derive(Default)]
struct CachedListing {
    objects: BTreeMap<String, ObjectVersion>,
    folders: Vec<String>,
}

/// The size and the ETag of an object.
type ObjectVersion = (u64, Option<String>);

impl Client {
    pub fn find(self: &Arc<Self>, path: &Path) -> io::Result<FileSpan> {
        let name = path.file_name().and_then(|name| name.to_str());
        let parent = path.parent().filter(|parent| is_url(parent));
        let (name, parent) = name.zip(parent).ok_or_else(missing)?;
        let found = self.with_folder(parent, |folder| folder.objects.get(name).cloned())?;
        self.open(path, found.ok_or_else(missing)?)
    }

    pub fn find_without_listing(self: &Arc<Self>, path: &Path) -> io::Result<FileSpan> {
        let (bucket, key) = self.locate(path)?;
        let head = async move {
            match bucket.get_opts(&key, GetOptions { head: true, ..GetOptions::default() }).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                answer => answer.map(|it| Some(it.meta)),
            }
        };
        let found = block_on(self.request(path, head))?.ok_or_else(missing)?;
        self.open(path, (found.size, found.e_tag))
    }

    fn open(self: &Arc<Self>, path: &Path, (size, etag): ObjectVersion) -> io::Result<FileSpan> {
        let (bucket, key) = self.locate(path)?;
        let object =
            Object { client: Arc::clone(self), path: path.into(), bucket, key, size, etag };
        Ok(FileSpan::remote_at(path, Arc::new(object), size))
    }

    pub fn list(&self, path: &Path) -> io::Result<FolderListing> {
        let listing = self.with_folder(path, |folder| FolderListing {
            files: folder.objects.keys().cloned().collect(),
            folders: folder.folders.clone(),
        })?;
        if listing.files.is_empty() && listing.folders.is_empty() {
            return Err(io::Error::new(io::ErrorKind::NotFound, "no object has this prefix"));
        }
        Ok(listing)
    }

    pub fn forget_listings(&self, below: &Path) {
        lock(&self.folders).retain(|path, _| !path.starts_with(below));
    }

    fn with_folder<R>(&self, path: &Path, look: impl FnOnce(&CachedListing) -> R) -> io::Result<R> {
        let (bucket, key) = self.locate(path)?;
        let slot = Arc::clone(lock(&self.folders).entry(path.to_owned()).or_default());
        let fetch = || {
            if self.is_known_to_be_absent(path) {
                return Some(CachedListing::default());
            }
            let prefix = key.clone();
            let list = async move { bucket.list_with_delimiter(Some(&prefix)).await };
            let listed = block_on(self.request(path, list)).ok()?;
            // Some programs mark a folder with an empty object that has the folder's name.
            let objects = listed.objects.into_iter().filter(|it| it.location != key);
            let objects = objects
                .filter_map(|it| Some((it.location.filename()?.to_owned(), (it.size, it.e_tag))));
            let folders = listed.common_prefixes.iter().filter_map(Key::filename);
            Some(CachedListing {
                objects: objects.collect(),
                folders: folders.map(Into::into).collect(),
            })
        };
        slot.get_or_init(fetch).as_ref().map(look).ok_or_else(|| self.stop(String::new()))
    }

    /// Returns whether the parent of `folder` has been listed without it, which saves a request.
    fn is_known_to_be_absent(&self, folder: &Path) -> bool {
        let folders = lock(&self.folders);
        let parent = folder.parent().and_then(|parent| folders.get(parent)?.get()?.as_ref());
        let lacks = |(parent, name): (&CachedListing, &OsStr)| {
            !parent.folders.iter().any(|it| name == &**it)
        };
        parent.zip(folder.file_name()).is_some_and(lacks)
    }

    fn locate(&self, path: &Path) -> io::Result<(Arc<AmazonS3>, Key)> {
        let invalid = |why: &dyn fmt::Display| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("not a valid S3 address: {why}"))
        };
        let text = path.to_str().and_then(|text| text.strip_prefix(SCHEME));
        let text = text.ok_or_else(|| invalid(&"it is not UTF-8"))?;
        let (name, key) = text.split_once('/').unwrap_or((text, ""));
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || ".-_".contains(it);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(invalid(&"it must begin with s3:// and the name of a bucket"));
        }
        let key = Key::parse(key).map_err(|error| invalid(&error))?;
        let mut buckets = lock(&self.buckets);
        if !buckets.contains_key(name) {
            let bucket = connect(name).map_err(|why| self.stop(why))?;
            buckets.insert(name.to_owned(), Arc::new(bucket));
        }
        Ok((Arc::clone(&buckets[name]), key))
    }

    /// Makes a request about `path`. After one request has failed, all later ones fail too.
    async fn request<T: Send + 'static>(
        &self,
        path: &Path,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        if self.failure.get().is_some() {
            return Err(self.stop(String::new()));
        }
        let runtime = RUNTIME.as_ref().map_err(|error| self.stop(error.to_string()))?;
        // Dropping the set cancels the request.
        let mut task = JoinSet::new();
        task.spawn_on(request, runtime.handle());
        let answer = task.join_next().await.expect("the set has a task");
        let answer = answer.map_err(|error| self.stop(error.to_string()))?;
        answer.map_err(|error| self.stop(explain(path, &error)))
    }

    /// Records the first failure, and returns an error that stops the work and is not reported as
    /// damage.
    fn stop(&self, why: String) -> io::Error {
        io::Error::other(readstream::Error::Source(self.failure.get_or_init(|| why).clone().into()))
    }
}

fn missing() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "there is no such object")
}

fn connect(bucket: &str) -> Result<AmazonS3, String> {
    // This fails only if the program that embeds this crate has installed another provider.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds quickly")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    let setting = |key| builder.get_config_value(&key);
    let endpoint = setting(AmazonS3ConfigKey::S3Endpoint).or(setting(AmazonS3ConfigKey::Endpoint));
    let builder = match endpoint {
        Some(endpoint) if endpoint.starts_with("http://") => builder.with_allow_http(true),
        Some(endpoint) if !endpoint.starts_with("https://") => {
            return Err("AWS_ENDPOINT_URL must begin with https:// or http://".to_owned());
        }
        _ => builder,
    };
    let attempts = match env::var("AWS_MAX_ATTEMPTS") {
        Ok(text) => text.parse().map_err(|_| "AWS_MAX_ATTEMPTS is not a number")?,
        Err(_) => DEFAULT_ATTEMPTS,
    };
    let max_retries = attempts.saturating_sub(1);
    let retry = RetryConfig { backoff: BACKOFF, max_retries, retry_timeout: RETRY_TIMEOUT };
    builder.with_retry(retry).build().map_err(|error| format!("the settings for S3: {error}"))
}

/// Words an error. A server's answer can contain the access key or the session token, so only its
/// error code is shown.
fn explain(path: &Path, error: &object_store::Error) -> String {
    use object_store::Error::{NotFound, Precondition};
    let (path, text) = (path.display(), error.to_string());
    let between = |start: &str, end: &str| Some(text.split_once(start)?.1.split_once(end)?.0);
    let status = between("status code: ", ":");
    let code = between("<Code>", "</Code>").map(|code| format!(" ({code})")).unwrap_or_default();
    match (error, status) {
        (NotFound { .. } | Precondition { .. }, _) if !code.contains("NoSuchBucket") => {
            format!("{path} was removed or replaced while it was being read")
        }
        (_, Some(status)) if status.starts_with(['3', '4']) => format!(
            "S3 refused the request for {path}: {status}{code}; check the bucket's name, \
             AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION"
        ),
        (_, Some(status)) => format!("S3 kept failing for {path}: {status}{code}"),
        (_, None) => {
            let causes =
                std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
            let root = causes.last().map(ToString::to_string).unwrap_or_default();
            let url = between(" http", " ").map(|url| url.split('?').next().unwrap_or(url));
            let url = url.map(|url| format!(" to http{url}")).unwrap_or_default();
            format!("the request{url} for {path} failed: {root}")
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("failure", &self.failure).finish_non_exhaustive()
    }
}

/// Responses arrive in bursts, so a scan at 2 GB/s with a latency of 30 ms needs about twice the
/// 60 MB that those two figures give. With 32 reads of 2 MB, it was 20% slower.
const READ_BYTES: usize = 2 << 20;
const READS_IN_FLIGHT: u32 = 64;

#[derive(Clone)]
struct Object {
    client: Arc<Client>,
    path: Arc<Path>,
    bucket: Arc<AmazonS3>,
    key: Key,
    size: u64,
    etag: Option<String>,
}

impl Object {
    async fn fetch(self, range: Range<u64>) -> io::Result<Bytes> {
        let Self { client, path, bucket, key, size, etag } = self;
        let range = range.start..range.end.min(size);
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let asked = range.end - range.start;
        let options =
            GetOptions { range: Some(range.into()), if_match: etag, ..GetOptions::default() };
        let get = async move { bucket.get_opts(&key, options).await?.bytes().await };
        let bytes = client.request(&path, get).await?;
        if bytes.len() as u64 != asked {
            let (path, len) = (path.display(), bytes.len());
            return Err(client.stop(format!("S3 sent {len} of {asked} bytes of {path}")));
        }
        Ok(bytes)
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
