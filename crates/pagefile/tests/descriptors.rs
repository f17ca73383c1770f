//! Tests running out of file descriptors. The limit applies to the whole process, so this test has
//! a test binary of its own.

use std::fs::File;
use std::sync::Arc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use pagefile::readstream::{IoMethod, StreamOptions};
use pagefile::{ReadError, Relation, ScanOptions};

#[test]
fn running_out_of_descriptors_is_an_error_and_not_damage() {
    let relation = Relation::open(testkit::fixtures::for_major(18).path("ordered")).unwrap();
    let (fork, options) = (relation.fork(), StreamOptions::new().io_method(IoMethod::Sync));
    setrlimit(Resource::RLIMIT_NOFILE, 32, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1).unwrap();
    let _all: Vec<_> = (0..32).map_while(|_| File::open(relation.path()).ok()).collect();

    let error = fork.scan(&ScanOptions::new().stream_options(options.clone()), || ()).unwrap_err();
    assert!(error.to_string().contains("Too many open files"), "{error}");

    let mut stream = options.open(Arc::clone(fork), 0..1).unwrap();
    let error = fork.read_error(stream.next_page().unwrap_err());
    assert!(matches!(error, ReadError::Stream(_)), "{error}");
}
