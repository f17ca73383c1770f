//! Packs a directory into a fixture's archive.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use testkit::Copied;

/// Packs a copy as `data/`, together with the other files in its parent directory. Returns the
/// archive's size.
pub fn cluster(copied: &Copied, archive: &Path) -> u64 {
    // These files contain paths of the machine that made the fixture.
    for file in ["postmaster.opts", "postgresql.auto.conf"] {
        fs::remove_file(copied.path.join(file)).expect("cannot remove a file from the copy");
    }
    directory(copied.home(), archive)
}

/// Packs the content of `directory`. Returns the archive's size.
pub fn directory(directory: &Path, archive: &Path) -> u64 {
    pack(directory, archive).unwrap_or_else(|error| panic!("{}: {error}", archive.display()))
}

fn pack(directory: &Path, archive: &Path) -> io::Result<u64> {
    fs::create_dir_all(archive.parent().expect("a file has a directory"))?;
    let mut encoder = zstd::Encoder::new(File::create(archive)?, 19)?;
    // The databases are nearly identical, and a window of 32 MiB lets zstd make use of that.
    encoder.window_log(25)?;
    encoder.long_distance_matching(true)?;
    encoder.include_checksum(true)?;
    let mut builder = tar::Builder::new(encoder);
    builder.mode(tar::HeaderMode::Deterministic);
    builder.sparse(false);
    builder.append_dir_all("", directory)?;
    Ok(builder.into_inner()?.finish()?.metadata()?.len())
}
