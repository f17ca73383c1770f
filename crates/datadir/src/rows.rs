//! Reading the current rows of one catalog.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use heapscan::{HeapPage, HeapPageError, HeapTuple, Visibility, Xid};
use pagefile::readstream::Error;
use pagefile::{BlockNumber, Findings, Fold, Fork, Oid, Page, Problem, ScanOptions};

use crate::DataDir;
use crate::relation_map::{self, RelationMap};

pub(crate) const NAME_SIZE: usize = 64;

/// A catalog's tuple. The columns of fixed size come first and are never NULL, so each has an offset.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a>(pub HeapTuple<'a>);

impl<'a> Row<'a> {
    fn bytes<const N: usize>(self, at: usize) -> Option<[u8; N]> {
        self.0.data().get(at..)?.first_chunk().copied()
    }

    pub fn byte(self, at: usize) -> Option<u8> {
        self.bytes(at).map(|[byte]| byte)
    }

    pub fn flag(self, at: usize) -> Option<bool> {
        self.byte(at).map(|byte| byte != 0)
    }

    pub fn i16(self, at: usize) -> Option<i16> {
        self.bytes(at).map(i16::from_le_bytes)
    }

    pub fn u32(self, at: usize) -> Option<u32> {
        self.bytes(at).map(u32::from_le_bytes)
    }

    pub fn name(self, at: usize) -> Option<&'a [u8]> {
        self.0.data().get(at..at + NAME_SIZE)?.split(|&byte| byte == 0).next()
    }
}

/// Reads catalogs, and gathers what is wrong with them.
pub(crate) struct Reader<'a> {
    pub dir: &'a DataDir,
    options: ScanOptions,
    pub findings: Findings,
}

impl<'a> Reader<'a> {
    pub fn new(dir: &'a DataDir, options: &ScanOptions) -> Self {
        // A progress bar is for the work that follows.
        let options = ScanOptions::new().stream_options(options.per_stream().clone());
        let options = options.threads(std::num::NonZeroUsize::MIN);
        Self { dir, options, findings: Findings::default() }
    }

    /// Something that a change during the copy would explain, and is damage otherwise.
    pub fn lacks(&mut self, path: &Path, message: impl fmt::Display) {
        let problem = Problem::of_file(self.dir.files.full_path(path), message);
        self.findings.push(problem, !self.dir.cluster().consistent);
    }

    fn cannot_open(&mut self, path: &Path, what: &str, error: &io::Error, may_be_gone: bool) {
        if may_be_gone && error.kind() == io::ErrorKind::NotFound {
            self.lacks(path, format_args!("{what}: the file is missing"));
        } else {
            let problem =
                Problem::of_file(self.dir.files.full_path(path), format!("{what}: {error}"));
            self.findings.problems.push(problem);
        }
    }

    pub fn map(&mut self, directory: &Path) -> Option<RelationMap> {
        let path = directory.join("pg_filenode.map");
        let bytes = self.dir.files.read_small(&path);
        // One database can come or go during a copy, but not all of them.
        let may_be_gone = || directory != Path::new("global") && self.dir.has_some_database();
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(error) => {
                self.cannot_open(&path, "relation map", &error, may_be_gone());
                return None;
            }
        };
        let damaged = |why: &&str| {
            self.findings.problems.push(Problem::of_file(self.dir.files.full_path(&path), why));
        };
        relation_map::parse(&bytes, self.dir.release.map_slots).inspect_err(damaged).ok()
    }

    /// What `parse` makes of each visible row, ordered by key. It gives `None` for a malformed row,
    /// and `Some(None)` for one that is not wanted.
    pub fn rows<K: Ord + Copy + Send, T: Send>(
        &mut self,
        catalog: &'static str,
        path: &Path,
        parse: impl Fn(Row<'_>) -> Option<Option<(K, T)>> + Sync,
    ) -> Result<Vec<(K, T)>, Error> {
        let fork = match Fork::open_in(&*self.dir.files, path, &[], self.dir.checks) {
            Ok(fork) => Arc::new(fork),
            Err(error) => {
                self.cannot_open(path, catalog, &error, true);
                return Ok(Vec::new());
            }
        };
        let visibility = Visibility::new(self.dir.transactions());
        let new_fold = || Rows { visibility: visibility.clone(), parse: &parse, rows: Vec::new() };
        let (folded, _) = fork.scan(&self.options, new_fold)?;
        self.findings.append(folded.findings.about(catalog));

        // A copy of a running server can hold two versions of a row that both look current.
        let mut rows = folded.fold.rows;
        rows.sort_by_key(|(key, ..)| *key);
        rows.dedup_by(|other, kept| {
            let is_same = other.0 == kept.0;
            if is_same && other.1.wrapping_sub(kept.1) as i32 > 0 {
                std::mem::swap(other, kept);
            }
            is_same
        });
        Ok(rows.into_iter().map(|(key, _, row)| (key, row)).collect())
    }

    /// For the catalogs that begin with an OID and a name.
    pub fn names<T: Send>(
        &mut self,
        catalog: &'static str,
        path: &Path,
        decode: impl Fn(&[u8]) -> T + Sync,
    ) -> Result<Vec<(Oid, T)>, Error> {
        self.rows(catalog, path, |row| Some(Some((row.u32(0)?, decode(row.name(4)?)))))
    }
}

struct Rows<'a, K, T, P> {
    visibility: Visibility,
    parse: &'a P,
    rows: Vec<(K, Xid, T)>,
}

impl<K: Send, T: Send, P: Fn(Row<'_>) -> Option<Option<(K, T)>> + Sync> Fold for Rows<'_, K, T, P> {
    type Error = HeapPageError;

    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let before = self.rows.len();
        let added = HeapPage::parse(page)?.tuples().try_for_each(|tuple| {
            let (number, tuple) = tuple?;
            if self.visibility.is_visible(tuple).map_err(|it| it.at(number))? {
                let row = (self.parse)(Row(tuple)).ok_or(HeapPageError::Tuple(number))?;
                self.rows.extend(row.map(|(key, row)| (key, tuple.xmin(), row)));
            }
            Ok(())
        });
        added.inspect_err(|_| self.rows.truncate(before))
    }

    fn merge(&mut self, mut next: Self) {
        self.rows.append(&mut next.rows);
    }
}
