//! Compares random spans of every kind with a model that holds the same bytes in a vector.

use std::ffi::OsString;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::{convert, fs};

use fastrand::Rng;
use pagefile::readstream::bytes::Bytes;
use pagefile::readstream::{AsyncBackend, BackendRead};
use pagefile::span::{Container, Filler, Observer, Patch, Splice};
use pagefile::{BlockNumber, FileSpan, Files, Fold, Fork, Layout, Page, PageChecks, ScanOptions};
use pagefile::{Folded, Scan};

const BLOCK: usize = 8192;
/// This is enough for two chunks, and for runs so long that a stream reads them directly from their
/// file.
const SOURCE_BLOCKS: usize = 2200;
/// The bytes of a page that identify it.
const MARK: Range<usize> = 100..108;

/// A span, and its expected contents.
type Modelled = (FileSpan, Vec<u8>);

/// Valid empty pages, each with a random mark.
fn pages(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![0; SOURCE_BLOCKS * BLOCK];
    for page in bytes.chunks_mut(BLOCK) {
        let header = [24_u16, 8192, 8192, 8192 | 4].map(u16::to_le_bytes);
        page[12..20].copy_from_slice(header.as_flattened());
        rng.fill(&mut page[MARK]);
    }
    bytes
}

#[derive(Debug)]
struct Forwards {
    file: FileSpan,
    passes: AtomicU32,
}

impl Container for Forwards {
    fn stored(&self) -> &FileSpan {
        &self.file
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        self.passes.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(self.file.reader(options)))
    }
}

/// Inverts the marks of these blocks.
struct Invert(Vec<usize>);

impl Patch for Invert {
    fn apply(&self, offset: u64, bytes: &mut [u8], _: &mut dyn FnMut(u64, io::Error)) {
        assert_eq!((offset as usize % BLOCK, bytes.len() % BLOCK), (0, 0));
        for (page, block) in bytes.chunks_mut(BLOCK).zip(offset as usize / BLOCK..) {
            if self.0.contains(&block) && page[12] != 0 {
                page[MARK].iter_mut().for_each(|byte| *byte = !*byte);
            }
        }
    }
}

fn local(directory: &Path, name: &str, bytes: &[u8]) -> FileSpan {
    fs::write(directory.join(name), bytes).unwrap();
    FileSpan::local(directory.join(name), bytes.len() as u64)
}

fn packed(file: FileSpan) -> (Arc<Forwards>, FileSpan) {
    let (size, container) = (file.size(), Arc::new(Forwards { file, passes: AtomicU32::new(0) }));
    (Arc::clone(&container), FileSpan::packed(container, size))
}

/// Builds a span from runs of zeros and of `sources`, and patches it half of the time. The runs are
/// multiples of `unit` bytes, and keep their offsets.
fn splice(sources: &[Modelled], unit: usize, rng: &mut Rng) -> Modelled {
    let (mut splice, mut model) = (Splice::new(), Vec::new());
    while model.len() < SOURCE_BLOCKS * BLOCK {
        let len =
            if rng.u8(..8) == 0 { rng.usize(500..900) * BLOCK } else { rng.usize(..5) * unit };
        let range = model.len()..(model.len() + len).min(SOURCE_BLOCKS * BLOCK);
        match sources.get(rng.usize(..=sources.len())) {
            Some((span, bytes)) => {
                splice.push(span, range.start as u64..range.end as u64);
                model.extend(&bytes[range]);
            }
            None => {
                splice.push_zeros(range.len() as u64);
                model.resize(range.end, 0);
            }
        }
    }
    if rng.bool() {
        return (splice.finish(), model);
    }
    let patch = Invert((0..rng.usize(..6)).map(|_| rng.usize(..SOURCE_BLOCKS)).collect());
    let ranges = patch.0.iter().map(|it| (it * BLOCK) as u64..((it + 1) * BLOCK) as u64).collect();
    patch.apply(0, &mut model, &mut |_, _| {});
    (splice.finish().patched(ranges, Arc::new(patch)), model)
}

