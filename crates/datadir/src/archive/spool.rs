//! Copies of the members of a compressed archive that are needed out of order.
//!
//! They lie back to back in one temporary file. It has no name, so no other user can open it, no
//! member's name can lead anywhere, and it is gone however the process ends.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;

use heapscan::HeapPage;
use pagefile::packed::{Container, Member};
use pagefile::{FIRST_USER_OID, FileName, ForkKind, Page};

use super::tree::components;
use crate::catalog::CATALOGS;
use crate::rows::{NAME_SIZE, Row};

/// The files, other than catalogs, that are read before any relation.
pub(super) const SMALL_FILES: [&str; 3] = ["global/pg_control", "backup_label", "tablespace_map"];
/// Where a server keeps what became of its transactions.
pub(super) const STATUS_FOLDERS: [&str; 5] =
    ["pg_xact", "pg_subtrans", "pg_twophase", "pg_multixact/offsets", "pg_multixact/members"];

const PAGE_BYTES: usize = 8192;
const COPY_BYTES: usize = 128 << 10;
/// For all members that only look like catalogs. Beyond it, a real one costs a pass.
const MOST_GUESSED_BYTES: u64 = 256 << 20;
/// For all that is copied before it is known to be in the data directory.
const MOST_OFFERED_BYTES: u64 = 2 << 30;
/// A segment of transaction status, at the largest block size.
const MOST_SMALL_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Spool {
    file: Option<Arc<Container>>,
    size: u64,
    guessed_bytes: u64,
    /// From a member's offset in the archive to that of its copy.
    copies: HashMap<u64, u64>,
}

/// Which side of a copy has failed.
pub(super) enum CopyError {
    Archive(io::Error),
    Spool(io::Error),
}

impl Spool {
    /// The copy of `member`, if there is one.
    pub fn copy_of(&self, member: &Member) -> Option<Member> {
        let (container, &offset) = self.file.clone().zip(self.copies.get(&member.offset))?;
        Some(Member { container, offset, ..member.clone() })
    }

    /// Copies a member that `source` stands at, if it seems to be needed. Neither the data
    /// directory's place in the archive nor its relation maps need be known yet.
    pub fn offer(
        &mut self,
        name: &[u8],
        member: &Member,
        source: &mut dyn Read,
    ) -> Result<(), CopyError> {
        let size = member.stored_size();
        match judge(name, size) {
            Some(true) if self.size + size <= MOST_OFFERED_BYTES => self.copy(member, source),
            None if size >= PAGE_BYTES as u64
                && size <= MOST_GUESSED_BYTES - self.guessed_bytes =>
            {
                let mut first = [0; PAGE_BYTES];
                source.read_exact(&mut first).map_err(CopyError::Archive)?;
                if !looks_like_a_catalog(&first) {
                    return Ok(());
                }
                self.guessed_bytes += size;
                self.copy(member, &mut first.chain(source))
            }
            _ => Ok(()),
        }
    }

    /// Copies a member that `source` stands at.
    pub fn copy(&mut self, member: &Member, source: &mut dyn Read) -> Result<(), CopyError> {
        let container = match &self.file {
            Some(container) => container,
            None => {
                self.file.insert(Arc::new(Container::Unnamed(create().map_err(CopyError::Spool)?)))
            }
        };
        let Container::Unnamed(file) = &**container else { unreachable!("it was made so") };
        let (start, end) = (self.size, self.size + member.stored_size());
        let mut buffer = vec![0; member.stored_size().min(COPY_BYTES as u64) as usize];
        for offset in (start..end).step_by(COPY_BYTES) {
            let bytes = &mut buffer[..(end - offset).min(COPY_BYTES as u64) as usize];
            source.read_exact(bytes).map_err(CopyError::Archive)?;
            file.write_all_at(bytes, offset).map_err(CopyError::Spool)?;
        }
        self.copies.insert(member.offset, start);
        self.size = end;
        Ok(())
    }
}

fn create() -> io::Result<File> {
    let file = tempfile::tempfile()?;
    // Some file systems have no modes. The lack of a name is what protects it.
    let _ = file.set_permissions(Permissions::from_mode(0o600));
    Ok(file)
}

/// Whether a member of this name is needed; `None` if it could be a catalog that was rewritten.
fn judge(name: &[u8], size: u64) -> Option<bool> {
    let ends_with = |skip: usize, tail: &str| {
        let mut names = components(name).rev().skip(skip);
        tail.rsplit('/').all(|wanted| names.next() == Some(wanted.as_bytes()))
    };
    if SMALL_FILES.iter().chain(&["pg_filenode.map"]).any(|file| ends_with(0, file))
        || STATUS_FOLDERS.iter().any(|folder| ends_with(1, folder))
    {
        return Some(size <= MOST_SMALL_FILE_BYTES);
    }
    let last = components(name).next_back().and_then(|name| str::from_utf8(name).ok());
    let file = last.and_then(FileName::parse).filter(|file| file.fork == ForkKind::Main);
    match file.and_then(|file| Some((file.main.parse().ok()?, file.segment))) {
        Some((filenode, _)) if CATALOGS.contains(&filenode) => Some(true),
        Some((FIRST_USER_OID.., 0)) => None,
        _ => Some(false),
    }
}

/// Whether each row begins with an OID and a name, as those of `pg_class` and `pg_database` do. To
/// find other catalogs those are needed first, so guessing them saves a pass for each.
fn looks_like_a_catalog(page: &[u8]) -> bool {
    let Some(page) = Page::parse(page).ok().and_then(|page| HeapPage::parse(page).ok()) else {
        return false;
    };
    let is_named = |row: Row<'_>| {
        let Some(name) = row.name(4).filter(|name| (1..NAME_SIZE).contains(&name.len())) else {
            return false;
        };
        let padding = &row.0.data()[4 + name.len()..4 + NAME_SIZE];
        !name.iter().any(u8::is_ascii_control) && padding.iter().all(|&byte| byte == 0)
    };
    let mut rows = page.tuples().peekable();
    rows.peek().is_some() && rows.all(|it| it.is_ok_and(|(_, tuple)| is_named(Row(tuple))))
}
