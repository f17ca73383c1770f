//! Tests of copies of a running server: which transactions they must have a record of, and which
//! may be missing.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use heapscan::pagefile::readstream::StreamOptions;
use heapscan::pagefile::{Cluster, ClusterState, Direction, Directory, Page, ScanOptions};
use heapscan::{
    HeapPage, SampleOptions, Table, TableFold, Transactions, UnknownRows, Verdict, Visibility,
};
use tempfile::TempDir;

use crate::pages::{Item, LIVE, TableFile, page, tid};
use pagefile::{Trust, Unverified};

const UNREPLAYED: Trust = Trust::NotVerified(Unverified::NotReplayed);
const PER_SEGMENT: u32 = 1 << 20;
/// Of every four transactions in a segment, the first is in progress, the second has committed, and
/// the other two have aborted.
const STATUSES: u8 = 0b10_10_01_00;
const RUNNING: u32 = 100;
const COMMITTED: u32 = 101;
const ABORTED: u32 = 102;
const XMAX_LOCK_ONLY: u16 = 0x0080;
const XMAX_IS_MULTI: u16 = 0x1000;

struct ClusterCopy {
    root: TempDir,
    cluster: Cluster,
}

impl ClusterCopy {
    /// Creates a copy that has these `segments` of `pg_xact`. According to its control file, the
    /// transactions in use range from the start of segment `oldest` to the start of segment `next`.
    fn new(segments: &[u32], oldest: u32, next: u32) -> Self {
        let root = TempDir::new().unwrap();
        fs::create_dir(root.path().join("pg_xact")).unwrap();
        for segment in segments {
            let path = root.path().join(format!("pg_xact/{segment:04X}"));
            fs::write(path, vec![STATUSES; PER_SEGMENT as usize / 4]).unwrap();
        }
        let mut cluster = Cluster::read(&Directory::new(testkit::fixtures::directory(18))).unwrap();
        (cluster.trust, cluster.control.state) = (UNREPLAYED, ClusterState::InProduction);
        cluster.control.recovery.oldest_xid = oldest * PER_SEGMENT;
        cluster.control.next_xid = next * PER_SEGMENT;
        Self { root, cluster }
    }

    fn transactions(&self) -> Transactions {
        Transactions::open(Arc::new(Directory::new(self.root.path())), &self.cluster)
    }

    /// Returns the verdict on a tuple that a committed transaction in this segment inserted. `None`
    /// means that damage was reported.
    fn verdict_in(&self, segment: u32) -> Option<Verdict> {
        verdict_in(self.transactions(), segment)
    }
}

fn unhinted(xmin: u32, xmax: u32) -> Item {
    Item::Unhinted { xmin, xmax, infomask: 0 }
}

fn verdict(transactions: Transactions, item: Item) -> Option<Verdict> {
    let bytes = page(0, &[item]);
    let tuple = HeapPage::parse(Page::parse(&bytes).unwrap()).unwrap().tuple(1).unwrap().unwrap();
    Visibility::new(&Arc::new(transactions)).verdict(tuple).ok()
}

fn verdict_in(transactions: Transactions, segment: u32) -> Option<Verdict> {
    verdict(transactions, unhinted(segment * PER_SEGMENT + COMMITTED, 0))
}

const UNKNOWN: Option<Verdict> = Some(Verdict::InsertionUnknown);

#[test]
fn a_transaction_in_progress_is_unknown_unless_the_server_was_shut_down() {
    use Verdict::{Dead, DeletionUnknown, InsertionUnknown, Live};
    let with = |xmin, xmax, infomask| Item::Unhinted { xmin, xmax, infomask };
    let mut copy = ClusterCopy::new(&[0], 0, 1);
    for (item, if_running, if_shut_down) in [
        (unhinted(COMMITTED, 0), Live, Some(Live)),
        (unhinted(ABORTED, RUNNING), Dead, Some(Dead)),
        (unhinted(COMMITTED, ABORTED), Live, Some(Live)),
        (unhinted(RUNNING, 0), InsertionUnknown, Some(Dead)),
        (unhinted(RUNNING, RUNNING + 4), InsertionUnknown, Some(Dead)),
        (unhinted(RUNNING, RUNNING), Dead, Some(Dead)),
        (with(RUNNING, RUNNING, XMAX_LOCK_ONLY), InsertionUnknown, Some(Dead)),
        (unhinted(COMMITTED, RUNNING), DeletionUnknown, Some(Live)),
        (with(COMMITTED, RUNNING, XMAX_LOCK_ONLY), Live, Some(Live)),
        (with(COMMITTED, 500_000, XMAX_IS_MULTI), DeletionUnknown, None),
    ] {
        for (trust, expected) in [(UNREPLAYED, Some(if_running)), (Trust::Exact, if_shut_down)] {
            copy.cluster.trust = trust;
            assert_eq!(verdict(copy.transactions(), item), expected, "{item:?}, {trust:?}");
        }
    }
}

