//! Tests how streams share a process with the rest of a service: its executor, its CPUs and its
//! file descriptors.

use std::pin::pin;
use std::task::{Context, Waker};

use readstream::StreamOptions;

use crate::common::{self, BLOCK, TestFile};

/// Returns the most steps that `work` took in one poll. It calls its argument for each step.
fn most_steps_in_a_poll(work: impl AsyncFnOnce(&dyn Fn())) -> usize {
    let (steps, mut most) = (std::cell::Cell::new(0), 0);
    let step = || steps.set(steps.get() + 1);
    let mut work = pin!(work(&step));
    while work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        most = most.max(steps.take());
    }
    most.max(steps.get())
}

#[test]
fn a_loop_of_cached_gets_yields() {
    let (file, options) = (TestFile::random(1000), StreamOptions::new());
    let by_streams = most_steps_in_a_poll(async |step| {
        for block in 0..1000 {
            let mut stream = options.open_async(file.storage.clone(), block..block + 1).unwrap();
            stream.next_page().await.unwrap().inspect(|_| step()).unwrap();
        }
    });
    let by_calls = most_steps_in_a_poll(async |step| {
        for start in (0..1000 * BLOCK as u64).step_by(BLOCK) {
            options.read_range_async(file.storage.clone(), start..start + 4096).await.unwrap();
            step();
        }
    });
    assert!(by_streams <= 32 && by_calls <= 32, "{by_streams} {by_calls}");
}

#[test]
fn an_error_names_the_range() {
    let file = TestFile::random(3);
    let error = StreamOptions::new().read_range(file.storage.clone(), 12_000..13_000).unwrap_err();
    let cause = "bytes 12000..13000: the file ends before the end of this range";
    assert_eq!(error.to_string(), format!("{}: {cause}", file.path.display()));
}

#[cfg(target_os = "linux")]
#[test]
fn background_threads_are_not_pinned_where_their_first_caller_is() {
    use futures_lite::future::block_on;
    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;
    use readstream::IoMethod;

    if !common::is_child() {
        let test = "services::background_threads_are_not_pinned_where_their_first_caller_is";
        return common::run_in_child(test, &[]);
    }
    let (file, all) = (TestFile::random(100), sched_getaffinity(Pid::this()).unwrap());
    let is_ours = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "readstream\n")
    };
    let mut one = CpuSet::new();
    one.set((0..).find(|&cpu| all.is_set(cpu).unwrap()).unwrap()).unwrap();
    // A thread sets its affinity before it serves any read.
    let read = || {
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        for method in [IoMethod::Auto, IoMethod::Worker] {
            let options = StreamOptions::new().direct(true).io_method(method);
            block_on(options.read_range_async(file.storage.clone(), 0..400_000)).unwrap();
        }
    };
    std::thread::scope(|scope| drop(scope.spawn(read)));
    let is_free = |task: std::fs::DirEntry| {
        let id = Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap());
        (0..1000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            sched_getaffinity(id) == Ok(all)
        })
    };
    let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let results = Vec::from_iter(tasks.filter(is_ours).map(is_free));
    assert!(!results.is_empty() && !results.contains(&false), "{results:?}");
}

#[cfg(with_io_uring)]
#[test]
fn many_blocking_streams_leave_file_descriptors_for_the_program() {
    use nix::sys::resource::{Resource, setrlimit};

    if !common::is_child() {
        let test = "services::many_blocking_streams_leave_file_descriptors_for_the_program";
        return common::run_in_child(test, &[]);
    }
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    let (file, options) =
        (TestFile::random(100), StreamOptions::new().direct(true).full_scan(true));
    let open = |_| options.open(file.storage.clone(), [7, 50, 90].into_iter()).unwrap();
    let mut streams = Vec::from_iter((0..1100).map(open));
    for block in [7, 50, 90] {
        let expected = file.pread(block);
        streams.iter_mut().for_each(|it| assert!(*it.next_page().unwrap().unwrap() == expected));
    }
    assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < 100);
}

#[cfg(with_tokio_uring)]
mod on_tokio_uring {
    use futures_lite::future;
    use readstream::{Fallback, IoMethod};

    use super::*;

