//! Reads the visible rows of a catalog.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use heapscan::{HeapPage, HeapPageError, Visibility, Xid};
use pagefile::readstream::Error;
use pagefile::release::catalogs::SystemCatalog;
use pagefile::{BlockNumber, Findings, Fold, Fork, Oid, Page, Problem, ProblemKind, ScanOptions};

use super::by_key::ByKey;
use super::database::RelationMap;
use super::schema::{CatalogRow, FixedColumn, NameColumn};
use crate::DataDir;
use crate::segments::{self, RelationFiles};

/// Reads catalogs, and collects the problems that it finds in them.
pub(crate) struct CatalogReader<'a> {
    pub dir: &'a DataDir,
    options: ScanOptions,
    pub findings: Findings,
}

impl<'a> CatalogReader<'a> {
    pub fn new(dir: &'a DataDir, options: &ScanOptions) -> Self {
        let threads = NonZeroUsize::new(options.max_threads()).unwrap_or(NonZeroUsize::MIN);
        // The caller's progress callback is left out, because it is for the work that follows.
        let options = ScanOptions::new().stream_options(options.per_stream().clone());
        Self { dir, options: options.threads(threads), findings: Findings::default() }
    }

    /// Runs `own` on this reader, and `other` on a second reader. `other` gets its own thread if
    /// `is_parallel` is true and the options allow it. Its findings always come last.
    pub fn join<A, B: Send>(
        &mut self,
        is_parallel: bool,
        own: impl FnOnce(&mut Self) -> A,
        other: impl Fn(&mut Self) -> B + Sync,
    ) -> (A, B) {
        let (dir, options) = (self.dir, self.options.clone());
        let other = || {
            let mut reader = Self { dir, options: options.clone(), findings: Findings::default() };
            (other(&mut reader), reader.findings)
        };
        let threads = if is_parallel { options.max_threads() } else { 1 };
        let (own, (other, findings)) = pagefile::parallel::join(threads, || own(self), other);
        self.findings.append(findings);
        (own, other)
    }

    pub fn problem(&self, path: &Path, kind: ProblemKind, message: impl fmt::Display) -> Problem {
        Problem::of_file(self.dir.files.full_path(path), message).with_kind(kind)
    }

    /// Records that the catalogs are incomplete or contradict each other. This is damage, unless a
    /// running server could have changed them while they were copied.
    pub fn inconsistency(&mut self, path: &Path, message: impl fmt::Display) {
        let problem = self.problem(path, ProblemKind::Catalog, message);
        self.findings.push(problem, self.dir.cluster().trust);
    }

    /// `may_be_gone` tells whether a running server could have removed the file during the copy.
    fn cannot_open(&mut self, path: &Path, what: &str, error: &io::Error, may_be_gone: bool) {
        let kind = ProblemKind::of_io(error);
        if may_be_gone && kind == ProblemKind::Missing {
            let problem = self.problem(path, kind, format_args!("{what}: the file is missing"));
            self.findings.push(problem, self.dir.cluster().trust);
        } else {
            self.findings.problems.push(self.problem(path, kind, format_args!("{what}: {error}")));
        }
    }

