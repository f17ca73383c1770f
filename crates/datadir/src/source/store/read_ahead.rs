//! Read-ahead for remote objects, where a request takes long and every byte has a price.
//!
//! Tar headers and the small files of a bundle are close together, and would need one request each.
//! So a small read fetches a window that begins at its offset, and the window is cached:
//!
//! ```text
//! an isolated read   [16 kB]
//! forward reads      [16 kB][32 kB]  [64 kB][128 kB] ... [2 MB][2 MB]
//! ```
//!
//! A read that begins at or shortly after the end of a window continues it, and gets a window of
//! twice the size. This needs no state for each reader, so several threads can move forwards
//! through one object. A window ends where the next known one begins, so that a thread does not
//! fetch the part of another thread again.
//!
//! A large read comes from a read stream, which looks ahead by itself. It takes what the windows
//! hold, and fetches the rest straight into its buffer.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const MIN_WINDOW_BYTES: u64 = 16 << 10;
const MAX_WINDOW_BYTES: u64 = 2 << 20;
/// Fetching this many bytes takes hardly longer than fetching one. It is the limit for a small
/// read, and for the gap between forward reads.
const SMALL_BYTES: u64 = 256 << 10;
const CACHE_BYTES: u64 = 32 << 20;
/// A read that misses the cache searches all windows, so their number is limited too.
const MAX_WINDOWS: usize = 2048;

/// The windows of all objects, with the most recently used first.
#[derive(Default)]
pub(super) struct ReadAhead(Mutex<VecDeque<CachedRange>>);

/// The contents of a window. They are empty until the first thread that locks them has fetched
/// them, and the other threads wait for that lock.
type WindowBytes = Arc<Mutex<Vec<u8>>>;

struct CachedRange {
    object: Arc<Path>,
    range: Range<u64>,
    /// This is `None` for a large read and after eviction. The range still limits other windows.
    bytes: Option<WindowBytes>,
    /// The size for the window that continues this one. Only one window can do that.
    next_size: Option<u64>,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ReadAhead {
    /// Fills `buffer` from `offset` on, which must be within the `size` bytes of `object`. `fetch`
    /// fills a buffer with one request.
    pub fn read(
        &self,
        object: &Arc<Path>,
        size: u64,
        buffer: &mut [u8],
        offset: u64,
        fetch: impl Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut position, end) = (offset, offset + buffer.len() as u64);
        let is_small = end - offset <= SMALL_BYTES;
        while position < end {
            let (range, bytes) = self.window(object, size, position..end, is_small);
            let (rest, len) =
                (&mut buffer[(position - offset) as usize..], range.end - range.start);
            match bytes.as_deref().map(lock) {
                None => fetch(&mut rest[..len as usize], position)?,
                Some(mut bytes) => {
                    if bytes.is_empty() {
                        let mut fetched = vec![0; len as usize];
                        fetch(&mut fetched, range.start)?;
                        *bytes = fetched;
                    }
                    (&bytes[(position - range.start) as usize..]).read(rest).map(drop)?;
                }
            }
            position = range.end;
        }
        Ok(())
    }

