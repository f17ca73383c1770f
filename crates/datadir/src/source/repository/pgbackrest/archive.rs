//! Finds a cluster's WAL, which is in a folder such as `archive/STANZA/18-1`.

use std::path::{Path, PathBuf};

use pagefile::{ControlFile, Lsn};

use super::info::InfoReader;
use crate::error::OpenCause;
use crate::source::packing::Cipher;
use crate::source::paths::{FolderListing, spellings};
use crate::source::store::Store;
use crate::source::wal::WalArchive;

pub(super) const ARCHIVE_INFO: &str = "archive.info";

/// Reads the `archive.info` in the folder `stanza`. Returns the folder and the cipher of the newest
/// cluster for which `is_ours` accepts the version and the system identifier.
pub(super) fn folder_of_cluster(
    reader: &InfoReader,
    stanza: &Path,
    is_ours: impl Fn(&(String, u64)) -> bool,
) -> Result<Option<(PathBuf, Option<Cipher>)>, OpenCause> {
    let info = reader.read_info(&stanza.join(ARCHIVE_INFO))?;
    let is_plain = |version: &str| version.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    let cluster = info.clusters.iter().rfind(|(_, it)| is_plain(&it.0) && is_ours(it));
    let cipher =
        info.passphrase.map(|it| Cipher::Aes { passphrase: it.as_bytes().into(), has_magic: true });
    Ok(cluster.map(|(number, (version, _))| (stanza.join(format!("{version}-{number}")), cipher)))
}

/// Returns the WAL of a cluster, if `path` is a repository, its `archive`, or a folder in that.
pub(in super::super) fn wal_archive_at(
    store: &Store,
    path: &Path,
    names: &FolderListing,
    control: &ControlFile,
    start: Lsn,
) -> Result<Option<WalArchive>, OpenCause> {
    let (reader, mut failure) = (InfoReader::new(store), None);
    for stanza in stanzas_near(store, path, names) {
        match folder_of_cluster(&reader, &stanza, |it| it.1 == control.system_identifier) {
            Ok(Some((folder, cipher))) => {
                let mut archive = WalArchive::from_lsn(store, folder, start, cipher);
                archive.is_known_to_be_here = true;
                return Ok(Some(archive));
            }
            Ok(None) => {
                let why = format!("{} has no WAL of this cluster", path.display());
                failure.get_or_insert(OpenCause::CannotReplay(why));
            }
            // Another stanza may be the right one, and may have another passphrase.
            Err(error) => failure = Some(error),
        }
    }
    failure.map_or(Ok(None), Err)
}

/// Returns the folders with an `archive.info` that `path` may stand for.
fn stanzas_near(store: &Store, path: &Path, names: &FolderListing) -> Vec<PathBuf> {
    let has_info =
        |names: &FolderListing| names.files.iter().any(|it| it.starts_with(ARCHIVE_INFO));
    let is_stanza = |folder: &PathBuf| store.list(folder).is_ok_and(|names| has_info(&names));
    if has_info(names) {
        return vec![path.to_owned()];
    } else if names.has_folder("archive") {
        let archive = path.join("archive");
        let names = store.list(&archive).unwrap_or_default().folders;
        return names.iter().map(|it| archive.join(it)).filter(is_stanza).collect();
    } else if !WalArchive::has_layout(names) {
        return names.folders.iter().map(|it| path.join(it)).filter(is_stanza).collect();
    }
    // The user may have no right to list the folders above, so do that only for a name like `18-1`.
    let is_cluster = |folder: &&Path| {
        let parts = folder.file_name().and_then(|name| name.to_str()?.split_once('-'));
        parts.is_some_and(|(version, id)| {
            version.parse::<u32>().is_ok() && id.parse::<u32>().is_ok()
        })
    };
    let above = |path: &PathBuf| Some(path.ancestors().take(2).find(is_cluster)?.parent()?.into());
    spellings(path).iter().filter_map(above).filter(is_stanza).collect()
}