#[derive(Debug)]
struct OneFile(FileSpan);

impl Files for OneFile {
    fn find(&self, _: &Path) -> io::Result<FileSpan> {
        Ok(self.0.clone())
    }

    fn list(&self, _: &Path) -> io::Result<Vec<OsString>> {
        Ok(Vec::new())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }
}

struct Marks(Vec<u8>);

impl Fold for Marks {
    type Error = convert::Infallible;

    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), Self::Error> {
        self.0.extend(&page.bytes()[MARK]);
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.0.extend(next.0);
    }
}

fn open((span, _): &Modelled) -> Arc<Fork> {
    let checks = PageChecks::new(Layout::default());
    Arc::new(Fork::open_in(&OneFile(span.clone()), Path::new("1"), &[], checks).unwrap())
}

fn member((span, bytes): (&FileSpan, &[u8]), blocks: Range<usize>) -> Modelled {
    let range = blocks.start * BLOCK..blocks.end * BLOCK;
    (span.slice(range.start as u64..range.end as u64), bytes[range].to_vec())
}

fn assert_scans_as(all: &[Modelled], threads: usize) {
    let forks: Vec<_> = all.iter().map(open).collect();
    let options = ScanOptions::new().threads(NonZeroUsize::new(threads).unwrap());
    let (found, _) = Scan::new(&forks).run(&options, |_| Marks(Vec::new()), |_, it| it).unwrap();
    for (folded, (_, bytes)) in found.iter().zip(all) {
        assert!(folded.findings.problems.is_empty(), "{}", folded.findings.problems);
        let marks = bytes.chunks(BLOCK).flat_map(|page| &page[MARK]);
        assert!(marks.eq(&folded.fold.0));
    }
}

#[test]
fn nested_splices_have_the_bytes_of_their_model() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(1));
    let [a, b, c, d] = [(); 4].map(|()| pages(&mut rng));
    let leaves = [
        (local(directory.path(), "a", &a), a),
        // This span is part of a larger file, like a member of an archive.
        (local(directory.path(), "b", &[&[7; 512], &b[..]].concat()).slice(512..u64::MAX), b),
        (FileSpan::from_bytes(c.clone()), c),
        (packed(local(directory.path(), "d", &d)).1, d),
    ];
    for round in 0..12 {
        let (sources, unit) = (&leaves[..3 + round % 2], if round % 3 == 0 { 500 } else { BLOCK });
        let inner = [splice(sources, unit, &mut rng), leaves[0].clone()];
        let (span, model) = splice(&inner, unit, &mut rng);
        let mut whole = Vec::new();
        span.reader(&ScanOptions::new()).read_to_end(&mut whole).unwrap();
        assert!(whole == model, "round {round}");
        for _ in 0..5 {
            let start = rng.usize(..model.len());
            let end = start + rng.usize(..50_000);
            let part = span.slice(start as u64..u64::MAX).read(0..(end - start) as u64).unwrap();
            assert!(part == model[start..end.min(model.len())], "round {round}, from {start}");
        }
        if unit == BLOCK {
            assert_scans_as(&[(span, model)], 1 + round % 4 / 2);
        }
    }
}

#[test]
fn a_scan_reads_each_container_once_even_if_members_overlap() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(2));
    let bytes = pages(&mut rng);
    let file = local(directory.path(), "a", &bytes);
    for threads in [1, 2, 4] {
        let containers = [packed(file.clone()), packed(file.clone())];
        let mut members = Vec::new();
        for (_, span) in &containers {
            for blocks in [2100..2200, 0..2100, 2100..2200, 0..2100, 2100..2200] {
                members.push(member((span, &bytes), blocks));
            }
        }
        assert_scans_as(&members, threads);
        assert_eq!(containers.map(|(it, _)| it.passes.load(Ordering::Relaxed)), [1, 1]);
    }
}

