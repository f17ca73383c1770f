//! What the place of a relation file says about the cluster that wrote it.

use std::path::{self, Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fs, io};

use crate::control::LATEST_TIME;
use crate::name::is_number;
use crate::{ClusterState, ControlError, ControlFile, MajorVersion, small_file};

/// The cluster that a relation file belongs to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Cluster {
    /// Its control file.
    pub control: ControlFile,
    /// Whether its files are sure to be what the server would show: it was shut down, and is no
    /// base backup.
    pub consistent: bool,
    /// When the backup began, if it is one and its label gives the time in UTC or with an offset.
    /// Otherwise the last checkpoint.
    pub as_of: SystemTime,
}

#[derive(Default)]
pub(crate) struct Surroundings {
    pub cluster: Option<Cluster>,
    pub unusable_control: Option<(PathBuf, ControlError)>,
    /// The file's path within its data directory.
    pub relative_path: Option<PathBuf>,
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
                && found.read_control(root.join("global/pg_control"), root)
            {
                found.relative_path = file.strip_prefix(root).ok().map(Path::to_owned);
                break;
            }
        }
        if found.relative_path.is_none() {
            found.read_control(file.with_file_name("pg_control"), &file.with_file_name("."));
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
    fn read_control(&mut self, path: PathBuf, root: &Path) -> bool {
        match ControlFile::read(&path) {
            Ok(control) => {
                let label = root.join("backup_label");
                let consistent = control.state == ClusterState::ShutDown && !label.exists();
                let as_of = backup_start(&label).unwrap_or(control.checkpoint_time);
                self.cluster = Some(Cluster { control, consistent, as_of });
            }
            Err(ControlError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {
                return false;
            }
            Err(error) => {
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

/// Reads `START TIME: 2026-01-31 02:00:07 UTC`. A zone such as `IST` could be one of several.
fn backup_start(label: &Path) -> Option<SystemTime> {
    let label = small_file::read(label).ok()?;
    let label = String::from_utf8_lossy(&label);
    let start = label.lines().find_map(|line| line.strip_prefix("START TIME: "))?;
    let (local, zone) = start.rsplit_once(' ')?;
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    let offset = |digits: &str| {
        let hhmm: u64 = format!("{digits:0<4}").parse::<u16>().ok()?.into();
        Some(Duration::from_secs(hhmm / 100 * 3600 + hhmm % 100 * 60))
    };
    let utc = match zone.split_at_checked(1)? {
        ("+", digits) => local - offset(digits)?,
        ("-", digits) => local + offset(digits)?,
        _ => ["UTC", "GMT"].contains(&zone).then_some(local)?,
    };
    (utc.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs() <= LATEST_TIME).then_some(utc)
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
        let major = String::from_utf8(small_file::read(&path).ok()?).ok()?.parse().ok()?;
        Some((major, path))
    })
}
