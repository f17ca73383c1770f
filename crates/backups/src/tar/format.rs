//! Telling an archive by its content.

use std::io;
use std::path::Path;

use pagefile::FileSpan;

use super::header::{BLOCK, is_tar};
use crate::compression::{Compression, Packing};
use crate::storage::Storage;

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

    pub fn of_path(storage: &Storage, path: &Path) -> io::Result<Option<Self>> {
        Self::of(&storage.find(path)?)
    }

    pub fn packing(self) -> Packing {
        match self {
            Self::Tar => Packing::default(),
            Self::Compressed(compression) => {
                Packing { compression: Some(compression), cipher: None }
            }
        }
    }

    /// The name of its program.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Compressed(compression) => compression.name(),
        }
    }
}
