//! Parses `backup.manifest`, which lists every file of the cluster and where it is stored.
//!
//! Manifests and info files are INI files with JSON values. The entry `backrest-checksum` is the
//! SHA-1 of all other entries, written as one compact JSON object.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use sha1::{Digest, Sha1};

use crate::error::over_limit;
use crate::source::manifest::{Algorithm, FileList, ListedFile};

/// This is well above the largest block size that pgBackRest uses.
const MAX_BLOCK_BYTES: u64 = 64 << 20;
/// No real file is this large, and sums of sizes below it cannot overflow.
const MAX_FILE_BYTES: u64 = 1 << 50;
const MAX_REFERENCES: usize = 10_000;
/// A cluster has about one folder for each database in each tablespace.
const MAX_FOLDERS: usize = 1_000_000;
/// The unit of block sizes in the manifest, whatever the server's page size is.
const BLOCK_SIZE_UNIT: u64 = 8192;
/// The length of a block's hash, unless the manifest states another.
const DEFAULT_HASH_BYTES: usize = 6;
/// The length of a whole XXH3-128 hash.
const MAX_HASH_BYTES: usize = 16;

#[derive(Default)]
pub(crate) struct Manifest {
    pub files: Arc<FileList>,
    /// The place of each of `files`, in the same order.
    pub places: Vec<StoredAt>,
    /// The folders within the data directory. Empty ones are known only from this list.
    pub folders: BTreeSet<PathBuf>,
    /// The labels of the backups that hold the files. Block maps refer to them by index.
    pub references: Vec<String>,
    pub label: String,
    /// The extension of compressed files, or an empty string.
    pub compression: String,
    /// Whether bundled files are stored in the raw form.
    pub has_raw_bundles: bool,
    /// Whether the block maps have the beta format of pgBackRest 2.45.
    pub has_beta_maps: bool,
    pub passphrase: Option<String>,
    /// The first and the last WAL segment that the backup needs.
    pub wal: [Option<String>; 2],
    /// The version and the system identifier of the cluster.
    pub cluster: (String, u64),
    /// The version of pgBackRest that wrote the manifest.
    version: String,
}

/// Where a file is stored.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StoredAt {
    /// An index into [`Manifest::references`].
    pub reference: usize,
    /// The number of the bundle, or 0 if the file is stored by itself.
    pub bundle: u64,
    pub offset: u64,
    pub stored_size: u64,
    /// The SHA-1 of the stored bytes.
    pub stored_checksum: Option<[u8; 20]>,
    pub blocks: Option<BlockSizes>,
}

/// The parameters of a file that is stored in blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockSizes {
    pub block_size: u64,
    /// The size of the block map, which is at the end of the stored bytes.
    pub map_size: u64,
    pub hash_size: usize,
}

#[derive(Deserialize)]
struct FileSetting {
    size: u64,
    checksum: Option<String>,
    reference: Option<String>,
    #[serde(rename = "repo-size")]
    stored_size: Option<u64>,
    #[serde(rename = "rck")]
    stored_checksum: Option<String>,
    #[serde(rename = "bni", default)]
    bundle: u64,
    #[serde(rename = "bno", default)]
    offset: u64,
    #[serde(rename = "bi", default)]
    pages_per_block: u64,
    #[serde(rename = "bim", default)]
    map_size: u64,
    #[serde(rename = "bic")]
    hash_size: Option<usize>,
}

impl Manifest {
    pub fn read(input: impl BufRead) -> io::Result<Self> {
        let (mut manifest, mut files) = (Self::default(), FileList::default());
        read_ini(input, |entry| match entry.section {
            "target:file" => manifest.add_file(&mut files, entry.key, entry.value()?),
            _ => manifest.add(&entry),
        })?;
        let places = files.sort_with(&manifest.places).map_err(io::Error::other)?;
        Ok(Self { files: Arc::new(files), places, ..manifest })
    }

