//! Telling an archive by its content.

use std::io;
use std::path::Path;

use pagefile::{Directory, FileSpan, Files};

use super::header::{BLOCK, is_tar};
use crate::compression::Compression;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Tar,
    Compressed(Compression),
}

impl Format {
    /// `None` if the file is anything else.
    pub fn of(file: &FileSpan) -> io::Result<Option<Self>> {
        if file.read(0..BLOCK as u64)?.first_chunk().is_some_and(is_tar) {
            return Ok(Some(Self::Tar));
        }
        Ok(Compression::of(file)?.map(Self::Compressed))
    }

    pub fn of_path(path: &Path) -> io::Result<Option<Self>> {
        Self::of(&Directory::new("").find(path)?)
    }

    /// The name of its program.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Compressed(compression) => compression.name(),
        }
    }
}
