//! A file in an archive.

use std::sync::Arc;

use pagefile::FileSpan;
use pagefile::span::Splice;

/// A range of a sparse member that is stored. The holes between such ranges read as zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    /// The offset of the member's data in the decompressed archive.
    pub offset: u64,
    /// The size of the file, including any holes.
    pub size: u64,
    /// For a sparse member, the ranges that are stored, in order and without gaps between them.
    pub pieces: Option<Arc<[Piece]>>,
}

impl Member {
    /// Returns the number of bytes that the data takes in the archive.
    pub fn stored_size(&self) -> u64 {
        self.pieces.as_ref().map_or(self.size, |all| all.iter().map(|it| it.end - it.start).sum())
    }

    /// Returns the file's contents, given the bytes that the archive stores for it.
    pub fn span(&self, stored: FileSpan) -> FileSpan {
        let Some(pieces) = &self.pieces else { return stored };
        let (mut splice, mut offset) = (Splice::new(), 0);
        for &Piece { start, end } in pieces.iter() {
            splice.push_zeros(start - splice.size());
            splice.push(&stored, offset..offset + (end - start));
            offset += end - start;
        }
        splice.push_zeros(self.size - splice.size());
        splice.finish()
    }
}
