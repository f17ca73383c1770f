//! Replays `fixtures/wal/pg18.tar.zst`, both intact and with damage. The fixture holds a hot backup
//! with torn pages, and the files that a server recovered from that backup.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};

use pagefile::{
    Cluster, ControlFile, FileName, FileSpan, Files, ForkKind, Lsn, MajorVersion, Page,
    ScanOptions, checksum,
};
use pgscan_wal::inspect::{RecordView, for_each_record, replay_in_batches, with_record};
use pgscan_wal::{ReplayError, Replayed, WalDirectory, WalSource, replay};

const BLOCK: usize = 8192;
const SEGMENT: u64 = 16 << 20;
const HEAP: u8 = 10;

/// Files in memory. Cloning is cheap, so each test damages its own clone.
#[derive(Clone, Debug, Default)]
struct MemoryFiles(BTreeMap<PathBuf, FileSpan>);

impl Files for MemoryFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.0.get(path).cloned().ok_or(io::ErrorKind::NotFound.into())
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let names = self.0.keys().filter_map(|it| it.strip_prefix(directory).ok()?.iter().next());
        Ok(names.collect::<BTreeSet<_>>().into_iter().map(OsString::from).collect())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        path.into()
    }
}

static TREES: LazyLock<[MemoryFiles; 2]> = LazyLock::new(|| {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/wal/pg18.tar.zst");
    let mut archive = tar::Archive::new(zstd::Decoder::new(File::open(path).unwrap()).unwrap());
    let mut trees = [MemoryFiles::default(), MemoryFiles::default()];
    for mut entry in archive.entries().unwrap().map(Result::unwrap) {
        let (path, mut bytes) = (entry.path().unwrap().into_owned(), Vec::new());
        if entry.header().entry_type().is_file() {
            entry.read_to_end(&mut bytes).unwrap();
            let tree = &mut trees[usize::from(path.starts_with("recovered"))];
            tree.0.insert(path.iter().skip(1).collect(), FileSpan::from_bytes(bytes));
        }
    }
    trees
});

fn backup() -> MemoryFiles {
    TREES[0].clone()
}

fn contents(files: &dyn Files, path: &Path) -> io::Result<Vec<u8>> {
    files.find(path)?.read(0..u64::MAX)
}

fn segment_name(lsn: Lsn) -> String {
    format!("00000001{:016X}", lsn.0 / SEGMENT)
}

fn segment_path(lsn: Lsn) -> PathBuf {
    Path::new("pg_wal").join(segment_name(lsn))
}

impl MemoryFiles {
    fn open(&self) -> (Arc<dyn Files>, Cluster, WalDirectory) {
        let files: Arc<dyn Files> = Arc::new(self.clone());
        (Arc::clone(&files), Cluster::read(self).unwrap(), WalDirectory::new(files, "pg_wal"))
    }

    fn replay(&self) -> Result<Replayed, ReplayError> {
        let (files, cluster, wal) = self.open();
        replay(files, &cluster, &wal, &ScanOptions::new())
    }

    fn edited(&self, path: impl AsRef<Path>, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = contents(self, path.as_ref()).unwrap();
        edit(&mut bytes);
        let mut tree = self.clone();
        tree.0.insert(path.as_ref().into(), FileSpan::from_bytes(bytes));
        tree
    }

    fn without(&self, prefix: impl AsRef<Path>) -> Self {
        let mut tree = self.clone();
        tree.0.retain(|path, _| !path.starts_with(&prefix));
        assert!(tree.0.len() < self.0.len());
        tree
    }

    /// Changes a record that is contained in one page, and recomputes its CRC.
    fn with_record(&self, record: &LoggedRecord, edit: impl FnOnce(&mut [u8])) -> Self {
        self.edited(segment_path(record.start), |segment| {
            let bytes = &mut segment[(record.start.0 % SEGMENT) as usize..][..record.len];
            edit(bytes);
            let crc = crc32c::crc32c_append(crc32c::crc32c(&bytes[24..]), &bytes[..20]);
            bytes[20..24].copy_from_slice(&crc.to_le_bytes());
        })
    }
}

