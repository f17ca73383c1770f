//! Turns the WAL of a backup into first inputs for the fuzz targets `wal_records` and `wal_redo`.
//!
//! ```sh
//! cargo run -p pgscan-wal --example fuzz_seeds BACKUP CORPUS
//! ```

use std::collections::{HashMap, HashSet};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use pagefile::{Cluster, Directory, Files, MajorVersion};
use pgscan_wal::WalDirectory;
use pgscan_wal::inspect::{RecordView, for_each_record};

const BLOCK: usize = 8192;
/// The number of records in one input of `wal_records`.
const RECORDS: usize = 6;

fn main() -> Result<(), Box<dyn Error>> {
    let [backup, corpus] = &env::args_os().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: fuzz_seeds BACKUP CORPUS".into());
    };
    let files: Arc<dyn Files> = Arc::new(Directory::new(backup));
    let cluster = Cluster::read(&*files)?;
    let version = (cluster.control.version.0 - MajorVersion::OLDEST.0) as u8;

    let (mut seeds, mut pages, mut seen) = (Vec::new(), HashMap::new(), HashSet::new());
    let mut recent: Vec<Vec<u8>> = Vec::new();
    let visit = |record: &RecordView<'_>| {
        if let Ok(len) = u16::try_from(record.bytes.len()) {
            recent.drain(..recent.len().saturating_sub(RECORDS - 1));
            recent.push([&len.to_le_bytes(), record.bytes].concat());
        }
        if seen.insert((record.rmgr, record.info, None)) {
            seeds.push(("wal_records", [vec![version, 0, 0, 0], recent.concat()].concat()));
        }
        for block in record.blocks() {
            let page = pages.entry((block.path(), block.block)).or_insert_with(|| vec![0; BLOCK]);
            let kind = (block.id, block.applies_image, record.bytes.len().ilog2());
            if seen.insert((record.rmgr, record.info, Some(kind))) {
                seeds.push(("wal_redo", [&[version, block.id][..], page, record.bytes].concat()));
            }
            if block.redo(page).is_none() {
                block.restore_image(page);
            }
        }
    };
    for_each_record(&*files, &cluster, &WalDirectory::new(Arc::clone(&files), "pg_wal"), visit)?;

    for (number, (target, seed)) in seeds.into_iter().enumerate() {
        let directory = Path::new(corpus).join(target);
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(format!("seed-{version}-{number}")), seed)?;
    }
    Ok(())
}
