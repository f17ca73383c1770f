//! Fuzzes `INCREMENTAL.` files in a chain of three backups.
#![no_main]

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use libfuzzer_sys::fuzz_target;
use pagefile::{FileSpan, Files, Layout};

/// Small blocks and segments let a short input describe whole files.
const BLOCK_SIZE: usize = 1024;
const SEGMENT_BLOCKS: u32 = 64;

/// A backup that contains one file.
#[derive(Debug)]
struct Backup(&'static str, FileSpan);

impl Files for Backup {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        if path.ends_with(self.0) {
            Ok(self.1.clone())
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    fn list(&self, _: &Path) -> io::Result<Vec<OsString>> {
        Ok(vec![self.0.into()])
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        path.to_owned()
    }
}

/// Takes one file from the start of `input`. The first byte is the length of the header, which
/// follows. The second is the size in half blocks to which the file is padded with `mark`.
fn take_file(input: &mut &[u8], mark: u8) -> Backup {
    let [header, halves] =
        [(); 2].map(|()| input.split_off_first().map_or(0, |&it| usize::from(it)));
    let mut bytes = input.split_off(..header.min(input.len())).unwrap_or_default().to_vec();
    bytes.resize(bytes.len().max(halves * BLOCK_SIZE / 2), mark);
    Backup("INCREMENTAL.1", FileSpan::from_bytes(bytes))
}

fuzz_target!(|input: &[u8]| {
    let mut input = input;
    let (newest, middle) = (take_file(&mut input, 3), take_file(&mut input, 2));
    let full = Backup("1", FileSpan::from_bytes(vec![1; input.len().min(200) * BLOCK_SIZE / 2]));
    let backups: Vec<Arc<dyn Files>> = vec![Arc::new(newest), Arc::new(middle), Arc::new(full)];
    let chain = datadir::fuzzing::chain(backups, Layout::new(BLOCK_SIZE, SEGMENT_BLOCKS).unwrap());
    let Ok(file) = chain.find(Path::new("base/5/1")) else { return };
    let bytes = file.read(0..u64::MAX).unwrap();
    assert!(bytes.len() <= SEGMENT_BLOCKS as usize * BLOCK_SIZE);
    // Each block must come entirely from one backup, or be all zeros.
    assert!(bytes.chunks(BLOCK_SIZE).all(|block| block == [block[0]; BLOCK_SIZE]));
});
