//! Steps from one member of a tar archive to the next.
//!
//! The `tar` crate decodes the headers, but its iterator is not suitable. It hides the offsets of a
//! sparse member's pieces, does not support pax sparse members, and reads a long name of any length
//! into memory. It also takes a cut between two members for the end, and stops at a damaged header.

use std::io::{self, Read};

use tar::{EntryType, Header};

use super::format::{
    ArchiveReader, BLOCK, InvalidHeader, MAX_MEMBER_BYTES, Pax, decimal, is_header, is_tar,
    read_member,
};
use super::tree::Node;

/// This is enough for the pax map of a segment in which every page has a hole.
const MAX_EXTENSION_BYTES: u64 = 16 << 20;
/// This is `PATH_MAX` of Linux.
const MAX_NAME_BYTES: usize = 4096;

/// The next thing in an archive.
pub(super) enum WalkStep {
    /// A member. The source is now at the start of its data.
    Member(MemberHeader),
    /// The block at this offset is not a valid header. Everything up to the next header was
    /// skipped.
    DamagedHeader(u64),
    /// There are only zeros from this offset to the end, and they are too many to be padding.
    Zeroed(u64),
    /// The source does not begin like a tar archive.
    NotTar,
    End,
}

pub(super) struct MemberHeader {
    pub name: Vec<u8>,
    pub kind: MemberKind,
    /// The offset at which the member's data ends.
    pub end: u64,
}

pub(super) enum MemberKind {
    /// A file, a symbolic link, or a member that cannot be read.
    Leaf(Node),
    Folder,
    HardLink(Vec<u8>),
}

/// The extension headers, which describe the member that follows them.
#[derive(Default)]
struct Extensions {
    name: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
    pax: Vec<u8>,
}

pub(super) struct Walk {
    pub source: ArchiveReader,
    /// The offset at which the next header is expected.
    next: u64,
    /// The header that was found after a damaged one, and that the next step returns.
    found: Option<Header>,
    /// Whether only zeros have followed the last member.
    pub is_past_end_mark: bool,
    needs_end_mark: bool,
}

impl Walk {
    /// Without `needs_end_mark`, the archive may end right after a member's data, with no padding.
    /// The caller must then have another way to notice that the archive is cut off.
    pub fn new(source: ArchiveReader, needs_end_mark: bool) -> Self {
        Self { source, next: 0, found: None, is_past_end_mark: false, needs_end_mark }
    }

    /// Reads the next header. After an error, nothing more can be read.
    pub fn step(&mut self) -> io::Result<WalkStep> {
        let mut extensions = Extensions::default();
        loop {
            let header = match self.found.take() {
                Some(header) => header,
                None => match self.header()? {
                    Ok(header) => header,
                    Err(step) => return Ok(step),
                },
            };
            let at = self.source.position - BLOCK as u64;
            let described = match header.entry_type() {
                EntryType::GNULongName => self.text(&header).map(|it| extensions.name = Some(it)),
                EntryType::GNULongLink => self.text(&header).map(|it| extensions.link = Some(it)),
                EntryType::XHeader => self.extension(&header).map(|it| extensions.pax = it),
                EntryType::XGlobalHeader => self.extension(&header).map(drop),
                _ => match self.entry(&header, &extensions) {
                    Ok(entry) => return Ok(WalkStep::Member(entry)),
                    Err(error) => Err(error),
                },
            };
            match described {
                Err(error) if error.get_ref().is_some_and(|it| it.is::<InvalidHeader>()) => {
                    self.source.skip_to(self.source.position.next_multiple_of(BLOCK as u64))?;
                    return self.search(at, None);
                }
                described => described?,
            }
        }
    }

    fn header(&mut self) -> io::Result<Result<Header, WalkStep>> {
        let has_padding = self.source.position < self.next;
        if !self.needs_end_mark && has_padding && self.source.read(&mut [0])? == 0 {
            return Ok(Err(WalkStep::End));
        }
        self.source.skip_to(self.next)?;
        let block = self.block()?;
        if self.next == 0 && !block.as_ref().is_some_and(is_tar) {
            return Ok(Err(WalkStep::NotTar));
        }
        if !self.needs_end_mark && self.source.position == self.next {
            return Ok(Err(WalkStep::End));
        }
        let block = block.ok_or(io::ErrorKind::UnexpectedEof)?;
        if is_header(&block) {
            return Ok(Ok(Header::from_byte_slice(&block).clone()));
        }
        self.search(self.next, Some(block)).map(Err)
    }

