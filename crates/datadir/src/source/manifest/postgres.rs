//! Finds a copy's `backup_manifest`, and decides whether it still describes the copy.
//!
//! Versions 1 and 2 are parsed by the rules of `json_parse_manifest`. A large manifest is parsed as
//! it is read, so only the compact list of files takes memory.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use pagefile::span::stream_failure;
use pagefile::{
    BackupLabel, ClusterState, ControlFile, FileSpan, Files, Problem, ProblemKind, ScanOptions,
    WalRange,
};
use serde::de::{Error as _, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use sha2::{Digest, Sha256};

use super::files::{ManifestFiles, ManifestState};
use super::list::{Algorithm, FileList, ListedFile};
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::tablespaces::CopyLocation;
use crate::source::tar::is_named_as_base;

/// Looks for the manifest among `files` and beside their archive.
pub(crate) fn find_manifest(
    files: &Arc<dyn Files>,
    location: &CopyLocation,
    control: &ControlFile,
    OpenOptions { store, scan: options, .. }: &OpenOptions,
) -> Result<ManifestState, OpenCause> {
    let (archive, is_in_parts) = (location.archive(), matches!(location, CopyLocation::Parts(..)));
    let beside =
        archive.map(|archive| archive.with_file_name(MANIFEST)).filter(|path| store.exists(path));
    let within = files.find(Path::new(MANIFEST));
    // The manifest beside a base archive has priority. One inside the archive can be left over from
    // the backup that the server was once restored from.
    let (file, path, belongs_to_copy) =
        match (within, beside, archive.is_some_and(is_named_as_base)) {
            (_, Some(path), belongs_to_copy @ true) | (Err(_), Some(path), belongs_to_copy) => {
                (store.find(&path), path, belongs_to_copy)
            }
            (Err(error), None, _)
                if archive.is_some() || is_in_parts || error.kind() == io::ErrorKind::NotFound =>
            {
                return Ok(ManifestState::None);
            }
            (file, ..) => (file, files.full_path(Path::new(MANIFEST)), true),
        };
    let read = |file: FileSpan| Ok((read_manifest(&file, options)?, file));
    let manifest = match file.and_then(read).map_err(stream_failure) {
        Ok((manifest, file)) => manifest.map(|manifest| (manifest, file)),
        Err(Ok(failure)) => return Err(OpenCause::Stream(failure)),
        Err(Err(error)) => Err(error.to_string()),
    };
    let label = BackupLabel::read(&**files).ok().flatten();
    // A server renames the label when it has begun to recover the backup (`StartupXLOG`).
    let old_label = files.read_small(Path::new("backup_label.old")).ok();
    let recovered_from = old_label.and_then(|text| BackupLabel::new(&text).start());
    let has_stopped =
        matches!(control.state, ClusterState::ShutDown | ClusterState::ShutDownInRecovery);
    let why = match manifest {
        Err(_) if label.is_none() && (has_stopped || recovered_from.is_some()) => {
            return Ok(ManifestState::Stale(path));
        }
        Err(why) => format!("the manifest cannot be used: {why}"),
        Ok((manifest, file)) => {
            let range = WalRange::of_manifest(&file);
            let is_past_end = range.is_some_and(|it| control.recovery.checkpoint >= it.end);
            let was_recovered = range.is_some_and(|it| recovered_from == Some(it.start))
                && label.as_ref().is_none_or(|label| label.start() != recovered_from);
            match mismatch(&manifest, range, label.as_ref(), control) {
                _ if label.is_none() && !belongs_to_copy => return Ok(ManifestState::None),
                _ if was_recovered || (label.is_none() && (has_stopped || is_past_end)) => {
                    return Ok(ManifestState::Stale(path));
                }
                Some(_) if label.as_ref().is_some_and(is_copied_by_barman) => {
                    return Ok(ManifestState::Stale(path));
                }
                Some(why) => format!("the manifest is that of another backup: {why}"),
                None => {
                    let (mut list, mut is_ignored) =
                        (manifest.files, is_ignored as fn(&Path) -> bool);
                    if is_in_parts {
                        is_ignored = is_not_uploaded;
                        list.remove(is_ignored);
                    }
                    let files = Arc::clone(files);
                    let mut listed =
                        ManifestFiles::new(files, list.into(), vec![], is_ignored, options);
                    listed.manifest = Some((MANIFEST, file));
                    return Ok(ManifestState::Usable(Arc::new(listed)));
                }
            }
        }
    };
    let problem = Problem::of_file(path, why).with_kind(ProblemKind::Manifest);
    Ok(if belongs_to_copy { ManifestState::Damaged(problem) } else { ManifestState::None })
}

/// Barman's rsync method and barman-cloud copy the files themselves, including a manifest that is
/// left over from the base backup which the server was once made from.
fn is_copied_by_barman(label: &BackupLabel) -> bool {
    label.field("LABEL").is_some_and(|it| it.starts_with("Barman backup "))
}

fn mismatch(
    manifest: &BackupManifest,
    range: Option<WalRange>,
    label: Option<&BackupLabel>,
    control: &ControlFile,
) -> Option<String> {
    let ours = control.system_identifier;
    if let Some(theirs) = manifest.system_identifier.filter(|&it| it != ours) {
        return Some(format!("its system identifier is {theirs}, but that of the copy is {ours}"));
    }
    let (theirs, ours) = Some((range?.start, label?.start()?)).filter(|(a, b)| a != b)?;
    Some(format!("it starts at WAL location {theirs}, but backup_label says {ours}"))
}

const MANIFEST: &str = "backup_manifest";
/// This is enough for about twelve million files.
const MAX_BYTES: u64 = 4 << 30;
/// Up to this size, the text is parsed in memory, which is several times as fast.
const MAX_WHOLE_BYTES: u64 = 16 << 20;
/// This is more than enough for the last line, which has about 90 bytes.
const TAIL_BYTES: u64 = 1024;

/// `pg_verifybackup` ignores these paths, because people and tools change them after a backup.
const IGNORED: [&str; 5] =
    [MANIFEST, "pg_wal", "postgresql.auto.conf", "recovery.signal", "standby.signal"];

fn is_ignored(path: &Path) -> bool {
    path.iter().next().is_some_and(|top| IGNORED.iter().any(|name| top == *name))
}

/// Barman leaves these out when it uploads the output of `pg_basebackup`, whose manifest lists them.
fn is_not_uploaded(path: &Path) -> bool {
    is_ignored(path)
        || ["log", "pg_log"].iter().any(|folder| path.starts_with(folder))
        || path.ends_with("recovery.conf")
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BackupManifest {
    #[serde(rename = "PostgreSQL-Backup-Manifest-Version", deserialize_with = "known_version")]
    _version: (),
    /// Only version 2 has this.
    #[serde(rename = "System-Identifier")]
    system_identifier: Option<u64>,
    #[serde(rename = "Files", deserialize_with = "file_list")]
    pub files: FileList,
    #[serde(rename = "WAL-Ranges", default)]
    _wal_ranges: IgnoredAny,
    #[serde(rename = "Manifest-Checksum")]
    checksum: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct JsonFile<'a> {
    #[serde(borrow, default)]
    path: Cow<'a, str>,
    /// A path that is not UTF-8, in hexadecimal.
    #[serde(rename = "Encoded-Path")]
    encoded_path: Option<String>,
    size: u64,
    #[serde(borrow, default, rename = "Checksum-Algorithm")]
    algorithm: Cow<'a, str>,
    #[serde(borrow, default)]
    checksum: Cow<'a, str>,
}

/// Parses a manifest. The outer error is a failure to read, and the inner one says what is wrong
/// with the contents.
pub(crate) fn read_manifest(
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
    let parsed = if file.size() <= MAX_WHOLE_BYTES {
        let mut text = Vec::with_capacity(file.size() as usize);
        input.read_to_end(&mut text)?;
        serde_json::from_slice(&text)
    } else {
        serde_json::from_reader(BufReader::with_capacity(64 << 10, &mut input))
    };
    let mut manifest: BackupManifest = match parsed {
        Ok(manifest) => manifest,
        Err(error) if error.is_io() => return Err(error.into()),
        Err(error) => return Ok(Err(error.to_string())),
    };
    if !hex::encode(input.digest.finalize()).eq_ignore_ascii_case(&manifest.checksum) {
        return Ok(Err(
            "its own checksum does not match, so it was changed after it was written".into()
        ));
    }
    Ok(manifest.files.sort().map(|()| manifest))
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
    struct ListVisitor;

    impl<'de> Visitor<'de> for ListVisitor {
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
    input.deserialize_seq(ListVisitor)
}

fn add(list: &mut FileList, file: JsonFile<'_>) -> Result<(), String> {
    let path: Cow<'_, [u8]> = match (file.path.as_bytes(), file.encoded_path) {
        (path @ [_, ..], None) => path.into(),
        ([], Some(digits)) => hex::decode(digits).map_err(|_| "a path is not hexadecimal")?.into(),
        _ => return Err("a file must have one path".to_owned()),
    };
    let (path, name) = (Path::new(OsStr::from_bytes(&path)), file.algorithm);
    let algorithm = Algorithm::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(&name));
    if algorithm.is_none() && !name.is_empty() && !name.eq_ignore_ascii_case("NONE") {
        return Err(format!("the checksum algorithm {name} is not known"));
    }
    let checksum = hex::decode(&*file.checksum)
        .map_err(|_| format!("the checksum of {} is not hexadecimal", path.display()))?;
    if is_ignored(path) {
        return Ok(());
    }
    let checksum = algorithm.map(|it| (it, &checksum[..]));
    list.push(ListedFile { path, size: file.size, checksum })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_manifest_is_read_like_a_small_one() {
        for padding in [0, MAX_WHOLE_BYTES as usize] {
            let text = format!(
                r#"{{"PostgreSQL-Backup-Manifest-Version": 1, {} "Files": [{{"Path": "a\"b",
                "Size": 7, "Checksum-Algorithm": "CRC32C", "Checksum": "01020304"}}],{}"#,
                " ".repeat(padding),
                '\n'
            );
            let last_line =
                format!("\"Manifest-Checksum\": \"{}\"}}\n", hex::encode(Sha256::digest(&text)));
            let read = |text: &str| {
                let file = FileSpan::from_bytes((text.to_owned() + &last_line).into_bytes());
                read_manifest(&file, &ScanOptions::new()).unwrap()
            };
            let files = read(&text).unwrap().files;
            let file = files.get(files.position(Path::new("a\"b")).unwrap());
            assert_eq!(
                (file.size, file.checksum),
                (7, Some((Algorithm::Crc32c, &[1, 2, 3, 4][..])))
            );
            assert!(read(&text.replace('7', "8")).is_err_and(|why| why.contains("own checksum")));
        }
    }
}
