//! Remakes `fixtures/clusters/pg<major>.tar.zst`.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use testkit::cluster_fixtures::{self, Answers};
use testkit::fixtures::ANSWERS_FILE;
use testkit::shop::{self, SHOP};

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

    // These name directories of the machine that made them.
    for file in ["postmaster.opts", "postgresql.auto.conf"] {
        fs::remove_file(copied.path.join(file)).expect("the server wrote it");
    }
    let answers = serde_json::to_vec(&answers).expect("the answers are plain data");
    fs::write(copied.home().join(ANSWERS_FILE), answers).expect("cannot write the answers");
    let archive = cluster_fixtures::archive(major);
    pack(copied.home(), &archive).unwrap_or_else(|error| panic!("{}: {error}", archive.display()))
}

fn pack(directory: &Path, archive: &Path) -> io::Result<u64> {
    fs::create_dir_all(archive.parent().expect("it has a directory"))?;
    let mut encoder = zstd::Encoder::new(File::create(archive)?, 19)?;
    // Wide enough to see that the databases are nearly the same.
    encoder.window_log(25)?;
    encoder.long_distance_matching(true)?;
    encoder.include_checksum(true)?;
    let mut builder = tar::Builder::new(encoder);
    builder.mode(tar::HeaderMode::Deterministic);
    builder.sparse(false);
    builder.append_dir_all("", directory)?;
    Ok(builder.into_inner()?.finish()?.metadata()?.len())
}
