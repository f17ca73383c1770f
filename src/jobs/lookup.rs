//! Looking up keys in a B-tree, to measure hit ratios for several sizes of buffer pool, and
//! preparing an index for any search.

use std::hint;
use std::sync::Arc;

use btree_stats::{Btree, Key, KeyError, PageAccesses};
use datadir::{Columns, DataDir, Encoding, Entry, Quoted};
use pagefile::{Findings, Fork, IndexDescriptor, IoReport, KeyOrder, PageSource, ReadError};

use crate::collations::order::OrderCheck;
use crate::job::Opened;
use crate::keys::KeyParser;
use crate::plan::{Plan, Survey, Target, Wanted};
use crate::warnings;
use crate::{Error, Job, KeyList, Pattern, Report, Subject};

/// The result of [`Job::lookup`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookups {
    /// The number of keys. All of them are looked up for each pool size.
    pub keys: u64,
    /// The result for each pool size, in the order in which the sizes were given.
    pub pools: Vec<Replay>,
}

/// The result of looking up all keys with one buffer pool, which starts empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replay {
    /// The size of the pool, in bytes.
    pub pool_size: u64,
    /// The number of keys that have an index entry that is not marked dead. The table is not read,
    /// so the row may not be visible.
    pub found: u64,
    /// The numbers of pool hits and of reads.
    pub accesses: PageAccesses,
}

impl Job<'_> {
    /// Looks up `keys` in the selected B-tree, once for each of `pool_sizes`, which are in bytes. A
    /// key with fewer columns than the index finds all entries that start with those columns.
    ///
    /// If fewer than half of the keys are found, the report has a warning of the kind
    /// [`FewKeysFound`](crate::WarningKind::FewKeysFound).
    ///
    /// # Errors
    /// Returns the errors of [every job](Job), and also [`Error::NotOne`], [`Error::WrongKind`],
    /// [`Error::NoCatalogs`], [`Error::Unsearchable`], [`Error::BadKey`], [`Error::PoolSize`] and
    /// [`Error::PoolMemory`].
    pub fn lookup(&self, keys: &KeyList<'_>, pool_sizes: &[u64]) -> Result<Report<Lookups>, Error> {
        self.run(|plan| plan.lookup(keys, pool_sizes))
    }
}

impl Plan<'_> {
    fn lookup(&self, keys: &KeyList<'_>, pool_sizes: &[u64]) -> Result<Report<Lookups>, Error> {
        let dir = match &self.input.opened {
            Opened::Cluster(dir) => dir,
            Opened::File(file) => return Err(Error::NoCatalogs(file.path().to_owned())),
        };
        let (mut survey, target) = Survey::of_one(self, Wanted::Indexes, Columns::OfIndexes)?;
        let (mut figures, mut findings) = (None, Findings::default());
        if let (Some(entry), Ok(fork)) = (target.subject.entry(), &target.fork) {
            let (index, encoding) = self.describe_keys(dir, entry, fork)?;
            let mut parser = KeyParser::new(&index, encoding);
            let list_name = keys.name;
            let keys = parser.list(keys)?;
            survey.report.warnings.append(&mut parser.warnings);

            findings = fork.findings().clone();
            let mut pools = Vec::new();
            for &pool_size in pool_sizes {
                let source = pool(fork, pool_size)?;
                match self.replay(&source, &index, &keys) {
                    Ok((found, io)) => {
                        let accesses = source.pool().map(PageAccesses::of).unwrap_or_default();
                        pools.push(Replay { pool_size, found, accesses });
                        survey.add_io(Some(io));
                    }
                    Err(LookupError::Key(why)) => return Err(cannot_search(entry, why)),
                    Err(LookupError::Read(error)) => {
                        error.record(&mut findings)?;
                        break;
                    }
                }
            }
            let is_whole = pools.len() == pool_sizes.len() && findings.problems.is_empty();
            if let Some(pool) = pools.first().filter(|_| is_whole) {
                survey.report.warnings.extend(parser.explain_missing(
                    list_name,
                    keys.len(),
                    pool.found,
                ));
            }
            figures = is_whole.then_some(Lookups { keys: keys.len() as u64, pools });
        }
        survey.finish_one(self, Target { is_read: true, ..target }, figures, findings)
    }

    /// Looks up every key. Returns how many were found, and the I/O counters.
    fn replay(
        &self,
        source: &PageSource,
        index: &IndexDescriptor,
        keys: &[Key],
    ) -> Result<(u64, IoReport), LookupError> {
        let options = self.scan.per_stream();
        let mut tree = Btree::open_with(source.clone(), index, self.libraries, options)
            .map_err(LookupError::Read)?;
        let mut found = 0;
        for key in keys {
            // A query reads all entries of a key, and they can span several leaves.
            let mut leaves = tree.lookup(key).map_err(LookupError::Key)?;
            let any = leaves.try_fold(false, |any, tids| tids.map(|it| any || !it.is_empty()));
            found += u64::from(any.map_err(LookupError::Read)?);
        }
        Ok((found, tree.io()))
    }
}

/// The reason why the lookups ended early.
enum LookupError {
    Key(KeyError),
    Read(ReadError),
}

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

impl Plan<'_> {
    /// Returns the definition of an index with the sort orders of its keys, and the encoding of its
    /// text.
    pub(super) fn describe_keys(
        &self,
        dir: &DataDir,
        entry: &Arc<Entry>,
        fork: &Arc<Fork>,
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
            None => self.any_database(dir)?,
        };
        let database = database.ok_or_else(|| unknown(Findings::default()))?;
        let findings = dir.resolve_orders(&database, &mut index, &self.scan)?;
        if index.keys.is_empty() || index.keys.iter().any(|key| key.order == KeyOrder::Unresolved) {
            return Err(unknown(findings));
        }
        self.check_order(entry, &index, fork)?;
        Ok((index, database.encoding))
    }

    /// A search silently misses keys in an index that is sorted by another collation library. So
    /// unless the catalogs show that the server had the same one, all keys are compared first.
    fn check_order(
        &self,
        entry: &Entry,
        index: &IndexDescriptor,
        fork: &Arc<Fork>,
    ) -> Result<(), Error> {
        let libraries = warnings::other_libraries(index, self.libraries);
        let Some(check) = OrderCheck::new(self, index).filter(|_| !libraries.is_empty()) else {
            return Ok(());
        };
        let (folded, _) = fork.scan(&self.scan, || check.fold(self))?;
        // Damage is reported if the search comes across it.
        let outcome = folded.fold.finish(fork, &mut Findings::default()).outcome;
        if outcome.by_library.is_none() && !outcome.is_not_verified {
            return Ok(());
        }
        let why = format!(
            "its keys are out of order under this machine's collation library, so a search would \
             miss some; {}",
            libraries.join(", and ")
        );
        Err(cannot_search(entry, why))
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