    fn add(&mut self, entry: &Setting<'_>) -> io::Result<()> {
        match (entry.section, entry.key) {
            ("backrest", "backrest-version") => self.version = entry.value()?,
            ("backup", "backup-block-incr") => {
                self.has_beta_maps = entry.value()? && self.version.starts_with("2.45");
            }
            ("backup", "backup-archive-start") => self.wal[0] = entry.value()?,
            ("backup", "backup-archive-stop") => self.wal[1] = entry.value()?,
            ("backup", "backup-bundle-raw") => self.has_raw_bundles = entry.value()?,
            ("backup", "backup-label") => self.label = entry.value()?,
            ("backup", "backup-reference") => {
                for label in entry.value::<String>()?.split(',') {
                    self.reference(label)?;
                }
            }
            ("backup:db", "db-system-id") => self.cluster.1 = entry.value()?,
            ("backup:db", "db-version") => self.cluster.0 = entry.value()?,
            // Before pgBackRest 2.25, gzip was the only compression. In later versions, the entry
            // `option-compress-type` follows and overrides this.
            ("backup:option", "option-compress") if entry.value()? => {
                self.compression = "gz".into()
            }
            ("backup:option", "option-compress-type") => {
                self.compression = entry.value::<String>()?.replace("none", "");
            }
            ("cipher", "cipher-pass") => self.passphrase = Some(entry.value()?),
            ("target:path", _) if self.folders.len() == MAX_FOLDERS => {
                return Err(over_limit(format!("it lists more than {MAX_FOLDERS} folders")));
            }
            ("target:path", name) => {
                self.folders.insert(within_cluster(name)?.to_owned());
            }
            _ => {}
        }
        Ok(())
    }

    fn add_file(&mut self, files: &mut FileList, name: &str, file: FileSetting) -> io::Result<()> {
        let invalid = || io::Error::other(format!("the entry of {name} is not valid"));
        let sha1 = |digits: Option<String>| {
            digits.map(|it| hex::FromHex::from_hex(it).map_err(|_| invalid())).transpose()
        };
        let (checksum, stored_checksum): (Option<[u8; 20]>, _) =
            (sha1(file.checksum)?, sha1(file.stored_checksum)?);
        let stored_size = file.stored_size.unwrap_or(file.size);
        let blocks = BlockSizes {
            block_size: file.pages_per_block.saturating_mul(BLOCK_SIZE_UNIT),
            map_size: file.map_size,
            hash_size: file.hash_size.unwrap_or(DEFAULT_HASH_BYTES),
        };
        let blocks = (blocks.map_size > 0).then_some(blocks);
        let is_valid = |it: BlockSizes| {
            (1..=MAX_BLOCK_BYTES).contains(&it.block_size)
                && it.map_size <= stored_size
                && (1..=MAX_HASH_BYTES).contains(&it.hash_size)
        };
        if file.size.max(stored_size).max(file.offset) > MAX_FILE_BYTES
            || !blocks.is_none_or(is_valid)
        {
            return Err(invalid());
        }
        // The manifest omits the checksum of an empty file.
        let checksum = checksum.or_else(|| (file.size == 0).then(|| Sha1::digest([]).into()));
        let checksum = checksum.as_ref().map(|it| (Algorithm::Sha1, &it[..]));
        let listed = ListedFile { path: within_cluster(name)?, size: file.size, checksum };
        files.push(listed).map_err(io::Error::other)?;
        let reference = self.reference(&file.reference.unwrap_or_else(|| self.label.clone()))?;
        let FileSetting { bundle, offset, .. } = file;
        let place = StoredAt { reference, bundle, offset, stored_size, stored_checksum, blocks };
        self.places.push(place);
        Ok(())
    }

    /// Returns the index of a backup in the references. Old manifests have no list of references,
    /// so an unknown label is added.
    fn reference(&mut self, label: &str) -> io::Result<usize> {
        if let Some(known) = self.references.iter().position(|it| it == label) {
            return Ok(known);
        } else if !is_label(label) {
            return Err(io::Error::other(format!("{label:?} is not the label of a backup")));
        } else if self.references.len() == MAX_REFERENCES {
            return Err(over_limit(format!("it refers to more than {MAX_REFERENCES} backups")));
        }
        self.references.push(label.to_owned());
        Ok(self.references.len() - 1)
    }
}

/// Returns whether this is a label such as `20261220-020001F` or
/// `20261220-020001F_20261221-020001I`. A valid label is safe to use in a path.
pub(super) fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_digit() || b"-_FDI".contains(&byte);
    matches!(text.len(), 16 | 33) && text.as_bytes()[15] == b'F' && text.bytes().all(is_allowed)
}

fn within_cluster(name: &str) -> io::Result<&Path> {
    match Path::new(name).strip_prefix("pg_data") {
        Ok(path) => Ok(path),
        Err(_) if Path::new(name).starts_with("pg_tblspc") => Ok(Path::new(name)),
        Err(_) => Err(io::Error::other(format!("{name} lies outside the data directory"))),
    }
}

/// A line can be long, because it may list all damaged pages of a file.
const MAX_LINE_BYTES: u64 = 16 << 20;
const FORMAT: &str = "5";

pub(super) struct Setting<'a> {
    pub section: &'a str,
    pub key: &'a str,
    value: &'a str,
}

