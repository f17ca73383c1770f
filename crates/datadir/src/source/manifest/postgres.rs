//! Parses versions 1 and 2 of `backup_manifest`, by the rules of `json_parse_manifest`.
//!
//! The text is parsed as it is read, so only the compact list of files takes memory.

use std::ffi::OsStr;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pagefile::{FileSpan, Lsn, ScanOptions};
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

use super::algorithm::Algorithm;
use super::list::{FileList, ListedFile};

pub(super) const PATH: &str = "backup_manifest";
/// This is enough for about twelve million files.
const MAX_BYTES: u64 = 4 << 30;
/// This is more than enough for the last line, which has about 90 bytes.
const TAIL_BYTES: u64 = 1024;

/// `pg_verifybackup` ignores these paths, because people and tools change them after a backup.
const IGNORED: [&str; 5] =
    [PATH, "pg_wal", "postgresql.auto.conf", "recovery.signal", "standby.signal"];

pub(super) fn is_ignored(path: &Path) -> bool {
    path.iter().next().is_some_and(|top| IGNORED.iter().any(|name| top == *name))
}

#[derive(Debug)]
pub(crate) struct BackupManifest {
    pub files: FileList,
    /// Only version 2 has this.
    pub system_identifier: Option<u64>,
    /// The LSN at which the backup's WAL begins.
    pub start: Option<Lsn>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "PostgreSQL-Backup-Manifest-Version", deserialize_with = "known_version")]
    _version: (),
    #[serde(rename = "System-Identifier")]
    system_identifier: Option<u64>,
    #[serde(rename = "Files", deserialize_with = "file_list")]
    files: FileList,
    #[serde(rename = "WAL-Ranges", default)]
    wal_ranges: Vec<WalRange>,
    #[serde(rename = "Manifest-Checksum")]
    checksum: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct File {
    path: Option<String>,
    /// A path that is not UTF-8, in hexadecimal.
    #[serde(rename = "Encoded-Path")]
    encoded_path: Option<String>,
    size: u64,
    #[serde(rename = "Checksum-Algorithm")]
    algorithm: Option<String>,
    checksum: Option<String>,
}

#[derive(Deserialize)]
struct WalRange {
    #[serde(rename = "Start-LSN")]
    start: String,
}

/// Parses a manifest. The outer error is a failure to read, and the inner one says what is wrong
/// with the contents.
pub(crate) fn read(
    file: &FileSpan,
    options: &ScanOptions,
) -> io::Result<Result<BackupManifest, String>> {
    if file.size() > MAX_BYTES {
        return Ok(Err(format!("it is larger than {} GB", MAX_BYTES >> 30)));
    }
    // The manifest's own checksum covers everything before the last line.
    let tail_start = file.size().saturating_sub(TAIL_BYTES);
    let tail = file.read(tail_start..file.size())?;
    let Some(lines) = tail.strip_suffix(b"\n") else {
        return Ok(Err(if tail.is_empty() { "it is empty" } else { "it is cut off" }.to_owned()));
    };
    let covered = lines.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at as u64 + 1);
    let mut input =
        Hashing { input: file.reader(options), left: tail_start + covered, digest: Sha256::new() };
    let document: Document =
        match serde_json::from_reader(BufReader::with_capacity(64 << 10, &mut input)) {
            Ok(document) => document,
            Err(error) if error.is_io() => return Err(error.into()),
            Err(error) => return Ok(Err(error.to_string())),
        };
    if !hex::encode(input.digest.finalize()).eq_ignore_ascii_case(&document.checksum) {
        return Ok(Err(
            "its own checksum does not match, so it was changed after it was written".into()
        ));
    }
    let Document { system_identifier, mut files, wal_ranges, .. } = document;
    let start = wal_ranges.iter().filter_map(|range| Lsn::parse(&range.start)).min();
    Ok(files.sort().map(|()| BackupManifest { files, system_identifier, start }))
}

fn known_version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    match u64::deserialize(input)? {
        1 | 2 => Ok(()),
        other => Err(D::Error::custom(format_args!(
            "its version is {other}, and only 1 and 2 are known"
        ))),
    }
}

fn file_list<'de, D: Deserializer<'de>>(input: D) -> Result<FileList, D::Error> {
    struct Files;

    impl<'de> Visitor<'de> for Files {
        type Value = FileList;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of files")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut files: A) -> Result<FileList, A::Error> {
            let mut list = FileList::default();
            while let Some(file) = files.next_element()? {
                add(&mut list, file).map_err(A::Error::custom)?;
            }
            Ok(list)
        }
    }
    input.deserialize_seq(Files)
}

fn add(list: &mut FileList, file: File) -> Result<(), String> {
    let path = match (file.path, file.encoded_path) {
        (Some(path), None) => path.into_bytes(),
        (None, Some(digits)) => hex::decode(digits).map_err(|_| "a path is not hexadecimal")?,
        _ => return Err("a file must have one path".to_owned()),
    };
    let path = Path::new(OsStr::from_bytes(&path));
    let algorithm = match file.algorithm.filter(|name| !name.eq_ignore_ascii_case("NONE")) {
        Some(name) => {
            let known = Algorithm::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(&name));
            Some(known.ok_or_else(|| format!("the checksum algorithm {name} is not known"))?)
        }
        None => None,
    };
    let checksum = hex::decode(file.checksum.unwrap_or_default())
        .map_err(|_| format!("the checksum of {} is not hexadecimal", path.display()))?;
    if is_ignored(path) {
        return Ok(());
    }
    list.push(ListedFile {
        path,
        size: file.size,
        checksum: algorithm.map(|it| (it, &checksum[..])),
    })
}

/// Hashes the first `left` bytes that pass through it.
struct Hashing<R> {
    input: R,
    left: u64,
    digest: Sha256,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(bytes)?;
        let covered = self.left.min(len as u64);
        self.digest.update(&bytes[..covered as usize]);
        self.left -= covered;
        Ok(len)
    }
}
