//! A relation that is opened by the path of its file, without the catalogs. Its cluster is found
//! from that path, and other files that users may give by mistake are identified.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs, io, path};

use zerocopy::FromBytes;

use crate::file_name::is_number;
use crate::format::page::PageHeaderData;
use crate::{
    BlockNumber, Cluster, ControlError, ControlFile, Directory, FileName, Files, Fork, ForkKind,
    Layout, MajorVersion, PageChecks, Warning, WarningKind,
};

/// A relation's main fork, together with the known facts about the server that wrote it.
#[derive(Debug)]
pub struct Relation {
    fork: Arc<Fork>,
    path: PathBuf,
    /// The data directory, and the relation's path within it.
    place: Option<(PathBuf, PathBuf)>,
    version: MajorVersion,
    cluster: Option<Cluster>,
    warnings: Vec<Warning>,
}

impl Relation {
    /// Opens the relation whose first segment is `path`. No file is ever opened for writing.
    ///
    /// The control file is looked for in the data directory that contains the file, and then in the
    /// file's own directory. If there is none, the block size is taken from the first page and the
    /// segment size is assumed to be 1 GB. The relation's [`warnings`](Self::warnings) list any
    /// other assumptions.
    ///
    /// # Errors
    /// Fails if the file is unreadable, or is not the first segment of a relation's main fork.
    /// Damage is not an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::open_with(path, None, None)
    }

    /// Like [`open`](Self::open), with two settings that otherwise come from the control file.
    ///
    /// `version` is assumed if there is no usable control file. `checksums` says whether to verify
    /// page checksums.
    ///
    /// # Errors
    /// Fails as [`open`](Self::open) does, and if checksums are requested but the pages have none.
    pub fn open_with(
        path: impl AsRef<Path>,
        version: Option<MajorVersion>,
        checksums: Option<bool>,
    ) -> Result<Self, OpenError> {
        let path = path.as_ref();
        Self::try_open(path, version, checksums).map_err(|cause| OpenError::new(path, cause))
    }

    fn try_open(
        given: &Path,
        version: Option<MajorVersion>,
        checksums: Option<bool>,
    ) -> Result<Self, OpenCause> {
        let metadata = fs::metadata(given)?;
        if metadata.is_dir() {
            return Err(OpenCause::Directory);
        } else if !metadata.is_file() {
            return Err(OpenCause::NotARelation("it is not a regular file".to_owned()));
        }
        // For a symbolic link, the other segments are next to its target, unless only this segment
        // was moved.
        let is_linked = given.is_symlink() && !given.with_extension("1").exists();
        let path = if is_linked { fs::canonicalize(given)? } else { given.to_owned() };
        let name = path.file_name().and_then(|name| FileName::parse(name.to_str()?));
        match name {
            Some(FileName { main, fork, .. }) if fork != ForkKind::Main => {
                return Err(OpenCause::SideFork { fork, main: path.with_file_name(main) });
            }
            Some(FileName { main, segment: segment @ 1.., .. })
                if segment <= Layout::default().last_segment() =>
            {
                return Err(OpenCause::LaterSegment { segment, first: path.with_file_name(main) });
            }
            _ => {}
        }
        let first_header =
            if metadata.len() == 0 { None } else { identify(&path, name.is_some())? };

        let mut context = ClusterContext::of(given, version);
        let version = context.choose_version(version);
        let ClusterContext { cluster, place, warnings, .. } = context;
        let control = cluster.as_ref().map(|cluster| &cluster.control);
        let has_checksum = first_header.map(|first_header| first_header.has_checksum);
        let checks = match &cluster {
            Some(cluster) => cluster.page_checks(),
            None => PageChecks::new(first_header.map(|it| it.layout).unwrap_or_default()),
        };
        // Only the catalogs or an init fork show that a relation is unlogged. A control file that
        // merely lies beside the file may be older than it.
        let has_end = place.is_some() && !ForkKind::Init.path(&path).exists();
        let checks = if has_end { checks } else { checks.without_end() };
        let checks = match (checksums, control.map(|control| control.checksums)) {
            (Some(true), said) if said.or(has_checksum) == Some(false) => {
                return Err(OpenCause::NoChecksums);
            }
            (Some(verify), _) | (None, Some(verify)) => checks.checksums(verify),
            (None, None) => checks.unknown_checksums(),
        };
        let fork = Arc::new(Fork::open(path, checks)?);
        Ok(Self { fork, path: given.to_owned(), place, version, cluster, warnings })
    }

    /// The relation's main fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// Opens the relation's other forks, if they exist in the same directory.
    pub fn side_forks(&self) -> impl Iterator<Item = Fork> {
        let kinds = [ForkKind::FreeSpaceMap, ForkKind::VisibilityMap, ForkKind::Init];
        kinds.into_iter().filter_map(|kind| self.fork.beside(kind).ok())
    }

    /// The main fork, as storage on which a read stream can be opened.
    pub fn storage(&self) -> Arc<Fork> {
        Arc::clone(&self.fork)
    }

    /// The number of blocks in the main fork.
    pub fn block_count(&self) -> BlockNumber {
        self.fork.block_count()
    }

    /// The path that the caller gave.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path relative to the data directory, if the file is in one.
    pub fn relative_path(&self) -> Option<&Path> {
        self.place.as_ref().map(|(_, path)| &**path)
    }

    /// The data directory that contains the file, if any.
    pub fn data_directory(&self) -> Option<&Path> {
        self.place.as_ref().map(|(root, _)| &**root)
    }

    /// The major version whose rules apply.
    pub fn version(&self) -> MajorVersion {
        self.version
    }

    /// The relation's cluster, if a usable control file was found.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    /// The facts that were assumed or ignored while the relation was opened.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}

