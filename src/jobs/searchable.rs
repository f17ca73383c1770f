//! Finding and preparing an index for `scan` and `lookup`.

use std::hint;
use std::sync::Arc;

use datadir::{DataDir, Encoding, Entry, Quoted};
use pagefile::{Findings, Fork, IndexDescriptor, KeyOrder, PageSource};

use crate::{Error, Job, Pattern, Subject};

/// An upper bound on the memory that a pool needs for the bookkeeping of one block.
const FRAME_OVERHEAD_BYTES: usize = 256;
/// A pool is not shrunk below this size, because look-ahead can pin only a quarter of its frames.
const MIN_USEFUL_FRAMES: u64 = 4096;

/// Returns the only index of `table` that matches `name`.
pub(super) fn find(
    entries: &[Arc<Entry>],
    table: &Arc<Entry>,
    name: &Pattern,
) -> Result<Arc<Entry>, Error> {
    let indexes = entries.iter().filter(|it| it.table().is_some_and(|it| Arc::ptr_eq(it, table)));
    let is_in_database = table.database.as_ref().is_none_or(|it| name.can_match_in(&it.name));
    match indexes.clone().filter(|it| is_in_database && name.matches(it)).collect::<Vec<_>>()[..] {
        [one] => Ok(Arc::clone(one)),
        [] => Err(Error::NoIndex {
            table: table.to_string(),
            pattern: name.to_string(),
            indexes: indexes.map(|index| Quoted(&index.name).to_string()).collect(),
        }),
        ref several => {
            Err(Error::NotOne { choices: several.iter().map(|it| it.to_string()).collect() })
        }
    }
}

pub(super) fn cannot_search(index: &Entry, why: impl ToString) -> Error {
    Error::Unsearchable { index: index.to_string(), why: why.to_string() }
}

/// Returns the definition of the index, or an error if it is not a valid B-tree.
pub(super) fn check(entry: &Arc<Entry>) -> Result<&IndexDescriptor, Error> {
    let why = match (entry.access_method.as_deref(), &entry.index) {
        (Some("btree"), Some(index)) if !index.valid => {
            "it is invalid, so it may lack entries or lead to the wrong rows".to_owned()
        }
        (Some("btree"), Some(index)) => match Subject::Relation(Arc::clone(entry)).why_opaque() {
            Some(why) => why,
            None => return Ok(&index.descriptor),
        },
        (Some(method), Some(_)) => format!("it is a {method} index, not a B-tree"),
        _ => "its definition is missing from the catalogs".to_owned(),
    };
    Err(cannot_search(entry, why))
}

impl Job<'_> {
    /// Returns the definition of an index with the sort orders of its keys, and the encoding of its
    /// text.
    pub(super) fn describe_keys(
        &self,
        dir: &DataDir,
        entry: &Arc<Entry>,
    ) -> Result<(IndexDescriptor, Encoding), Error> {
        let mut index = check(entry)?.clone();
        let unknown = |Findings { problems, doubts, .. }| {
            let cause = [problems, doubts].into_iter().find(|it| !it.is_empty());
            let cause = cause.map(|it| format!(": {it}")).unwrap_or_default();
            cannot_search(
                entry,
                format!("the sort order of its keys cannot be read from the catalogs{cause}"),
            )
        };
        let database = match &entry.database {
            Some(database) => Some(Arc::clone(database)),
            // This is a shared catalog's index, which the catalogs of every database describe.
            None => dir.databases(&self.scan)?.list.into_iter().find(|it| !it.is_half_dropped),
        };
        let database = database.ok_or_else(|| unknown(Findings::default()))?;
        let findings = dir.resolve_orders(&database, &mut index, &self.scan)?;
        if index.keys.is_empty() || index.keys.iter().any(|key| key.order == KeyOrder::Unresolved) {
            return Err(unknown(findings));
        }
        Ok((index, database.encoding))
    }
}

/// Returns an empty buffer pool that behaves like a pool of `bytes`, but may be smaller.
pub(super) fn pool(fork: &Arc<Fork>, bytes: u64) -> Result<PageSource, Error> {
    let block_size = fork.layout().block_size();
    if bytes < block_size as u64 {
        return Err(Error::PoolSize { bytes, block_size });
    }
    // Frames beyond the size of the fork would stay empty.
    let useful = (u64::from(fork.block_count()) + 1).max(MIN_USEFUL_FRAMES);
    let frames = (bytes / block_size as u64).min(useful) as usize;
    // Try the allocation first, because a failure inside the pool would abort the process.
    let (mut trial, bytes) = (Vec::<u8>::new(), frames * (block_size + FRAME_OVERHEAD_BYTES));
    trial.try_reserve_exact(bytes).map_err(|_| Error::PoolMemory { bytes: bytes as u64 })?;
    drop(hint::black_box(trial));
    Ok(PageSource::pooled(Arc::clone(fork), frames)?)
}
