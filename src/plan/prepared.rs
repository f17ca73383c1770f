//! Finds the relations whose file a prepared transaction has dropped or replaced.
//!
//! The catalogs are read as a query sees them, so they still name the old file. But after its DDL
//! the transaction wrote only to the new one, so a table and its index need not agree.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use datadir::{DataDir, Entry};
use pagefile::format::two_phase::{DIRECTORY, TwoPhaseHeader, xid_in_name};
use pagefile::release::Release;
use pagefile::{FileSpan, Oid};

/// The limit allows a million relations.
const MAX_LIST_BYTES: u64 = 12 << 20;

/// A `RelFileLocator`: the tablespace, the database (0 for a shared catalog) and the file's number.
type Locator = [Oid; 3];

/// The files that `COMMIT PREPARED` would delete.
pub(crate) struct PendingDeletes(HashSet<Locator>);

impl PendingDeletes {
    /// A state file that cannot be read is left out, as it already has a warning.
    pub fn read(dir: &DataDir) -> Self {
        let (files, directory) = (dir.files(), Path::new(DIRECTORY));
        let release = Release::nearest(dir.cluster().control.version);
        let names = files.list(directory).unwrap_or_default().into_iter();
        let names = names.filter(|name| name.to_str().and_then(xid_in_name).is_some());
        let read = |name| read_list(&files.find(&directory.join(name))?, release);
        Self(names.flat_map(read).flatten().collect())
    }

    pub fn contains(&self, entry: &Entry) -> bool {
        let number = entry.path.as_ref().and_then(|it| it.file_name()?.to_str()?.parse().ok());
        let database = entry.database.as_ref().map_or(0, |it| it.oid);
        number.is_some_and(|number| self.0.contains(&[entry.tablespace.oid, database, number]))
    }
}

fn read_list(file: &FileSpan, release: &Release) -> io::Result<Vec<Locator>> {
    let bytes = file.read(0..release.prepared_header as u64)?;
    let header = TwoPhaseHeader::parse(&bytes, release).ok_or(io::ErrorKind::UnexpectedEof)?;
    let start = header.dropped_files.start;
    let list = file.read(start..header.dropped_files.end.min(start + MAX_LIST_BYTES))?;
    let words = list.as_chunks().0.as_chunks::<3>().0;
    Ok(words.iter().map(|it| it.map(u32::from_le_bytes)).collect())
}
