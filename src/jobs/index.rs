//! Index statistics.

use std::sync::Arc;

use btree_stats::{AccessMethod, IndexFold, IndexStats};
use datadir::Columns;
use pagefile::{Findings, Fork, MajorVersion};

use crate::survey::{Survey, Task, Wanted};
use crate::{Error, Job, Report, Subject};

impl Job<'_> {
    /// Returns the statistics that `pgstatindex`, `pgstathashindex` and `pgstatginindex` give.
    /// Indexes of other access methods are skipped.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn index(&self) -> Result<Report<IndexStats>, Error> {
        Survey::new(self, Wanted::Indexes, Columns::None)?
            .run(self, &IndexTask(self.input.version()))
    }
}

pub(crate) struct IndexTask(pub MajorVersion);

impl IndexTask {
    /// Returns an empty fold for the index, or the reason why it has no statistics.
    pub fn try_fold(&self, subject: &Subject) -> Result<IndexFold, String> {
        match subject.entry().map(|entry| entry.index.as_deref()) {
            Some(None) => return Err("pg_index has no row for it".to_owned()),
            Some(Some(index)) if !index.valid => {
                return Err(
                    "the index is invalid: its concurrent build failed or had not finished".into(),
                );
            }
            _ => subject.why_opaque().map_or(Ok(()), Err)?,
        }
        let method = subject.index_method().unwrap_or(AccessMethod::Other);
        IndexFold::new(method, self.0).ok_or_else(|| {
            match (subject.entry(), subject.access_method()) {
                (None, _) if method == AccessMethod::Other => {
                    "its access method is not built into PostgreSQL".to_owned()
                }
                (_, name) => {
                    format!("there are no statistics for {} indexes", name.unwrap_or("such".into()))
                }
            }
        })
    }
}

impl Task for IndexTask {
    type Fold = IndexFold;
    type Figures = IndexStats;

    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        Ok(self.try_fold(subject)?.part_to_read(fork))
    }

    fn fold(&self, subject: &Subject, _: &Fork) -> IndexFold {
        let fold = subject.index_method().and_then(|method| IndexFold::new(method, self.0));
        fold.expect("`plan` skips the indexes that have no fold")
    }

    fn finish(
        &self,
        _: &Subject,
        fork: &Fork,
        fold: IndexFold,
        findings: &mut Findings,
    ) -> Option<IndexStats> {
        fold.finish(fork, findings)
    }
}
