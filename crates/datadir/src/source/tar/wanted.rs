//! Decides which members of a compressed archive the first pass copies to temporary space.
//!
//! At that time, neither the place of the data directory nor its relation maps are known. The
//! decision therefore rests on a member's name and first page. Any needed members that it misses
//! are fetched in a later pass.

use std::io::{self, Read, Write};
use std::mem;
use std::sync::Arc;

use heapscan::{HeapPage, HeapTuple};
use lz4_flex::frame::{FrameDecoder, FrameEncoder};
use pagefile::release::catalogs;
use pagefile::span::{Container, Splice, Spool};
use pagefile::{
    BackupLabel, ControlFile, FIRST_USER_OID, FileName, FileSpan, ForkKind, Page, ScanOptions,
};

use super::tree::components;
use crate::catalog::schema::NAME_SIZE;
use crate::options::{OpenOptions, WalReplay};
use crate::source::packing::Packing;
use crate::source::paths::{MAX_STATUS_FILE_BYTES, STATUS_FOLDERS, is_wal};

/// The files, other than catalogs, that are read before any relation.
const FIRST_FILES: [&str; 4] =
    ["global/pg_control", BackupLabel::PATH, "tablespace_map", "pg_filenode.map"];

/// The files that the check of a server's startup reads, besides those that end in `.conf`.
const STARTUP_FILES: [&str; 5] =
    ["PG_VERSION", "postmaster.opts", "postmaster.pid", "replorigin_checkpoint", "state"];

const PAGE_BYTES: usize = 8192;
const MAX_UNPACKED_WAL_BYTES: u64 = 128 << 20;
const WAL_PIECE_BYTES: u64 = 256 << 10;

/// The bytes that may still be copied. Each kind of member has its own budget, so that large
/// catalogs cannot use up the space for the other kinds.
pub(super) struct CopyBudget<'a> {
    options: &'a OpenOptions,
    hints: Option<&'a ArchiveHints<'a>>,
    first_file_bytes: u64,
    catalog_bytes: u64,
    /// The budget for members that only look like catalogs.
    guessed_bytes: u64,
    /// The budget for a backup's other small files. Without a copy, `verify` would need another
    /// pass to check them.
    other_bytes: u64,
    copied_wal_bytes: u64,
    is_backup: bool,
    /// The redo point, if the control file has passed.
    redo: Option<u64>,
    /// The start of the latest WAL segment so far.
    latest_segment: u64,
}

impl<'a> CopyBudget<'a> {
    pub fn new(options: &'a OpenOptions, hints: Option<&'a ArchiveHints<'a>>) -> Self {
        Self {
            options,
            hints,
            first_file_bytes: 256 << 20,
            catalog_bytes: 2 << 30,
            guessed_bytes: 256 << 20,
            other_bytes: 64 << 20,
            copied_wal_bytes: 0,
            is_backup: false,
            redo: None,
            latest_segment: 0,
        }
    }

    /// Copies the next `size` bytes of `source` if the member `name` seems to be needed.
    pub fn offer(
        &mut self,
        name: &[u8],
        size: u64,
        source: &mut dyn Read,
        spool: &Spool,
    ) -> io::Result<Option<FileSpan>> {
        let ends_with = |skip: usize, tail: &str| {
            let mut names = components(name).rev().skip(skip);
            tail.rsplit('/').all(|wanted| names.next() == Some(wanted.as_bytes()))
        };
        let last = components(name).next_back().and_then(|name| str::from_utf8(name).ok());
        let (last, is_small) = (last.unwrap_or_default(), size <= MAX_STATUS_FILE_BYTES);
        self.is_backup |= last == BackupLabel::PATH;
        let is_named = self.hints.is_some_and(|hints| (hints.must_copy)(name));
        let is_wanted = if is_named || last.starts_with("INCREMENTAL.") || last == "backup_manifest"
        {
            true
        } else if ends_with(0, FIRST_FILES[0])
            && is_small
            && spend(&mut self.first_file_bytes, size)
        {
            let copy = spool.copy(size, source)?;
            self.redo = ControlFile::parse(&copy.read(0..size)?).ok().map(|it| it.redo.0);
            return Ok(Some(copy));
        } else if FIRST_FILES.iter().any(|file| ends_with(0, file)) {
            is_small && spend(&mut self.first_file_bytes, size)
        } else if STATUS_FOLDERS.iter().any(|folder| ends_with(1, folder)) {
            is_small && spend(&mut self.catalog_bytes, size)
        } else if is_wal(last) {
            // `pg_wal.tar` has the WAL of a backup at its top level.
            let is_needed = self.is_backup || components(name).count() == 1 || last.contains('.');
            return self.offer_wal(last, is_needed, size, source, spool);
        } else if let Some(file) = FileName::parse(last) {
            match (file.fork, file.main.parse(), file.segment) {
                (ForkKind::Main, Ok(filenode), _)
                    if catalogs::ALL.iter().any(|it| it.oid == filenode) =>
                {
                    spend(&mut self.catalog_bytes, size)
                }
                (ForkKind::Main, Ok(FIRST_USER_OID..), 0) => {
                    return self.guess(size, source, spool);
                }
                // The map is read if a table turns out to have all-zero pages. After WAL replay, it
                // is not exact.
                (ForkKind::VisibilityMap, ..) => {
                    !self.is_backup && spend(&mut self.catalog_bytes, size)
                }
                _ => false,
            }
        } else if STARTUP_FILES.contains(&last) || last.ends_with(".conf") {
            is_small && spend(&mut self.first_file_bytes, size)
        } else {
            self.is_backup && is_small && spend(&mut self.other_bytes, size)
        };
        is_wanted.then(|| spool.copy(size, source)).transpose()
    }

