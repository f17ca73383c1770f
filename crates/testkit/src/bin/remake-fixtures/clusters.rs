//! Remakes `fixtures/clusters/pg<major>.tar.zst`.

use std::fs;

use testkit::cluster_fixtures::{self, Answers};
use testkit::fixtures::ANSWERS_FILE;
use testkit::shop::{self, SHOP};

use crate::pack;

/// The relation, its access method, and the blocks to decode.
const PAGES: [(&str, &str, &[u32]); 3] = [
    ("orders", "heap", &[0, 12]),
    ("orders_pkey", "btree", &[0, 1, 3, 4]),
    ("orders_by_hash", "hash", &[0, 1]),
];

/// Returns the archive's size.
pub fn remake(major: u32, checksums: bool) -> u64 {
    let mut cluster = shop::build(major, checksums, |_| {});
    cluster.stop();
    // Before the server is asked, which would set the hint bits.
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
    pack::cluster(&copied, &cluster_fixtures::archive(major))
}
