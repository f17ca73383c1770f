//! A compact list of the files that a backup must have, and the algorithms of their checksums. The
//! manifests of all tools are read into it.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::io::{self, BufRead};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use pagefile::span::{Fault, Filler};
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Sha224, Sha256, Sha384, Sha512};

/// This is enough for about twelve million files, and keeps the offsets within 32 bits.
const MAX_BYTES: usize = 1 << 30;
/// This is `PATH_MAX` of Linux.
const MAX_PATH_BYTES: usize = 4096;

/// The list takes about 24 bytes for each file, plus its path and its checksum.
#[derive(Debug, Default)]
pub(crate) struct FileList {
    /// The path and then the checksum of each entry.
    bytes: Vec<u8>,
    /// The entries, ordered by path after a call of [`Self::sort`].
    entries: Vec<ListItem>,
    /// The position of each entry, by the hash of its path.
    positions: HashTable<u32>,
    hasher: foldhash::fast::RandomState,
}

#[derive(Clone, Copy, Debug)]
struct ListItem {
    size: u64,
    start: u32,
    path_len: u16,
    algorithm: Option<Algorithm>,
}

/// A file of the list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ListedFile<'a> {
    /// The path within the data directory.
    pub path: &'a Path,
    pub size: u64,
    pub checksum: Option<(Algorithm, &'a [u8])>,
}

impl ListItem {
    fn path<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.start as usize..][..self.path_len.into()]
    }
}

impl FileList {
    /// Adds a file, or returns what is wrong with it. A path that leads out of the data directory
    /// is refused.
    pub fn push(
        &mut self,
        ListedFile { path, size, checksum }: ListedFile<'_>,
    ) -> Result<(), String> {
        let start = self.bytes.len();
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return Err(format!("a path is longer than {MAX_PATH_BYTES} bytes"));
        } else if start + self.entries.len() * size_of::<ListItem>() > MAX_BYTES {
            return Err(format!("it lists more files than fit in {} MB", MAX_BYTES >> 20));
        } else if checksum.is_some_and(|(algorithm, bytes)| bytes.len() != algorithm.len()) {
            return Err(format!("the checksum of {} has a wrong length", path.display()));
        }
        let names = path.as_os_str().as_bytes().split(|&byte| byte == b'/');
        if path.has_root() || names.clone().any(|name| name == b"..") {
            return Err(format!("{} lies outside the data directory", path.display()));
        }
        for name in names.filter(|&name| !matches!(name, [] | b".")) {
            self.bytes.extend((self.bytes.len() > start).then_some(b'/'));
            self.bytes.extend(name);
        }
        let (path_len, (algorithm, checksum)) =
            ((self.bytes.len() - start) as u16, checksum.unzip());
        self.bytes.extend(checksum.unwrap_or_default());
        self.entries.push(ListItem { size, start: start as u32, path_len, algorithm });
        Ok(())
    }

    /// Sorts the list by path, which the searches need. Fails if a path is listed twice.
    pub fn sort(&mut self) -> Result<(), String> {
        let Self { bytes, entries, positions, hasher } = self;
        entries.sort_unstable_by_key(|entry| entry.path(bytes));
        *positions = HashTable::with_capacity(entries.len());
        let path = |at: &u32| entries[*at as usize].path(bytes);
        let hash = |at: &u32| hasher.hash_one(path(at));
        for at in 0..entries.len() as u32 {
            match positions.entry(hash(&at), |other| path(other) == path(&at), hash) {
                Entry::Vacant(vacant) => _ = vacant.insert(at),
                Entry::Occupied(_) => {
                    return Err(format!("it lists {} twice", String::from_utf8_lossy(path(&at))));
                }
            }
        }
        Ok(())
    }

    /// Removes some files from a sorted list.
    pub fn remove(&mut self, is_unwanted: fn(&Path) -> bool) {
        self.entries.retain(|it| !is_unwanted(Path::new(OsStr::from_bytes(it.path(&self.bytes)))));
        self.sort().expect("the list had no duplicates");
    }

    /// Sorts the list. `values` has one element for each file, and is returned in the new order.
    pub fn sort_with<T: Copy>(&mut self, values: &[T]) -> Result<Vec<T>, String> {
        let mut order: Vec<_> = (0..self.entries.len()).collect();
        order.sort_unstable_by_key(|&at| self.entries[at].path(&self.bytes));
        self.sort().map(|()| order.into_iter().map(|at| values[at]).collect())
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, at: usize) -> ListedFile<'_> {
        let entry = &self.entries[at];
        let rest = &self.bytes[entry.start as usize + usize::from(entry.path_len)..];
        ListedFile {
            path: Path::new(OsStr::from_bytes(entry.path(&self.bytes))),
            size: entry.size,
            checksum: entry.algorithm.map(|algorithm| (algorithm, &rest[..algorithm.len()])),
        }
    }

    pub fn position(&self, path: &Path) -> Option<usize> {
        let path = path.as_os_str().as_bytes();
        let is_match = |&at: &u32| self.entries[at as usize].path(&self.bytes) == path;
        self.positions.find(self.hasher.hash_one(path), is_match).map(|&at| at as usize)
    }

    /// Returns the names of the listed files in `directory`, and of its folders that hold any.
    pub fn names_in(&self, directory: &Path) -> Vec<&OsStr> {
        let prefix = directory.join("");
        let prefix = prefix.as_os_str().as_bytes();
        let first = self.entries.partition_point(|entry| entry.path(&self.bytes) < prefix);
        let paths = self.entries[first..].iter().map(|entry| entry.path(&self.bytes));
        let rests = paths.map_while(|path| path.strip_prefix(prefix));
        let names = rests.filter_map(|it| it.split(|&byte| byte == b'/').next());
        let mut names: Vec<_> = names.map(OsStr::from_bytes).collect();
        names.dedup();
        names
    }
}

