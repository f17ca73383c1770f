//! Files that lie within another. `datadir` finds them, and this crate reads them.

mod compressed;

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use readstream::{Caching, Descriptor, Extent};

pub use self::compressed::{Compressed, Decoder, Unpacked};
use crate::files::Place;
use crate::{BlockNumber, FileSpan, ScanOptions};

/// Of a sparse member, this many blocks are put together at a time.
const WINDOW_BLOCKS: BlockNumber = 64;

/// What holds members.
#[derive(Debug)]
pub enum Container {
    /// A file that is read in place.
    Named(PathBuf),
    /// The same, but it has no name.
    Unnamed(File),
    /// A file that can only be read from its start. Offsets count its decompressed bytes.
    Compressed(Compressed),
}

/// A stretch of a sparse member that is stored. Between two lie zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where it begins in the member.
    pub start: u64,
    /// Where it ends.
    pub end: u64,
    /// The bytes in the pieces before it.
    pub stored_before: u64,
}

/// A file within a [`Container`].
#[derive(Clone, Debug)]
pub struct Member {
    /// What holds it.
    pub container: Arc<Container>,
    /// Where its stored bytes begin there.
    pub offset: u64,
    /// Its length, with any holes.
    pub size: u64,
    /// If it is sparse: what is stored of it, back to back and in order.
    pub pieces: Option<Arc<[Piece]>>,
}

impl Member {
    /// As [`Files::find`](crate::Files::find) gives it.
    pub fn into_span(self) -> FileSpan {
        FileSpan(Place::Within(self))
    }

    /// The bytes that it takes in its container.
    pub fn stored_size(&self) -> u64 {
        self.stored_before(self.size)
    }

    /// Its container, if that allows no random access.
    pub fn compressed(&self) -> Option<&Compressed> {
        match &*self.container {
            Container::Compressed(archive) => Some(archive),
            Container::Named(_) | Container::Unnamed(_) => None,
        }
    }

    /// How many of the bytes before `position` are stored.
    fn stored_before(&self, position: u64) -> u64 {
        let Some(pieces) = &self.pieces else { return position };
        let begun = &pieces[..pieces.partition_point(|piece| piece.start < position)];
        begun.last().map_or(0, |last| last.stored_before + last.end.min(position) - last.start)
    }

    /// Fills `bytes` from `start` on, with one call of `read`, which takes an offset in the container.
    pub(crate) fn fill(
        &self,
        bytes: &mut [u8],
        start: u64,
        read: impl FnOnce(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let end = start + bytes.len() as u64;
        let first = self.stored_before(start);
        let mut stored = (self.stored_before(end) - first) as usize;
        read(&mut bytes[..stored], self.offset + first)?;
        let Some(pieces) = &self.pieces else { return Ok(()) };

        // Each piece moves towards the end, so the last goes first.
        let begun = &pieces[..pieces.partition_point(|piece| piece.start < end)];
        let mut settled = bytes.len();
        for piece in begun.iter().rev().take_while(|piece| piece.end > start) {
            let from = (piece.start.max(start) - start) as usize;
            let to = (piece.end.min(end) - start) as usize;
            bytes.copy_within(stored - (to - from)..stored, from);
            bytes[to..settled].fill(0);
            (stored, settled) = (stored - (to - from), from);
        }
        bytes[..settled].fill(0);
        Ok(())
    }

    /// In a compressed container, this decompresses all that lies before.
    pub(crate) fn read_exact_at(&self, bytes: &mut [u8], start: u64) -> io::Result<()> {
        self.fill(bytes, start, |bytes, offset| match &*self.container {
            Container::Named(path) => File::open(path)?.read_exact_at(bytes, offset),
            Container::Unnamed(file) => file.read_exact_at(bytes, offset),
            Container::Compressed(archive) => {
                let pass = archive.read(&ScanOptions::new(), |it| it.read_exact_at(bytes, offset));
                pass.map_err(io::Error::other)?.0
            }
        })
    }

    /// An extent that holds `block`, if the member holds `blocks`.
    pub(crate) fn extent(
        &self,
        blocks: Range<BlockNumber>,
        block: BlockNumber,
        block_size: usize,
        caching: Caching,
    ) -> io::Result<Extent> {
        let open = || match &*self.container {
            Container::Named(path) => Descriptor::open(path, caching),
            Container::Unnamed(file) => file.try_clone().map(Descriptor::from),
            Container::Compressed(_) => Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "a compressed archive cannot be read out of order",
            )),
        };
        if self.pieces.is_none() || self.compressed().is_some() {
            return Ok(Extent::new(open()?, blocks, self.offset));
        }
        let first = block - (block - blocks.start) % WINDOW_BLOCKS;
        let window = first..first.saturating_add(WINDOW_BLOCKS).min(blocks.end);
        let start = u64::from(first - blocks.start) * block_size as u64;
        let (len, stored_before) = (window.len() * block_size, self.stored_before(start));
        if self.stored_before(start + len as u64) - stored_before == len as u64 {
            return Ok(Extent::new(open()?, window, self.offset + stored_before));
        }
        // A hole can lie within a page, and a read stream takes whole pages from a descriptor.
        let (mut bytes, mut file) = (vec![0; len], memory_file()?);
        self.read_exact_at(&mut bytes, start)?;
        file.write_all(&bytes)?;
        Ok(Extent::new(file.into(), window, 0))
    }
}

#[cfg(target_os = "linux")]
fn memory_file() -> io::Result<File> {
    use nix::sys::memfd::{MFdFlags, memfd_create};
    Ok(memfd_create("sparse member", MFdFlags::MFD_CLOEXEC)?.into())
}

#[cfg(not(target_os = "linux"))]
fn memory_file() -> io::Result<File> {
    tempfile::tempfile()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_sparse_member_equals_that_of_the_whole_file() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (mut whole, mut stored, mut pieces) = (Vec::new(), vec![0xEE; 3], Vec::new());
            for _ in 0..rng.usize(..6) {
                whole.resize(whole.len() + rng.usize(..4), 0);
                let data: Vec<_> = (0..rng.usize(..5)).map(|_| rng.u8(1..)).collect();
                let (start, stored_before) = (whole.len() as u64, stored.len() as u64 - 3);
                pieces.push(Piece { start, end: start + data.len() as u64, stored_before });
                whole.extend(&data);
                stored.extend(&data);
            }
            whole.resize(whole.len() + rng.usize(..4), 0);
            let container = Arc::new(Container::Named(PathBuf::new()));
            let (size, pieces) = (whole.len() as u64, Some(pieces.into()));
            let member = Member { container, offset: 3, size, pieces };
            assert_eq!(member.stored_size(), stored.len() as u64 - 3);

            let start = rng.usize(..=whole.len());
            let mut bytes = vec![0xFF; rng.usize(..=whole.len() - start)];
            let read = |bytes: &mut [u8], offset: u64| {
                bytes.copy_from_slice(&stored[offset as usize..][..bytes.len()]);
                Ok(())
            };
            member.fill(&mut bytes, start as u64, read).unwrap();
            assert_eq!(bytes, whole[start..][..bytes.len()], "{member:?} from {start}");
        }
    }
}