    fn direct() -> StreamOptions {
        StreamOptions::new().direct(true)
    }

    #[test]
    fn a_stream_uses_the_ring_of_the_runtime_and_starts_no_thread() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        if !common::is_child() {
            let test = "a_stream_uses_the_ring_of_the_runtime_and_starts_no_thread";
            return common::run_in_child(&format!("services::on_tokio_uring::{test}"), &[]);
        }
        let is_ring = |it: &std::fs::DirEntry| {
            it.path().read_link().is_ok_and(|it| it.as_os_str() == "anon_inode:[io_uring]")
        };
        let rings =
            || std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_ring).count();
        let (file, threads) = (TestFile::random(200), common::thread_count());
        runtime.block_on(async {
            let mut stream = direct().open_tokio_uring(file.storage.clone(), 0..200).unwrap();
            for block in 0..200 {
                assert!(*stream.next_page().await.unwrap().unwrap() == file.pread(block));
            }
            assert_eq!((stream.io_method(), rings()), (IoMethod::IoUring, 1));
            assert_eq!(common::thread_count(), threads);
        });
    }

    #[test]
    fn a_busy_task_does_not_block_a_stream() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        let file = TestFile::random(200);
        runtime.block_on(async {
            tokio_uring::spawn(async {
                loop {
                    tokio::task::yield_now().await;
                }
            });
            let mut stream = direct().open_tokio_uring(file.storage.clone(), 0..200).unwrap();
            for block in 0..200 {
                assert!(*stream.next_page().await.unwrap().unwrap() == file.pread(block));
            }
        });
    }

    #[test]
    fn a_task_that_reads_cached_data_does_not_block_the_operations_of_others() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        let (file, options) = (TestFile::random(1), StreamOptions::new().tokio_uring(true));
        runtime.block_on(async {
            let other = tokio_uring::spawn(tokio_uring::no_op());
            for _ in (0..1_000_000).take_while(|_| !other.is_finished()) {
                options.read_range_async(file.storage.clone(), 0..4096).await.unwrap();
            }
            assert!(other.is_finished());
        });
    }

    #[test]
    fn a_stream_works_in_a_task_of_tokio_and_on_a_plain_runtime() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        let file = TestFile::random(20);
        let read = || {
            let mut stream = direct().open_tokio_uring(file.storage.clone(), 7..8).unwrap();
            async move { (stream.next_page().await.unwrap().unwrap().to_vec(), stream.io_method()) }
        };
        let spawned = runtime.block_on(async { tokio::spawn(read()).await.unwrap() });
        assert!(spawned == (file.pread(7), IoMethod::IoUring));
        let plain = tokio::runtime::Builder::new_current_thread().build().unwrap();
        assert!(plain.block_on(read()) == (file.pread(7), IoMethod::Worker));
    }

    #[test]
    fn a_runtime_that_is_not_running_does_not_block_a_stream_on_the_same_pool() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        let file = TestFile::random(20);
        let pool = readstream::BufferPool::new(file.storage.clone(), 100).unwrap();
        let mut idle = direct().open_tokio_uring(&pool, 7..8).unwrap();
        assert!(runtime.block_on(future::poll_once(idle.next_page())).is_none());
        let mut stream = direct().open_async(&pool, 7..8).unwrap();
        assert!(*future::block_on(stream.next_page()).unwrap().unwrap() == file.pread(7));
    }

    #[test]
    fn a_stream_outlives_its_runtime() {
        let Some(runtime) = common::tokio_uring_runtime() else { return };
        let (file, blocks) = (TestFile::random(600), (0..600).step_by(20));
        let mut stream = direct().open_tokio_uring(file.storage.clone(), blocks.clone()).unwrap();
        runtime.block_on(async {
            while stream.counters().greatest_in_flight == 0 {
                assert!(future::poll_once(stream.next_page()).await.is_none());
            }
        });
        drop(runtime);
        for block in blocks {
            assert!(*future::block_on(stream.next_page()).unwrap().unwrap() == file.pread(block));
        }
        assert!(matches!(
            stream.fallbacks()[..],
            [Fallback::Method { used: IoMethod::Worker, .. }]
        ));
    }
}