/// A record of the backup, and its first block.
struct LoggedRecord {
    start: Lsn,
    len: usize,
    kind: (u8, u8),
    block: Option<(PathBuf, u32)>,
    replaces_page: bool,
}

impl LoggedRecord {
    fn is_within_a_page(&self) -> bool {
        self.start.0 as usize % BLOCK + self.len <= BLOCK
    }
}

static RECORDS: LazyLock<Vec<LoggedRecord>> = LazyLock::new(|| {
    let ((files, cluster, wal), mut records) = (backup().open(), Vec::new());
    let note = |record: &RecordView<'_>| {
        let first = record.blocks().next();
        records.push(LoggedRecord {
            start: record.start,
            len: record.bytes.len(),
            kind: (record.rmgr, record.info),
            block: first.as_ref().map(|it| (it.path(), it.block)),
            replaces_page: first.is_some_and(|it| it.applies_image || it.will_init),
        });
    };
    for_each_record(&*files, &cluster, &wal, note).unwrap();
    records
});

fn stop_of(tree: &MemoryFiles) -> (String, Lsn, String) {
    match tree.replay() {
        Err(ReplayError::Incomplete(place)) => (place.file, place.lsn, place.cause),
        other => panic!("expected incomplete WAL, got {:?}", other.map(|it| it.lsn)),
    }
}

/// The backup's WAL. Each segment is written to a file when it is opened, as if it were unpacked.
struct WalOnDisk {
    /// Receives whether a segment is the first, and says whether its file has a name.
    is_named: fn(bool) -> bool,
    folder: tempfile::TempDir,
    unnamed: RefCell<Vec<Weak<File>>>,
}

impl WalOnDisk {
    fn new(is_named: fn(bool) -> bool) -> Self {
        Self { is_named, folder: tempfile::tempdir().unwrap(), unnamed: RefCell::default() }
    }

    fn replay(&self) -> Replayed {
        let (files, cluster, _) = backup().open();
        replay_in_batches(files, &cluster, self, 200_000).unwrap()
    }

    fn open_files(&self) -> usize {
        self.unnamed.borrow().iter().filter(|file| file.strong_count() > 0).count()
    }
}

impl WalSource for WalOnDisk {
    fn names(&self) -> io::Result<Vec<String>> {
        backup().open().2.names()
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        assert_eq!(self.open_files(), 0, "an earlier segment still takes up space");
        let bytes = contents(&backup(), &Path::new("pg_wal").join(name))?;
        let (path, size) = (self.folder.path().join(name), bytes.len() as u64);
        let mut file = File::create_new(&path)?;
        file.write_all(&bytes)?;
        if (self.is_named)(name == segment_name(RECORDS[0].start)) {
            return Ok(FileSpan::local(path, size));
        }
        let file = Arc::new(file);
        self.unnamed.borrow_mut().push(Arc::downgrade(&file));
        Ok(FileSpan::unnamed(file, size))
    }
}

#[test]
fn a_temporary_segment_is_dropped_when_it_has_been_read() {
    let wal = WalOnDisk::new(|_| false);
    let _replayed = wal.replay();
    assert!(wal.unnamed.borrow().len() > 1);
    assert_eq!(wal.open_files(), 0);
}

#[test]
fn the_replayed_files_are_those_that_the_server_recovered() {
    let (files, cluster, wal) = backup().open();
    let in_batches = replay_in_batches(files, &cluster, &wal, 50_000).unwrap();
    let sources =
        [|_| true, |is_first| is_first, |is_first: bool| !is_first, |_| false].map(WalOnDisk::new);
    let from_disk = sources.iter().map(WalOnDisk::replay);
    for replayed in [backup().replay().unwrap(), in_batches].into_iter().chain(from_disk) {
        let (files, recovered) = (&*replayed.files, &TREES[1]);
        let (ours, theirs) = (Cluster::read(files).unwrap(), Cluster::read(recovered).unwrap());
        assert!(ours.trust.is_exact() && !replayed.reached_end_of_wal);
        assert_eq!(ours.control.next_xid, theirs.control.next_xid);
        assert!(replayed.partly_replayed.is_empty());

        let mut changed_files = 0;
        for path in recovered.0.keys() {
            let name = path.file_name().unwrap().to_str().unwrap();
            let is_state =
                ["pg_xact", "pg_multixact", "pg_twophase"].iter().any(|it| path.starts_with(it));
            let is_relation = ["base", "global", "pg_tblspc"].iter().any(|it| path.starts_with(it))
                && FileName::parse(name).is_some_and(|it| it.fork != ForkKind::FreeSpaceMap);
            if is_state || is_relation || name == "pg_filenode.map" {
                let expected = contents(recovered, path).unwrap();
                assert!(contents(files, path).unwrap() == expected, "{path:?}");
                assert!(files.list(path.parent().unwrap()).unwrap().contains(&name.into()));
                changed_files += usize::from(contents(&TREES[0], path).ok() != Some(expected));
            }
        }
        assert!(changed_files > 50, "replay had to change only {changed_files} files");
    }
}