    /// Returns the window that holds the first byte of `wanted`, and adds one if there is none.
    fn window(
        &self,
        object: &Arc<Path>,
        size: u64,
        wanted: Range<u64>,
        is_small: bool,
    ) -> (Range<u64>, Option<WindowBytes>) {
        let mut windows = lock(&self.0);
        let is_here = |it: &CachedRange| it.object.as_os_str() == object.as_os_str();
        let holds = |it: &CachedRange| {
            it.range.contains(&wanted.start) && it.bytes.is_some() && is_here(it)
        };
        if let Some(at) = windows.iter().position(holds) {
            let window = windows.remove(at).expect("it was just found");
            windows.push_front(window);
            return (windows[0].range.clone(), windows[0].bytes.clone());
        }

        let start = wanted.start;
        let is_before = |it: &&mut CachedRange| {
            (it.range.end..=it.range.end + SMALL_BYTES).contains(&start) && is_here(it)
        };
        let continued = windows.iter_mut().filter(is_before).find_map(|it| it.next_size.take());
        // If the windows of many threads did not fit in the cache together, they would be evicted
        // before they are read.
        let in_use = windows.iter().flat_map(|it| &it.bytes).filter(|it| Arc::strong_count(it) > 1);
        let share = CACHE_BYTES / 2 / (1 + in_use.count() as u64);
        let window_size = continued.unwrap_or(MIN_WINDOW_BYTES).min(share);
        let mut end =
            if is_small { wanted.end.max(start + window_size).min(size) } else { wanted.end };
        for later in windows.iter().filter(|it| it.range.start > start && is_here(it)) {
            // The wanted bytes must be fetched again if their window has none.
            let needed = if later.bytes.is_some() { start } else { wanted.end };
            end = end.min(later.range.start.max(needed));
        }
        let next_size = if is_small { 2 * window_size.max(end - start) } else { window_size };
        let bytes = is_small.then(WindowBytes::default);
        windows.truncate(MAX_WINDOWS - 1);
        windows.push_front(CachedRange {
            object: Arc::clone(object),
            range: start..end,
            bytes: bytes.clone(),
            next_size: Some(next_size.min(MAX_WINDOW_BYTES)),
        });
        let mut cached = 0;
        for window in windows.iter_mut().filter(|it| it.bytes.is_some()) {
            cached += window.range.end - window.range.start;
            window.bytes.take_if(|_| cached > CACHE_BYTES);
        }
        (start..end, bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;

    const KB: u64 = 1 << 10;
    const MB: u64 = 1 << 20;

    /// An object that records its requests.
    struct Recorder {
        cache: ReadAhead,
        size: u64,
        latency: Duration,
        requests: Mutex<Vec<Range<u64>>>,
    }

    fn byte_at(offset: u64) -> u8 {
        (offset ^ (offset >> 9) ^ (offset >> 17)) as u8
    }

    impl Recorder {
        fn new(size: u64) -> Self {
            Self {
                cache: ReadAhead::default(),
                size,
                latency: Duration::ZERO,
                requests: Mutex::default(),
            }
        }

        fn read(&self, offset: u64, len: u64) {
            let fetch = |buffer: &mut [u8], start: u64| {
                assert!(start + buffer.len() as u64 <= self.size);
                lock(&self.requests).push(start..start + buffer.len() as u64);
                buffer.iter_mut().zip(start..).for_each(|(byte, at)| *byte = byte_at(at));
                thread::sleep(self.latency);
                Ok(())
            };
            let mut buffer = vec![0; len.min(self.size - offset) as usize];
            self.cache.read(&Path::new("a").into(), self.size, &mut buffer, offset, fetch).unwrap();
            assert!(buffer.iter().zip(offset..).all(|(&byte, at)| byte == byte_at(at)));
        }

        fn read_every(&self, step: u64, len: u64, range: Range<u64>) {
            range.step_by(step as usize).for_each(|offset| self.read(offset, len));
        }

        /// Returns the number of requests, and the bytes that they fetched.
        fn cost(&self) -> (usize, u64) {
            let requests = lock(&self.requests);
            (requests.len(), requests.iter().map(|it| it.end - it.start).sum())
        }
    }

    #[test]
    fn a_walk_skips_large_members() {
        let archive = Recorder::new(100 * MB);
        archive.read_every(MB, 512, 0..100 * MB);
        assert_eq!(archive.cost(), (100, 100 * MIN_WINDOW_BYTES));
    }

    #[test]
    fn each_walk_over_small_members_takes_few_requests_and_bounded_memory() {
        let archive = Recorder::new(80 * MB);
        for walks in 1..=2 {
            archive.read_every(40 * KB, 512, 0..80 * MB);
            let (requests, bytes) = archive.cost();
            assert!(
                requests <= walks * 50 && bytes <= walks as u64 * 80 * MB,
                "{requests} {bytes}"
            );
        }
        let windows = lock(&archive.cache.0);
        let cached: usize = windows.iter().flat_map(|it| &it.bytes).map(|it| lock(it).len()).sum();
        assert!(cached as u64 <= CACHE_BYTES);
    }

    #[test]
    fn cached_bytes_are_not_fetched_again_in_any_order() {
        let (object, mut random) = (Recorder::new(8 * MB), fastrand::Rng::with_seed(1));
        for _ in 0..500 {
            object.read(random.u64(..8 * MB), random.u64(..100 * KB));
        }
        object.read(0, 8 * MB);
        assert_eq!(object.cost().1, 8 * MB);
    }

    #[test]
    fn the_tail_of_a_large_file_costs_little() {
        let bundle = Recorder::new(20 * MB);
        bundle.read_every(2 * MB, 2 * MB, 0..6 * MB);
        bundle.read(6 * MB, 100);
        assert_eq!(bundle.cost(), (4, 6 * MB + MIN_WINDOW_BYTES));
    }

    #[test]
    fn threads_in_different_parts_fetch_each_byte_about_once() {
        for threads in [4, 64] {
            let bundle = Recorder { latency: Duration::from_millis(20), ..Recorder::new(192 * MB) };
            let runs = Mutex::new((0..192 * MB).step_by(3 * MB as usize));
            let next_run = || lock(&runs).next();
            let work = || {
                while let Some(start) = next_run() {
                    bundle.read_every(24 * KB, 24 * KB, start..start + 3 * MB);
                }
            };
            thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
            let (_, bytes) = bundle.cost();
            assert!(bytes <= 192 * MB * 6 / 5, "{threads} threads fetched {} MB", bytes / MB);
        }
    }

    #[test]
    fn a_failed_request_and_another_object_leave_no_bytes() {
        let (object, name) = (Recorder::new(MB), |name| Path::new(name).into());
        let fail = |_: &mut [u8], _| Err(io::Error::other("refused"));
        assert!(object.cache.read(&name("a"), MB, &mut [0; 8], 0, fail).is_err());
        object.cache.read(&name("b"), MB, &mut [0; 8], 0, |_, _| Ok(())).unwrap();
        object.read(0, 100);
    }
}
