//! What `scan` and `lookup` need of an index.

use std::hint;
use std::sync::Arc;

use datadir::{DataDir, Encoding, Entry, Quoted};
use pagefile::{Findings, Fork, IndexDescriptor, KeyOrder, PageSource};

use crate::{Error, Job, Pattern, Subject};

/// More than a pool needs to keep track of a block.
const FRAME_OVERHEAD_BYTES: usize = 256;

/// The one index of `table` that matches `name`.
pub(super) fn find(
    entries: &[Arc<Entry>],
    table: &Arc<Entry>,
    name: &Pattern,
) -> Result<Arc<Entry>, Error> {
    let indexes = entries.iter().filter(|it| it.table().is_some_and(|it| Arc::ptr_eq(it, table)));
    let is_reached = table.database.as_ref().is_none_or(|it| name.reaches(&it.name));
    match indexes.clone().filter(|it| is_reached && name.matches(it)).collect::<Vec<_>>()[..] {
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

pub(super) fn refusal(index: &Entry, why: impl ToString) -> Error {
    Error::Unsearchable { index: index.to_string(), why: why.to_string() }
}

/// Refuses an index that no search could trust.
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
    Err(refusal(entry, why))
}

impl Job<'_> {
    /// An index's definition with the orders of its keys, and the encoding of their text.
    pub(super) fn describe_keys(
        &self,
        dir: &DataDir,
        entry: &Arc<Entry>,
    ) -> Result<(IndexDescriptor, Encoding), Error> {
        let mut index = check(entry)?.clone();
        let unknown = |Findings { problems, doubts, .. }| {
            let cause = [problems, doubts].into_iter().find(|it| !it.is_empty());
            let cause = cause.map(|it| format!(": {it}")).unwrap_or_default();
            refusal(entry, format!("the catalogs do not tell how its keys are ordered{cause}"))
        };
        let database = match &entry.database {
            Some(database) => Some(Arc::clone(database)),
            // Every database describes the shared catalogs.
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

/// A cold pool that behaves as one of `bytes` does.
pub(super) fn pool(fork: &Arc<Fork>, bytes: u64) -> Result<PageSource, Error> {
    let block_size = fork.layout().block_size();
    if bytes < block_size as u64 {
        return Err(Error::PoolSize { bytes, block_size });
    }
    // Frames beyond the fork's size stay empty, but look-ahead may pin only a quarter of all.
    let useful = (u64::from(fork.block_count()) + 1).max(4096);
    let frames = (bytes / block_size as u64).min(useful) as usize;
    // A pool's own allocation would abort the process.
    let (mut trial, bytes) = (Vec::<u8>::new(), frames * (block_size + FRAME_OVERHEAD_BYTES));
    trial.try_reserve_exact(bytes).map_err(|_| Error::PoolMemory { bytes: bytes as u64 })?;
    drop(hint::black_box(trial));
    Ok(PageSource::pooled(Arc::clone(fork), frames)?)
}