/// The size of the reads from a packed file.
const STEP_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Computes nothing, for a file that only has to be read to its end.
    None,
    Crc32c,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl Algorithm {
    /// The algorithms that `backup_manifest` can name.
    pub const ALL: [Self; 5] =
        [Self::Crc32c, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Crc32c => "CRC32C",
            Self::Sha1 => "SHA-1",
            Self::Sha224 => "SHA224",
            Self::Sha256 => "SHA256",
            Self::Sha384 => "SHA384",
            Self::Sha512 => "SHA512",
        }
    }

    /// The length of a checksum in bytes.
    pub fn len(self) -> usize {
        match self {
            Self::None => 0,
            Self::Crc32c => 4,
            Self::Sha1 => 20,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }

    /// Returns whether a file's checksum can be computed from the checksums of its parts.
    pub fn can_join(self) -> bool {
        matches!(self, Self::None | Self::Crc32c)
    }

    /// Fails with a [`Fault`] if a file's `computed` checksum is not the `expected` one.
    pub fn compare(self, computed: &[u8], expected: &[u8]) -> io::Result<()> {
        if computed == expected {
            return Ok(());
        }
        let (name, computed, expected) =
            (self.name(), hex::encode(computed), hex::encode(expected));
        let message = format!(
            "the file has changed since the backup: its {name} is {computed}, but the \
             manifest says {expected}"
        );
        Err(Fault::error(ProblemKind::FileChecksum, message))
    }

    pub fn start(self) -> Hasher {
        match self {
            Self::None => Hasher::None,
            Self::Crc32c => Hasher::Crc(0),
            Self::Sha1 => Hasher::Sha(Box::new(Sha1::default())),
            Self::Sha224 => Hasher::Sha(Box::new(Sha224::default())),
            Self::Sha256 => Hasher::Sha(Box::new(Sha256::default())),
            Self::Sha384 => Hasher::Sha(Box::new(Sha384::default())),
            Self::Sha512 => Hasher::Sha(Box::new(Sha512::default())),
        }
    }
}

pub(crate) enum Hasher {
    None,
    Crc(u32),
    Sha(Box<dyn DynDigest + Send>),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::None => {}
            Self::Crc(crc) => {
                // The internal state of a CRC is the complement of its value so far.
                let mut digest = crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!*crc).into());
                digest.update(bytes);
                *crc = digest.finalize() as u32;
            }
            Self::Sha(digest) => digest.update(bytes),
        }
    }

    /// Reads a range of a file, and hashes its bytes.
    pub fn read(
        &mut self,
        file: &FileSpan,
        range: Range<u64>,
        filler: &mut Filler,
        options: &ScanOptions,
    ) -> io::Result<()> {
        // A reader of its own would decompress a packed file's archive again from the start, and it
        // costs too much to set up for a short range.
        if file.is_packed() || range.end - range.start <= STEP_BYTES {
            let mut buffer = vec![0; (range.end - range.start).min(STEP_BYTES) as usize];
            for start in range.clone().step_by(STEP_BYTES as usize) {
                let bytes = &mut buffer[..(range.end - start).min(STEP_BYTES) as usize];
                filler.fill(file, start, bytes)?;
                self.update(bytes);
            }
            return Ok(());
        }
        let mut reader = file.slice(range).reader(options);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            self.update(bytes);
            let len = bytes.len();
            reader.consume(len);
        }
        Ok(())
    }

    /// Appends the result of `next`, which has hashed the following `len` bytes. If the algorithm
    /// cannot join checksums, `next` must have begun at the start of the file.
    pub fn join(&mut self, next: Self, len: u64) {
        match (self, next) {
            (Self::Crc(crc @ 1..), Self::Crc(next)) => {
                *crc =
                    crc_fast::checksum_combine(Crc32Iscsi, (*crc).into(), next.into(), len) as u32;
            }
            (first, next) => *first = next,
        }
    }

    /// Returns the checksum in the byte order in which a little-endian server writes it.
    pub fn finish(self) -> Box<[u8]> {
        match self {
            Self::None => Box::default(),
            Self::Crc(crc) => crc.to_le_bytes().into(),
            Self::Sha(digest) => digest.finalize(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_path_and_a_full_list_are_refused() {
        let push = |list: &mut FileList, path: &str| {
            list.push(ListedFile { path: Path::new(path), size: 0, checksum: None })
        };
        let mut list = FileList::default();
        assert_eq!(push(&mut list, &"x".repeat(4096)), Ok(()));
        assert_eq!(
            push(&mut list, &"x".repeat(4097)).unwrap_err(),
            "a path is longer than 4096 bytes"
        );
        // These zeros are never touched, so they take no memory.
        list.bytes = vec![0; MAX_BYTES];
        assert_eq!(push(&mut list, "x").unwrap_err(), "it lists more files than fit in 1024 MB");
    }
}
