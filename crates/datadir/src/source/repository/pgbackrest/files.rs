//! Presents one pgBackRest backup as [`Files`], and unpacks its files.

use std::collections::{BTreeSet, HashMap, hash_map};
use std::ffi::OsString;
use std::fmt;
use std::io::{self, BufRead, Cursor, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use pagefile::readstream::Backend;
use pagefile::span::{
    Container, Fault, Filler, SpanReader, Splice, Spool, copy_error, read_in_stored_order,
};
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};
use twox_hash::XxHash3_128;

use super::block_map::{BlockRun, SuperBlock, parse_block_map};
use super::manifest::{BlockSizes, Manifest, StoredAt};
use crate::error::{at_path, is_about_contents};
use crate::source::codec::Codec;
use crate::source::packing::{Cipher, Packing};
use crate::source::paths::distinct;
use crate::source::store::{Store, is_url};

/// A backup, together with the earlier backups that hold some of its files.
pub(super) struct BackupSet {
    pub store: Store,
    /// The folder that holds the stanza's backups.
    pub stanza: PathBuf,
    pub manifest: Manifest,
    pub compression: Option<&'static Codec>,
    /// The bundles that have been found, by their backups and numbers. All files of a bundle are
    /// slices of one span, so that a scan can group them and read them in stored order.
    pub bundles: Mutex<HashMap<(usize, u64), FileSpan>>,
}

impl BackupSet {
    /// Returns how files are packed. The raw form omits the headers that only other programs need.
    pub fn packing(&self, is_raw: bool) -> Packing {
        let compression = self.compression.map(|it| if is_raw { it.raw() } else { it });
        let cipher =
            |it: &str| Cipher::Aes { passphrase: it.as_bytes().into(), has_magic: !is_raw };
        Packing { compression, cipher: self.manifest.passphrase.as_deref().map(cipher) }
    }

    /// Returns the path at which the backup with index `reference` stores bytes of the file with
    /// index `file`.
    pub fn stored_path(&self, file: usize, reference: usize, bundle: u64) -> PathBuf {
        let backup = self.stanza.join(&self.manifest.references[reference]);
        if bundle > 0 {
            return backup.join(format!("bundle/{bundle}"));
        }
        let mut path =
            backup.join(stored_name(self.manifest.files.get(file).path)).into_os_string();
        match (self.manifest.places[file].blocks, self.compression) {
            (Some(_), _) => path.push(".pgbi"),
            (None, Some(_)) => path.push(format!(".{}", self.manifest.compression)),
            (None, None) => {}
        }
        path.into()
    }

    /// Returns a path that is the same for all backups that share this version of a file.
    fn origin(&self, file: usize) -> PathBuf {
        let StoredAt { reference, bundle, .. } = self.manifest.places[file];
        self.stored_path(file, reference, bundle).join(self.manifest.files.get(file).path)
    }

    /// Lets an object store begin to fetch a file. Small files in bundles are downloaded together, so
    /// only their folders are announced.
    pub fn announce(&self, file: usize) {
        let StoredAt { reference, bundle, .. } = self.manifest.places[file];
        let path = self.stored_path(file, reference, bundle);
        match bundle {
            0 => self.store.announce_files([path]),
            _ => self.store.announce_folders(path.parent().map(Path::to_owned)),
        }
    }

    /// Finds the file at [`Self::stored_path`].
    fn find_stored(&self, file: usize, reference: usize, bundle: u64) -> io::Result<FileSpan> {
        let bundles = || self.bundles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = bundles().get(&(reference, bundle)) {
            return Ok(known.clone());
        }
        let path = self.stored_path(file, reference, bundle);
        // A file is opened only when it is read, and that error would not name the stored file.
        let is_denied = || !is_url(&path) && access(&path, AccessFlags::R_OK) == Err(Errno::EACCES);
        match self.store.find(&path) {
            Ok(_) if is_denied() => Err(at_path(&path, Errno::EACCES.into())),
            Ok(span) if bundle == 0 => Ok(span),
            Ok(span) => Ok(bundles().entry((reference, bundle)).or_insert(span).clone()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let why = format!("{}, which holds bytes of this file, is missing", path.display());
                Err(Fault::error(ProblemKind::Missing, why))
            }
            Err(error) => Err(error),
        }
    }
}

fn stored_name(path: &Path) -> PathBuf {
    if path.starts_with("pg_tblspc") { path.to_owned() } else { Path::new("pg_data").join(path) }
}

