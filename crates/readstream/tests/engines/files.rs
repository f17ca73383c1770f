//! Tests `FileStorage` with open, removed and replaced files, and its limit on descriptors.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use readstream::{Cause, Error, FileId, FileStorage, ReadStream, Storage, StreamOptions};

use crate::common::{BLOCK, is_child, run_in_child, scratch};

/// Creates files of one block. Each file is filled with its own number.
fn numbered(directory: &Path, count: u8) -> Arc<FileStorage> {
    let storage = FileStorage::new(BLOCK);
    for number in 0..count {
        let path = directory.join(number.to_string());
        fs::write(&path, [number; BLOCK]).unwrap();
        storage.add(path).unwrap();
    }
    Arc::new(storage)
}

fn first_byte(storage: &Arc<FileStorage>, file: FileId) -> Result<u8, ErrorKind> {
    let mut stream = ReadStream::open(storage.clone(), [file.block(0)].into_iter()).unwrap();
    stream.next_page().map(|page| page.unwrap()[0]).map_err(|it| std::io::Error::from(it).kind())
}

#[test]
fn a_replaced_file_returns_the_old_bytes_or_an_error_until_it_is_refreshed() {
    let directory = scratch();
    let storage = numbered(directory.path(), 40);
    let path = |number: u32| directory.path().join(number.to_string());
    if let Err(error) = fs::metadata(path(0)).unwrap().created() {
        return testkit::skip("detection of replaced files", error);
    }
    // Creation times advance in ticks of up to 10 ms. The new files must get a later one.
    std::thread::sleep(std::time::Duration::from_millis(20));
    // The stream opens half of the files, and then all files are replaced.
    let blocks = (0..20).chain(0..40).map(|file| FileId(file).block(0));
    let mut stream =
        StreamOptions::new().without_look_ahead().open(storage.clone(), blocks).unwrap();
    (0..20).for_each(|file| assert_eq!(stream.next_page().unwrap().unwrap()[0], file));
    for number in 0..40 {
        // A file that is created after another was unlinked is likely to get the same inode number.
        if number % 2 == 0 {
            fs::remove_file(path(number)).unwrap();
        }
        fs::write(path(99), [99; BLOCK]).unwrap();
        fs::rename(path(99), path(number)).unwrap();
    }
    (0..20).for_each(|file| assert_eq!(stream.next_page().unwrap().unwrap()[0], file));
    for _ in 20..40 {
        let error = stream.next_page().unwrap_err().to_string();
        assert!(error.contains("was replaced by another file"), "{error}");
    }
    for file in [FileId(0), FileId(39)] {
        storage.refresh(file).unwrap();
        assert_eq!(first_byte(&storage, file), Ok(99));
    }
}

#[test]
fn an_open_file_can_be_read_without_its_name_until_it_is_removed() {
    let directory = scratch();
    let (storage, path) = (numbered(directory.path(), 1), directory.path().join("open"));
    fs::write(&path, [7; BLOCK + 10]).unwrap();
    let file = storage.add_file(&path, File::open(&path).unwrap()).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!((storage.block_count(file), storage.byte_count(file)), (2, BLOCK as u64 + 10));
    for direct in [false, true] {
        let last_bytes = [(file, BLOCK as u64, 10)];
        let options = StreamOptions::new().direct(direct);
        let mut ranges = options.open_ranges(storage.clone(), last_bytes).unwrap();
        assert_eq!(*ranges.next().unwrap().unwrap(), [7; 10]);
    }

    assert!(storage.remove(file) && !storage.remove(file));
    assert_eq!(first_byte(&storage, file), Err(ErrorKind::NotFound));
    assert_eq!(storage.add(directory.path().join("0")).unwrap(), FileId(file.0 + 1));
}

#[test]
fn a_range_far_past_the_end_fails_without_a_read() {
    let directory = scratch();
    let invalid = [0..u64::MAX, u64::MAX - 1..u64::MAX, 1 << 50..(1 << 50) + 1];
    let mut ranges =
        StreamOptions::new().open_ranges(numbered(directory.path(), 1), invalid).unwrap();
    for result in ranges.by_ref() {
        assert!(
            matches!(result, Err(Error::Block(it)) if matches!(it.cause(), Cause::PastEnd { .. }))
        );
    }
    assert_eq!(ranges.counters().reads, 0);
}

/// This test changes the limit on open files, so it runs in a child process.
#[cfg(target_os = "linux")]
#[test]
fn descriptors_are_kept_between_streams_within_the_limit() {
    use nix::sys::resource::{Resource, setrlimit};

    if !is_child() {
        return run_in_child("files::descriptors_are_kept_between_streams_within_the_limit", &[]);
    }
    let open_files = || fs::read_dir("/proc/self/fd").unwrap().count();
    setrlimit(Resource::RLIMIT_NOFILE, 100, 100).unwrap();
    let (directory, before) = (scratch(), open_files());
    let storage = numbered(directory.path(), 200);
    let read = |file: u8| assert_eq!(first_byte(&storage, FileId(file.into())), Ok(file));
    (0..10).for_each(read);
    assert_eq!(open_files(), before + 10);
    storage.remove(FileId(0));
    assert_eq!(open_files(), before + 9);
    (1..200).chain(1..200).for_each(read);
    assert_eq!(open_files(), before + 25);

    // When the process has run out of descriptors, the storage closes those that it keeps.
    let others: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    (1..200).for_each(read);
    drop((others, storage));
    assert_eq!(open_files(), before);
}
