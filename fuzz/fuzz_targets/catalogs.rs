//! Fuzzes the catalog reader. The input is one page, which becomes the first page of one of a
//! fixture's catalogs, so that its rows take precedence over the original ones.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use datadir::{Columns, DataDir, OpenOptions};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pgscan_fuzz::pages::{self, BLOCK};
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{fixture, patch, scan_options, scratch, write};

/// The catalogs in the same order as in `scripts/fuzz`, each with the number of pages to keep.
const CATALOGS: [(&str, usize); 11] = [
    ("pg_class", 99),
    ("pg_database", 1),
    ("pg_tablespace", 1),
    ("pg_namespace", 1),
    ("pg_am", 1),
    ("pg_index", 1),
    ("pg_inherits", 1),
    ("pg_attribute", 0),
    ("pg_opclass", 1),
    ("pg_collation", 0),
    ("pg_type", 0),
];

static CLUSTERS: LazyLock<[(DataDir, [PathBuf; 11]); 3]> =
    LazyLock::new(|| [18, 15, 12].map(prune));

/// Copies the files that are needed to read the catalogs of the database `shop`. A page of zeros is
/// inserted at the start of each catalog, for the input to overwrite.
fn prune(major: u32) -> (DataDir, [PathBuf; 11]) {
    let (from, to) = (fixture(major), scratch().join(major.to_string()));
    let (whole, options) = (DataDir::open(&from).unwrap(), scan_options());
    let databases = whole.databases(&options).unwrap().list;
    let shop = databases.iter().find(|it| it.name == "shop").unwrap();
    let entries = whole.catalog(shop, Columns::None, &options).unwrap().entries;
    let map = format!("base/{}/pg_filenode.map", shop.oid);
    for name in
        ["global/pg_control", "global/pg_filenode.map", "pg_xact/0000", "pg_xact/0001", &map]
    {
        write(to.join(name), &fs::read(from.join(name)).unwrap());
    }
    let paths = CATALOGS.map(|(name, pages)| {
        let entry = entries.iter().find(|it| it.name == name).unwrap();
        let path: &Path = entry.path.as_ref().unwrap();
        let mut bytes = fs::read(from.join(path)).unwrap();
        bytes.truncate(pages * BLOCK);
        write(to.join(path), &[vec![0; BLOCK], bytes].concat())
    });
    (OpenOptions::new().checksums(false).open(to).unwrap(), paths)
}

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    let Some(page) = bytes.get(..BLOCK) else { return };
    let (dir, paths) = &CLUSTERS[usize::from(settings.byte()) % CLUSTERS.len()];
    let (path, options) = (&paths[usize::from(settings.byte()) % paths.len()], scan_options());
    patch(path, 0, page);
    for database in dir.databases(&options).unwrap().list {
        let entries = dir.catalog(&database, Columns::All, &options).unwrap().entries;
        for entry in &entries {
            let _ = (entry.lineage().count(), entry.toast_of());
            dir.collation_use(&database, entry, &options).unwrap();
        }
        let indexes = entries.iter().filter_map(|entry| entry.index.as_ref());
        let described = indexes.filter(|index| !index.descriptor.columns.is_empty());
        if let Some(index) = described.cycle().nth(settings.byte().into()) {
            dir.resolve_orders(&database, &mut index.descriptor.clone(), &options).unwrap();
        }
    }
    patch(path, 0, &[0; BLOCK]);
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pages::mutate(input, size, max_size, seed)
});