/// A fold that is finished before an earlier one must wait in memory.
#[test]
fn a_fork_with_blocks_from_two_files_is_read_in_block_order() {
    struct Order<'a>(&'a Mutex<Vec<BlockNumber>>);
    impl Fold for Order<'_> {
        type Error = convert::Infallible;

        fn add(&mut self, block: BlockNumber, _: Page<'_>) -> Result<(), Self::Error> {
            self.0.lock().unwrap().push(block);
            Ok(())
        }

        fn merge(&mut self, _: Self) {}
    }
    let (directory, bytes) = (tempfile::tempdir().unwrap(), pages(&mut Rng::with_seed(5)));
    let [base, changes] = ["a", "b"].map(|name| local(directory.path(), name, &bytes));
    let (mut splice, block, seen) = (Splice::new(), BLOCK as u64, Mutex::default());
    splice.push(&changes, block..2 * block);
    splice.push(&base, block..base.size());
    let options = ScanOptions::new().threads(NonZeroUsize::MIN);
    open(&(splice.finish(), bytes)).scan(&options, || Order(&seen)).unwrap();
    assert!(seen.into_inner().unwrap().into_iter().eq(0..SOURCE_BLOCKS as BlockNumber));
}

/// Scans members of which each even one waits for a random odd one. Every third one has two folds.
fn assert_waits(members: &[Modelled], threads: usize, max_copied_bytes: u64, rng: &mut Rng) {
    let owners =
        Vec::from_iter((0..members.len()).flat_map(|at| [at].repeat(1 + usize::from(at % 3 == 0))));
    let opened: Vec<_> = members.iter().map(open).collect();
    let forks: Vec<_> = owners.iter().map(|&at| Arc::clone(&opened[at])).collect();
    let firsts = Vec::from_iter((0..owners.len()).filter(|&at| owners[at] % 2 == 1));
    let after: Vec<_> =
        owners.iter().map(|at| (at % 2 == 0).then(|| firsts[rng.usize(..firsts.len())])).collect();
    let mut scan = Scan::new(&forks);
    after.iter().enumerate().for_each(|(at, first)| first.iter().for_each(|&it| scan.wait(at, it)));
    scan.limit_copies(max_copied_bytes);

    let finished = Mutex::new(Vec::new());
    let new_fold = |at: usize| {
        assert!(after[at].is_none_or(|first| finished.lock().unwrap().contains(&first)), "{at}");
        Marks(Vec::new())
    };
    let finish = |at, folded: Folded<Marks>| {
        finished.lock().unwrap().push(at);
        folded.fold.0
    };
    let options = ScanOptions::new().threads(NonZeroUsize::new(threads).unwrap());
    for (marks, &owner) in scan.run(&options, new_fold, finish).unwrap().0.iter().zip(&owners) {
        assert!(members[owner].1.chunks(BLOCK).flat_map(|page| &page[MARK]).eq(marks), "{owner}");
    }
}

#[test]
fn forks_that_wait_take_a_second_pass_only_if_they_cannot_be_copied() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(4));
    let bytes = pages(&mut rng);
    let file = local(directory.path(), "a", &bytes);
    let blocks = [0..2100, 2100..2110, 2110..2110, 2110..2110, 2110..2150, 2150..2160, 2160..2200];
    for (threads, max_copied_bytes, passes) in [(1, u64::MAX, 1), (3, u64::MAX, 1), (2, 1 << 20, 2)]
    {
        let (container, archive) = packed(file.clone());
        for span in [&archive, &file] {
            let members = blocks.clone().map(|blocks| member((span, &bytes), blocks));
            assert_waits(&members, threads, max_copied_bytes, &mut rng);
        }
        assert_eq!(container.passes.load(Ordering::Relaxed), passes);
    }
}

/// An object that counts its requests and the bytes that it sends.
struct Counted(Vec<u8>, Mutex<(usize, usize)>);

impl AsyncBackend for Counted {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let bytes = Bytes::copy_from_slice(&self.0[range.start as usize..range.end as usize]);
        let mut counts = self.1.lock().unwrap();
        *counts = (counts.0 + 1, counts.1 + bytes.len());
        Box::pin(std::future::ready(Ok(bytes)))
    }

    fn read_size(&self) -> usize {
        4 << 20
    }
}