#[test]
fn a_backup_without_wal_is_not_called_damaged() {
    let Err(ReplayError::NoWal { first_segment, .. }) = backup().without("pg_wal").replay() else {
        panic!("the WAL is absent");
    };
    assert_eq!(first_segment, segment_name(RECORDS[0].start));
}

#[test]
fn a_missing_or_short_segment_is_named() {
    let (first, last) = (RECORDS[0].start, RECORDS.last().unwrap().start);
    for (lsn, stop) in [(first, first), (last, Lsn(last.0 - last.0 % SEGMENT))] {
        let missing = stop_of(&backup().without(segment_path(lsn)));
        assert_eq!(missing, (segment_name(lsn), stop, "the segment is missing".into()));
    }
    for len in [0, 100, 5 * BLOCK, 5 * BLOCK + 1] {
        let (file, lsn, cause) =
            stop_of(&backup().edited(segment_path(first), |it| it.truncate(len)));
        assert_eq!((file, &*cause), (segment_name(first), "the segment is truncated"));
        assert!(lsn <= first.max(Lsn(first.0 - first.0 % SEGMENT + len as u64)));
    }
}

#[test]
fn any_changed_byte_of_a_record_breaks_the_wal_at_that_record() {
    let mut random = fastrand::Rng::with_seed(1);
    let last = RECORDS.last().unwrap();
    let some = (0..12).map(|_| &RECORDS[random.usize(..RECORDS.len())]).collect::<Vec<_>>();
    for record in some.into_iter().chain([last]).filter(|it| it.is_within_a_page()) {
        let at = (record.start.0 % SEGMENT) as usize + random.usize(..record.len);
        let damaged = backup().edited(segment_path(record.start), |it| it[at] ^= 0x04);
        assert_eq!(stop_of(&damaged).1, record.start, "byte {at}");
    }
}

#[test]
fn the_wal_of_another_cluster_or_version_is_refused() {
    for (at, words) in
        [(0, "PostgreSQL version"), (12, "another position"), (24, "another cluster")]
    {
        let foreign = backup().edited(segment_path(RECORDS[0].start), |it| it[at] ^= 1);
        assert!(stop_of(&foreign).2.contains(words), "{words}");
    }
}

#[test]
fn a_label_that_does_not_say_where_to_start_is_an_error() {
    let error = backup().edited("backup_label", |it| it.truncate(10)).replay().unwrap_err();
    assert_eq!(error.to_string(), "backup_label: it has no valid START WAL LOCATION");
}

#[test]
fn a_label_that_refers_to_the_wrong_checkpoint_is_an_error() {
    let with_label = |old: &str, new: &str| {
        backup().edited("backup_label", |label| {
            let text = String::from_utf8(label.clone()).unwrap();
            assert!(text.contains(old), "{text}");
            *label = text.replace(old, new).into();
        })
    };
    let error = with_label("0/3000080", "0/3000028").replay().unwrap_err().to_string();
    assert!(error.contains("has no checkpoint at 0/3000028"), "{error}");
    // pg_rewind writes a label without this line.
    let replayed = with_label("START TIMELINE: 1\n", "").replay().unwrap();
    assert_eq!(replayed.lsn, backup().replay().unwrap().lsn);
}

