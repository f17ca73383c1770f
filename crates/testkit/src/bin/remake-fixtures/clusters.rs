//! Remakes `fixtures/clusters/pg<major>.tar.zst` and `fixtures/demo.tar.zst`.

use std::fs;

use testkit::Cluster;
use testkit::cluster_fixtures::{self, Answers};
use testkit::fixtures::{self, ANSWERS_FILE};
use testkit::shop::{self, SHOP};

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
    cluster.stop();
    // Copy the files before querying the server, because the queries set hint bits.
    let copied = cluster.copy();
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
    cluster.stop();
    let bytes = pack::cluster(&cluster.copy(), &fixtures::path("demo.tar.zst"));
    println!("fixtures/demo.tar.zst: {} kB", bytes / 1024);
    assert!(bytes <= MAX_DEMO_BYTES, "the demo is larger than {MAX_DEMO_BYTES} bytes");
}