impl fmt::Debug for BackupSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackupSet").field("label", &self.manifest.label).finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(super) struct BackupFiles {
    set: Arc<BackupSet>,
    spool: Arc<Spool>,
    /// The files that are unpacked in temporary space, by their indexes in the manifest.
    copies: Mutex<HashMap<usize, Arc<FileSpan>>>,
    /// This is set if the caller needs random access. Each file is then unpacked with these options
    /// when it is first read.
    copy_on_demand: Option<ScanOptions>,
}

impl BackupFiles {
    pub fn new(set: BackupSet, copy_on_demand: Option<ScanOptions>) -> Self {
        Self { set: Arc::new(set), spool: Arc::default(), copies: Mutex::default(), copy_on_demand }
    }

    fn copies(&self) -> MutexGuard<'_, HashMap<usize, Arc<FileSpan>>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn span(&self, file: usize) -> io::Result<FileSpan> {
        let (set, size) = (&self.set, self.set.manifest.files.get(file).size);
        let StoredAt { reference, bundle, offset, stored_size, blocks, .. } =
            set.manifest.places[file];
        if size == 0 {
            return Ok(FileSpan::from_bytes(Vec::new()));
        } else if let Some(copy) = self.copies().get(&file) {
            return Ok(FileSpan::clone(copy));
        }
        let path = || set.stored_path(file, reference, bundle);
        let holder = set.find_stored(file, reference, bundle)?;
        if holder.size() < offset + stored_size {
            return Err(damaged(&path(), io::ErrorKind::UnexpectedEof.into()));
        } else if bundle == 0 && holder.size() > stored_size {
            return Err(damaged(&path(), io::Error::other("it is longer than the manifest says")));
        }
        let stored = holder.slice(offset..offset + stored_size);
        if blocks.is_none() && set.packing(false).is_plain() {
            return Ok(stored);
        }
        let container = PackedFile { set: Arc::clone(set), file, stored, size };
        let packed = FileSpan::packed(Arc::new(container), size);
        let Some(options) = &self.copy_on_demand else { return Ok(packed) };
        let (spool, options) = (Arc::clone(&self.spool), options.clone());
        let backend = Arc::new(OnDemand { file: packed, spool, options, copy: OnceLock::new() });
        let copy = Arc::new(FileSpan::from_backend(backend, size));
        Ok(FileSpan::clone(self.copies().entry(file).or_insert(copy)))
    }
}

impl Files for BackupFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match self.set.manifest.files.position(path) {
            Some(file) => self.span(file),
            None => Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the backup")),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let files = self.set.manifest.files.names_in(directory);
        let mut names: Vec<_> = files.into_iter().map(ToOwned::to_owned).collect();
        let folders = self.set.manifest.folders.range(directory.to_owned()..);
        let within = folders.map_while(|folder| folder.strip_prefix(directory).ok());
        names.extend(within.filter_map(|rest| Some(rest.iter().next()?.to_owned())));
        if names.is_empty() && !self.set.manifest.folders.contains(directory) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the backup"));
        }
        Ok(distinct(names))
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.set.stanza.join(&self.set.manifest.label).join(stored_name(path))
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let files: BTreeSet<_> =
            paths.iter().filter_map(|it| self.set.manifest.files.position(it)).collect();
        let store = &self.set.store;
        let is_new = |&file: &usize| {
            let known = store.shared(&self.set.origin(file));
            known.map(|copy| self.copies().insert(file, copy)).is_none()
        };
        let files = Vec::from_iter(files.into_iter().filter(is_new));
        files.iter().for_each(|&file| self.set.announce(file));
        let spans = files.into_iter().filter_map(|file| Some((file, self.span(file).ok()?)));
        let packed = spans.filter(|(_, span)| span.is_packed()).map(|it| (it.clone(), it.1));
        let outcomes = read_in_stored_order(packed, options, |(file, span), _| {
            let copy = self.spool.copy(span.size(), &mut span.reader(options))?;
            self.copies().insert(*file, store.share(&self.set.origin(*file), copy));
            Ok(())
        });
        // Ignore damage here. The caller gets the same error when it reads the file, and reports
        // it.
        let is_damage = |error: &io::Error| is_about_contents(error) || Fault::is_in(error);
        outcomes.into_iter().filter_map(Result::err).find(|it| !is_damage(it)).map_or(Ok(()), Err)
    }
}

/// Allows random access to a packed file, by copying it when it is first read.
struct OnDemand {
    file: FileSpan,
    spool: Arc<Spool>,
    options: ScanOptions,
    copy: OnceLock<io::Result<FileSpan>>,
}

