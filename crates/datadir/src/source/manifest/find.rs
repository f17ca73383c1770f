//! Finds a copy's `backup_manifest`, and decides whether it still describes the copy.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::stream_failure;
use pagefile::{BackupLabel, ClusterState, ControlFile, FileSpan, Files, Problem, ProblemKind};

use super::files::ManifestFiles;
use super::list::FileList;
use super::postgres::{self, BackupManifest, PATH};
use crate::source::error::Error;
use crate::source::options::Options;
use crate::source::tar::is_named_as_base;

/// Whether a copy has a manifest, and whether it can be used.
#[derive(Clone, Debug)]
pub(crate) enum ManifestState {
    None,
    /// The backup tool records no checksums. The text says what was checked instead.
    NoChecksums(&'static str),
    /// A server has run on the copy since this manifest was written.
    Stale(PathBuf),
    Damaged(Problem),
    Usable(Arc<ManifestFiles>),
}

/// Looks for the manifest among `files` and beside their `archive`.
pub(crate) fn find_manifest(
    files: &Arc<dyn Files>,
    archive: Option<&Path>,
    control: &ControlFile,
    Options { storage, scan: options, .. }: &Options,
) -> Result<ManifestState, Error> {
    let beside =
        archive.map(|archive| archive.with_file_name(PATH)).filter(|path| storage.exists(path));
    let within = files.find(Path::new(PATH));
    // The manifest beside a base archive has priority. One inside the archive can be left over from
    // the backup that the server was once restored from.
    let (file, path, belongs_to_copy) =
        match (within, beside, archive.is_some_and(is_named_as_base)) {
            (_, Some(path), belongs_to_copy @ true) | (Err(_), Some(path), belongs_to_copy) => {
                (storage.find(&path), path, belongs_to_copy)
            }
            (Err(error), None, _)
                if archive.is_some() || error.kind() == io::ErrorKind::NotFound =>
            {
                return Ok(ManifestState::None);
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
    // When a server starts, it renames `backup_label` and writes `postmaster.opts`.
    let was_restored = has("postmaster.opts") || has("backup_label.old");
    let why = match manifest {
        Err(_) if label.is_none() && was_restored => return Ok(ManifestState::Stale(path)),
        Err(why) => format!("the manifest cannot be used: {why}"),
        Ok((manifest, file)) => match (mismatch(&manifest, label.as_ref(), control), &label) {
            (Some(_), _) if was_restored && belongs_to_copy => {
                return Ok(ManifestState::Stale(path));
            }
            (Some(why), _) => format!("the manifest is that of another backup: {why}"),
            (None, None) if !belongs_to_copy => return Ok(ManifestState::None),
            (None, None) if server_has_run(&manifest.files, &**files, control) => {
                return Ok(ManifestState::Stale(path));
            }
            (None, _) => {
                let listed = ManifestFiles::new(
                    Arc::clone(files),
                    manifest.files.into(),
                    postgres::is_ignored,
                    options,
                );
                return Ok(ManifestState::Usable(Arc::new(listed.with_manifest(PATH, file))));
            }
        },
    };
    let problem = Problem::of_file(path, why).with_kind(ProblemKind::Manifest);
    Ok(if belongs_to_copy { ManifestState::Damaged(problem) } else { ManifestState::None })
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

/// Returns whether the copy has traces of a server that the backup did not have. A backup that has
/// merely lost its label has none.
///
/// A CRC32C in the manifest cannot show a change to the control file. That file's contents end with
/// their own CRC32C, so the CRC32C of the whole file is always the same.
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
