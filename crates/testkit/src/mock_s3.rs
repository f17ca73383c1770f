//! A mock S3 server on loopback. It serves a folder as one bucket, and can simulate failures.
//!
//! It supports only the requests that pgscan makes: `ListObjectsV2`, `HeadObject` and a ranged
//! `GetObject`. The XML API of Google Cloud Storage has the same requests, so the mock stands in for
//! that too. The live tests use real servers for S3 and Azure.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

/// The name of the only bucket.
pub const BUCKET: &str = "backups";
/// The dummy secret key, which pgscan must never print.
pub const SECRET: &str = "dummy-secret";
const MODIFIED: &str = "last-modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n";

/// The failures and delays that the server simulates.
#[derive(Clone, Debug, Default)]
pub struct Behaviour {
    /// Whether an empty folder is listed, as it is if the uploader has marked it with an object.
    pub marks_folders: bool,
    /// The maximum number of names in one page of a listing. The default is 1000.
    pub page_size: Option<usize>,
    /// Every nth request gets the status 503.
    pub busy_every: Option<u64>,
    /// Every nth response body is cut off halfway.
    pub cut_every: Option<u64>,
    /// Every request whose URL contains the first text gets the second as its whole response.
    pub canned: Option<(String, String)>,
    /// The time before each response.
    pub latency: Duration,
}

impl Behaviour {
    /// Gives a fixed answer to every request whose URL contains `target`. Each of the `headers` must
    /// end in CR LF.
    pub fn answering(target: &str, status: u16, headers: &str, body: &str) -> Self {
        Self {
            canned: Some((target.to_owned(), response(status, headers, body))),
            ..Self::default()
        }
    }

    /// Gives an error with this status and code to every request whose URL contains `target`.
    pub fn failing(target: &str, status: u16, code: &str) -> Self {
        Self::answering(target, status, "", &error_body(code))
    }
}

/// What the server has done so far.
#[derive(Debug, Default)]
pub struct Counts {
    /// The number of requests.
    pub requests: AtomicU64,
    /// The number of responses with the status 503.
    pub busy: AtomicU64,
    /// The number of bodies that were cut off.
    pub cut: AtomicU64,
    /// The number of listings that continued an earlier one.
    pub later_pages: AtomicU64,
    /// The number of requests that had [`SECRET`] as their bearer token.
    pub with_token: AtomicU64,
    /// The bytes of objects that were sent.
    pub body_bytes: AtomicU64,
    bodies: AtomicU64,
    is_stopped: AtomicBool,
}

#[derive(Clone)]
struct Server {
    root: PathBuf,
    behaviour: Behaviour,
    counts: Arc<Counts>,
}

/// A server that runs until it is dropped.
#[derive(Debug)]
pub struct MockS3 {
    /// Its counters.
    pub counts: Arc<Counts>,
    address: SocketAddr,
}

/// Removes every endpoint, proxy and credential of any cloud from a command's environment.
pub fn without_clouds(command: &mut Command) -> &mut Command {
    const PREFIXES: [&str; 7] =
        ["AWS_", "AZURE_", "AZURITE_", "CLOUDSDK_", "GOOGLE_", "SERVICE_ACCOUNT", "STORAGE_"];
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if PREFIXES.iter().any(|it| upper.starts_with(it)) || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}

/// Gives a command an endpoint and dummy keys for S3 and Google Cloud Storage, and no others.
pub fn point_at(command: &mut Command, address: SocketAddr) -> &mut Command {
    let endpoint = format!("http://{address}");
    without_clouds(command).env("AWS_ENDPOINT_URL", &endpoint).env("AWS_REGION", "us-east-1");
    command.env("AWS_ACCESS_KEY_ID", "dummy").env("AWS_SECRET_ACCESS_KEY", SECRET);
    command.env("STORAGE_EMULATOR_HOST", endpoint).env("CLOUDSDK_AUTH_ACCESS_TOKEN", SECRET);
    command.env("AWS_EC2_METADATA_DISABLED", "true")
}