impl Backend for OnDemand {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let make = || self.spool.copy(self.file.size(), &mut self.file.reader(&self.options));
        let copy = self.copy.get_or_init(make).as_ref().map_err(copy_error)?;
        let len = copy.size().saturating_sub(offset).min(buffer.len() as u64) as usize;
        Filler::new(ScanOptions::new()).fill(copy, offset.min(copy.size()), &mut buffer[..len])?;
        Ok(len)
    }

    fn depth(&self) -> u32 {
        1
    }
}

/// A file that is compressed, encrypted or stored in blocks.
#[derive(Clone, Debug)]
struct PackedFile {
    pub set: Arc<BackupSet>,
    /// The index of the file in the manifest.
    pub file: usize,
    /// The bytes that the manifest points to. If they end with a block map, that can point to more.
    pub stored: FileSpan,
    /// The size after unpacking.
    pub size: u64,
}

/// Adds the path of the stored file to an error about its contents, because that is the file which
/// the user has to replace.
fn damaged(path: &Path, error: io::Error) -> io::Error {
    let path = path.display();
    match error.kind() {
        _ if !is_about_contents(&error) => error,
        io::ErrorKind::UnexpectedEof => {
            Fault::error(ProblemKind::Archive, format!("{path} is cut off"))
        }
        _ => Fault::error(ProblemKind::Archive, format!("{path} is damaged: {error}")),
    }
}

impl PackedFile {
    fn stored_path(&self) -> PathBuf {
        let place = &self.set.manifest.places[self.file];
        self.set.stored_path(self.file, place.reference, place.bundle)
    }
}

impl Container for PackedFile {
    fn stored(&self) -> &FileSpan {
        &self.stored
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        let place = &self.set.manifest.places[self.file];
        if let Some(blocks) = place.blocks {
            return Ok(Box::new(BlockReader::open(self, blocks, options)?));
        }
        let (input, expected) = (self.stored.reader(options), place.stored_checksum);
        let stored = ChecksumReader { input, digest: Sha1::new(), hashed: 0, expected };
        let is_raw = place.bundle > 0 && self.set.manifest.has_raw_bundles;
        let (packing, path) = (self.set.packing(is_raw), self.stored_path());
        let plain = packing.unpack(Box::new(stored)).map_err(|error| damaged(&path, error))?;
        Ok(Box::new(ExactReader { plain, left: self.size, path }))
    }
}

/// A reader of stored bytes that fails at their end if they do not have the manifest's checksum.
///
/// pgBackRest's zstd frames have no checksum of their own. The stored bytes are far fewer than the
/// unpacked ones, so every command can afford to hash them.
struct ChecksumReader {
    input: SpanReader,
    digest: Sha1,
    /// The number of bytes in the input's buffer that are already hashed.
    hashed: usize,
    expected: Option<[u8; 20]>,
}

impl BufRead for ChecksumReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let bytes = self.input.fill_buf()?;
        let Some(expected) = self.expected else { return Ok(bytes) };
        if bytes.is_empty() && self.digest.clone().finalize()[..] != expected {
            return Err(io::Error::other(
                "the stored bytes of this file do not have the manifest's SHA-1, so any \
                 of its blocks may be wrong",
            ));
        }
        self.digest.update(&bytes[self.hashed..]);
        self.hashed = bytes.len();
        Ok(bytes)
    }

    fn consume(&mut self, bytes: usize) {
        self.hashed = self.hashed.saturating_sub(bytes);
        self.input.consume(bytes);
    }
}

impl Read for ChecksumReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}

/// A reader of unpacked bytes with a known length. Before it returns the last bytes, it reads the
/// input to its end, so that a wrong checksum is never missed.
struct ExactReader {
    plain: Box<dyn Read + Send>,
    left: u64,
    path: PathBuf,
}

impl Read for ExactReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(bytes.len() as u64) as usize;
        let mut read = || {
            let len = self.plain.read(&mut bytes[..wanted])?;
            self.left -= len as u64;
            if (len == 0 && wanted > 0) || (self.left == 0 && self.plain.read(&mut [0])? > 0) {
                return Err(io::Error::other("this file does not unpack to the manifest's size"));
            }
            Ok(len)
        };
        read().map_err(|error| damaged(&self.path, error))
    }
}

/// The map of a 1 GB segment has less than 2 MB.
const MAX_MAP_BYTES: u64 = 16 << 20;
/// Limits the memory for unpacked super blocks. One is kept for each backup that has a part of the
/// file.
const MAX_UNPACKED_BYTES: usize = 512 << 20;