#[test]
fn a_walk_over_a_remote_object_skips_large_members_and_joins_small_ones() {
    const MB: usize = 1 << 20;
    let bytes = Vec::from_iter((0..40 * MB).map(|at| (at ^ (at >> 9) ^ (at >> 17)) as u8));
    for (step, max_requests, max_bytes) in [(MB, 40, MB), (40 << 10, 30, 40 * MB)] {
        let object = Arc::new(Counted(bytes.clone(), Mutex::default()));
        let span = FileSpan::remote(object.clone(), bytes.len() as u64);
        let (mut filler, mut header) = (Filler::new(ScanOptions::new()), [0; 512]);
        for at in (0..bytes.len()).step_by(step) {
            filler.fill(&span, at as u64, &mut header).unwrap();
            assert!(header == bytes[at..][..512]);
        }
        let (requests, sent) = *object.1.lock().unwrap();
        assert!(requests <= max_requests && sent <= max_bytes, "{requests} {sent}");
    }
}

#[test]
fn small_neighbours_in_a_remote_object_are_downloaded_once_and_together() {
    let mut rng = Rng::with_seed(5);
    let bytes = pages(&mut rng);
    for is_bundle in [false, true] {
        let object = Arc::new(Counted(bytes.clone(), Mutex::default()));
        let span = FileSpan::remote(object.clone(), bytes.len() as u64);
        let members = (0..SOURCE_BLOCKS / 5).map(|at| member((&span, &bytes), 5 * at..5 * at + 5));
        let pack = |(span, bytes)| (if is_bundle { packed(span).1 } else { span }, bytes);
        let mut members: Vec<_> = members.map(pack).collect();
        rng.shuffle(&mut members);
        assert_waits(&members, 4, u64::MAX, &mut rng);
        // The object has 17.2 MiB, and a request has at most 4 MiB.
        assert_eq!(*object.1.lock().unwrap(), (5, bytes.len()));
    }
}

/// Copies the bytes that it observes.
struct Copier(Mutex<Vec<u8>>);

impl Observer for Copier {
    fn observe(&self, _: usize, offset: u64, bytes: &[u8]) {
        self.0.lock().unwrap()[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[test]
fn an_observer_sees_the_stored_bytes_beneath_a_patch() {
    let (directory, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(3));
    let bytes = pages(&mut rng);
    let file = local(directory.path(), "a", &[&[7; 512], &bytes[..]].concat());
    for file in [file.clone(), packed(file).1] {
        let copier = Arc::new(Copier(Mutex::new(vec![0xFF; bytes.len()])));
        let (patch, mut patched) = (Invert(vec![1000]), bytes.clone());
        patch.apply(0, &mut patched, &mut |_, _| {});
        let span = file.slice(512..u64::MAX).observed(copier.clone(), 0);
        let block = 1000 * BLOCK as u64..1001 * BLOCK as u64;
        assert_scans_as(&[(span.patched([block].into(), Arc::new(patch)), patched)], 2);
        assert!(*copier.0.lock().unwrap() == bytes);
    }
}

#[test]
fn a_large_directory_that_was_replaced_gives_the_new_files() {
    let home = tempfile::tempdir().unwrap();
    let (files, folder) = (pagefile::Directory::new(home.path()), home.path().join("base"));
    for (round, text) in ["old", "newer"].into_iter().enumerate() {
        fs::create_dir_all(folder.join("inner")).unwrap();
        (0..2000).for_each(|name| fs::write(folder.join(name.to_string()), text).unwrap());
        assert_eq!(files.list(Path::new("base")).unwrap().len(), 2001);
        assert_eq!(files.read_small(Path::new("base/7")).unwrap(), text.as_bytes());
        assert_eq!(files.find(Path::new("base/x")).unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(
            files.find(Path::new("base/inner")).unwrap_err().to_string(),
            "not a regular file"
        );
        fs::rename(&folder, home.path().join(round.to_string())).unwrap();
    }
}