#[test]
fn sizes_and_positions_beyond_the_limits_are_refused() {
    let refusal = |edit: fn(&mut ControlFile)| {
        let (files, mut cluster, wal) = backup().open();
        edit(&mut cluster.control);
        replay(files, &cluster, &wal, &ScanOptions::new()).unwrap_err().to_string()
    };
    assert!(refusal(|it| it.recovery.wal_segment_size = 1 << 31).contains("1 MB to 1 GB"));
    assert!(refusal(|it| it.recovery.wal_page_size = 0).contains("1 kB to 64 kB"));
    assert!(refusal(|it| it.redo = Lsn(1 << 63)).contains("checkpoint location is invalid"));
}

/// Without its label, the backup looks like a cluster that crashed after its last checkpoint.
#[test]
fn a_crash_copy_ends_at_damage_and_says_if_more_wal_follows() {
    let crashed = backup().without("backup_label");
    let whole = crashed.replay().unwrap();
    assert!(whole.reached_end_of_wal && whole.early_end.is_none());

    let checkpoint = Cluster::read(&crashed).unwrap().control.recovery.checkpoint;
    let damage =
        |lsn: Lsn| crashed.edited(segment_path(lsn), |it| it[(lsn.0 % SEGMENT) as usize] ^= 1);
    assert_eq!(stop_of(&damage(checkpoint)).1, checkpoint);
    let later = RECORDS.iter().find(|it| it.start.0 > checkpoint.0 + 1000).unwrap().start;
    let cut = damage(later).replay().unwrap();
    assert_eq!((cut.lsn, cut.early_end.unwrap().lsn), (later, later));
}

/// Returns a HOT update that no later record replaces with a page image.
fn last_hot_update() -> &'static LoggedRecord {
    let mut replaced = BTreeSet::new();
    let is_wanted = |record: &&LoggedRecord| {
        replaced.extend(record.block.clone().filter(|_| record.replaces_page));
        record.kind == (HEAP, 0x40)
            && record.is_within_a_page()
            && record.block.as_ref().is_some_and(|it| it.1 > 0 && !replaced.contains(it))
    };
    RECORDS.iter().rev().find(is_wanted).unwrap()
}

fn page_of(files: &dyn Files, (path, block): &(PathBuf, u32)) -> io::Result<Vec<u8>> {
    let start = u64::from(*block) * BLOCK as u64;
    files.find(path)?.read(start..start + BLOCK as u64)
}

#[test]
fn a_record_that_does_not_fit_fails_only_its_block() {
    let change = last_hot_update();
    // The record ends with the number of the new tuple's line pointer.
    let tree = backup().with_record(change, |bytes| bytes[change.len - 1] = 0x7F);
    let (files, (path, block)) = (tree.replay().unwrap().files, change.block.clone().unwrap());
    let error = page_of(&*files, &(path.clone(), block)).unwrap_err().to_string();
    assert!(error.contains(&format!("cannot be applied to block {block}")), "{error}");
    let other = (path, block - 1);
    assert_eq!(page_of(&*files, &other).unwrap(), page_of(&TREES[1], &other).unwrap());
}

/// In this test, replay starts at a change without an image, as it can with `full_page_writes=off`.
#[test]
fn damage_under_a_change_stays_visible_and_damage_under_an_image_is_repaired() {
    let change = last_hot_update();
    let place = change.block.as_ref().unwrap();
    let at = place.1 as usize * BLOCK;
    let replayed_from_change = |tree: MemoryFiles| {
        let (files, mut cluster, wal) = tree.without("backup_label").open();
        (cluster.control.redo, cluster.control.recovery.checkpoint) = (change.start, change.start);
        page_of(&*replay(files, &cluster, &wal, &ScanOptions::new()).unwrap().files, place)
    };
    let with_page = |page: &[u8]| {
        backup().edited(&place.0, |file| {
            file.resize(file.len().max(at + BLOCK), 0);
            file[at..at + BLOCK].copy_from_slice(page);
        })
    };
    let replayed_page = |tree: MemoryFiles| page_of(&*tree.replay().unwrap().files, place);

    // Reconstruct the page as it was just before the change.
    let mut sound = vec![0; BLOCK];
    let (files, cluster, wal) = backup().open();
    let follow = |record: &RecordView<'_>| {
        for block in record.blocks().filter(|it| (it.path(), it.block) == *place) {
            if record.start < change.start && block.redo(&mut sound).is_none() {
                block.restore_image(&mut sound);
            }
        }
    };
    for_each_record(&*files, &cluster, &wal, follow).unwrap();
    let sum = checksum(&sound, place.1);
    sound[8..10].copy_from_slice(&sum.to_le_bytes());
    let expected = page_of(&TREES[1], place).unwrap();
    assert!(replayed_from_change(with_page(&sound)).unwrap() == expected);

    let (mut flipped, mut half_zero) = (sound.clone(), sound.clone());
    flipped[BLOCK - 1] ^= 1;
    half_zero[..BLOCK / 2].fill(0);
    assert!(Page::parse(&flipped).is_ok() && Page::parse(&half_zero).is_err());
    for damaged in [flipped, half_zero] {
        assert!(replayed_from_change(with_page(&damaged)).unwrap() == damaged);
        assert!(replayed_page(with_page(&damaged)).unwrap() == expected);
    }
    let error = replayed_from_change(with_page(&[0; BLOCK])).unwrap_err();
    assert!(error.to_string().contains("missing or all zeros"), "{error}");
}

