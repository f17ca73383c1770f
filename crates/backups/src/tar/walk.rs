//! From one member of a tar archive to the next.
//!
//! The `tar` crate decodes the headers. Its own iterator would not do: it hides where the pieces of a
//! sparse member lie, knows no pax sparse members, reads a long name of any length into memory, takes
//! a cut between members for the end, and gives up at a damaged header.

use std::io;

use tar::{EntryType, Header};

use super::header::{BLOCK, InvalidHeader, is_header, is_tar};
use super::member::Piece;
use super::pax::{Pax, number};
use super::source::Source;
use super::sparse::{self, Map};

/// Room for the pax map of a segment in which every page has a hole.
const MAX_EXTENSION_BYTES: u64 = 16 << 20;
/// `PATH_MAX`.
const MAX_NAME_BYTES: usize = 4096;

/// What comes next in an archive.
pub(super) enum Step {
    /// The source stands at its data.
    Member(Entry),
    /// What began at this offset was no header, and has been passed over up to the next.
    Garbled(u64),
    /// From this offset to the end there are only zeros, and more than any program pads with.
    Zeroed(u64),
    End,
}

pub(super) struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    /// Where its data ends.
    pub end: u64,
}

pub(super) enum Kind {
    File {
        size: u64,
        pieces: Option<Vec<Piece>>,
    },
    Folder,
    SymbolicLink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A device, a pipe, or the label of a tape.
    Other,
}

/// The headers that describe the member after them.
#[derive(Default)]
struct Extensions {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    pax: Vec<u8>,
}

pub(super) struct Walk<'a> {
    pub source: &'a mut dyn Source,
    /// Where the next header should be.
    next: u64,
    /// The header with which a garbled stretch ended.
    found: Option<Header>,
    is_past_end_mark: bool,
    needs_end_mark: bool,
}

impl<'a> Walk<'a> {
    pub fn new(source: &'a mut dyn Source) -> Self {
        Self { source, next: 0, found: None, is_past_end_mark: false, needs_end_mark: true }
    }

    /// Whether a source that ends between two members is whole. Its decoder must be able to tell.
    pub fn with_optional_end_mark(self, is_optional: bool) -> Self {
        Self { needs_end_mark: !is_optional, ..self }
    }

    /// After an error nothing more can be read. [`Self::is_foreign`] tells one kind.
    pub fn step(&mut self) -> io::Result<Step> {
        let mut extensions = Extensions::default();
        loop {
            let header = match self.found.take() {
                Some(header) => header,
                None => match self.header()? {
                    Ok(header) => header,
                    Err(step) => return Ok(step),
                },
            };
            let at = self.source.position() - BLOCK as u64;
            let described = match header.entry_type() {
                EntryType::GNULongName => self.text(&header).map(|it| extensions.name = Some(it)),
                EntryType::GNULongLink => self.text(&header).map(|it| extensions.link = Some(it)),
                EntryType::XHeader => self.extension(&header).map(|it| extensions.pax = it),
                EntryType::XGlobalHeader => self.extension(&header).map(drop),
                _ => match self.entry(&header, &extensions) {
                    Ok(entry) => return Ok(Step::Member(entry)),
                    Err(error) => Err(error),
                },
            };
            match described {
                Err(error) if error.get_ref().is_some_and(|it| it.is::<InvalidHeader>()) => {
                    self.source.skip_to(self.source.position().next_multiple_of(BLOCK as u64))?;
                    return self.search(at, None);
                }
                described => described?,
            }
        }
    }

    fn header(&mut self) -> io::Result<Result<Header, Step>> {
        self.source.skip_to(self.next)?;
        let block = self.block()?;
        if self.next == 0 && !block.as_ref().is_some_and(is_tar) {
            return Err(io::Error::other(Foreign));
        }
        if !self.needs_end_mark && self.source.position() == self.next {
            self.next = u64::MAX;
            return Ok(Err(Step::End));
        }
        let block = block.ok_or(io::ErrorKind::UnexpectedEof)?;
        if is_header(&block) {
            return Ok(Ok(Header::from_byte_slice(&block).clone()));
        }
        self.search(self.next, Some(block)).map(Err)
    }