impl MockS3 {
    /// Serves the files under `root`, on a free port.
    pub fn start(root: &Path, behaviour: Behaviour) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, counts) = (listener.local_addr().unwrap(), Arc::<Counts>::default());
        let server = Server { root: root.to_owned(), behaviour, counts: Arc::clone(&counts) };
        thread::spawn(move || {
            let is_running = |_: &_| !server.counts.is_stopped.load(Relaxed);
            for connection in listener.incoming().flatten().take_while(is_running) {
                let server = server.clone();
                thread::spawn(move || server.serve(connection));
            }
        });
        Self { counts, address }
    }

    /// Makes a command use this server. See [`point_at`].
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        point_at(command, self.address)
    }
}

impl Drop for MockS3 {
    fn drop(&mut self) {
        self.counts.is_stopped.store(true, Relaxed);
        _ = TcpStream::connect(self.address);
    }
}

impl Server {
    fn serve(&self, mut out: TcpStream) -> io::Result<()> {
        out.set_nodelay(true)?;
        let mut lines = BufReader::new(out.try_clone()?).lines().map_while(Result::ok);
        while let Some(request) = lines.next() {
            let headers: Vec<_> = lines.by_ref().take_while(|line| !line.is_empty()).collect();
            let range = headers.iter().find_map(|line| line.strip_prefix("range: bytes="));
            let has_token = headers.contains(&format!("authorization: Bearer {SECRET}"));
            self.counts.with_token.fetch_add(has_token.into(), Relaxed);
            let (method, target) = request.trim_end_matches(" HTTP/1.1").split_once(" /").unwrap();
            match method {
                "GET" => self.answer(target, range, &mut out)?,
                "HEAD" => self.send_head(target, &mut out)?,
                _ => panic!("pgscan must only read, but it sent {request}"),
            }
        }
        Ok(())
    }

    fn answer(&self, target: &str, range: Option<&str>, out: &mut TcpStream) -> io::Result<()> {
        thread::sleep(self.behaviour.latency);
        let number = self.counts.requests.fetch_add(1, Relaxed) + 1;
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        if let Some((_, canned)) =
            self.behaviour.canned.as_ref().filter(|it| target.contains(&it.0))
        {
            return out.write_all(canned.as_bytes());
        } else if self.behaviour.busy_every.is_some_and(|every| number.is_multiple_of(every)) {
            self.counts.busy.fetch_add(1, Relaxed);
            return error(out, 503, "SlowDown");
        }
        match path.split_once('/').unwrap_or((path, "")) {
            (BUCKET, "") => send(out, 200, &self.listing(query)),
            (BUCKET, key) => match File::open(self.root.join(decode(key))) {
                Ok(file) if file.metadata()?.is_file() => {
                    self.send_range(file, range.expect("every read has a range"), out)
                }
                _ => error(out, 404, "NoSuchKey"),
            },
            _ => error(out, 404, "NoSuchBucket"),
        }
    }

    fn send_head(&self, target: &str, out: &mut TcpStream) -> io::Result<()> {
        thread::sleep(self.behaviour.latency);
        self.counts.requests.fetch_add(1, Relaxed);
        let (_, key) = target.split_once('/').unwrap();
        let Ok(size) = self.root.join(decode(key)).metadata().map(|it| it.len()) else {
            return send(out, 404, "");
        };
        let head = format!(
            "HTTP/1.1 200 OK\r\ncontent-length: {size}\r\netag: \"{size}\"\r\n{MODIFIED}\r\n"
        );
        out.write_all(head.as_bytes())
    }

