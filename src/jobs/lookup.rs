//! Looking up keys in a B-tree, to measure hit ratios for several sizes of buffer pool.

use btree_stats::{Btree, Key, KeyError, PageAccesses};
use datadir::Columns;
use pagefile::{Findings, IndexDescriptor, IoReport, PageSource, ReadError};

use super::searchable;
use crate::input::Source;
use crate::keys::KeyParser;
use crate::survey::{Survey, Wanted};
use crate::{Error, Job, KeyList, Report};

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
        let dir = match &self.input.source {
            Source::Cluster(dir) => dir,
            Source::File(file) => return Err(Error::NoCatalogs(file.path().to_owned())),
        };
        let (mut survey, target) = Survey::of_one(self, Wanted::Indexes, Columns::OfIndexes)?;
        let (mut figures, mut findings) = (None, Findings::default());
        if let (Some(entry), Ok(fork)) = (target.subject.entry(), &target.fork) {
            let (index, encoding) = self.describe_keys(dir, entry)?;
            let mut parser = KeyParser::new(&index, encoding);
            let list_name = keys.name;
            let keys = parser.list(keys)?;
            survey.report.add_warnings(parser.warnings.drain(..));

            findings = fork.findings().clone();
            let mut pools = Vec::new();
            for &pool_size in pool_sizes {
                let source = searchable::pool(fork, pool_size)?;
                match self.replay(&source, &index, &keys) {
                    Ok((found, io)) => {
                        let accesses = source.pool().map(PageAccesses::of).unwrap_or_default();
                        pools.push(Replay { pool_size, found, accesses });
                        survey.add_io(Some(io));
                    }
                    Err(Stop::Key(why)) => return Err(searchable::cannot_search(entry, why)),
                    Err(Stop::Read(error)) => {
                        error.record(&mut findings)?;
                        break;
                    }
                }
            }
            let is_whole = pools.len() == pool_sizes.len() && findings.problems.is_empty();
            if let Some(pool) = pools.first().filter(|_| is_whole) {
                survey.report.add_warnings(parser.explain_missing(
                    list_name,
                    keys.len(),
                    pool.found,
                ));
            }
            figures = is_whole.then_some(Lookups { keys: keys.len() as u64, pools });
        }
        survey.add_row(target, figures, findings);
        self.input.check_storage()?;
        Ok(survey.finish())
    }

    /// Looks up every key. Returns how many were found, and the I/O counters.
    fn replay(
        &self,
        source: &PageSource,
        index: &IndexDescriptor,
        keys: &[Key],
    ) -> Result<(u64, IoReport), Stop> {
        let options = self.scan.per_stream();
        let mut tree = Btree::open(source.clone(), index, options).map_err(Stop::Read)?;
        let mut found = 0;
        for key in keys {
            // A query reads all entries of a key, and they can span several leaves.
            let mut leaves = tree.lookup(key).map_err(Stop::Key)?;
            let any = leaves.try_fold(false, |any, tids| tids.map(|it| any || !it.is_empty()));
            found += u64::from(any.map_err(Stop::Read)?);
        }
        Ok((found, tree.io()))
    }
}

/// The reason why the lookups ended early.
enum Stop {
    Key(KeyError),
    Read(ReadError),
}