#[test]
fn any_number_of_segments_may_be_missing_at_the_end() {
    let copy = ClusterCopy::new(&[0], 0, 4);
    assert_eq!(
        [0, 1, 3, 9].map(|it| copy.verdict_in(it)),
        [Some(Verdict::Live), UNKNOWN, UNKNOWN, UNKNOWN]
    );
    // Transaction IDs wrap around after segment 0FFF.
    let copy = ClusterCopy::new(&[0xFFE], 0xFFD, 2);
    assert_eq!(
        [0xFFF, 0, 1, 0xFFD].map(|it| copy.verdict_in(it)),
        [UNKNOWN, UNKNOWN, UNKNOWN, None]
    );
}

#[test]
fn a_missing_middle_segment_or_an_empty_directory_is_damage() {
    assert_eq!(ClusterCopy::new(&[0, 2], 0, 3).verdict_in(1), None);
    assert_eq!(ClusterCopy::new(&[], 0, 1).verdict_in(0), None);
}

#[test]
fn segments_may_be_missing_at_the_start_if_they_were_truncated() {
    assert_eq!(ClusterCopy::new(&[2], 2, 3).verdict_in(0), UNKNOWN);
    assert_eq!(ClusterCopy::new(&[2], 0, 3).verdict_in(0), None);
}

#[test]
fn the_manifest_decides_which_segments_a_backup_must_have() {
    let copy = ClusterCopy::new(&[2], 0, 5);
    let with_manifest = |segment, listed: &'static str| {
        verdict_in(
            copy.transactions().with_manifest(move |path| path == Path::new(listed)),
            segment,
        )
    };
    assert_eq!([1, 3].map(|it| with_manifest(it, "pg_xact/0002")), [UNKNOWN; 2]);
    assert_eq!([with_manifest(1, "pg_xact/0001"), with_manifest(3, "pg_xact/0003")], [None; 2]);
}

#[test]
fn segments_written_by_a_checkpoint_before_the_copy_must_exist() {
    let mut copy = ClusterCopy::new(&[0], 0, 2);
    copy.cluster.control.state = ClusterState::ShutDownInRecovery;
    assert_eq!([1, 2].map(|it| copy.verdict_in(it)), [None, UNKNOWN]);

    copy.cluster.is_backup = true;
    let redo = copy.cluster.control.redo.to_string();
    for (start, expected) in [(&*redo, [None, UNKNOWN]), ("0/28", [UNKNOWN; 2])] {
        let label = format!("START WAL LOCATION: {start} (file x)\n");
        fs::write(copy.root.path().join("backup_label"), label).unwrap();
        assert_eq!([1, 2].map(|it| copy.verdict_in(it)), expected);
    }
}

#[test]
fn statistics_and_every_scan_count_the_unknown_rows() {
    let mut items = vec![LIVE, unhinted(ABORTED, 0)];
    items.extend([unhinted(COMMITTED, RUNNING); 2]);
    items.extend([unhinted(RUNNING, 0); 3]);
    let (file, copy) = (TableFile::new(&vec![items; 10]), ClusterCopy::new(&[0], 0, 1));
    let (transactions, options) = (Arc::new(copy.transactions()), StreamOptions::new());
    let table = Table::new(file.source(None), &transactions);
    let pair = |unknown: UnknownRows| (unknown.counted_live, unknown.counted_dead);

    let fork = Arc::clone(file.source(None).fork());
    let (folded, _) = fork.scan(&ScanOptions::new(), || TableFold::new(&transactions)).unwrap();
    let stats = folded.fold.finish(&fork);
    assert_eq!(
        (stats.tuple_count, stats.dead_tuple_count, pair(stats.unknown)),
        (30, 40, (20, 30))
    );
    let sure = stats.with_unknown_as_live();
    assert_eq!((sure.tuple_count, sure.dead_tuple_count), (60, 10));
    assert_eq!((sure.tuple_len, sure.dead_tuple_len, sure.dead_tuple_percent), (1920, 320, 0.39));

    let count = table.count(&ScanOptions::new()).unwrap().0.fold;
    assert_eq!((count.rows(), pair(count.unknown())), (30, (20, 30)));
    let sample = table.sample(&SampleOptions::new(5), &options).unwrap();
    assert_eq!(pair(sample.estimated_unknown), (20, 30));

    let mut scan = table.scan(&options).unwrap();
    while scan.next_row(Direction::Forward).unwrap().is_some() {}
    assert_eq!(pair(scan.unknown()), (20, 30));

    let tids: Vec<_> = (1..=7).map(|offset| tid(4, offset)).collect();
    let mut reader = table.reader(&options).unwrap();
    assert_eq!(tids.iter().filter(|&&tid| reader.fetch(tid).unwrap().is_some()).count(), 3);
    let mut fetch = table.fetch([Ok(tids)], &options).unwrap();
    while fetch.next_row().unwrap().is_some() {}
    assert_eq!([pair(reader.unknown()), pair(fetch.unknown())], [(2, 3); 2]);
}
