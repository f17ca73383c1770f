//! Making a fixture's archive.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use testkit::Copied;

/// Packs a copy as `data/`, with whatever lies beside it. Returns the archive's size.
pub fn cluster(copied: &Copied, archive: &Path) -> u64 {
    // These name directories of the machine that made them.
    for file in ["postmaster.opts", "postgresql.auto.conf"] {
        fs::remove_file(copied.path.join(file)).expect("the server wrote it");
    }
    directory(copied.home(), archive)
}

/// Returns the archive's size.
pub fn directory(directory: &Path, archive: &Path) -> u64 {
    pack(directory, archive).unwrap_or_else(|error| panic!("{}: {error}", archive.display()))
}

fn pack(directory: &Path, archive: &Path) -> io::Result<u64> {
    fs::create_dir_all(archive.parent().expect("it has a directory"))?;
    let mut encoder = zstd::Encoder::new(File::create(archive)?, 19)?;
    // Wide enough to see that the databases are nearly the same.
    encoder.window_log(25)?;
    encoder.long_distance_matching(true)?;
    encoder.include_checksum(true)?;
    let mut builder = tar::Builder::new(encoder);
    builder.mode(tar::HeaderMode::Deterministic);
    builder.sparse(false);
    builder.append_dir_all("", directory)?;
    Ok(builder.into_inner()?.finish()?.metadata()?.len())
}
