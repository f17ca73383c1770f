//! Remakes `fixtures/demo.tar.zst`, the cluster of the README's first command.

use testkit::{Cluster, fixtures};

use crate::pack;

pub const MAJOR: u32 = 18;
/// Every clone of the repository has every version of it.
const MOST_BYTES: u64 = 4_000_000;

pub fn remake() {
    let mut cluster = Cluster::builder(MAJOR).start();
    cluster.sql("CREATE DATABASE shop");
    cluster.sql_in("shop", include_str!("demo.sql"));
    cluster.stop();
    let bytes = pack::cluster(&cluster.copy(), &fixtures::path("demo.tar.zst"));
    println!("fixtures/demo.tar.zst: {} kB", bytes / 1024);
    assert!(bytes <= MOST_BYTES, "it must not have more than {MOST_BYTES} bytes");
}