    /// Lists a directory. A missing directory is not reported here, because each of its files is
    /// reported as missing.
    pub fn list(&mut self, directory: &Path) -> RelationFiles {
        segments::list(&*self.dir.files, directory, false).unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                self.cannot_open(directory, "the directory cannot be listed", &error, false);
            }
            RelationFiles::default()
        })
    }

    pub fn map(&mut self, directory: &Path) -> Option<RelationMap> {
        let path = directory.join("pg_filenode.map");
        let bytes = match self.dir.files.read_small(&path) {
            Ok(bytes) => bytes,
            Err(error) => {
                // One database can be created or dropped during a copy, but it is damage if all are
                // missing.
                let may_be_gone = directory != Path::new("global") && self.dir.has_some_database();
                self.cannot_open(&path, "relation map", &error, may_be_gone);
                return None;
            }
        };
        let parsed = parse_map(&bytes, self.dir.release.map_slots);
        let record = |why: &&str| {
            self.findings.problems.push(self.problem(&path, ProblemKind::Catalog, why));
        };
        parsed.inspect_err(record).ok()
    }

    /// Calls `parse` for each visible row. `parse` returns `None` for a malformed row, and
    /// `Some(None)` to skip a row. A large catalog is read on several threads.
    pub fn rows<K: Ord + Copy + Send, T: Send>(
        &mut self,
        catalog: &SystemCatalog,
        path: &Path,
        parse: impl Fn(CatalogRow<'_>) -> Option<Option<(K, T)>> + Sync,
    ) -> Result<ByKey<K, T>, Error> {
        let files = &*self.dir.files;
        let open = |checks| Fork::open_in(files, path, &[], checks);
        let fork = match open(self.dir.checks) {
            Ok(fork) => Arc::new(fork),
            Err(error) => {
                self.cannot_open(path, catalog.name, &error, true);
                return Ok(ByKey::default());
            }
        };
        let visibility = Visibility::new(self.dir.transactions());
        let parse = &parse;
        let new_fold = || Rows {
            visibility: visibility.clone(),
            parse,
            written: Vec::new(),
            rows: Vec::new(),
        };
        let (mut folded, _) = fork.scan(&self.options, new_fold)?;
        // A copy whose WAL ends too early is not exact anyway. Its catalogs are then taken as they
        // are, because leaving out pages would hide relations.
        if folded.findings.doubts.has_kind(ProblemKind::NewerPage)
            && let Ok(fork) = open(self.dir.checks.without_end())
        {
            let doubts = folded.findings.doubts;
            (folded, _) = Arc::new(fork).scan(&self.options, new_fold)?;
            folded.findings.doubts = doubts;
        }
        self.findings.append(folded.findings.about(catalog.name));
        Ok(ByKey::new(&folded.fold.written, folded.fold.rows))
    }

    /// Reads only the OID and the name of each row.
    pub fn names<T: Send>(
        &mut self,
        catalog: &SystemCatalog,
        path: &Path,
        (oid, name): (FixedColumn<Oid>, NameColumn),
        decode: impl Fn(&[u8]) -> T + Sync,
    ) -> Result<ByKey<Oid, T>, Error> {
        self.rows(catalog, path, |row| Some(Some((row.get(oid)?, decode(row.name(name)?)))))
    }
}

struct Rows<'a, K, T, P> {
    visibility: Visibility,
    parse: &'a P,
    /// The key and the xmin of each row, in the order of the file.
    written: Vec<(K, Xid)>,
    rows: Vec<Option<T>>,
}

impl<K, T, P> Fold for Rows<'_, K, T, P>
where
    K: Ord + Copy + Send,
    T: Send,
    P: Fn(CatalogRow<'_>) -> Option<Option<(K, T)>> + Sync,
{
    type Error = HeapPageError;

    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let before = self.rows.len();
        let added = HeapPage::parse(page)?.tuples().try_for_each(|tuple| {
            let (number, tuple) = tuple?;
            if self.visibility.verdict(tuple).map_err(|it| it.at(number))?.is_visible()
                && let Some((key, row)) =
                    (self.parse)(CatalogRow(tuple)).ok_or(HeapPageError::Tuple(number))?
            {
                self.written.push((key, tuple.xmin()));
                self.rows.push(Some(row));
            }
            Ok(())
        });
        added.inspect_err(|_| {
            self.written.truncate(before);
            self.rows.truncate(before);
        })
    }

    fn merge(&mut self, next: Self) {
        self.written.extend(next.written);
        self.rows.extend(next.rows);
    }
}

/// Parses `pg_filenode.map`. It holds the filenodes of the catalogs that must be found before
/// `pg_class` can be read.
pub(crate) fn parse_map(bytes: &[u8], slots: usize) -> Result<RelationMap, &'static str> {
    const MAGIC: u32 = 0x59_2717;
    let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let crc_at = 2 + 2 * slots;
    let Some([magic, count, pairs @ .., crc]) = words.get(..=crc_at) else {
        return Err("the relation map is too short");
    };
    if *magic != MAGIC {
        return Err("not a relation map: it may be damaged or encrypted");
    }
    if *crc != crc32c::crc32c(&bytes[..crc_at * 4]) {
        return Err("the relation map has a wrong CRC");
    }
    let used = pairs.as_chunks().0.get(..*count as usize);
    let used = used.ok_or("the relation map has an impossible count")?;
    Ok(used.iter().map(|&[a, b]| (a, b)).collect())
}
