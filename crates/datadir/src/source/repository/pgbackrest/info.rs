//! Reads the info files and the manifests, each of which has a copy and may be encrypted.
//!
//! In an encrypted repository, the user's passphrase decrypts the info files. `backup.info` holds
//! the key of the manifests, each manifest holds the key of its files, and `archive.info` holds the
//! key of the WAL.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pagefile::ScanOptions;
use pagefile::parallel::lock;
use serde::Deserialize;

use super::manifest::{is_label, other_format, read_ini};
use crate::error::{OpenCause, is_about_contents};
use crate::source::packing::{AES_MAGIC, ByteStream, Cipher};
use crate::source::store::Store;

const PASSPHRASE: &str = "PGBACKREST_REPO1_CIPHER_PASS";
/// `backup.info` has about 1 kB for each backup.
const MAX_INFO_BYTES: u64 = 64 << 20;

#[derive(Deserialize)]
pub(super) struct FinishedBackup {
    #[serde(rename = "backup-type")]
    pub kind: String,
    #[serde(rename = "backup-prior")]
    pub parent: Option<String>,
    #[serde(rename = "backup-timestamp-start")]
    pub start: u32,
    #[serde(rename = "backup-timestamp-stop")]
    pub end: u32,
    #[serde(rename = "backup-info-size")]
    pub size: Option<u64>,
    #[serde(rename = "backup-info-repo-size-delta")]
    pub stored_size: Option<u64>,
}

/// The contents of `backup.info` or `archive.info`.
#[derive(Default)]
pub(crate) struct StanzaInfo {
    pub(super) backups: BTreeMap<String, FinishedBackup>,
    /// The version and the system identifier of each cluster that the stanza has had, by its ID.
    pub(super) clusters: BTreeMap<u32, (String, u64)>,
    pub(super) passphrase: Option<String>,
}

impl StanzaInfo {
    pub fn read(input: impl BufRead) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Cluster {
            #[serde(rename = "db-version")]
            version: String,
            #[serde(rename = "db-id", alias = "db-system-id")]
            system_identifier: u64,
        }
        let mut info = Self::default();
        read_ini(input, |entry| {
            match (entry.section, entry.key) {
                ("backup:current", label) if is_label(label) => {
                    info.backups.insert(label.to_owned(), entry.value()?);
                }
                ("cipher", "cipher-pass") => info.passphrase = Some(entry.value()?),
                ("db:history", number) => {
                    let Cluster { version, system_identifier } = entry.value()?;
                    let number = number.parse().map_err(io::Error::other)?;
                    info.clusters.insert(number, (version, system_identifier));
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(info)
    }
}

#[derive(Debug)]
pub(super) struct InfoReader {
    pub store: Store,
    /// The files whose `.copy` had to be read, with what is wrong with each.
    pub damaged_originals: Mutex<BTreeMap<PathBuf, String>>,
}

impl InfoReader {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), damaged_originals: Mutex::default() }
    }

    /// Reads an info file or a manifest. If it cannot be used, this reads its `.copy`, as
    /// pgBackRest does. An encrypted file is decrypted with `passphrase` or, if that is `None`,
    /// with the passphrase from the environment.
    pub fn read<T>(
        &self,
        path: &Path,
        max_bytes: u64,
        passphrase: Option<&str>,
        parse: impl Fn(ByteStream) -> io::Result<T>,
    ) -> Result<T, OpenCause> {
        let read = |path: &Path| {
            let file = self.store.find_at_most(path, max_bytes)?;
            let input: ByteStream = Box::new(file.reader(&ScanOptions::new()));
            let head = file.read(0..AES_MAGIC.len() as u64)?;
            // From format 6 on, an encrypted file begins with `PGBR` and three digits.
            let format =
                head.strip_prefix(b"PGBR").and_then(|it| str::from_utf8(it.get(..3)?).ok());
            if let Some(format) = format.and_then(|it| it.parse().ok()) {
                return Err(other_format(format).into());
            } else if head != AES_MAGIC {
                return Ok(parse(input)?);
            }
            Cipher::check_feature()?;
            let key = passphrase.map_or_else(passphrase_from_environment, |it| Ok(it.into()))?;
            let cipher = Cipher::Aes { passphrase: key.into(), has_magic: true };
            cipher.decrypt(input).and_then(&parse).map_err(|error| match error.kind() {
                // These errors show that the file was decrypted correctly.
                io::ErrorKind::Unsupported | io::ErrorKind::FileTooLarge => error.into(),
                _ if passphrase.is_none() && is_about_contents(&error) => {
                    OpenCause::EncryptionKey(format!(
                        "{PASSPHRASE} does not decrypt {}: the passphrase is wrong, or the \
                     file is damaged",
                        path.display()
                    ))
                }
                _ => error.into(),
            })
        };
        let mut copy = path.as_os_str().to_owned();
        copy.push(".copy");
        let read_copy = |error: OpenCause| {
            // A copy is no way around a missing permission, and the original is not damaged.
            let is_denied =
                matches!(&error, OpenCause::Io(it) if it.kind() == io::ErrorKind::PermissionDenied);
            let Some(Ok(contents)) = (!is_denied).then(|| read(Path::new(&copy))) else {
                return Err(error);
            };
            lock(&self.damaged_originals).insert(path.to_owned(), error.to_string());
            Ok(contents)
        };
        read(path).or_else(read_copy).map_err(|error| {
            let OpenCause::Io(error) = error else { return error };
            let shown = path.display();
            match error.kind() {
                io::ErrorKind::FileTooLarge => OpenCause::over_limit(path, error),
                io::ErrorKind::NotFound => OpenCause::DamagedRepository(format!(
                    "{shown} is missing, and it has no usable copy"
                )),
                io::ErrorKind::Unsupported => OpenCause::Unsupported(format!(
                    "{shown} has pgBackRest's {error}, and only format 5 is supported"
                )),
                _ if is_about_contents(&error) => OpenCause::DamagedRepository(format!(
                    "{shown} is damaged, and it has no usable copy: {error}"
                )),
                kind => io::Error::new(kind, format!("{shown}: {error}")).into(),
            }
        })
    }

    pub fn read_info(&self, path: &Path) -> Result<StanzaInfo, OpenCause> {
        self.read(path, MAX_INFO_BYTES, None, StanzaInfo::read)
    }
}

fn passphrase_from_environment() -> Result<Vec<u8>, OpenCause> {
    let passphrase = std::env::var_os(PASSPHRASE).filter(|it| !it.is_empty());
    let advice =
        || format!("this pgBackRest repository is encrypted; set {PASSPHRASE} to its passphrase");
    passphrase.map(OsStringExt::into_vec).ok_or_else(|| OpenCause::EncryptionKey(advice()))
}