    /// Searches for the next header after the offset `from`, where the block `first` was found.
    ///
    /// Zeros mark the end only if nothing else follows, because a failing disk also leaves zeros.
    /// Reading to the end also makes a decoder verify its checksum.
    fn search(&mut self, from: u64, first: Option<[u8; BLOCK]>) -> io::Result<WalkStep> {
        self.is_past_end_mark = first == Some([0; BLOCK]);
        while let Some(block) = self.block()? {
            self.is_past_end_mark &= block == [0; BLOCK];
            if is_header(&block) {
                self.found = Some(Header::from_byte_slice(&block).clone());
                return Ok(WalkStep::DamagedHeader(from));
            }
        }
        self.next = u64::MAX;
        Ok(match self.is_past_end_mark {
            true if is_padding(from, self.source.position) => WalkStep::End,
            true => WalkStep::Zeroed(from),
            false => WalkStep::DamagedHeader(from),
        })
    }

    /// Returns whether the search for a header has reached the end of the source.
    pub fn has_ended(&self) -> bool {
        self.next == u64::MAX
    }

    /// Reads one block. Returns `None` if less than a block is left.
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
        self.next = self.source.position.next_multiple_of(BLOCK as u64);
        Ok(bytes)
    }

    fn text(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        Ok(self.extension(header)?.into_iter().take_while(|&byte| byte != 0).collect())
    }

    fn entry(&mut self, header: &Header, extensions: &Extensions) -> io::Result<MemberHeader> {
        let pax = Pax::parse(&extensions.pax).ok_or(InvalidHeader)?;
        let name = pax.get("GNU.sparse.name").or(pax.get("path")).or(extensions.name.as_deref());
        let name = name.map_or_else(|| header.path_bytes().into_owned(), Vec::from);
        let link = pax.get("linkpath").or(extensions.link.as_deref()).map(Vec::from);
        let link = link.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        // The header of a tape label has an empty size field.
        let stated = header.entry_size().ok().or((header.as_old().size == [0; 12]).then_some(0));
        let stored = pax.get("size").map_or(stated, decimal);
        let stored = stored.filter(|&size| size < MAX_MEMBER_BYTES).ok_or(InvalidHeader)?;
        if name.len().max(link.len()) > MAX_NAME_BYTES {
            return Err(InvalidHeader.into());
        }

        let (kind, stored) = match header.entry_type() {
            EntryType::Directory => (MemberKind::Folder, 0),
            EntryType::Symlink => (MemberKind::Leaf(Node::Link(link.into())), stored),
            EntryType::Link => (MemberKind::HardLink(link), stored),
            // Old programs mark a folder only with a slash. In GNU tar's incremental archives, a
            // folder also has a listing as its data.
            _ if name.ends_with(b"/") => (MemberKind::Folder, stored),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let member = read_member(header, &pax, stored, &mut self.source)?;
                let stored = member.stored_size();
                (MemberKind::Leaf(Node::File(member)), stored)
            }
            // This is a device, a pipe, or the label of a tape.
            _ => (MemberKind::Leaf(Node::Unreadable("not a regular file".into())), stored),
        };
        let end = self.source.position + stored;
        self.next = end.next_multiple_of(BLOCK as u64);
        Ok(MemberHeader { name, kind, end })
    }
}

/// Returns whether tar could have written the zeros from `from` to `end`. It writes two blocks as
/// the end mark, and then fills its last record.
fn is_padding(from: u64, end: u64) -> bool {
    const USUAL_RECORD: u64 = 20;
    const MEGABYTE: u64 = 2048;
    let (filling, blocks) = (((end - from) / BLOCK as u64).saturating_sub(2), end / BLOCK as u64);
    // The record sizes are in blocks. Accept any size below 2 MB, and whole megabytes up to 64.
    let mut records = (1..2 * MEGABYTE).chain((2..=64).map(|count| count * MEGABYTE));
    filling < USUAL_RECORD
        || records.any(|record| filling < record && blocks.is_multiple_of(record))
}
