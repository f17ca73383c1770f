//! `lookup`.

use btree_stats::{Btree, Key, KeyError, PageAccesses};
use datadir::Columns;
use pagefile::{Findings, IndexDescriptor, IoReport, PageSource, ReadError};

use super::searchable;
use crate::input::Source;
use crate::keys::KeyParser;
use crate::survey::{Survey, Wanted};
use crate::{Error, Job, KeyList, Report};

/// What [`Job::lookup`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lookups {
    /// The keys that were looked up, each time.
    pub keys: u64,
    /// One for each size of pool, in the order given.
    pub pools: Vec<Replay>,
}

/// All the lookups, from one cold pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replay {
    /// The pool's bytes.
    pub pool_size: u64,
    /// The keys that have an entry not marked dead. The table is not asked whether its row is visible.
    pub found: u64,
    /// The hits and reads.
    pub accesses: PageAccesses,
}

impl Job<'_> {
    /// Looks up `keys` in the one B-tree that is selected, once for each of `pool_sizes`, which are
    /// bytes. A key with fewer columns than the index finds all entries that begin with it.
    ///
    /// # Errors
    /// As for [any job](Job); also [`Error::NotOne`], [`Error::WrongKind`], [`Error::NoCatalogs`],
    /// [`Error::Unsearchable`], [`Error::BadKey`], [`Error::PoolSize`] and [`Error::PoolMemory`].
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
            let keys = parser.list(keys)?;
            survey.report.add_warnings(parser.warnings);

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
                    Err(Stop::Key(why)) => return Err(searchable::refusal(entry, why)),
                    Err(Stop::Read(error)) => {
                        error.record(&mut findings)?;
                        break;
                    }
                }
            }
            let is_whole = pools.len() == pool_sizes.len() && findings.problems.is_empty();
            figures = is_whole.then_some(Lookups { keys: keys.len() as u64, pools });
        }
        survey.add_row(target, figures, findings);
        self.input.check_storage()?;
        Ok(survey.finish())
    }

    /// Returns how many keys were found.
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
            // A query reads all of a key's entries, and so may need several leaves.
            let mut leaves = tree.lookup(key).map_err(Stop::Key)?;
            let any = leaves.try_fold(false, |any, tids| tids.map(|it| any || !it.is_empty()));
            found += u64::from(any.map_err(Stop::Read)?);
        }
        Ok((found, tree.io()))
    }
}

enum Stop {
    Key(KeyError),
    Read(ReadError),
}
