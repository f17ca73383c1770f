//! The parts of the tar format: headers, pax records and the maps of sparse members, and the
//! readers that step over them.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use pagefile::span::{Filler, Splice};
use pagefile::{FileSpan, ScanOptions};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use crate::source::packing::Packing;

/// Headers and data are padded to blocks of this size.
pub(crate) const BLOCK: usize = 512;

/// No real file is this large, and sums of sizes below it cannot overflow.
pub(super) const MAX_MEMBER_BYTES: u64 = 1 << 62;

/// The error for a header that has a valid checksum but impossible contents.
#[derive(Debug, thiserror::Error)]
#[error("a tar header is not valid")]
pub(super) struct InvalidHeader;

impl From<InvalidHeader> for io::Error {
    fn from(error: InvalidHeader) -> Self {
        Self::other(error)
    }
}

/// Recognizes the archive at `path`. Returns `None` if it is neither a tar archive nor compressed.
pub(crate) fn packing_of(file: &FileSpan, path: &Path) -> io::Result<Option<Packing>> {
    if file.read(0..BLOCK as u64)?.first_chunk().is_some_and(is_tar) {
        return Ok(Some(Packing::default()));
    }
    Ok(Some(Packing::of(file, path)?).filter(|it| !it.is_plain()))
}

/// Returns whether this can be the first block of an archive. The header's checksum may be wrong.
pub(crate) fn is_tar(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.as_ustar().is_some() || header.as_gnu().is_some() || is_header(block)
}

/// Returns whether the block has the checksum of a header.
pub(super) fn is_header(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.cksum().is_ok_and(|stored| {
        let mut resealed = header.clone();
        resealed.set_cksum();
        resealed.cksum().is_ok_and(|computed| computed == stored)
    })
}

/// Skipped bytes are decompressed in steps of this size, which fit in the CPU's cache.
const SKIP_BYTES: usize = 128 << 10;

/// A reader of an archive that can skip forwards.
pub(super) struct ArchiveReader {
    input: ArchiveInput,
    pub position: u64,
}

enum ArchiveInput {
    /// An uncompressed archive. Skipping reads nothing.
    Plain(FileSpan, Box<Filler>),
    /// The output of a decoder, and space for skipped bytes. The output is not buffered, so that
    /// damage later in the archive does not affect the members before it.
    Decoded(Box<dyn Read + Send>, Vec<u8>),
}

impl ArchiveReader {
    /// Starts a pass over an archive.
    pub fn open(bytes: &FileSpan, options: &ScanOptions) -> io::Result<Self> {
        let input = match bytes.packed_range(0..1) {
            Some((packed, _)) => ArchiveInput::Decoded(packed.open(options)?, vec![0; SKIP_BYTES]),
            None => ArchiveInput::Plain(bytes.clone(), Filler::new(options.clone()).into()),
        };
        Ok(Self { input, position: 0 })
    }

    /// Skipping past the end is an error.
    pub fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        match &mut self.input {
            ArchiveInput::Plain(file, _) => self.position = offset.min(file.size()),
            ArchiveInput::Decoded(decoder, scratch) => {
                while self.position < offset {
                    let len = (offset - self.position).min(SKIP_BYTES as u64) as usize;
                    match decoder.read(&mut scratch[..len])? {
                        0 => break,
                        len => self.position += len as u64,
                    }
                }
            }
        }
        if offset > self.position { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

impl Read for ArchiveReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = match &mut self.input {
            ArchiveInput::Plain(file, filler) => {
                let len = (file.size() - self.position).min(bytes.len() as u64) as usize;
                filler.fill(file, self.position, &mut bytes[..len])?;
                len
            }
            ArchiveInput::Decoded(decoder, _) => decoder.read(bytes)?,
        };
        self.position += len as u64;
        Ok(len)
    }
}

/// A file in an archive.
#[derive(Clone, Debug)]
pub(super) struct Member {
    /// The offset of the member's data in the decompressed archive.
    pub offset: u64,
    /// The size of the file, including any holes.
    pub size: u64,
    /// For a sparse member, the ranges that are stored, in order. The archive has no gaps between
    /// them, and the holes read as zeros.
    pub pieces: Option<Arc<[Range<u64>]>>,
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
        for &Range { start, end } in pieces.iter() {
            splice.push_zeros(start - splice.size());
            splice.push(&stored, offset..offset + (end - start));
            offset += end - start;
        }
        splice.push_zeros(self.size - splice.size());
        splice.finish()
    }
}

/// The keys and values of a pax header. The parser of the `tar` crate is not used, because it ends
/// a record at a newline, which the value of an extended attribute may contain.
pub(super) struct Pax<'a>(pub Vec<(&'a [u8], &'a [u8])>);

