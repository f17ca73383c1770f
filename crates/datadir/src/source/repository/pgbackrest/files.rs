//! Presents one pgBackRest backup as [`Files`].

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions, Sealed, parallel};

use super::contents::{Contents, damaged};
use super::manifest::Place;
use crate::source::compression::{Compression, Packing};
use crate::source::encryption::Cipher;
use crate::source::error::is_about_contents;
use crate::source::manifest::FileList;
use crate::source::spool::Spool;
use crate::source::storage::{Storage, is_url};

/// A backup, together with the earlier backups that hold some of its files.
pub(super) struct BackupSet {
    pub storage: Storage,
    /// The folder that holds the stanza's backups.
    pub stanza: PathBuf,
    pub label: String,
    pub references: Vec<String>,
    pub files: Arc<FileList>,
    pub places: Vec<Place>,
    pub folders: BTreeSet<PathBuf>,
    pub compression: Option<Compression>,
    /// The extension of compressed files, without the dot.
    pub extension: String,
    pub passphrase: Option<Arc<[u8]>>,
    pub has_raw_bundles: bool,
}

impl BackupSet {
    /// Returns how files are packed. The raw form omits the headers that only other programs need.
    pub fn packing(&self, is_raw: bool) -> Packing {
        let compression = match self.compression {
            Some(Compression::Gzip) if is_raw => Some(Compression::Zlib),
            other => other,
        };
        let cipher = |passphrase| Cipher::Aes { passphrase, has_magic: !is_raw };
        Packing { compression, cipher: self.passphrase.clone().map(cipher) }
    }

    /// Returns the path at which the backup with index `reference` stores bytes of the file with
    /// index `file`.
    pub fn stored_path(&self, file: usize, reference: usize, bundle: u64) -> PathBuf {
        let backup = self.stanza.join(&self.references[reference]);
        if bundle > 0 {
            return backup.join(format!("bundle/{bundle}"));
        }
        let mut path = backup.join(stored_name(self.files.get(file).path)).into_os_string();
        match (self.places[file].blocks, self.compression) {
            (Some(_), _) => path.push(".pgbi"),
            (None, Some(_)) => path.push(format!(".{}", self.extension)),
            (None, None) => {}
        }
        path.into()
    }

    pub fn find_stored(&self, path: &Path) -> io::Result<FileSpan> {
        self.storage.find(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Fault::error(
                ProblemKind::Missing,
                format!("{}, which holds bytes of this file, is missing", path.display()),
            ),
            _ => error,
        })
    }
}

fn stored_name(path: &Path) -> PathBuf {
    if path.starts_with("pg_tblspc") { path.to_owned() } else { Path::new("pg_data").join(path) }
}

impl fmt::Debug for BackupSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackupSet").field("label", &self.label).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) struct BackupFiles {
    set: Arc<BackupSet>,
    spool: Arc<Spool>,
    /// The files that are unpacked in temporary space, by their indexes in the manifest.
    copies: Mutex<HashMap<usize, FileSpan>>,
    /// This is set if the caller needs random access. Each file is then unpacked with these options
    /// when it is first read.
    copy_on_demand: Option<ScanOptions>,
}

impl BackupFiles {
    pub fn new(set: BackupSet, copy_on_demand: Option<ScanOptions>) -> Self {
        Self { set: Arc::new(set), spool: Arc::default(), copies: Mutex::default(), copy_on_demand }
    }

    fn copies(&self) -> MutexGuard<'_, HashMap<usize, FileSpan>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn span(&self, file: usize) -> io::Result<FileSpan> {
        let (set, size) = (&self.set, self.set.files.get(file).size);
        let Place { reference, bundle, offset, stored_size, blocks, .. } = set.places[file];
        if size == 0 {
            return Ok(FileSpan::from_bytes(Vec::new()));
        } else if let Some(copy) = self.copies().get(&file) {
            return Ok(copy.clone());
        }
        let path = set.stored_path(file, reference, bundle);
        let holder = set.find_stored(&path)?;
        if holder.size() < offset + stored_size {
            return Err(damaged(&path, io::ErrorKind::UnexpectedEof.into()));
        } else if bundle == 0 && holder.size() > stored_size {
            return Err(damaged(&path, io::Error::other("it is longer than the manifest says")));
        }
        let stored = holder.slice(offset..offset + stored_size);
        if blocks.is_none() && set.packing(false).is_plain() {
            return Ok(stored);
        }
        let packed =
            FileSpan::packed(Arc::new(Contents { set: Arc::clone(set), file, stored }), size);
        let Some(options) = &self.copy_on_demand else { return Ok(packed) };
        let copy = self.spool.copy_on_demand(packed, options);
        Ok(self.copies().entry(file).or_insert(copy).clone())
    }
}

impl Sealed for BackupFiles {}

impl Files for BackupFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match self.set.files.position(path) {
            Some(file) => self.span(file),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the backup")),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let mut names = self.set.files.names_in(directory);
        let folders = self.set.folders.range(directory.to_owned()..);
        let within = folders.map_while(|folder| folder.strip_prefix(directory).ok());
        names.extend(within.filter_map(|rest| Some(rest.iter().next()?.to_owned())));
        if names.is_empty() && !self.set.folders.contains(directory) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the backup"));
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.set.stanza.join(&self.set.label).join(stored_name(path))
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let files: BTreeSet<_> =
            paths.iter().filter_map(|it| self.set.files.position(it)).collect();
        let copy = |&file: &usize| {
            let span = self.span(file)?;
            if span.is_packed() {
                let copy = self.spool.copy(span.size(), &mut span.reader(options))?;
                self.copies().insert(file, copy);
            }
            Ok(())
        };
        let threads = if is_url(&self.set.stanza) {
            options.threads_for_waiting()
        } else {
            options.max_threads()
        };
        let outcomes: Vec<io::Result<()>> =
            parallel::map_each(&Vec::from_iter(files), threads, copy);
        // Ignore damage here. The caller gets the same error when it reads the file, and reports
        // it.
        let is_damage = |error: &io::Error| is_about_contents(error) || Fault::is_in(error);
        outcomes.into_iter().filter_map(Result::err).find(|it| !is_damage(it)).map_or(Ok(()), Err)
    }
}
