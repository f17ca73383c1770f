//! Lets a server recover a duplicate of the copy, and compares its files with our replayed files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use pagefile::release::Release;
use pagefile::{ControlFile, Directory, FileName, Files, ForkKind, checksum};
use testkit::hot_backup::{HotCopy, recover, walk};
use wal::Replayed;

use super::{open, replay};

const BLOCK: usize = 8192;

/// Replays `copy`, and asserts that the result equals that of a server's recovery.
pub fn assert_equal(copy: &HotCopy, major: u32) -> Replayed {
    let (replayed, recovered) = assert_equal_files(copy, major);
    super::figures::assert_same(&copy.path, &recovered.path, &replayed);
    replayed
}

/// Like [`assert_equal`], but does not run the commands. Also returns the server's files.
pub fn assert_equal_files(copy: &HotCopy, major: u32) -> (Replayed, HotCopy) {
    let replayed = replay(&copy.path).unwrap();
    assert_eq!(replayed.early_end, None);
    let recovered = recover(&copy.path, major);
    assert_same_files(&replayed, &recovered.path);

    // With small batches, replay has to use its temporary file.
    let (files, cluster, wal) = open(&copy.path);
    let spilled = wal::inspect::replay_in_batches(files, &cluster, &wal, 100_000).unwrap();
    assert_same_files(&spilled, &recovered.path);

    // The check of an archive reads each segment by itself, and must end at the same record.
    if replayed.reached_end_of_wal {
        let (control, mut start) = (&cluster.control, wal::RecoveryPoint::default());
        (start.timeline, start.end) = (control.recovery.timeline, control.redo);
        let check = wal::check_archive(control, start, &wal, &[], &Default::default()).unwrap();
        assert_eq!((check.damage, check.timeline_problem), (None, None));
        assert_eq!(
            (check.reached.end, check.reached.timeline),
            (replayed.lsn, replayed.point.timeline)
        );
    }
    (replayed, recovered)
}

/// Whether replay must reproduce this file. It covers all forks but the free space map, relation
/// maps, and the status of transactions.
fn is_covered_by_replay(path: &Path) -> bool {
    let name = path.file_name().unwrap().to_str().unwrap();
    let is_in = |directories: &[&str]| directories.iter().any(|it| path.starts_with(it));
    let is_fork = FileName::parse(name).is_some_and(|it| it.fork != ForkKind::FreeSpaceMap);
    is_in(&["pg_xact", "pg_multixact", "pg_twophase"])
        || is_in(&["base", "global", "pg_tblspc"]) && (is_fork || name == "pg_filenode.map")
        || name == "backup_label"
}

/// Adds to `found` every file that can be reached by listing directories.
fn files_below(files: &dyn Files, directory: &Path, found: &mut BTreeSet<PathBuf>) {
    for name in files.list(directory).unwrap() {
        let path = directory.join(name);
        match files.list(&path) {
            Ok(_) => files_below(files, &path, found),
            Err(_) => _ = found.insert(path),
        }
    }
}

pub fn assert_same_files(replayed: &Replayed, recovered: &Path) {
    let ours = pagefile::Cluster::read(&*replayed.files).unwrap();
    let theirs = pagefile::Cluster::read(&Directory::new(recovered)).unwrap().control;
    let counters = |it: &ControlFile| (it.next_xid, it.next_multi, it.next_multi_offset);
    assert!(ours.trust.is_exact() && !ours.is_backup);
    assert_eq!(counters(&ours.control), counters(&theirs));

    let mut listed = BTreeSet::new();
    files_below(&*replayed.files, Path::new(""), &mut listed);
    listed.retain(|path| is_covered_by_replay(path));
    let mut expected = walk(recovered);
    expected.retain(|path| is_covered_by_replay(path) && recovered.join(path).is_file());
    let (extra, lacking) = (&listed - &expected, &expected - &listed);
    assert!(extra.is_empty() && lacking.is_empty(), "extra {extra:?}, lacking {lacking:?}");

    for path in expected {
        let span = replayed.files.find(&path).unwrap_or_else(|it| panic!("{path:?}: {it}"));
        let read = |range| span.read(range).unwrap_or_else(|it| panic!("{path:?}: {it}"));
        let server = fs::read(recovered.join(&path)).unwrap();
        if path.starts_with("pg_xact") || path.starts_with("pg_multixact") {
            assert_same_segment(&path, read(0..span.size()), server, &theirs);
        } else if path.starts_with("pg_twophase") || path.ends_with("pg_filenode.map") {
            assert!(read(0..span.size()) == server, "{path:?} differs");
        } else {
            assert_eq!(span.size(), server.len() as u64, "the length of {path:?}");
            let FileName { fork, segment, .. } =
                FileName::parse(path.file_name().unwrap().to_str().unwrap()).unwrap();
            // Reads of seven blocks start at many different alignments.
            for (part, start) in server.chunks(7 * BLOCK).zip((0..).step_by(7)) {
                let bytes = read((start * BLOCK) as u64..((start + 7) * BLOCK) as u64);
                for ((page, server), index) in
                    bytes.chunks(BLOCK).zip(part.chunks(BLOCK)).zip(start..)
                {
                    let block = segment * theirs.layout.segment_blocks() + index as u32;
                    // Some servers initialize an empty page of a map, and others leave it all zeros.
                    let is_empty =
                        |it: &[u8]| it[24..].iter().chain(&it[..8]).all(|&byte| byte == 0);
                    if !(fork == ForkKind::VisibilityMap && is_empty(page) && is_empty(server)) {
                        assert_same_page(page, server, || format!("{path:?}, block {block}"));
                    }
                    if theirs.checksums && page[14..16] != [0, 0] {
                        assert_eq!(
                            page[8..10],
                            checksum(page, block).to_le_bytes(),
                            "{path:?} {block}"
                        );
                    }
                }
            }
        }
    }
}

/// Asserts that two pages are equal in every byte except the checksum.
pub fn assert_same_page(ours: &[u8], theirs: &[u8], place: impl Fn() -> String) {
    if ours[..8] != theirs[..8] || ours[10..] != theirs[10..] {
        let offsets = (0..BLOCK).filter(|&at| !(8..10).contains(&at) && ours[at] != theirs[at]);
        let differences: Vec<_> = offsets.map(|at| (at, ours[at], theirs[at])).take(20).collect();
        panic!("{}: (offset, ours, the server's): {differences:?}", place());
    }
}

/// Compares a segment of `pg_xact` or `pg_multixact`. Servers differ in when they write a page of
/// zeros and the offset of the next multixact, so those are ignored.
fn assert_same_segment(path: &Path, ours: Vec<u8>, theirs: Vec<u8>, control: &ControlFile) {
    let layout = Release::nearest(control.version).multixacts;
    let (page, at) = layout.offset_place(control.next_multi, BLOCK);
    let [ours, theirs] = [ours, theirs].map(|mut bytes| {
        bytes.resize(32 * BLOCK, 0);
        if path == Path::new(&format!("pg_multixact/offsets/{:04X}", page / 32)) {
            bytes[page as usize % 32 * BLOCK + at..][..layout.offset_size].fill(0);
        }
        bytes
    });
    let difference = ours.iter().zip(&theirs).position(|(a, b)| a != b);
    assert_eq!(difference, None, "the first byte that differs in {path:?}");
}
