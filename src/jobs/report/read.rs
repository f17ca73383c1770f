//! Scans tables before their indexes, so that the index models can leave out the entries of dead
//! rows.
//!
//! The map of a table's dead rows must stay in memory until the table's indexes have been read. To
//! limit memory, tables are processed in batches. Each batch takes two scans: one for its tables
//! and one for their indexes.
//!
//! In a compressed archive, each scan decompresses the whole archive. So there the first scan reads
//! the indexes too, and the second scan reads only the indexes that turn out to have dead entries.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use btree_stats::{AccessMethod, DeadRows, Rebuild, RebuildOptions};
use datadir::{Entry, Kind};
use pagefile::{BlockNumber, Findings};

use super::task::{ReportTask, ScanResult, ScannedTable};
use super::{Key, has_model, is_invalid, key, key_of};
use crate::input::Source;
use crate::jobs::index::IndexTask;
use crate::jobs::table::TableTask;
use crate::survey::{Survey, Target};
use crate::{Error, Job, Subject, warnings};

/// The tables of a batch may exceed the size of the largest table by this many bytes. A map of dead
/// rows takes up to about 0.5% of its table's size, so this adds about 64 MB of memory.
pub(super) const BATCH_BYTES: u64 = 12 << 30;
/// Dead rows are ignored if they are less than this share of a table's rows, because the model of a
/// large index is not more exact than that.
const MIN_DEAD_SHARE: f64 = 0.001;
/// A block map of a smaller relation would show nothing useful.
const MIN_MAPPED_BLOCKS: BlockNumber = 128;

/// The results for the relations that were read without a problem.
#[derive(Default)]
pub(super) struct ScanResults {
    pub tables: HashMap<Key, Box<ScannedTable>>,
    pub indexes: HashMap<Key, Box<Rebuild>>,
}

impl ScanResults {
    fn table_of(&self, index: &Subject) -> Option<&ScannedTable> {
        self.tables.get(&key(index.entry()?.table()?)).map(|table| &**table)
    }

    /// Returns the dead rows of the index's table, unless they are too few to change the index's
    /// size. The rule is the same for every kind of input, so that a data directory and an archive
    /// of it give the same figures.
    fn dead_rows_of(&self, index: &Target, block_size: usize) -> Option<Arc<dyn DeadRows>> {
        let table = self.table_of(&index.subject)?;
        let share = table.dead_share();
        // Even a few dead rows can account for all entries of a partial index.
        let is_partial = index.subject.entry()?.index.as_ref()?.descriptor.partial;
        // The metapage and the root page remain even if every row is dead.
        let pages = (index.size / block_size as u64).saturating_sub(2);
        let matters = share >= MIN_DEAD_SHARE && share * pages as f64 >= 1.0;
        table.dead_rows.clone().filter(|_| matters || is_partial)
    }
}

pub(super) fn read<T>(
    job: &Job<'_>,
    survey: &mut Survey<T>,
    max_maps: usize,
    batch_bytes: u64,
) -> Result<ScanResults, Error> {
    let (tables, mapped) =
        (TableTask(job.input.transactions()), largest(&survey.targets, max_maps));
    let (batches, batch_count) = assign_batches(&survey.targets, batch_bytes);
    let batch_of = |target: &Target| {
        let table = target.subject.entry().map(|it| it.table().unwrap_or(it));
        table.and_then(|table| batches.get(&key(table))).copied().unwrap_or(0)
    };
    // A hash index is never read early, because its model needs the row count of its table.
    let is_forward_only = job.input.check_random_access().is_err();
    let is_read_early = |target: &Target| {
        is_forward_only && target.subject.index_method() != Some(AccessMethod::Hash)
    };
    let mut reader =
        Reader { job, survey, tables: &tables, mapped: &mapped, found: ScanResults::default() };
    let block_size = job.input.layout().block_size();
    for batch in 0..batch_count {
        reader.scan(|target, _| {
            batch_of(target) == batch && (!is_index(target) || is_read_early(target))
        })?;
        reader.scan(|target, found| {
            let must_be_read_again = || {
                found.indexes.contains_key(&key_of(&target.subject))
                    && found.dead_rows_of(target, block_size).is_some()
            };
            batch_of(target) == batch
                && is_index(target)
                && (!is_read_early(target) || must_be_read_again())
        })?;
        reader.found.tables.values_mut().for_each(|table| table.dead_rows = None);
    }
    reader.survey.report.add_warnings(warnings::of_transactions(&tables.0));
    let unknown = reader.found.tables.values().map(|table| table.stats.unknown.total());
    if let Some(mut warning) = warnings::of_unknown_rows(unknown.sum()) {
        warning.message.push_str("; the estimates of bloat treat all of them as live");
        reader.survey.report.add_warnings([warning]);
    }
    Ok(reader.found)
}

struct Reader<'a, T> {
    job: &'a Job<'a>,
    survey: &'a mut Survey<T>,
    tables: &'a TableTask,
    mapped: &'a HashSet<Key>,
    found: ScanResults,
}

