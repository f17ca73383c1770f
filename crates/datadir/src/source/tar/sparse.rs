//! Parses the four formats in which tar describes the holes of a sparse member.

use std::io;

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::format::{BLOCK, InvalidHeader, MAX_MEMBER_BYTES};
use super::member::Piece;
use super::pax::{Pax, number};
use super::source::Source;

/// A 1 GB segment cannot have more pieces, because each piece and each hole takes a whole tar
/// block.
const MAX_PIECES: usize = (1 << 30) / (2 * BLOCK) + 1;
/// The maximum number of decimal digits in a 64-bit number.
const MAX_DIGITS: usize = 20;

pub(super) struct Map {
    /// The size of the file, including the holes.
    pub size: u64,
    pub pieces: Vec<Piece>,
    /// The total size of the pieces.
    pub stored: u64,
}

/// Reads the map of a member whose header announces `stored` bytes. Returns `None` if the member is
/// not sparse. Afterwards, `source` is at the first piece.
pub(super) fn read(
    header: &Header,
    pax: &Pax<'_>,
    mut stored: u64,
    source: &mut dyn Source,
) -> io::Result<Option<Map>> {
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
        (number(size), numbers)
    } else {
        return Ok(None);
    };
    let map = size
        .filter(|&size| size < MAX_MEMBER_BYTES)
        .and_then(|size| assemble(size, &numbers))
        .filter(|map| map.stored == stored);
    Ok(Some(map.ok_or(InvalidHeader)?))
}

/// Builds a map from `numbers`, which has the offset and the length of each piece.
fn assemble(size: u64, numbers: &[u64]) -> Option<Map> {
    let (pairs, []) = numbers.as_chunks() else { return None };
    let (mut pieces, mut stored, mut last_end) = (Vec::with_capacity(pairs.len()), 0, 0);
    for &[start, len] in pairs {
        last_end = start.checked_add(len).filter(|&end| start >= last_end && end <= size)?;
        pieces.push(Piece { start, end: last_end });
        stored += len;
    }
    Some(Map { size, pieces, stored })
}

/// Reads GNU's own format. The header has four pieces, and each block after it has 21 more.
fn from_gnu_headers(header: &Header, source: &mut dyn Source) -> io::Result<Vec<u64>> {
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
    lists.flat_map(|(_, list)| list.split(|&byte| byte == b',')).map(number).collect()
}

/// Reads the pax format 1.0. The member's data begins with one line for the count of pieces and one
/// line for each number, padded to whole blocks. The size of those blocks is subtracted from
/// `stored`.
fn from_data(source: &mut dyn Source, stored: &mut u64) -> io::Result<Vec<u64>> {
    let (mut numbers, mut line, mut block) = (Vec::new(), Vec::new(), [0; BLOCK]);
    loop {
        *stored = stored.checked_sub(BLOCK as u64).ok_or(InvalidHeader)?;
        source.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' && line.len() < MAX_DIGITS {
                line.push(byte);
                continue;
            }
            numbers.push(number(&line).filter(|_| byte == b'\n').ok_or(InvalidHeader)?);
            line.clear();
            if numbers[0] > MAX_PIECES as u64 {
                return Err(InvalidHeader.into());
            } else if numbers.len() as u64 == 1 + 2 * numbers[0] {
                return Ok(numbers.split_off(1));
            }
        }
    }
}
