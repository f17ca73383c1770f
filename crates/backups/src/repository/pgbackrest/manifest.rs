//! `backup.manifest`: every file of the cluster, and where in the repository its bytes are.

use std::collections::BTreeSet;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use sha1::{Digest, Sha1};

use super::ini::{self, Entry};
use crate::manifest::{Algorithm, FileList, ListedFile};

/// pgBackRest's largest is 16 MB.
const MAX_BLOCK_BYTES: u64 = 64 << 20;
/// No file is that long, and sums of such sizes cannot overflow.
const MAX_FILE_BYTES: u64 = 1 << 50;
const MAX_REFERENCES: usize = 10_000;
const MAX_FOLDERS: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Manifest {
    pub files: FileList,
    /// One for each of `files`, in their order.
    pub places: Vec<Place>,
    /// Within the data directory. The empty ones are known only from here.
    pub folders: BTreeSet<PathBuf>,
    /// The backups that hold its bytes. Block maps name them by their positions.
    pub references: Vec<String>,
    pub label: String,
    /// The extension of compressed files.
    pub compression: String,
    /// Whether bundled files are stored in the raw form.
    pub has_raw_bundles: bool,
    /// Whether it was written by a version whose block maps have another format.
    pub has_beta_maps: bool,
    pub passphrase: Option<String>,
    /// The first and the last WAL segment that it needs.
    pub wal: [Option<String>; 2],
    /// The version and the system identifier of the cluster.
    pub cluster: (String, u64),
}

/// Where a file's bytes are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    /// A position in [`Manifest::references`].
    pub reference: usize,
    /// 0 if the file is stored by itself.
    pub bundle: u64,
    pub offset: u64,
    pub stored_size: u64,
    /// The SHA-1 of the stored bytes.
    pub stored_checksum: Option<[u8; 20]>,
    pub blocks: Option<Blocks>,
}

/// Describes the map of a file that is stored in blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub block_size: u64,
    /// The map is the last so many of the stored bytes.
    pub map_size: u64,
    pub hash_size: usize,
}

#[derive(Deserialize)]
struct File {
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
        let (mut manifest, mut version) = (Self::default(), String::new());
        ini::read(input, |entry| {
            match (entry.section, entry.key) {
                ("backrest", "backrest-version") => version = entry.value()?,
                ("backup", "backup-block-incr") => {
                    manifest.has_beta_maps = entry.value()? && version.starts_with("2.45");
                }
                _ => manifest.add(&entry)?,
            }
            Ok(())
        })?;
        manifest.places = manifest.files.sort_with(&manifest.places).map_err(io::Error::other)?;
        Ok(manifest)
    }

    fn add(&mut self, entry: &Entry<'_>) -> io::Result<()> {
        match (entry.section, entry.key) {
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
            // Before 2.25 there was only gzip. Later versions go on to name the type.
            ("backup:option", "option-compress") if entry.value()? => {
                self.compression = "gz".into()
            }
            ("backup:option", "option-compress-type") => {
                self.compression = entry.value::<String>()?.replace("none", "");
            }
            ("cipher", "cipher-pass") => self.passphrase = Some(entry.value()?),
            ("target:file", name) => self.add_file(name, entry.value()?)?,
            ("target:path", name) if self.folders.len() < MAX_FOLDERS => {
                self.folders.insert(within_cluster(name)?.to_owned());
            }
            _ => {}
        }
        Ok(())
    }

    fn add_file(&mut self, name: &str, file: File) -> io::Result<()> {
        let invalid = || io::Error::other(format!("the entry of {name} is not valid"));
        let sha1 = |digits: Option<String>| {
            digits.map(|it| hex::FromHex::from_hex(it).map_err(|_| invalid())).transpose()
        };
        let (checksum, stored_checksum): (Option<[u8; 20]>, _) =
            (sha1(file.checksum)?, sha1(file.stored_checksum)?);
        let stored_size = file.stored_size.unwrap_or(file.size);
        let blocks = Blocks {
            block_size: file.pages_per_block.saturating_mul(8192),
            map_size: file.map_size,
            hash_size: file.hash_size.unwrap_or(6),
        };
        let blocks = (blocks.map_size > 0).then_some(blocks);
        let is_valid = |it: Blocks| {
            (1..=MAX_BLOCK_BYTES).contains(&it.block_size)
                && it.map_size <= stored_size
                && (1..=16).contains(&it.hash_size)
        };
        if file.size.max(stored_size).max(file.offset) > MAX_FILE_BYTES
            || !blocks.is_none_or(is_valid)
        {
            return Err(invalid());
        }
        // The manifest leaves out that of an empty file.
        let checksum = checksum.or_else(|| (file.size == 0).then(|| Sha1::digest([]).into()));
        let checksum = checksum.as_ref().map(|it| (Algorithm::Sha1, &it[..]));
        let listed = ListedFile { path: within_cluster(name)?, size: file.size, checksum };
        self.files.push(listed).map_err(io::Error::other)?;
        let reference = self.reference(&file.reference.unwrap_or_else(|| self.label.clone()))?;
        let File { bundle, offset, .. } = file;
        self.places.push(Place { reference, bundle, offset, stored_size, stored_checksum, blocks });
        Ok(())
    }

    /// Old manifests have no list of references, so a label is added when it is first seen.
    fn reference(&mut self, label: &str) -> io::Result<usize> {
        if let Some(known) = self.references.iter().position(|it| it == label) {
            return Ok(known);
        } else if !is_label(label) {
            return Err(io::Error::other(format!("{label:?} is not the label of a backup")));
        } else if self.references.len() == MAX_REFERENCES {
            return Err(io::Error::other("it refers to too many backups"));
        }
        self.references.push(label.to_owned());
        Ok(self.references.len() - 1)
    }
}

/// Such as `20261220-020001F` or `20261220-020001F_20261221-020001I`. None can lead to another folder.
pub(crate) fn is_label(text: &str) -> bool {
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
}
