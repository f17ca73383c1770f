//! Compares the reads of the look-ahead policy `Postgres18` with those of a real server, which
//! strace records.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use pgscan::pagefile::Relation;
use pgscan::pagefile::readstream::look_ahead::Postgres18;
use pgscan::pagefile::readstream::{BufferPool, IoMethod, PoolReader, StreamOptions};
use testkit::Cluster;

/// This is large enough that the backend's pin limit does not shorten its largest reads.
const SHARED_BUFFERS: usize = 131_072;

/// The first block and the number of blocks of each read.
type Reads = Vec<(u32, u32)>;

struct Scenario {
    query: &'static str,
    full_scan: bool,
    combine_limit: u32,
    /// The blocks that are cached before the query runs.
    cached: &'static [u32],
}

#[test]
#[ignore = "needs PostgreSQL 18 and strace: see scripts/install-postgres"]
fn postgres18_reads_what_the_server_reads() {
    if !testkit::is_selected(18) {
        return;
    }
    if let Err(error) = Command::new("strace").arg("-V").output() {
        return testkit::skip("the server's read sizes", format!("cannot run strace: {error}"));
    }
    let mut cluster = Cluster::builder(18).start();
    cluster.sql(
        "CREATE EXTENSION IF NOT EXISTS pg_prewarm;
         CREATE TABLE t AS SELECT generate_series(1, 200000) AS i;
         VACUUM FREEZE ANALYZE t;",
    );
    let file = cluster.data_dir().join(cluster.sql("SELECT pg_relation_filepath('t')").trim());
    cluster.stop();
    let relation = Relation::open(&file).unwrap();

    for (query, full_scan) in
        [("SELECT count(*) FROM t;", false), ("SELECT pg_prewarm('t');", true)]
    {
        let cold = [16, 5, 128].map(|combine_limit| (combine_limit, &[][..]));
        let partly_cached = [&[2, 40, 41, 500][..], &[0, 1, 9, 10, 11, 30], &[1, 3, 5, 7, 9, 11]];
        for (combine_limit, cached) in cold.into_iter().chain(partly_cached.map(|it| (16, it))) {
            let scenario = Scenario { query, full_scan, combine_limit, cached };
            let theirs = server_reads(&cluster, &relation, &scenario);
            assert!(theirs.len() > 5);
            assert_eq!(
                stream_reads(&relation, &scenario),
                theirs,
                "{query} {combine_limit} {cached:?}"
            );
        }
    }
}

/// Returns the reads of a server in single-user mode, which strace can start directly and which
/// begins with an empty buffer pool.
fn server_reads(cluster: &Cluster, relation: &Relation, scenario: &Scenario) -> Reads {
    let postgres = cluster.installation().command("postgres");
    let mut strace = Command::new("strace");
    let log = tempfile::NamedTempFile::new().unwrap();
    if nix::unistd::geteuid().is_root() {
        strace.args(["-u", "nobody"]);
    }
    strace.args(["-s0", "-e", "trace=pread64,preadv", "-P"]).arg(relation.path());
    strace.arg("-o").arg(log.path()).arg(postgres.get_program());
    strace.arg("--single").arg("-D").arg(cluster.data_dir()).current_dir("/");
    for setting in [
        "io_method=sync".to_owned(),
        "log_checkpoints=off".to_owned(),
        format!("shared_buffers={SHARED_BUFFERS}"),
        "io_max_combine_limit=128".to_owned(),
        format!("io_combine_limit={}", scenario.combine_limit),
    ] {
        strace.args(["-c", &setting]);
    }
    let spawned = strace.arg("postgres").stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
    let mut server = spawned.expect("cannot run strace");
    feed(server.stdin.take().unwrap(), scenario).unwrap();
    assert!(server.wait().unwrap().success());

    // Each line ends with `, <offset>) = <bytes>`.
    let parse = |line: &str| {
        let (call, bytes) = line.rsplit_once('=')?;
        let offset = call.trim_end().strip_suffix(')')?.rsplit_once(", ")?.1;
        Some((offset.parse::<u32>().ok()? / 8192, bytes.trim().parse::<u32>().ok()? / 8192))
    };
    let log = fs::read_to_string(log.path()).unwrap();
    log.lines().filter_map(parse).skip(scenario.cached.len()).collect()
}

fn feed(mut input: impl Write, scenario: &Scenario) -> io::Result<()> {
    for block in scenario.cached {
        writeln!(input, "SELECT pg_prewarm('t', 'buffer', 'main', {block}, {block});")?;
    }
    writeln!(input, "{}", scenario.query)
}

fn stream_reads(relation: &Relation, scenario: &Scenario) -> Reads {
    let pool = BufferPool::new(relation.storage(), SHARED_BUFFERS).unwrap();
    let options = StreamOptions::new().io_method(IoMethod::Sync).io_concurrency(16);
    for &block in scenario.cached {
        PoolReader::new(&pool, &options).unwrap().read(block, Default::default()).unwrap();
    }
    let reads = Arc::new(Mutex::new(Reads::new()));
    let log = Arc::clone(&reads);
    let mut stream = options
        .look_ahead(Postgres18::default())
        .io_combine_limit(scenario.combine_limit)
        .full_scan(scenario.full_scan)
        .trace(move |read| log.lock().unwrap().push((read.blocks.start, read.blocks.len() as u32)))
        .open(&pool, 0..relation.block_count())
        .unwrap();
    while stream.next_page().unwrap().is_some() {}
    reads.lock().unwrap().clone()
}