#[test]
fn missing_files_stay_missing_after_replay() {
    // The table of this change was created before the backup started.
    let (path, _) = last_hot_update().block.as_ref().unwrap();
    let files = backup().without(path).without("pg_xact/0000").replay().unwrap().files;
    assert_eq!(files.find(path).unwrap_err().kind(), io::ErrorKind::NotFound);
    let error = page_of(&*files, &("pg_xact/0000".into(), 31)).unwrap_err().to_string();
    assert_eq!(error, "page 31 is neither in the copy nor created by its WAL");
}

#[test]
fn a_block_number_far_beyond_the_end_of_its_file_is_an_error() {
    let change = last_hot_update();
    // The number of the first block follows the record header (24 bytes), the block header (4) and
    // the relation (12).
    let tree =
        backup().with_record(change, |bytes| bytes[40..44].copy_from_slice(&[0, 0, 0, 0x70]));
    let (files, (path, _)) = (tree.replay().unwrap().files, change.block.as_ref().unwrap());
    let error = files.find(&path.with_extension("4")).unwrap_err().to_string();
    assert!(error.contains("far beyond"), "{error}");
}

/// Applies each kind of record to its page, after damaging either the record or the page. The test
/// fails if redo panics.
#[test]
fn damaged_records_and_pages_are_refused_or_applied_on_every_version() {
    let ((files, cluster, wal), mut random) = (backup().open(), fastrand::Rng::with_seed(1));
    let (mut pages, mut seen, mut outcomes) = (BTreeMap::new(), BTreeSet::new(), [0; 2]);
    let visit = |record: &RecordView<'_>| {
        for block in record.blocks() {
            let page = pages.entry((block.path(), block.block)).or_insert_with(|| vec![0; BLOCK]);
            let is_new_kind =
                seen.insert((record.rmgr, record.info, block.id, record.bytes.len().ilog2()));
            for _ in 0..if is_new_kind { 300 } else { 0 } {
                let (mut bytes, mut page) = (record.bytes.to_vec(), page.clone());
                let target = if random.bool() { &mut bytes } else { &mut page };
                // Prefer positions near the start and the end, where the headers and counts are.
                let (len, near) = (target.len(), random.usize(..target.len().min(64)));
                let at = [near, len - 1 - near, random.usize(..len)][random.usize(..3)];
                target[at] = [0, 0xFF, random.u8(..)][random.usize(..3)];
                let version = MajorVersion(if random.bool() { 18 } else { random.u32(12..=19) });
                with_record(version, &bytes, |damaged| {
                    for block in damaged.blocks().filter(|it| it.id == block.id) {
                        let outcome =
                            block.redo(&mut page).or_else(|| block.restore_image(&mut page));
                        outcomes[usize::from(outcome == Some(Ok(())))] += 1;
                    }
                });
            }
            if block.redo(page).is_none() {
                block.restore_image(page);
            }
        }
    };
    for_each_record(&*files, &cluster, &wal, visit).unwrap();
    assert!(outcomes.iter().all(|&count| count > 1000), "refused and applied: {outcomes:?}");
}
