//! Remakes `fixtures/clusters/pg<major>.tar.zst` and `fixtures/demo.tar.zst`.

use std::fs;

use testkit::cluster_fixtures::{self, Answers};
use testkit::fixtures::{self, ANSWERS_FILE};
use testkit::shop::{self, SHOP};
use testkit::{Cluster, Copied};

use crate::pack;

pub const DEMO_MAJOR: u32 = 18;
/// The demo must stay small, because every clone of the repository has every version of it.
const MAX_DEMO_BYTES: u64 = 4_000_000;

/// The pages that `pageinspect` decodes: the relation, its access method, and the blocks.
const PAGES: [(&str, &str, &[u32]); 3] = [
    ("orders", "heap", &[0, 12]),
    ("orders_pkey", "btree", &[0, 1, 3, 4]),
    ("orders_by_hash", "hash", &[0, 1]),
];

/// Remakes the cluster of one major version.
pub fn remake(major: u32, checksums: bool) {
    let mut cluster = shop::build(major, checksums, |_| {});
    // Copy the files before querying the server, because the queries set hint bits.
    let copied = stop_and_copy(&mut cluster);
    cluster.start();
    let blocks = PAGES
        .iter()
        .flat_map(|&(name, method, blocks)| blocks.iter().map(move |&it| (name, method, it)));
    let pages = blocks
        .filter_map(|(name, method, block)| cluster.inspect(SHOP, name, method, block))
        .collect();
    let answers = Answers { pages, census: cluster.census().without_catalog_figures() };

    let answers = serde_json::to_vec(&answers).expect("the answers are plain data");
    fs::write(copied.home().join(ANSWERS_FILE), answers).expect("cannot write the answers");
    let bytes = pack::cluster(&copied, &cluster_fixtures::archive(major));
    println!("fixtures/clusters/pg{major}.tar.zst: {} kB", bytes / 1024);
}

/// Remakes the cluster that the README's first command reads.
pub fn remake_demo() {
    let mut cluster = Cluster::builder(DEMO_MAJOR).start();
    cluster.sql("CREATE DATABASE shop");
    cluster.sql_in("shop", include_str!("demo.sql"));
    let bytes = pack::cluster(&stop_and_copy(&mut cluster), &fixtures::path("demo.tar.zst"));
    println!("fixtures/demo.tar.zst: {} kB", bytes / 1024);
    assert!(bytes <= MAX_DEMO_BYTES, "the demo is larger than {MAX_DEMO_BYTES} bytes");
}

/// Of the WAL, the copy has only the pages up to the last checkpoint. A server starts on that, and
/// tests need not unpack and pack 16 MB of zeros.
fn stop_and_copy(cluster: &mut Cluster) -> Copied {
    cluster.sql("SELECT pg_switch_wal(); CHECKPOINT");
    let name = cluster.sql("SELECT pg_walfile_name(pg_current_wal_insert_lsn())");
    cluster.stop();
    let (copied, path) = (cluster.copy(), format!("pg_wal/{name}"));
    let segment = fs::read(cluster.data_dir().join(&path)).expect("cannot read the WAL");
    fs::create_dir(copied.path.join("pg_wal")).expect("cannot make a directory");
    // Each page has its own LSN. A reused segment has older ones after the end of the WAL.
    let lsn = |page: &[u8]| u64::from_le_bytes(page[8..16].try_into().expect("it has 8 bytes"));
    let is_written = |(page, at): &(&[u8], u64)| lsn(page) == lsn(&segment) + at * 8192;
    let len = segment.chunks(8192).zip(0..).take_while(is_written).count() * 8192;
    fs::write(copied.path.join(path), &segment[..len]).expect("cannot write the WAL");
    copied
}