impl<'a> Pax<'a> {
    /// Parses records of the form `length key=value\n`, where the length covers the whole record.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut records = Vec::new();
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let space = bytes.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = bytes.split_at_checked(decimal(&bytes[..space])? as usize)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            records.push((&pair[..equals], &pair[equals + 1..]));
            bytes = rest;
        }
        Some(Self(records))
    }

    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.0.iter().rfind(|(it, _)| *it == key.as_bytes()).map(|(_, value)| *value)
    }
}

pub(super) fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// A 1 GB segment cannot have more pieces, because each piece and each hole takes a whole tar
/// block.
const MAX_PIECES: usize = (1 << 30) / (2 * BLOCK) + 1;
/// The maximum number of decimal digits in a 64-bit number.
const MAX_DIGITS: usize = 20;

/// Describes the file whose header announces `stored` bytes. If it is sparse, this reads its map,
/// in any of tar's four formats. Afterwards, `source` is at the file's data.
pub(super) fn read_member(
    header: &Header,
    pax: &Pax<'_>,
    mut stored: u64,
    source: &mut ArchiveReader,
) -> io::Result<Member> {
    let pax_size = pax.get("GNU.sparse.realsize").or(pax.get("GNU.sparse.size"));
    let (size, numbers) = if header.entry_type().is_gnu_sparse() {
        let size = header.as_gnu().and_then(|it| it.real_size().ok());
        (size, from_gnu_headers(header, source)?)
    } else if let Some(size) = pax_size {
        let numbers = if pax.get("GNU.sparse.major").is_some() {
            from_data(source, &mut stored)?
        } else {
            from_pax_records(pax).ok_or(InvalidHeader)?
        };
        (decimal(size), numbers)
    } else {
        return Ok(Member { offset: source.position, size: stored, pieces: None });
    };
    let size = size.filter(|&size| size < MAX_MEMBER_BYTES).ok_or(InvalidHeader)?;
    let pieces = sparse_pieces(size, &numbers).ok_or(InvalidHeader)?;
    let member = Member { offset: source.position, size, pieces: Some(pieces) };
    if member.stored_size() == stored { Ok(member) } else { Err(InvalidHeader.into()) }
}

/// Turns the offset and the length of each piece into a range. The pieces must be in order, and
/// within the file's `size`.
fn sparse_pieces(size: u64, numbers: &[u64]) -> Option<Arc<[Range<u64>]>> {
    let (pairs, []) = numbers.as_chunks() else { return None };
    let mut last_end = 0;
    let piece = |&[start, len]: &[u64; 2]| {
        last_end = start.checked_add(len).filter(|&end| start >= last_end && end <= size)?;
        Some(start..last_end)
    };
    pairs.iter().map(piece).collect()
}

/// Reads GNU's own format. The header has four pieces, and each block after it has 21 more.
fn from_gnu_headers(header: &Header, source: &mut ArchiveReader) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut add = |pieces: &[GnuSparseHeader]| {
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            numbers.push(piece.offset().map_err(|_| InvalidHeader)?);
            numbers.push(piece.length().map_err(|_| InvalidHeader)?);
        }
        if numbers.len() > 2 * MAX_PIECES { Err(InvalidHeader) } else { Ok(()) }
    };
    let header = header.as_gnu().ok_or(InvalidHeader)?;
    add(&header.sparse)?;
    let mut has_more = header.is_extended();
    while has_more {
        let mut more = GnuExtSparseHeader::new();
        source.read_exact(more.as_mut_bytes())?;
        add(more.sparse())?;
        has_more = more.is_extended();
    }
    Ok(numbers)
}

/// Returns the offset and the length of each piece of a sparse file. The pax format 0.0 stores each
/// value in its own record, and 0.1 stores all of them in one record, with commas between them.
fn from_pax_records(pax: &Pax<'_>) -> Option<Vec<u64>> {
    let keys: [&[u8]; 3] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes", b"GNU.sparse.map"];
    let lists = pax.0.iter().filter(|(key, _)| keys.contains(key));
    lists.flat_map(|(_, list)| list.split(|&byte| byte == b',')).map(decimal).collect()
}

/// Reads the pax format 1.0. The member's data begins with one line for the count of pieces and one
/// line for each number, padded to whole blocks. The size of those blocks is subtracted from
/// `stored`.
fn from_data(source: &mut ArchiveReader, stored: &mut u64) -> io::Result<Vec<u64>> {
    let (mut numbers, mut line, mut block) = (Vec::new(), Vec::new(), [0; BLOCK]);
    loop {
        *stored = stored.checked_sub(BLOCK as u64).ok_or(InvalidHeader)?;
        source.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' && line.len() < MAX_DIGITS {
                line.push(byte);
                continue;
            }
            numbers.push(decimal(&line).filter(|_| byte == b'\n').ok_or(InvalidHeader)?);
            line.clear();
            if numbers[0] > MAX_PIECES as u64 {
                return Err(InvalidHeader.into());
            } else if numbers.len() as u64 == 1 + 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}