const SAMPLE_BYTES: usize = 512;

/// The error in opening a relation. The `datadir` crate uses it for data directories, with its own
/// type of cause. It displays as `path: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[non_exhaustive]
pub struct OpenError<C = OpenCause> {
    /// The path that was given.
    pub path: PathBuf,
    /// The reason why the path cannot be opened.
    pub cause: C,
}

impl<C> OpenError<C> {
    /// Creates an error from a path and a cause.
    pub fn new(path: impl Into<PathBuf>, cause: C) -> Self {
        Self { path: path.into(), cause }
    }
}

/// The reason why a file cannot be opened as a relation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path is a directory.
    #[error("this is a directory; name one relation file in it")]
    Directory,
    /// The file is not the first segment of its relation.
    #[error("this is segment {segment} of a relation; name its first segment, {}, to read all segments", first.display())]
    #[non_exhaustive]
    LaterSegment {
        /// The file's segment number.
        segment: u32,
        /// The path of the first segment.
        first: PathBuf,
    },
    /// The file is not the main fork of its relation.
    #[error("this is a relation's {fork}; name its main fork, {}", main.display())]
    #[non_exhaustive]
    SideFork {
        /// The fork that the file belongs to.
        fork: ForkKind,
        /// The path of the main fork.
        main: PathBuf,
    },
    /// The file is not a relation file. The text says what it is instead.
    #[error("not a PostgreSQL relation file: {0}")]
    NotARelation(String),
    /// Checksum verification was requested, but the relation has no checksums. This is known from
    /// the control file or, if there is none, from the first page.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}

/// The facts from the first valid page header.
#[derive(Clone, Copy)]
struct FirstHeader {
    pub layout: Layout,
    pub has_checksum: bool,
}

/// Reads the first page header, or the second if the first is invalid. A file without a valid
/// header is accepted if it is named like a relation and is not recognized as something else. It is
/// then reported as damaged later.
fn identify(path: &Path, named_like_a_relation: bool) -> Result<Option<FirstHeader>, OpenCause> {
    let file = File::open(path)?;
    let head = sample(&file, 0)?;
    if let Some(first_header) = read_header(&head) {
        return Ok(Some(first_header));
    }
    if let Some(what) = describe_by_magic(&head) {
        return Err(OpenCause::NotARelation(format!("it is {what}")));
    }
    if let Some(first_header) = read_header(&sample(&file, Layout::default().block_size() as u64)?)
    {
        return Ok(Some(first_header));
    }
    match describe(path, &head) {
        Some(what) => Err(OpenCause::NotARelation(what)),
        None if named_like_a_relation => Ok(None),
        None => Err(OpenCause::NotARelation("it does not begin with a page header".to_owned())),
    }
}

fn describe_by_magic(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [b'P', b'G', b'D', b'M', b'P', ..] => "a pg_dump archive, which holds no pages",
        [0x0D, 0x1F, 0xAE, 0xD3, ..] => {
            "a part of an incremental backup; name the backup's directory, with its prior backups"
        }
        [0x1F, 0x8B, 0x08, ..] | [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x04, 0x22, 0x4D, 0x18, ..] => {
            "compressed"
        }
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz; run `xz -dk` on it first",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            "compressed with bzip2; run `bzip2 -dk` on it first"
        }
        _ if head.starts_with(b"--\n-- PostgreSQL database ") => {
            "a pg_dump script, which holds no pages"
        }
        _ if head.get(257..262) == Some(b"ustar") => "a tar archive",
        _ => return None,
    })
}

fn sample(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; SAMPLE_BYTES];
    let len = file.read_at(&mut bytes, offset)?;
    bytes.truncate(len);
    Ok(bytes)
}

fn read_header(bytes: &[u8]) -> Option<FirstHeader> {
    let (header, _) = PageHeaderData::ref_from_prefix(bytes).ok()?;
    header.check(header.page_size()).ok()?;
    let layout = Layout::with_block_size(header.page_size())?;
    Some(FirstHeader { layout, has_checksum: header.checksum().is_some() })
}

fn describe(path: &Path, head: &[u8]) -> Option<String> {
    let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    match ControlFile::parse(head) {
        Ok(control) => {
            Some(format!("it is the control file of a PostgreSQL {} cluster", control.version))
        }
        Err(error @ (ControlError::Unsupported { .. } | ControlError::Crc))
            if path.ends_with("pg_control") =>
        {
            Some(format!("it is a control file, and {error}"))
        }
        // Bytes that are all 0xFF come from erased flash storage, and are not text.
        Err(_) if head.iter().all(is_text) && head.iter().any(u8::is_ascii) => {
            Some("it is a text file".to_owned())
        }
        Err(_) => None,
    }
}

/// The cluster that a relation file belongs to, as the file's location shows it.
#[derive(Default)]
struct ClusterContext {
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