    /// Copies a WAL file if it `is_needed`, or if it may hold the last checkpoint or what follows.
    fn offer_wal(
        &mut self,
        name: &str,
        is_needed: bool,
        size: u64,
        source: &mut dyn Read,
        spool: &Spool,
    ) -> io::Result<Option<FileSpan>> {
        if self.options.wal == WalReplay::Off {
            return Ok(None);
        }
        let mut header = Vec::new();
        source.take(size.min(wal::SEGMENT_HEAD_BYTES)).read_to_end(&mut header)?;
        let start = wal::segment_start(name, &header);
        self.latest_segment = self.latest_segment.max(start.map_or(0, |it| it.0));
        // Until the control file comes, bet on the checkpoint being in the latest segment.
        let floor = self.redo.unwrap_or(self.latest_segment);
        let is_current = start.is_some_and(|(start, len)| start + len > floor);
        let copy = || copy_wal(size, &mut header.chain(source), spool, &mut self.copied_wal_bytes);
        (is_needed || is_current).then(copy).transpose()
    }

    /// Copies a file if its first page looks like that of a rewritten catalog.
    fn guess(
        &mut self,
        size: u64,
        source: &mut dyn Read,
        spool: &Spool,
    ) -> io::Result<Option<FileSpan>> {
        if !(PAGE_BYTES as u64..=self.guessed_bytes).contains(&size) {
            return Ok(None);
        }
        let mut first = [0; PAGE_BYTES];
        source.read_exact(&mut first)?;
        let is_wanted = looks_like_a_catalog(&first) && spend(&mut self.guessed_bytes, size);
        is_wanted.then(|| spool.copy(size, &mut first.chain(source))).transpose()
    }
}

/// Subtracts `size` from a budget if enough is left, and returns whether it was.
fn spend(budget: &mut u64, size: u64) -> bool {
    budget.checked_sub(size).map(|left| *budget = left).is_some()
}

/// Copies a WAL file. Replay needs all before the second pass, and a busy server writes many
/// gigabytes of them during one backup. So only the first are stored unpacked, which is faster.
/// `copied_bytes` counts the WAL of this pass.
pub(super) fn copy_wal(
    size: u64,
    source: &mut dyn Read,
    spool: &Spool,
    copied_bytes: &mut u64,
) -> io::Result<FileSpan> {
    *copied_bytes = copied_bytes.saturating_add(size);
    if *copied_bytes <= MAX_UNPACKED_WAL_BYTES {
        return spool.copy(size, source);
    }
    let (mut encoder, mut stored) = (FrameEncoder::new(Vec::new()), Splice::new());
    let mut piece = vec![0; WAL_PIECE_BYTES as usize];
    for start in (0..size).step_by(piece.len()) {
        let piece = &mut piece[..WAL_PIECE_BYTES.min(size - start) as usize];
        source.read_exact(piece)?;
        encoder.write_all(piece)?;
        spool.append_to(&mut stored, &mem::take(encoder.get_mut()))?;
    }
    spool.append_to(&mut stored, &encoder.finish()?)?;
    Ok(FileSpan::packed(Arc::new(CompressedCopy(stored.finish())), size))
}

#[derive(Debug)]
struct CompressedCopy(FileSpan);

impl Container for CompressedCopy {
    fn stored(&self) -> &FileSpan {
        &self.0
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(FrameDecoder::new(self.0.reader(options))))
    }
}

/// What a repository knows about its archives. Their format cannot be recognized from their first
/// bytes, which may be encrypted.
pub(crate) struct ArchiveHints<'a> {
    pub packing: Packing,
    /// Returns whether the member with this name will be read out of order.
    pub must_copy: &'a (dyn Fn(&[u8]) -> bool + Sync),
    /// Whether the repository lists the files, so that a missing member would be noticed.
    pub has_file_list: bool,
}

/// Whether every row on the page begins with an OID and a name, as in `pg_class` and `pg_database`.
/// These two catalogs are needed to find the others, so recognizing them saves a pass for each.
fn looks_like_a_catalog(page: &[u8]) -> bool {
    let Some(page) = Page::parse(page).ok().and_then(|page| HeapPage::parse(page).ok()) else {
        return false;
    };
    let is_named = |tuple: HeapTuple<'_>| {
        let Some(field) = tuple.data().get(4..4 + NAME_SIZE) else { return false };
        let (name, padding) = field.split_at(field.iter().position(|&byte| byte == 0).unwrap_or(0));
        !name.is_empty()
            && !name.iter().any(u8::is_ascii_control)
            && padding.iter().all(|&byte| byte == 0)
    };
    let mut rows = page.tuples().peekable();
    rows.peek().is_some() && rows.all(|it| it.is_ok_and(|(_, tuple)| is_named(tuple)))
}
