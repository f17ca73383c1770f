//! Which members of a compressed archive the first pass copies to temporary space.
//!
//! Neither the data directory's place in the archive nor its relation maps are known yet, so this
//! goes by a member's name and first page. What it misses costs one more pass, for all of it together.

use std::io::{self, Read};

use pagefile::{BackupLabel, FIRST_USER_OID, FileName, FileSpan, ForkKind};

use super::archive::Known;
use super::tree::components;
use crate::options::Options;
use crate::spool::Spool;

/// Where a server keeps what became of its transactions.
pub const STATUS_FOLDERS: [&str; 5] =
    ["pg_xact", "pg_subtrans", "pg_twophase", "pg_multixact/offsets", "pg_multixact/members"];
/// The files, other than catalogs, that are read before any relation.
const FIRST_FILES: [&str; 4] =
    ["global/pg_control", BackupLabel::PATH, "tablespace_map", "pg_filenode.map"];

const PAGE_BYTES: usize = 8192;
/// A segment of transaction status, at the largest block size.
const MAX_SMALL_FILE_BYTES: u64 = 1 << 20;

/// Each kind of member has a budget of its own, so that large catalogs cannot crowd out the rest.
pub(super) struct Wanted<'a> {
    options: &'a Options,
    known: Option<&'a Known<'a>>,
    first_file_bytes: u64,
    catalog_bytes: u64,
    /// For the members that only look like catalogs.
    guessed_bytes: u64,
    /// For a backup's other small files, whose checksums `verify` would otherwise need a pass for.
    other_bytes: u64,
    is_backup: bool,
}

impl<'a> Wanted<'a> {
    pub fn new(options: &'a Options, known: Option<&'a Known<'a>>) -> Self {
        Self {
            options,
            known,
            first_file_bytes: 256 << 20,
            catalog_bytes: 2 << 30,
            guessed_bytes: 256 << 20,
            other_bytes: 64 << 20,
            is_backup: false,
        }
    }

    /// Copies the `size` bytes that `source` stands at, if the member seems to be needed.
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
        let (last, is_small) = (last.unwrap_or_default(), size <= MAX_SMALL_FILE_BYTES);
        self.is_backup |= last == BackupLabel::PATH;
        let is_named = self.known.is_some_and(|known| (known.must_copy)(name));
        let is_wanted = if is_named || last.starts_with("INCREMENTAL.") || last == "backup_manifest"
        {
            true
        } else if FIRST_FILES.iter().any(|file| ends_with(0, file)) {
            is_small && spend(&mut self.first_file_bytes, size)
        } else if STATUS_FOLDERS.iter().any(|folder| ends_with(1, folder)) {
            is_small && spend(&mut self.catalog_bytes, size)
        } else if is_wal(last) {
            // An archive of WAL has it at its top. A stopped cluster has no use for its own.
            self.options.wants_wal && (self.is_backup || components(name).count() == 1)
        } else if let Some(file) = FileName::parse(last) {
            match (file.fork, file.main.parse(), file.segment) {
                (ForkKind::Main, Ok(filenode), _)
                    if self.options.catalogs.filenodes.contains(&filenode) =>
                {
                    spend(&mut self.catalog_bytes, size)
                }
                (ForkKind::Main, Ok(FIRST_USER_OID..), 0) => {
                    return self.guess(size, source, spool);
                }
                _ => false,
            }
        } else {
            self.is_backup && is_small && spend(&mut self.other_bytes, size)
        };
        is_wanted.then(|| spool.copy(size, source)).transpose()
    }

    /// For a file that could be a catalog which was rewritten.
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
        let is_wanted =
            (self.options.catalogs.looks_like_one)(&first) && spend(&mut self.guessed_bytes, size);
        is_wanted.then(|| spool.copy(size, &mut first.chain(source))).transpose()
    }
}

/// Takes `size` out of a budget, if that has enough left.
fn spend(budget: &mut u64, size: u64) -> bool {
    budget.checked_sub(size).map(|left| *budget = left).is_some()
}

/// Whether this is the name of a WAL segment or of a timeline's history.
pub(crate) fn is_wal(name: &str) -> bool {
    let (digits, len) = name.strip_suffix(".history").map_or((name, 24), |digits| (digits, 8));
    digits.len() == len && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}