    /// Zeros end an archive only if nothing else follows: a failing disk leaves them too. Reading on
    /// also brings a decoder to its checksum.
    fn search(&mut self, from: u64, first: Option<[u8; BLOCK]>) -> io::Result<Step> {
        self.is_past_end_mark = first == Some([0; BLOCK]);
        while let Some(block) = self.block()? {
            self.is_past_end_mark &= block == [0; BLOCK];
            if is_header(&block) {
                self.found = Some(Header::from_byte_slice(&block).clone());
                return Ok(Step::Garbled(from));
            }
        }
        self.next = u64::MAX;
        Ok(match self.is_past_end_mark {
            true if is_padding(from, self.source.position()) => Step::End,
            true => Step::Zeroed(from),
            false => Step::Garbled(from),
        })
    }

    /// Whether the last step has reached the end of the source.
    pub fn has_ended(&self) -> bool {
        self.next == u64::MAX
    }

    /// Whether only zeros have followed the last member.
    pub fn is_past_end_mark(&self) -> bool {
        self.is_past_end_mark
    }

    /// Whether a step failed because the source holds something other than a tar archive.
    pub fn is_foreign(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|it| it.is::<Foreign>())
    }

    /// `None` if less than a block is left.
    fn block(&mut self) -> io::Result<Option<[u8; BLOCK]>> {
        let (mut block, mut len) = ([0; BLOCK], 0);
        while len < BLOCK {
            match self.source.read(&mut block[len..])? {
                0 => return Ok(None),
                more => len += more,
            }
        }
        Ok(Some(block))
    }

    fn extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        let size = header.entry_size().ok().filter(|&size| size <= MAX_EXTENSION_BYTES);
        let mut bytes = vec![0; size.ok_or(InvalidHeader)? as usize];
        self.source.read_exact(&mut bytes)?;
        self.next = self.source.position().next_multiple_of(BLOCK as u64);
        Ok(bytes)
    }

    fn text(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        Ok(self.extension(header)?.into_iter().take_while(|&byte| byte != 0).collect())
    }

    fn entry(&mut self, header: &Header, extensions: &Extensions) -> io::Result<Entry> {
        let pax = Pax::parse(&extensions.pax).ok_or(InvalidHeader)?;
        let name = pax.get("GNU.sparse.name").or(pax.get("path")).or(extensions.name.as_deref());
        let name = name.map_or_else(|| header.path_bytes().into_owned(), Vec::from);
        let link = pax.get("linkpath").or(extensions.link.as_deref()).map(Vec::from);
        let link = link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        // A label has no size.
        let stated = header.entry_size().ok().or((header.as_old().size == [0; 12]).then_some(0));
        let stored = pax.get("size").map_or(stated, number);
        // No file is that long, and sums of such sizes cannot overflow.
        let stored = stored.filter(|&size| size < 1 << 62).ok_or(InvalidHeader)?;
        if name.len().max(link.len()) > MAX_NAME_BYTES {
            return Err(InvalidHeader.into());
        }

        let (kind, stored) = match header.entry_type() {
            EntryType::Directory => (Kind::Folder, 0),
            EntryType::Symlink => (Kind::SymbolicLink(link), stored),
            EntryType::Link => (Kind::HardLink(link), stored),
            // Old programs mark a folder only so, and GNU tar's incremental ones have a listing.
            _ if name.ends_with(b"/") => (Kind::Folder, stored),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                match sparse::read(header, &pax, stored, self.source)? {
                    Some(Map { size, pieces, stored }) => {
                        (Kind::File { size, pieces: Some(pieces) }, stored)
                    }
                    None => (Kind::File { size: stored, pieces: None }, stored),
                }
            }
            _ => (Kind::Other, stored),
        };
        let end = self.source.position() + stored;
        self.next = end.next_multiple_of(BLOCK as u64);
        Ok(Entry { name, kind, end })
    }
}

/// Whether tar could have written the zeros from `from` to `end`: two blocks that mark the end, and
/// then as many as fill its last record.
fn is_padding(from: u64, end: u64) -> bool {
    const USUAL_RECORD: u64 = 20;
    const MEGABYTE: u64 = 2048;
    let (filling, blocks) = (((end - from) / BLOCK as u64).saturating_sub(2), end / BLOCK as u64);
    // Any record up to 2 MB is taken to be possible. Larger ones come in whole megabytes.
    let mut records = (1..2 * MEGABYTE).chain((2..=64).map(|count| count * MEGABYTE));
    filling < USUAL_RECORD
        || records.any(|record| filling < record && blocks.is_multiple_of(record))
}

#[derive(Debug, thiserror::Error)]
#[error("not a tar archive")]
struct Foreign;