impl<T> Reader<'_, T> {
    /// Scans the relations that `is_wanted` accepts. If an index was read before, its result is
    /// replaced.
    fn scan(&mut self, is_wanted: impl Fn(&Target, &ScanResults) -> bool) -> Result<(), Error> {
        let (mut wanted, mut options) = (HashSet::new(), HashMap::new());
        for target in &mut self.survey.targets {
            if target.fork.is_err() || !is_wanted(target, &self.found) {
                continue;
            }
            let key = key_of(&target.subject);
            wanted.insert(key);
            if is_index(target) {
                options.insert(key, rebuild_options(self.job, target, &self.found)?);
            }
            if self.found.indexes.remove(&key).is_some() {
                // The new scan will report the same findings again.
                target.findings = Findings::default();
            }
        }
        let indexes = IndexTask(self.job.input.version());
        let task = ReportTask { tables: self.tables, indexes, options, mapped: self.mapped };
        for (at, result) in
            self.survey.scan(self.job, &task, |it| wanted.contains(&key_of(&it.subject)))?
        {
            let Target { subject, findings, .. } = &self.survey.targets[at];
            match result {
                _ if !findings.problems.is_empty() => {}
                ScanResult::Table(table) => _ = self.found.tables.insert(key_of(subject), table),
                ScanResult::Index(index) => _ = self.found.indexes.insert(key_of(subject), index),
            }
        }
        Ok(())
    }
}

fn is_index(target: &Target) -> bool {
    target.subject.kind() == Some(Kind::Index)
}

/// Returns the relations that get a block map: the `count` largest indexes and the `count` largest
/// tables.
fn largest(targets: &[Target], count: usize) -> HashSet<Key> {
    let can_be_mapped = |target: &&Target| {
        let is_read =
            !is_index(target) || (has_model(&target.subject) && !is_invalid(&target.subject));
        is_read && target.fork.as_ref().is_ok_and(|fork| fork.block_count() >= MIN_MAPPED_BLOCKS)
    };
    let mut candidates = Vec::from_iter(targets.iter().filter(can_be_mapped));
    candidates.sort_by_key(|it| Reverse((it.size, key_of(&it.subject))));
    let indexes = candidates.iter().filter(|it| is_index(it)).take(count);
    let tables = candidates.iter().filter(|it| !is_index(it)).take(count);
    indexes.chain(tables).map(|it| key_of(&it.subject)).collect()
}

/// Returns the batch number of each table, and the number of batches.
fn assign_batches(targets: &[Target], extra_bytes: u64) -> (HashMap<Key, usize>, usize) {
    let tables = || targets.iter().filter(|it| !is_index(it) && it.fork.is_ok());
    let limit = tables().map(|it| it.size).max().unwrap_or(0) + extra_bytes;
    let (mut batches, mut batch, mut bytes) = (HashMap::new(), 0, 0);
    for table in tables() {
        if bytes + table.size > limit {
            (batch, bytes) = (batch + 1, 0);
        }
        bytes += table.size;
        batches.insert(key_of(&table.subject), batch);
    }
    (batches, batch + 1)
}

fn rebuild_options(
    job: &Job<'_>,
    target: &Target,
    results: &ScanResults,
) -> Result<RebuildOptions, Error> {
    let (index, block_size) = (&target.subject, job.input.layout().block_size());
    let Some(entry) = index.entry() else { return Ok(RebuildOptions::new()) };
    let mut options = RebuildOptions::new().system_catalog(entry.is_system_catalog());
    if let Some(descriptor) = entry.index.as_ref().map(|it| &it.descriptor) {
        options = options.descriptor(descriptor.clone());
        // A rebuild decides on deduplication anew, as in `_bt_allequalimage`. The flag in the
        // metapage can be out of date, for example after pg_upgrade from PostgreSQL 12.
        if let (Source::Cluster(dir), Some(database)) = (&job.input.source, &entry.database)
            && index.index_method() == Some(AccessMethod::Btree)
            && !descriptor.unique
            && let Some(is_equal) = dir.has_equal_images(database, descriptor, &job.scan)?
        {
            options = options.equal_images(is_equal);
        }
    }
    if let Some(table) = entry.table()
        && let Some(scanned) = results.tables.get(&key(table))
    {
        let blocks = scanned.stats.table_len / block_size as u64;
        if let Some(rows) = planned_rows(table, blocks) {
            options = options.table_rows(rows);
        }
        if !scanned.may_have_changed {
            options = options.live_rows(scanned.stats.tuple_count);
        }
        if let Some(dead_rows) = results.dead_rows_of(target, block_size) {
            options = options.dead_rows(dead_rows);
        }
    }
    Ok(options)
}

/// Returns the number of rows that the planner expects, or `None` if the table has no statistics.
/// Follows `estimate_rel_size`, which scales `reltuples` by the table's growth.
fn planned_rows(table: &Entry, blocks: u64) -> Option<u64> {
    let (rows, pages) = (f64::from(table.estimated_rows), f64::from(table.estimated_pages));
    (rows >= 0.0 && pages > 0.0).then(|| (rows / pages * blocks as f64).round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Input;
    use crate::survey::Wanted;

    #[test]
    fn the_batch_size_does_not_change_the_estimates() {
        let (copy, _) = testkit::cluster_fixtures::unpack(18);
        let input = Input::open(&copy.path).unwrap();
        let job = Job::new(&input);
        let sizes = |batch_bytes| {
            let mut survey = Survey::<()>::new(&job, Wanted::All, datadir::Columns::All).unwrap();
            let (_, batch_count) = assign_batches(&survey.targets, batch_bytes);
            let ScanResults { indexes, .. } = read(&job, &mut survey, 0, batch_bytes).unwrap();
            (batch_count, HashMap::<_, _>::from_iter(indexes))
        };
        let ((one, whole), (many, in_parts)) = (sizes(BATCH_BYTES), sizes(0));
        assert!(one == 1 && many > 3, "{many}");
        assert!(whole.values().any(|index| index.waste.dead_entries > 0));
        let sizes = |all: HashMap<Key, Box<Rebuild>>| {
            HashMap::<_, _>::from_iter(all.into_iter().map(|(key, it)| (key, it.rebuilt_size)))
        };
        assert_eq!(sizes(whole), sizes(in_parts));
    }
}
