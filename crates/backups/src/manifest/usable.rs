//! Finding a copy's `backup_manifest`, and deciding whether it still describes the copy.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::stream_failure;
use pagefile::{BackupLabel, ClusterState, ControlFile, FileSpan, Files, Problem, ProblemKind};

use super::files::Listed;
use super::list::FileList;
use super::postgres::{self, BackupManifest, PATH};
use crate::error::Error;
use crate::options::Options;
use crate::tar::is_named_as_base;

/// What became of a copy's manifest.
#[derive(Clone, Debug)]
pub(crate) enum Found {
    None,
    /// Its tool writes no checksums. This says what was checked in their place.
    NoChecksums(&'static str),
    /// A server has run on the copy since this manifest was written.
    Stale(PathBuf),
    Damaged(Problem),
    Usable(Arc<Listed>),
}

/// Looks among `files`, and then beside their `archive`.
pub(crate) fn find_manifest(
    files: &Arc<dyn Files>,
    archive: Option<&Path>,
    control: &ControlFile,
    Options { storage, scan: options, .. }: &Options,
) -> Result<Found, Error> {
    let beside =
        archive.map(|archive| archive.with_file_name(PATH)).filter(|path| storage.exists(path));
    let within = files.find(Path::new(PATH));
    // One within a base archive can be a leftover of the backup that the server was restored from.
    let (file, path, is_its_own) = match (within, beside, archive.is_some_and(is_named_as_base)) {
        (_, Some(path), is_its_own @ true) | (Err(_), Some(path), is_its_own) => {
            (storage.find(&path), path, is_its_own)
        }
        (Err(error), None, _) if archive.is_some() || error.kind() == io::ErrorKind::NotFound => {
            return Ok(Found::None);
        }
        (file, ..) => (file, files.full_path(Path::new(PATH)), true),
    };
    let read = |file: FileSpan| Ok((postgres::read(&file, options)?, file));
    let manifest = match file.and_then(read).map_err(stream_failure) {
        Ok((manifest, file)) => manifest.map(|manifest| (manifest, file)),
        Err(Ok(failure)) => return Err(Error::Stream(failure)),
        Err(Err(error)) => Err(error.to_string()),
    };
    let label = BackupLabel::read(&**files).ok().flatten();
    let has = |name: &str| files.find(Path::new(name)).is_ok();
    // A server renames the label when it starts, and writes down its arguments.
    let was_restored = has("postmaster.opts") || has("backup_label.old");
    let why = match manifest {
        Err(_) if label.is_none() && was_restored => return Ok(Found::Stale(path)),
        Err(why) => format!("the manifest cannot be used: {why}"),
        Ok((manifest, file)) => match (mismatch(&manifest, label.as_ref(), control), &label) {
            (Some(_), _) if was_restored && is_its_own => return Ok(Found::Stale(path)),
            (Some(why), _) => format!("the manifest is that of another backup: {why}"),
            (None, None) if !is_its_own => return Ok(Found::None),
            (None, None) if server_has_run(&manifest.files, &**files, control) => {
                return Ok(Found::Stale(path));
            }
            (None, _) => {
                let listed =
                    Listed::new(Arc::clone(files), manifest.files.into(), postgres::is_ignored);
                return Ok(Found::Usable(Arc::new(listed.with_manifest(PATH, file))));
            }
        },
    };
    let problem = Problem::of_file(path, why).of_kind(ProblemKind::Manifest);
    Ok(if is_its_own { Found::Damaged(problem) } else { Found::None })
}

fn mismatch(
    manifest: &BackupManifest,
    label: Option<&BackupLabel>,
    control: &ControlFile,
) -> Option<String> {
    let ours = control.system_identifier;
    if let Some(theirs) = manifest.system_identifier.filter(|&it| it != ours) {
        return Some(format!("its system identifier is {theirs}, but that of the copy is {ours}"));
    }
    let (theirs, ours) = manifest.start.zip(label?.start()).filter(|(a, b)| a != b)?;
    Some(format!("it starts at WAL location {theirs}, but backup_label says {ours}"))
}

/// Whether the copy has something that the backup did not have, and that a server leaves behind. A
/// backup that has only lost its label has none of it.
///
/// The control file's checksum is no evidence if it is a CRC32C: the file's contents end with their own
/// CRC32C, which makes that of the whole the same whatever a server writes there.
fn server_has_run(list: &FileList, files: &dyn Files, control: &ControlFile) -> bool {
    let has_changed = |name: &str| {
        let Ok(bytes) = files.read_small(Path::new(name)) else { return false };
        let Some(listed) = list.position(Path::new(name)).map(|at| list.get(at)) else {
            return true;
        };
        bytes.len() as u64 != listed.size
            || listed.checksum.is_some_and(|(algorithm, checksum)| {
                let mut hasher = algorithm.start();
                hasher.update(&bytes);
                *hasher.finish() != *checksum
            })
    };
    matches!(control.state, ClusterState::ShutDown | ClusterState::ShutDownInRecovery)
        || ["postmaster.opts", "backup_label.old", "global/pg_control"].into_iter().any(has_changed)
}
