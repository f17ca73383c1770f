//! Checks the traits that `docs/embedding.md` promises for the public types. A new private field
//! could silently remove one of them. The compiler does the checking.

use std::error::Error;

use pgscan::{btree_stats, datadir, heapscan, pagefile};

macro_rules! implement {
    ($first:path $(| $more:path)* => $($type:ty),+ $(,)?) => {{
        fn check<T: $first $(+ $more)*>() {}
        $(check::<$type>();)+
    }};
}

#[test]
fn inputs_options_and_results_can_be_shared_between_threads() {
    implement!(Send | Sync => pgscan::Input, datadir::DataDir, pagefile::Relation, heapscan::Transactions);
    implement!(Send | Sync | Clone =>
        pagefile::Fork, pagefile::PageSource,  pagefile::ScanOptions,
        pagefile::Findings, pagefile::IoReport,
        btree_stats::IndexFold, btree_stats::IndexReport, btree_stats::RebuildFold,
        btree_stats::RebuildOptions, btree_stats::Rebuild,
        heapscan::Table, heapscan::TableFold, heapscan::SampleOptions, heapscan::Sample,
        datadir::OpenOptions, datadir::Catalog, datadir::Databases,
        pgscan::OpenOptions, pgscan::Job<'_>, pgscan::Query, pgscan::ReportOptions,
        pgscan::Report<pgscan::Advice>, pgscan::Report<pgscan::DecodedPage>,
        pgscan::Warning, pgscan::Statement, pgscan::IndexTotals,
    );
}

#[test]
fn cursors_can_move_to_another_thread() {
    type Leaves = btree_stats::Cursor<'static>;
    implement!(Send => btree_stats::Btree, heapscan::SeqScan, heapscan::RowReader, heapscan::TidScan<Leaves>);
}

#[test]
fn errors_can_be_boxed_and_sent_between_threads() {
    implement!(Error | Send | Sync =>
        pagefile::OpenError, pagefile::ControlError, pagefile::PageError, pagefile::ReadError,
        pagefile::ValueError, pagefile::ParseVersionError,
        btree_stats::Error, btree_stats::IndexPageError, btree_stats::KeyError,
        heapscan::HeapPageError, heapscan::StatusError,
        datadir::OpenError, pgscan::Error, pgscan::PatternError,
    );
}
