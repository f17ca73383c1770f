//! What the place of a relation file says about the cluster that wrote it.

use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use crate::fork::is_number;
use crate::{Cluster, ControlError, Directory, Files, MajorVersion};

#[derive(Default)]
pub(super) struct Surroundings {
    pub cluster: Option<Cluster>,
    pub unusable_control: Option<(PathBuf, ControlError)>,
    /// The data directory, and the file's path within it.
    pub place: Option<(PathBuf, PathBuf)>,
    /// The version that something other than a usable control file gives, and that thing.
    pub version_hint: Option<(MajorVersion, PathBuf)>,
}

impl Surroundings {
    /// Looks for `global/pg_control` in the data directory above `file`, or else for a `pg_control`
    /// that was copied along with it. That may be a stray, so it yields to a version that was `asked` for.
    pub fn of(file: &Path, asked: Option<MajorVersion>) -> Self {
        let spellings = spellings(file);
        let mut found = Self::default();
        for file in &spellings {
            if let Some(root) = data_directory(file)
                && found.read_control(root, "global/pg_control")
            {
                found.place = file.strip_prefix(root).ok().map(|it| (root.into(), it.into()));
                break;
            }
        }
        if found.place.is_none() {
            found.read_control(file.parent().unwrap_or(file), "pg_control");
            found
                .cluster
                .take_if(|cluster| asked.is_some_and(|asked| asked != cluster.control.version));
        }
        if found.cluster.is_none() && found.version_hint.is_none() {
            found.version_hint = spellings.iter().find_map(|file| version_hint(file));
        }
        found
    }

    /// Returns whether there is such a file.
    fn read_control(&mut self, root: &Path, control: &str) -> bool {
        match Cluster::read_at(&Directory::new(root), Path::new(control)) {
            Ok(cluster) => self.cluster = Some(cluster),
            Err(ControlError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                return false;
            }
            Err(error) => {
                let path = root.join(control);
                self.version_hint = error.major().map(|major| (major, path.clone()));
                self.unusable_control = Some((path, error));
            }
        }
        true
    }
}

/// Absolute paths of `file`. Only one with its links unresolved leads from a tablespace back to its
/// cluster, and the shell's `PWD` keeps those of the current directory.
fn spellings(file: &Path) -> Vec<PathBuf> {
    let resolved = fs::canonicalize(file).ok();
    let as_in_shell = env::var_os("PWD").map(|directory| Path::new(&directory).join(file));
    let as_in_shell = as_in_shell.filter(|path| fs::canonicalize(path).ok() == resolved);
    [resolved, path::absolute(file).ok(), as_in_shell].into_iter().flatten().collect()
}

/// The names of the directories above `file`, innermost first.
fn directory_names(file: &Path) -> Vec<&str> {
    file.ancestors().skip(1).map_while(|directory| directory.file_name()?.to_str()).collect()
}

fn data_directory(file: &Path) -> Option<&Path> {
    let depth = match directory_names(file)[..] {
        ["global", ..] => 2,
        [database, "base", ..] if is_number(database) => 3,
        [database, _, _, "pg_tblspc", ..] if is_number(database) => 5,
        _ => return None,
    };
    file.ancestors().nth(depth)
}

/// A tablespace's directory is `PG_<major>_<catalog version>`, and a database's has `PG_VERSION`.
fn version_hint(file: &Path) -> Option<(MajorVersion, PathBuf)> {
    if let [database, versioned, ..] = directory_names(file)[..]
        && let ["PG", major, _] = versioned.split('_').collect::<Vec<_>>()[..]
        && let Ok(major) = major.parse()
        && is_number(database)
    {
        return Some((major, file.ancestors().nth(2)?.to_owned()));
    }
    [file.parent(), data_directory(file)].into_iter().flatten().find_map(|directory| {
        let path = directory.join("PG_VERSION");
        let text = Directory::new("").read_small(&path).ok()?;
        let major = String::from_utf8(text).ok()?.parse().ok()?;
        Some((major, path))
    })
}