/// Reads a file that is stored in blocks, from its start to its end.
///
/// The super blocks that the map names are spliced together in the order of their first use. A
/// single read stream can then look ahead through all of them, even if they are in different
/// backups.
struct BlockReader {
    contents: PackedFile,
    blocks: BlockSizes,
    packing: Packing,
    map: Vec<u8>,
    pieces: std::vec::IntoIter<BlockRun>,
    stored: SpanReader,
    /// The most recent unpacked super block of each backup.
    unpacked: HashMap<usize, Vec<u8>>,
    /// The unread rest of the current piece: its backup, and a range of that backup's super block.
    current: (usize, Range<usize>),
}

impl BlockReader {
    pub fn open(
        contents: &PackedFile,
        blocks: BlockSizes,
        options: &ScanOptions,
    ) -> io::Result<Self> {
        let packing = contents.set.packing(true);
        let read_map = || {
            if blocks.map_size > MAX_MAP_BYTES {
                let why = format!("its block map is larger than {} MB", MAX_MAP_BYTES >> 20);
                return Err(io::Error::other(why));
            }
            let stored = contents.stored.slice(contents.stored.size() - blocks.map_size..u64::MAX);
            let stored = Box::new(Cursor::new(stored.read(0..MAX_MAP_BYTES)?));
            let (cipher, mut map) = (packing.cipher.clone(), Vec::new());
            Packing { compression: None, cipher }.unpack(stored)?.read_to_end(&mut map)?;
            let pieces = parse_block_map(&map, blocks)?;
            if pieces.iter().map(|piece| piece.bytes.len() as u64).sum::<u64>() != contents.size {
                return Err(io::Error::other("its block map does not cover the file"));
            }
            Ok((pieces, map))
        };
        let (pieces, map) = read_map().map_err(|error| damaged(&contents.stored_path(), error))?;

        let PackedFile { set, file, .. } = contents;
        let (mut splice, mut holders) = (Splice::new(), HashMap::new());
        for piece in pieces.iter().filter(|piece| !piece.resumes) {
            let SuperBlock { reference, bundle, offset, stored_size, .. } = piece.super_block;
            if reference >= set.manifest.references.len() {
                let error = io::Error::other("its block map names an unknown backup");
                return Err(damaged(&contents.stored_path(), error));
            }
            let holder = match holders.entry((reference, bundle)) {
                hash_map::Entry::Occupied(known) => known.into_mut(),
                hash_map::Entry::Vacant(new) => {
                    new.insert(set.find_stored(*file, reference, bundle)?)
                }
            };
            if offset + stored_size > holder.size() {
                let path = set.stored_path(*file, reference, bundle);
                return Err(damaged(&path, io::ErrorKind::UnexpectedEof.into()));
            }
            splice.push(holder, offset..offset + stored_size);
        }
        Ok(Self {
            contents: contents.clone(),
            blocks,
            packing,
            map,
            pieces: pieces.into_iter(),
            stored: splice.finish().reader(options),
            unpacked: HashMap::new(),
            current: (0, 0..0),
        })
    }

    fn load(&mut self, piece: &BlockRun) -> io::Result<()> {
        let SuperBlock { reference, stored_size, plain_size, .. } = piece.super_block;
        if self.unpacked.values().map(Vec::len).sum::<usize>() > MAX_UNPACKED_BYTES {
            let megabytes = MAX_UNPACKED_BYTES >> 20;
            let message = format!("a file's super blocks need more than {megabytes} MB of memory");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message));
        }
        let plain = self.unpacked.entry(reference).or_default();
        if !piece.resumes {
            let mut stored = vec![0; stored_size as usize];
            self.stored.read_exact(&mut stored)?;
            plain.resize(plain_size as usize, 0);
            self.packing.unpack(Box::new(Cursor::new(stored)))?.read_exact(plain)?;
        }
        let hashes = self.map[piece.hashes.clone()].chunks(self.blocks.hash_size);
        let mut blocks =
            plain[piece.bytes.clone()].chunks(self.blocks.block_size as usize).zip(hashes);
        if !blocks.all(|(block, hash)| XxHash3_128::oneshot(block).to_be_bytes().starts_with(hash))
        {
            return Err(io::Error::other("a block does not match its hash in the block map"));
        }
        self.current = (reference, piece.bytes.clone());
        Ok(())
    }
}

impl Read for BlockReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.current.1.is_empty() {
            let Some(piece) = self.pieces.next() else { return Ok(0) };
            self.load(&piece).map_err(|error| {
                let SuperBlock { reference, bundle, .. } = piece.super_block;
                let PackedFile { set, file, .. } = &self.contents;
                damaged(&set.stored_path(*file, reference, bundle), error)
            })?;
        }
        let (reference, rest) = &mut self.current;
        let len = (&self.unpacked[reference][rest.clone()]).read(bytes)?;
        rest.start += len;
        Ok(len)
    }
}
