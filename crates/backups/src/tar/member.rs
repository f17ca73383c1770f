//! A file in an archive.

use std::sync::Arc;

use pagefile::FileSpan;
use pagefile::span::Splice;

/// A stretch of a sparse member that is stored. Between two of them lie zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    /// Where its stored bytes begin in the archive, after any decompression.
    pub offset: u64,
    /// Its length, with any holes.
    pub size: u64,
    /// If it is sparse: what is stored of it, back to back and in order.
    pub pieces: Option<Arc<[Piece]>>,
}

impl Member {
    /// The bytes that it takes in the archive.
    pub fn stored_size(&self) -> u64 {
        self.pieces.as_ref().map_or(self.size, |all| all.iter().map(|it| it.end - it.start).sum())
    }

    /// The file, given the bytes that are stored of it.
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
