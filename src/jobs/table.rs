//! Table statistics.

use std::sync::Arc;

use datadir::Columns;
use heapscan::{TableFold, TableStats, Transactions};
use pagefile::{Findings, Fork};

use crate::survey::{Survey, Task, Wanted};
use crate::{Error, Job, Report, Subject, warnings};

impl Job<'_> {
    /// Returns the statistics that `pgstattuple` gives for tables, materialized views and TOAST
    /// tables.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn table(&self) -> Result<Report<TableStats>, Error> {
        let task = TableTask(self.input.transactions());
        let mut report = Survey::new(self, Wanted::Tables, Columns::None)?.run(self, &task)?;
        report.add_warnings(warnings::of_transactions(&task.0));
        let unknown =
            report.rows.iter().filter_map(|row| Some(row.figures.as_ref()?.unknown.total()));
        report.add_warnings(warnings::of_unknown_rows(unknown.sum()));
        Ok(report)
    }
}

pub(crate) struct TableTask(pub Arc<Transactions>);

impl Task for TableTask {
    type Fold = TableFold;
    type Figures = TableStats;

    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        subject.why_not_heap().map_or_else(|| Ok(Arc::clone(fork)), Err)
    }

    fn fold(&self, _: &Subject, _: &Fork) -> TableFold {
        TableFold::new(&self.0)
    }

    fn finish(
        &self,
        _: &Subject,
        fork: &Fork,
        fold: TableFold,
        _: &mut Findings,
    ) -> Option<TableStats> {
        Some(fold.finish(fork))
    }
}