impl<'a> Setting<'a> {
    pub fn value<T: serde::Deserialize<'a>>(&self) -> io::Result<T> {
        // Drop the parser's message, because it quotes the value, which may be a secret key.
        serde_json::from_str(self.value)
            .map_err(|_| io::Error::other(format!("the value of {} is not valid", self.key)))
    }
}

/// Calls `visit` for each entry. The checksum comes last, so the entries can be trusted only if
/// this returns `Ok`.
///
/// An unknown repository format gives [`io::ErrorKind::Unsupported`].
pub(super) fn read_ini(
    mut input: impl BufRead,
    mut visit: impl FnMut(Setting<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let (mut line, mut section, mut hashed_section) = (String::new(), String::new(), None);
    let (mut digest, mut expected) = (Sha1::new_with_prefix("{"), None);
    loop {
        line.clear();
        match (&mut input).take(MAX_LINE_BYTES + 1).read_line(&mut line)? as u64 {
            0 => break,
            1..=MAX_LINE_BYTES => {}
            _ => {
                let megabytes = MAX_LINE_BYTES >> 20;
                return Err(over_limit(format!("a line is longer than {megabytes} MB")));
            }
        }
        let line = line.trim_end_matches(['\r', '\n']);
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            name.clone_into(&mut section);
            continue;
        } else if line.is_empty() {
            continue;
        }
        let (key, value) =
            split_line(line).ok_or_else(|| io::Error::other("a line is not valid"))?;
        let entry = Setting { section: &section, key, value };
        match (entry.section, key) {
            ("backrest", "backrest-checksum") => {
                expected = Some(entry.value::<String>()?);
                continue;
            }
            ("backrest", "backrest-format") if value != FORMAT => {
                return Err(other_format(entry.value()?));
            }
            _ => {}
        }
        if hashed_section.as_ref() == Some(&section) {
            digest.update(",");
        } else {
            digest.update(if hashed_section.is_some() { "}," } else { "" });
            digest.update(serde_json::to_string(&section)? + ":{");
            hashed_section = Some(section.clone());
        }
        digest.update(serde_json::to_string(key)? + ":");
        digest.update(value);
        visit(entry)?;
    }
    match expected {
        // The fuzzer would never produce a valid checksum.
        _ if cfg!(fuzzing) => Ok(()),
        None => Err(io::Error::other("it is cut off before its checksum")),
        Some(expected) if expected == hex::encode(digest.chain_update("}}").finalize()) => Ok(()),
        Some(_) => Err(io::Error::other("its own checksum does not match")),
    }
}

pub(super) fn other_format(format: u32) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, format!("repository format {format}"))
}

/// Splits a line into its key and its value. A key may be a file name with an equals sign, so this
/// splits at the first equals sign that is followed by valid JSON.
fn split_line(line: &str) -> Option<(&str, &str)> {
    const MAX_TRIES: usize = 256;
    let splits = line.match_indices('=').map(|(at, _)| (&line[..at], &line[at + 1..]));
    splits.take(MAX_TRIES).find(|(_, value)| serde_json::from_str::<IgnoredAny>(value).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_leads_out_of_the_repository() {
        let error = |line: &str| {
            let text =
                format!("[backup]\nbackup-label=\"20261220-020001F\"\n[target:file]\n{line}");
            Manifest::read(text.as_bytes()).err().expect("it is refused").to_string()
        };
        for name in ["pg_data/../../x", "pg_tblspc/1/../../../x", "/x", "../x"] {
            let error = error(&format!(r#"{name}={{"size":1}}"#));
            assert!(error.contains("lies outside the data directory"), "{name}: {error}");
        }
        let error = error(r#"pg_data/x={"size":1,"reference":"../../../../../F"}"#);
        assert!(error.contains("is not the label of a backup"), "{error}");
    }

    #[test]
    fn too_many_references_or_folders_are_refused() {
        let labels = (0..=MAX_REFERENCES).map(|number| format!("20261220-{number:06}F"));
        let labels = labels.collect::<Vec<_>>().join(",");
        let folders = (0..=MAX_FOLDERS).map(|number| format!("pg_data/{number}=0\n"));
        for (text, message) in [
            (
                format!("[backup]\nbackup-reference=\"{labels}\""),
                "it refers to more than 10000 backups",
            ),
            (
                format!("[target:path]\n{}", folders.collect::<String>()),
                "it lists more than 1000000 folders",
            ),
        ] {
            assert_eq!(Manifest::read(text.as_bytes()).err().unwrap().to_string(), message);
        }
    }

    #[test]
    fn a_key_may_contain_an_equals_sign() {
        assert_eq!(split_line(r#"a=b={"c":"d=1"}"#), Some(("a=b", r#"{"c":"d=1"}"#)));
        assert_eq!(split_line("a=b"), None);
    }
}
