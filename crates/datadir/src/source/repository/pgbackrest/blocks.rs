//! Reads a file that is stored in blocks, from its start to its end.
//!
//! The super blocks that the map names are spliced together in the order of their first use. A
//! single read stream can then look ahead through all of them, even if they are in different
//! backups.

use std::collections::{HashMap, hash_map};
use std::io::{self, Cursor, Read};
use std::ops::Range;

use pagefile::ScanOptions;
use pagefile::span::{SpanReader, Splice};
use twox_hash::XxHash3_128;

use super::block_map::{self, Piece, SuperBlock};
use super::contents::{Contents, damaged};
use super::manifest::Blocks;
use crate::source::compression::Packing;

/// The map of a 1 GB segment has less than 2 MB.
const MAX_MAP_BYTES: u64 = 16 << 20;
/// Limits the memory for unpacked super blocks. One is kept for each backup that has a part of the
/// file.
const MAX_UNPACKED_BYTES: usize = 512 << 20;

pub(super) struct BlockReader {
    contents: Contents,
    blocks: Blocks,
    packing: Packing,
    map: Vec<u8>,
    pieces: std::vec::IntoIter<Piece>,
    stored: SpanReader,
    /// The most recent unpacked super block of each backup.
    unpacked: HashMap<usize, Vec<u8>>,
    /// The unread rest of the current piece: its backup, and a range of that backup's super block.
    current: (usize, Range<usize>),
}

impl BlockReader {
    pub fn open(contents: &Contents, blocks: Blocks, options: &ScanOptions) -> io::Result<Self> {
        let packing = contents.set.packing(true);
        let read_map = || {
            if blocks.map_size > MAX_MAP_BYTES {
                let megabytes = MAX_MAP_BYTES >> 20;
                return Err(io::Error::other(format!(
                    "its block map is larger than {megabytes} MB"
                )));
            }
            let stored = contents.stored.slice(contents.stored.size() - blocks.map_size..u64::MAX);
            let stored = Box::new(Cursor::new(stored.read(0..MAX_MAP_BYTES)?));
            let mut map = Vec::new();
            Packing { compression: None, ..packing.clone() }
                .unpack(stored)?
                .read_to_end(&mut map)?;
            let pieces = block_map::parse(&map, blocks)?;
            if pieces.iter().map(|piece| piece.bytes.len() as u64).sum::<u64>() != contents.size() {
                return Err(io::Error::other("its block map does not cover the file"));
            }
            Ok((pieces, map))
        };
        let (pieces, map) = read_map().map_err(|error| damaged(&contents.stored_path(), error))?;

        let (mut splice, mut files) = (Splice::new(), HashMap::new());
        for Piece { super_block, .. } in pieces.iter().filter(|piece| !piece.resumes) {
            let SuperBlock { reference, bundle, offset, stored_size, .. } = *super_block;
            let path = || contents.set.stored_path(contents.file, reference, bundle);
            if reference >= contents.set.references.len() {
                let error = io::Error::other("its block map names an unknown backup");
                return Err(damaged(&contents.stored_path(), error));
            }
            let file = match files.entry((reference, bundle)) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(new) => new.insert(contents.set.find_stored(&path())?),
            };
            if offset + stored_size > file.size() {
                return Err(damaged(&path(), io::ErrorKind::UnexpectedEof.into()));
            }
            splice.push(file, offset..offset + stored_size);
        }
        Ok(Self {
            contents: contents.clone(),
            blocks,
            packing,
            map,
            pieces: pieces.into_iter(),
            stored: splice.finish().reader(options),
            unpacked: HashMap::new(),
            current: (0, 0..0),
        })
    }

    fn load(&mut self, piece: &Piece) -> io::Result<()> {
        let SuperBlock { reference, stored_size, plain_size, .. } = piece.super_block;
        if self.unpacked.values().map(Vec::len).sum::<usize>() > MAX_UNPACKED_BYTES {
            let megabytes = MAX_UNPACKED_BYTES >> 20;
            let message = format!("a file's super blocks need more than {megabytes} MB of memory");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        let plain = self.unpacked.entry(reference).or_default();
        if !piece.resumes {
            let mut stored = vec![0; stored_size as usize];
            self.stored.read_exact(&mut stored)?;
            plain.resize(plain_size as usize, 0);
            self.packing.unpack(Box::new(Cursor::new(stored)))?.read_exact(plain)?;
        }
        let hashes = self.map[piece.hashes.clone()].chunks(self.blocks.hash_size);
        let mut blocks =
            plain[piece.bytes.clone()].chunks(self.blocks.block_size as usize).zip(hashes);
        if !blocks.all(|(block, hash)| XxHash3_128::oneshot(block).to_be_bytes().starts_with(hash))
        {
            return Err(io::Error::other("a block does not match its hash in the block map"));
        }
        self.current = (reference, piece.bytes.clone());
        Ok(())
    }
}

impl Read for BlockReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.current.1.is_empty() {
            let Some(piece) = self.pieces.next() else { return Ok(0) };
            self.load(&piece).map_err(|error| {
                let SuperBlock { reference, bundle, .. } = piece.super_block;
                damaged(
                    &self.contents.set.stored_path(self.contents.file, reference, bundle),
                    error,
                )
            })?;
        }
        let (reference, rest) = &mut self.current;
        let len = (&self.unpacked[reference][rest.clone()]).read(bytes)?;
        rest.start += len;
        Ok(len)
    }
}
