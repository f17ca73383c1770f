//! Output files. Their paths are checked before a scan starts. Existing files are replaced only
//! after all new contents have been written, so that a full disk does not destroy the previous
//! baseline.

use std::fmt::Display;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::process;
use crate::process::Failure;

/// Returns an error if one of `paths` cannot be written, or must not be. It changes no file.
pub fn check<'a>(paths: impl Iterator<Item = &'a Path>, inputs: &[&Path]) -> Result<(), Failure> {
    let mut in_use: Vec<_> = inputs.iter().flat_map(|input| input.canonicalize()).collect();
    // A pipe is not probed: its reader would see the end of the file when the probe is closed.
    for path in paths.filter(|path| !is_stream(path)) {
        let resolved = resolve(path).map_err(|error| cannot_write(path, error))?;
        if in_use.contains(&resolved) {
            return Err(cannot_write(path, "it is also an input or another output"));
        } else if pgscan::belongs_to_cluster(&resolved) {
            let why = "it is part of a data directory or a backup, which pgscan only reads";
            return Err(cannot_write(path, why));
        }
        let probe = match resolved.exists() {
            true => File::options().append(true).open(&resolved).map(drop),
            false => process::defer_signals(|| {
                File::create_new(&resolved).and_then(|_| fs::remove_file(&resolved))
            }),
        };
        probe.map_err(|error| cannot_write(path, error))?;
        in_use.push(resolved);
    }
    Ok(())
}

/// Returns whether both paths name the same file, which need not exist yet.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    a == b || matches!((resolve(a), resolve(b)), (Ok(a), Ok(b)) if a == b)
}

/// Like `canonicalize`, but only the file's directory must exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| {
        let path = std::path::absolute(path)?;
        let directory = path.parent().unwrap_or(&path).canonicalize()?;
        Ok(directory.join(path.file_name().unwrap_or_default()))
    })
}

/// Writes each document to its path.
pub fn write<D: Copy>(
    documents: &[(D, impl AsRef<Path>)],
    render: impl Fn(D, &mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let documents = documents.iter().map(|(document, path)| (*document, path.as_ref()));
    let (streams, files): (Vec<_>, Vec<_>) = documents.partition(|(_, path)| is_stream(path));
    // Writing to a pipe or a device can block forever, so signals are not deferred here.
    for (document, path) in streams {
        let written = File::create(path).and_then(|it| stream(it, |out| render(document, out)));
        written.map_err(|error| cannot_write(path, error))?;
    }
    process::defer_signals(|| {
        let mut drafts = Vec::new();
        for (document, path) in files {
            let draft = Draft::new(path, |out| render(document, out));
            drafts.push((path, draft.map_err(|error| cannot_write(path, error))?));
        }
        // The drafts in memory are committed first, because only they can still run out of disk
        // space.
        drafts.sort_by_key(|(_, draft)| matches!(draft, Draft::Beside { .. }));
        drafts
            .into_iter()
            .try_for_each(|(path, draft)| draft.commit().map_err(|error| cannot_write(path, error)))
    })
}

/// Writes through a buffer. It is not an error if the reader closes the pipe early, as `head` does.
pub fn stream(
    sink: impl Write,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, sink);
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

/// Returns whether the path is a pipe or a device. Those are written to directly and never
/// replaced.
fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

pub fn cannot_write(path: &Path, why: impl Display) -> Failure {
    format!("cannot write {}: {why}", path.display()).into()
}

/// The new contents of a file, which have not replaced the old ones yet. Dropping a draft deletes
/// its temporary file.
enum Draft {
    /// The contents are in a temporary file in the same directory, which will be renamed.
    Beside { temporary: NamedTempFile, place: PathBuf },
    /// No file can be created in the directory, so the existing file will be overwritten.
    InMemory { contents: Vec<u8>, place: PathBuf },
}

impl Draft {
    fn new(path: &Path, render: impl Fn(&mut dyn Write) -> io::Result<()>) -> io::Result<Self> {
        // A symbolic link is kept, and the file that it points to is replaced.
        let place = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let old = fs::metadata(&place).ok();
        match temporary_for(&place, old.as_ref()) {
            Ok(temporary) => {
                stream(temporary.as_file(), render)?;
                temporary.as_file().sync_all()?;
                Ok(Self::Beside { temporary, place })
            }
            Err(error) if old.is_some() && forbids_replacing(&error) => {
                let mut contents = Vec::new();
                render(&mut contents)?;
                Ok(Self::InMemory { contents, place })
            }
            Err(error) => Err(error),
        }
    }

    fn commit(self) -> io::Result<()> {
        match self {
            Self::InMemory { contents, place } => overwrite(&place, &contents),
            Self::Beside { temporary, place } => match temporary.persist(&place) {
                Ok(_) => Ok(()),
                Err(failure) if forbids_replacing(&failure.error) => {
                    overwrite(&place, &fs::read(failure.file.path())?)
                }
                Err(failure) => Err(failure.error),
            },
        }
    }
}

/// Returns whether the error means that the directory cannot be changed, or that the file is a
/// mount point, as is common in containers.
fn forbids_replacing(error: &io::Error) -> bool {
    use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy)
}

fn temporary_for(place: &Path, old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let permissions = old.map_or(Permissions::from_mode(0o666), Metadata::permissions);
    let temporary = tempfile::Builder::new()
        .prefix(".pgscan-")
        .permissions(permissions)
        .tempfile_in(place.parent().unwrap_or(place))?;
    // Failures are ignored: not every user may change a file's owner, and not every file system has
    // permission bits.
    if let Some(old) = old {
        _ = fchown(temporary.as_file(), Some(old.uid()), Some(old.gid()));
        _ = temporary.as_file().set_permissions(old.permissions());
    }
    Ok(temporary)
}

/// Overwrites a file in place. The part beyond the old end is written first, so that a full disk is
/// noticed while the change can still be undone.
fn overwrite(place: &Path, contents: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(place)?;
    let old_size = file.metadata()?.len();
    let (within, past) = contents.split_at(old_size.min(contents.len() as u64) as usize);
    let grown = file.write_all_at(past, old_size).and_then(|()| file.sync_all());
    grown.inspect_err(|_| _ = file.set_len(old_size))?;
    file.write_all_at(within, 0)?;
    file.set_len(contents.len() as u64)?;
    file.sync_all()
}
