//! Compares streams of byte ranges with the bytes that `pread` returns.

use std::fs::{self, File};
use std::io::{BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::{StreamExt, future, stream};
use proptest::collection::vec;
use proptest::prelude::*;
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{BlockId, Cause, Error, FileId, FileStorage, Storage, StreamOptions};

use crate::case::{self};
use crate::common::{self, BLOCK, Backends, Segmented};
use crate::{Kind, runner};

const BLOCK_BYTES: u64 = BLOCK as u64;
const SEGMENTED_LEN: u64 = Segmented::BLOCKS as u64 * BLOCK_BYTES;
/// The unsegmented files end in the middle of a block and of a sector.
const PLAIN_LEN: u64 = SEGMENTED_LEN - 1234;

/// A storage under test, and the expected bytes of its files.
struct Subject {
    storage: Arc<dyn Storage>,
    files: Vec<Vec<u8>>,
    evict: Box<dyn Fn()>,
}

impl Subject {
    /// In this storage, ranges cross extents and are read as whole blocks.
    fn segmented(backends: Backends) -> Self {
        let storage = Arc::new(Segmented::with_backends(backends));
        let blocks = |file| {
            (0..Segmented::BLOCKS).flat_map(|it| storage.pread(FileId(file).block(it))).collect()
        };
        let (files, same) = ((0..Segmented::FILES).map(blocks).collect(), Arc::clone(&storage));
        Self { storage, files, evict: Box::new(move || same.evict()) }
    }

    /// In this storage, only the requested bytes are read. One file is added by its path, and the
    /// other as an open file.
    fn plain() -> Self {
        let (directory, storage) = (common::scratch(), FileStorage::new(BLOCK));
        let paths = ["named", "open"].map(|name| directory.path().join(name));
        for (path, seed) in paths.iter().zip(1..) {
            fs::write(path, common::random_bytes(PLAIN_LEN as usize, seed)).unwrap();
        }
        storage.add(&paths[0]).unwrap();
        storage.add_file(&paths[1], File::open(&paths[1]).unwrap()).unwrap();
        let pread = |path| {
            let mut bytes = vec![0; PLAIN_LEN as usize];
            File::open(path).unwrap().read_exact_at(&mut bytes, 0).unwrap();
            bytes
        };
        let files = paths.iter().map(pread).collect();
        let evict = move || (paths.iter().for_each(|path| common::evict(path)), &directory).0;
        Self { storage: Arc::new(storage), files, evict: Box::new(evict) }
    }
}

/// Generates runs of ranges that are adjacent, overlap, repeat, descend or leave gaps. Some reach
/// past the end of the file.
fn ranges() -> impl Strategy<Value = Vec<(FileId, Range<u64>)>> {
    let start = prop_oneof![
        3 => 0..SEGMENTED_LEN,
        1 => PLAIN_LEN - 9000..SEGMENTED_LEN + 5000,
        1 => (0..u64::from(Segmented::BLOCKS)).prop_map(|block| block * BLOCK_BYTES),
    ];
    let len =
        prop_oneof![1 => Just(0), 1 => Just(BLOCK_BYTES), 8 => 1..9000_u64, 1 => 1..700_000_u64];
    let stride = prop_oneof![Just(100), Just(-100), Just(0), -300..300_i64];
    let run = (0..Segmented::FILES, start, len, stride, 1..30_i64).prop_map(
        |(file, first, len, stride_percent, count)| {
            let count = if len > 9000 { count % 3 + 1 } else { count };
            let stride = len as i64 * stride_percent / 100;
            let starts = (0..count).map_while(|index| first.checked_add_signed(index * stride));
            starts.map(|start| (FileId(file), start..start + len)).collect::<Vec<_>>()
        },
    );
    vec(run, 0..8).prop_map(|runs| runs.concat())
}

/// The ways to read a list of ranges.
#[derive(Clone, Copy, Debug)]
enum Form {
    Stream,
    CallForEach,
    CallForAll,
    /// A reader for each range. Async streams take a plain list instead.
    Other,
}

type Ranges = [(FileId, Range<u64>)];
type Results = Vec<Result<Bytes, Error>>;

/// Returns a result for each range. If the call for all has failed, the ranges are read one by one,
/// and the first of them that fails must be the one that it named.
fn spread(
    all: Result<Vec<Bytes>, Error>,
    is_certain: bool,
    each: impl FnOnce() -> Results,
) -> Results {
    match all {
        Ok(all) => all.into_iter().map(Ok).collect(),
        Err(Error::Block(first)) => {
            let each = each();
            let is_first =
                |it: &Error| matches!(it, Error::Block(it) if it.range() == first.range());
            assert!(
                !is_certain || each.iter().find_map(|it| it.as_ref().err()).is_some_and(is_first)
            );
            each
        }
        Err(error) => panic!("{error}"),
    }
}

fn read(
    form: Form,
    options: &StreamOptions,
    storage: &Arc<dyn Storage>,
    ranges: &Ranges,
    count: usize,
    is_certain: bool,
) -> Results {
    let wanted = ranges.iter().take(count).cloned();
    let each = || wanted.clone().map(|it| options.read_range(storage.clone(), it)).collect();
    let by_reader = |range| {
        let (mut reader, mut bytes) = (options.open_reader(storage.clone(), range)?, Vec::new());
        match reader.read_to_end(&mut bytes) {
            Ok(_) => Ok(bytes.into()),
            Err(error) => {
                assert!(reader.fill_buf().is_err(), "the reader has skipped bytes");
                Err(error.downcast::<Error>().unwrap())
            }
        }
    };
    match form {
        Form::Stream => {
            options.open_ranges(storage.clone(), ranges.to_vec()).unwrap().take(count).collect()
        }
        Form::CallForEach => each(),
        Form::CallForAll => {
            spread(options.read_ranges(storage.clone(), wanted.clone()), is_certain, each)
        }
        Form::Other => wanted.clone().map(by_reader).collect(),
    }
}

/// Makes a call again and again, and cancels it at a later await each time, until it finishes.
async fn after_cancellations<F: Future>(call: impl Fn() -> F) -> F::Output {
    for awaits in [0, 1, 2, 3, 5, 8] {
        let (mut call, mut polls) = (pin!(call()), 0..awaits);
        future::poll_fn(|context| {
            match call.as_mut().poll(context).is_pending() && polls.next().is_some() {
                true => std::task::Poll::Pending,
                false => std::task::Poll::Ready(()),
            }
        })
        .await;
    }
    call().await
}

async fn read_async(
    form: Form,
    options: &StreamOptions,
    storage: &Arc<dyn Storage>,
    ranges: &Ranges,
    count: usize,
) -> Results {
    let (wanted, mut results) = (ranges.iter().take(count).cloned(), Vec::new());
    match form {
        Form::Stream => {
            // The source returns `Pending` once before each range.
            let source = stream::iter(ranges.to_vec()).then(|range| async {
                future::yield_now().await;
                range
            });
            return options
                .open_ranges_async(storage.clone(), source)
                .unwrap()
                .take(count)
                .collect()
                .await;
        }
        Form::Other => {
            let mut stream = options.open_ranges_async(storage.clone(), ranges.to_vec()).unwrap();
            for _ in wanted {
                // Each poll is of a new future, so the call is cancelled at every await.
                let next = future::poll_fn(|context| pin!(stream.next_range()).poll(context));
                results.extend(next.await.transpose());
            }
            return results;
        }
        Form::CallForEach | Form::CallForAll => {}
    }
    for range in wanted.clone() {
        results.push(options.read_range_async(storage.clone(), range).await);
    }
    if let Form::CallForAll = form {
        let all =
            after_cancellations(|| options.read_ranges_async(storage.clone(), wanted.clone()));
        return spread(all.await, true, || results);
    }
    results
}

pub fn conform(kind: Kind) {
    if !kind.is_available() {
        return;
    }
    let subjects =
        [Subject::plain(), Subject::segmented(Backends::None), Subject::segmented(kind.backends())];
    let subject = prop_oneof![2 => Just(0), 1 => 1..3_usize];
    let count = prop_oneof![3 => Just(usize::MAX), 1 => 0..40_usize];
    let cold = prop::bool::weighted(0.25);
    let form = prop::sample::select(
        [Form::Stream, Form::CallForEach, Form::CallForAll, Form::Other].to_vec(),
    );
    // Without settings, the calls take their shortest path.
    let settings = prop::option::weighted(0.7, case::settings());
    let cases = (subject, settings, case::fault_plan(), ranges(), count, cold, form);
    let outcome =
        runner(2).run(&cases, |(subject, settings, faults, ranges, count, cold, form)| {
            let (subject, is_simulated) = (&subjects[subject], kind == Kind::Simulated);
            if cold {
                (subject.evict)();
            }
            let mut options = kind.apply(settings.map(|it| it.options()).unwrap_or_default());
            if is_simulated {
                let disk = SimulatedDisk::new(Profile::NVME, faults.seed);
                disk.set_faults(faults.faults());
                options = options.simulated_disk(&disk);
            }
            let is_certain = !is_simulated || faults.error_percent == 0;
            let results = match kind.is_async() {
                true => kind.block_on(read_async(form, &options, &subject.storage, &ranges, count)),
                false => read(form, &options, &subject.storage, &ranges, count, is_certain),
            };
            assert_eq!(results.len(), ranges.len().min(count));
            // All results are still alive, so this also shows that no buffer was reused too early.
            for (result, (file, range)) in results.into_iter().zip(&ranges) {
                let touches = |block: &BlockId| {
                    let start = u64::from(block.number) * BLOCK_BYTES;
                    block.file == *file && start < range.end && range.start < start + BLOCK_BYTES
                };
                let is_bad =
                    is_simulated && !range.is_empty() && faults.bad_blocks.iter().any(touches);
                let whole = &subject.files[file.0 as usize];
                let expected = match range.is_empty() {
                    true => Some(&[][..]),
                    false => whole.get(range.start as usize..range.end as usize),
                };
                match result {
                    Ok(bytes) => {
                        assert!(!is_bad && Some(&*bytes) == expected, "wrong bytes for {range:?}")
                    }
                    Err(Error::Block(error)) => {
                        assert!(touches(&error.file().block(error.block())), "{range:?}: {error}");
                        assert_eq!(error.range().as_ref(), Some(range));
                        let should_fail = match error.cause() {
                            Cause::PastEnd { .. } | Cause::Truncated => expected.is_none(),
                            Cause::Io(_) => is_bad || is_simulated && faults.error_percent > 0,
                            _ => false,
                        };
                        assert!(should_fail, "{range:?}: {error}");
                    }
                    Err(error) => panic!("{error}"),
                }
            }
            Ok(())
        });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}