    fn send_range(&self, mut file: File, range: &str, out: &mut TcpStream) -> io::Result<()> {
        let (first, last) = range.split_once('-').unwrap();
        let (first, last): (u64, u64) = (first.parse().unwrap(), last.parse().unwrap());
        let size = file.metadata()?.len();
        if first >= size {
            return error(out, 416, "InvalidRange");
        }
        let last = last.min(size - 1);
        let len = last + 1 - first;
        let head = format!(
            "HTTP/1.1 206 Partial Content\r\ncontent-length: {len}\r\netag: \"{size}\"\r\n\
             {MODIFIED}content-range: bytes {first}-{last}/{size}\r\n\r\n"
        );
        out.write_all(head.as_bytes())?;
        let number = self.counts.bodies.fetch_add(1, Relaxed) + 1;
        let is_cut = self.behaviour.cut_every.is_some_and(|every| number.is_multiple_of(every));
        file.seek(io::SeekFrom::Start(first))?;
        let sent = if is_cut { len / 2 } else { len };
        self.counts.body_bytes.fetch_add(sent, Relaxed);
        io::copy(&mut BufReader::with_capacity(256 << 10, file.take(sent)), out)?;
        if is_cut {
            self.counts.cut.fetch_add(1, Relaxed);
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(())
    }

    fn listing(&self, query: &str) -> String {
        let query: HashMap<_, _> =
            query.split('&').filter_map(|pair| pair.split_once('=')).collect();
        let prefix = query.get("prefix").map(|it| decode(it)).unwrap_or_default();
        let skipped = query.get("continuation-token").map_or(0, |it| it.parse().unwrap());
        self.counts.later_pages.fetch_add((skipped > 0).into(), Relaxed);
        let entries = fs::read_dir(self.root.join(&prefix)).into_iter().flatten().flatten();
        let is_marked = |it: &Path| self.behaviour.marks_folders && it.is_dir();
        let is_listed = |it: &PathBuf| is_marked(it) || has_objects(it);
        let mut paths: Vec<_> = entries.map(|it| it.path()).filter(is_listed).collect();
        paths.sort();
        let end = skipped + self.behaviour.page_size.unwrap_or(1000);
        let describe = |path: &PathBuf| {
            let key = format!("{prefix}{}", path.file_name().unwrap().display());
            match path.metadata().unwrap().len() {
                _ if path.is_dir() => {
                    format!("<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
                }
                size => format!(
                    "<Contents><Key>{key}</Key><Size>{size}</Size><ETag>\"{size}\"</ETag>\
                     <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                ),
            }
        };
        let mut page: Vec<_> = paths.iter().take(end).skip(skipped).map(describe).collect();
        page.sort();
        if end < paths.len() {
            page.push(format!("<NextContinuationToken>{end}</NextContinuationToken>"));
        }
        format!("<ListBucketResult>{}</ListBucketResult>", page.concat())
    }
}

/// Returns whether a path would appear in S3, which has no empty folders and no dangling links.
fn has_objects(path: &Path) -> bool {
    path.is_file()
        || fs::read_dir(path).into_iter().flatten().flatten().any(|it| has_objects(&it.path()))
}

/// Like Amazon's errors, this contains a credential, which pgscan must not print.
fn error_body(code: &str) -> String {
    format!("<Error><Code>{code}</Code><Token-0>{SECRET}</Token-0></Error>")
}

fn error(out: &mut TcpStream, status: u16, code: &str) -> io::Result<()> {
    send(out, status, &error_body(code))
}

fn send(out: &mut TcpStream, status: u16, body: &str) -> io::Result<()> {
    out.write_all(response(status, "", body).as_bytes())
}

fn response(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

/// Decodes the percent escapes of a URL. The names in the tests are ASCII.
fn decode(text: &str) -> String {
    let mut parts = text.split('%');
    let first = parts.next().unwrap_or_default().to_owned();
    let escaped = |part: &str| {
        format!("{}{}", u8::from_str_radix(&part[..2], 16).unwrap() as char, &part[2..])
    };
    first + &parts.map(escaped).collect::<String>()
}
