//! Output files. One is replaced only when all are written, so a full disk spares the last baseline.

use std::fmt::Display;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::stream;
use crate::exit::Failure;
use crate::signals;

/// Writes each document to its path.
pub fn write<D: Copy>(
    documents: &[(D, impl AsRef<Path>)],
    render: impl Fn(D, &mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let documents = documents.iter().map(|(document, path)| (*document, path.as_ref()));
    let (streams, files): (Vec<_>, Vec<_>) = documents.partition(|(_, path)| is_stream(path));
    // These can block for ever, so signals must not wait for them.
    for (document, path) in streams {
        let written = File::create(path).and_then(|it| stream(it, |out| render(document, out)));
        written.map_err(|error| cannot_write(path, error))?;
    }
    signals::deferred(|| {
        let mut drafts = Vec::new();
        for (document, path) in files {
            let draft = Draft::new(path, |out| render(document, out));
            drafts.push((path, draft.map_err(|error| cannot_write(path, error))?));
        }
        // Those in memory go first, as only they can still run out of space.
        drafts.sort_by_key(|(_, draft)| matches!(draft, Draft::Beside { .. }));
        drafts
            .into_iter()
            .try_for_each(|(path, draft)| draft.commit().map_err(|error| cannot_write(path, error)))
    })
}

/// Whether it is a pipe or a device, which is written to and never replaced.
pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir())
}

pub fn cannot_write(path: &Path, why: impl Display) -> Failure {
    format!("cannot write {}: {why}", path.display()).into()
}

/// A file's new contents, not yet in its place. Dropping it leaves no trace.
enum Draft {
    Beside {
        temporary: NamedTempFile,
        place: PathBuf,
    },
    /// For a file in a directory that takes no others.
    InMemory {
        contents: Vec<u8>,
        place: PathBuf,
    },
}

impl Draft {
    fn new(path: &Path, render: impl Fn(&mut dyn Write) -> io::Result<()>) -> io::Result<Self> {
        // A link stays, and what it points to is replaced.
        let place = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let old = fs::metadata(&place).ok();
        match temporary_for(&place, old.as_ref()) {
            Ok(temporary) => {
                stream(temporary.as_file(), render)?;
                temporary.as_file().sync_all()?;
                Ok(Self::Beside { temporary, place })
            }
            Err(error) if old.is_some() && is_refusal(&error) => {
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
                Err(failure) if is_refusal(&failure.error) => {
                    overwrite(&place, &fs::read(failure.file.path())?)
                }
                Err(failure) => Err(failure.error),
            },
        }
    }
}

/// The directory is not ours to change, or the file is mounted on its own, as in a container.
fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy)
}

fn temporary_for(place: &Path, old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let permissions = old.map_or(Permissions::from_mode(0o666), Metadata::permissions);
    let temporary = tempfile::Builder::new()
        .prefix(".pgscan-")
        .permissions(permissions)
        .tempfile_in(place.parent().unwrap_or(place))?;
    // Not every user may give a file away, and not every file system has modes.
    if let Some(old) = old {
        _ = fchown(temporary.as_file(), Some(old.uid()), Some(old.gid()));
        _ = temporary.as_file().set_permissions(old.permissions());
    }
    Ok(temporary)
}

/// Writes what lies past the old end first, so that a full disk shows while it can be undone.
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
