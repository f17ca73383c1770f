//! Finds the cluster that a relation file belongs to, from the file's location.

use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use crate::file_name::is_number;
use crate::{Cluster, ControlError, Directory, Files, MajorVersion, Warning, WarningKind};

#[derive(Default)]
pub(super) struct ClusterContext {
    pub cluster: Option<Cluster>,
    pub warnings: Vec<Warning>,
    /// The data directory, and the file's path within it.
    pub place: Option<(PathBuf, PathBuf)>,
    /// The version according to some source other than a usable control file, and the path of that
    /// source.
    version_hint: Option<(MajorVersion, PathBuf)>,
}

impl ClusterContext {
    /// Looks for `global/pg_control` in the data directory that contains `file`. If there is none,
    /// looks for a `pg_control` in the same directory as `file`. That one may be from another
    /// cluster, so it is ignored if it contradicts the version in `asked`.
    pub fn of(file: &Path, asked: Option<MajorVersion>) -> Self {
        let absolute_paths = absolute_paths(file);
        let mut found = Self::default();
        for file in &absolute_paths {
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
            found.version_hint = absolute_paths.iter().find_map(|file| version_hint(file));
        }
        found
    }

    /// Returns the version whose rules apply, and adds a warning if that is in doubt.
    pub fn choose_version(&mut self, asked: Option<MajorVersion>) -> MajorVersion {
        let control = self.cluster.as_ref().map(|cluster| cluster.control.version);
        let (version, warning) = match (control, asked, &self.version_hint) {
            (Some(version), ..) => (version, Warning::of_version(asked, version)),
            (None, Some(version), _) => (version, None),
            (None, None, Some((version, path))) => {
                let message = format!("assuming PostgreSQL {version}, from {}", path.display());
                (*version, Some(Warning::new(WarningKind::VersionInferred, message)))
            }
            (None, None, None) => {
                let version = MajorVersion::NEWEST;
                let message = format!(
                    "the version that wrote the file is unknown: assuming PostgreSQL {version}"
                );
                (version, Some(Warning::new(WarningKind::VersionAssumed, message)))
            }
        };
        self.warnings.extend(warning);
        version
    }

    /// Reads the control file, and returns whether it exists.
    fn read_control(&mut self, root: &Path, control: &str) -> bool {
        match Cluster::read_at(&Directory::new(root), Path::new(control)) {
            Ok(cluster) => self.cluster = Some(cluster),
            Err(ControlError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                return false;
            }
            Err(error) => {
                let path = root.join(control);
                self.version_hint = error.major().map(|major| (major, path.clone()));
                let message = format!("{} is not used: {error}", path.display());
                self.warnings.push(Warning::new(WarningKind::UnusableControlFile, message));
            }
        }
        true
    }
}

/// Returns the absolute paths of `file`, with and without resolving symbolic links. Only an
/// unresolved path leads from a tablespace back to its cluster. The shell's `PWD` variable has the
/// unresolved path of the current directory.
fn absolute_paths(file: &Path) -> Vec<PathBuf> {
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

/// Takes the version from the name of a tablespace's directory, which is `PG_<major>_<catalog
/// version>`, or from a `PG_VERSION` file.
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
