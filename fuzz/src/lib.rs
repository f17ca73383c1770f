//! Code that the fuzz targets share.
//!
//! A target fails if it panics, hangs or runs out of memory. An error is the correct result for bad
//! input, so it is not a failure.

pub mod index;
pub mod pages;
pub mod settings;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use pagefile::ScanOptions;
use readstream::{IoMethod, StreamOptions};
use tempfile::TempDir;

/// Returns the data directory of a cluster in `fixtures/clusters`, which `scripts/fuzz` unpacks.
pub fn fixture(major: u32) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("corpus/clusters/{major}/data"));
    assert!(path.exists(), "{} is missing; run scripts/fuzz", path.display());
    path
}

/// This process's temporary directory. `scripts/fuzz` removes it.
pub fn scratch() -> &'static Path {
    static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());
    DIRECTORY.path()
}

/// Writes a file in [`scratch`], and returns its path.
pub fn write(name: impl AsRef<Path>, bytes: &[u8]) -> PathBuf {
    let path = scratch().join(name);
    if fs::write(&path, bytes).is_err() {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
    }
    path
}

/// Overwrites part of a file.
pub fn patch(path: &Path, offset: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

/// Options that read on the calling thread, so that coverage depends only on the input.
pub fn stream_options() -> StreamOptions {
    StreamOptions::new().io_method(IoMethod::Sync)
}

/// Like [`stream_options`], but for a scan.
pub fn scan_options() -> ScanOptions {
    ScanOptions::new().stream_options(stream_options())
}
