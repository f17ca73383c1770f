//! Checks what a server reads before it accepts connections, apart from the control file, the WAL
//! and the catalogs, which every job needs.

mod settings;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use datadir::DataDir;
use pagefile::format::state_files::{check_replication_origins, check_replication_slot};
use pagefile::format::two_phase;
use pagefile::format::xact::{self, SLRU_PAGES_PER_SEGMENT, SlruLayout};
use pagefile::release::Release;
use pagefile::{Files, MajorVersion, Problem, ProblemKind, Warning, WarningKind};

use self::settings::{check_authentication, parse_settings};

/// A server lists or writes these at startup or in its first checkpoint, and does not create them.
/// Most are empty, so object stores and some archivers leave them out. `pg_wal` is not among them,
/// because the check of the checkpoint covers it, and the user can say that the WAL is elsewhere.
const REQUIRED_DIRECTORIES: [&str; 11] = [
    "pg_commit_ts",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_notify",
    "pg_replslot",
    "pg_subtrans",
    "pg_tblspc",
    "pg_twophase",
    "pg_xact",
];
/// Larger files are not examined. With 65,535 origins, `replorigin_checkpoint` has 1 MB.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// The number of configuration files that are followed, so that a loop of includes ends.
const MAX_CONFIGURATION_FILES: usize = 100;

/// The value of each setting, by its name in lower case.
type Settings = HashMap<String, String>;

/// What keeps a server from starting.
#[derive(Default)]
pub(super) struct Obstacles {
    /// Each comes with its path within the data directory.
    pub problems: Vec<(PathBuf, Problem)>,
    /// The files that a restore needs from elsewhere.
    pub warnings: Vec<Warning>,
}

/// `databases` are the directories of the databases.
pub(super) fn check(dir: &DataDir, databases: &[PathBuf]) -> Obstacles {
    let mut startup = Startup { dir, copy: &**dir.copied_files(), found: Obstacles::default() };
    startup.version_files(databases);
    let settings = startup.configuration();
    startup.directories(&settings);
    startup.tablespace_links(&settings);
    startup.recovery_files();
    startup.state_files();
    if dir.cluster().trust.is_exact() {
        startup.counters();
    }
    startup.found
}

struct Startup<'a> {
    dir: &'a DataDir,
    /// The files before WAL replay.
    copy: &'a dyn Files,
    found: Obstacles,
}

impl Startup<'_> {
    fn fail(&mut self, path: impl AsRef<Path>, why: impl std::fmt::Display) {
        let (path, message) =
            (path.as_ref(), format!("{why}, so the copy cannot be restored as it is"));
        let problem = Problem::of_file(self.copy.full_path(path), message);
        self.found.problems.push((path.to_owned(), problem.with_kind(ProblemKind::Startup)));
    }

    /// Reports a configuration file that a server needs. If the backup has a list of files, a lost
    /// file gives another error than "not found", so this one was never in the backup.
    fn lacks(&mut self, path: impl AsRef<Path>, why: &str) {
        if !self.dir.manifests().has_file_list() {
            return self.fail(path, why);
        }
        let message = format!(
            "{}: {why}; the backup left it out, as it does with a link, so a restore needs it \
             from elsewhere",
            self.copy.full_path(path.as_ref()).display()
        );
        let warning = Warning::new(WarningKind::Doubt(ProblemKind::Startup), message);
        self.found.warnings.push(warning.not_verified());
    }

    /// Checks a file if it exists, and returns whether it does.
    fn check_file<E: std::fmt::Display>(
        &mut self,
        path: impl AsRef<Path>,
        check: impl FnOnce(&[u8]) -> Result<(), E>,
    ) -> bool {
        let read = |file: pagefile::FileSpan| match file.size() {
            ..=MAX_FILE_BYTES => file.read(0..file.size()).map(Some),
            _ => Ok(None),
        };
        match self.copy.find(path.as_ref()).and_then(read) {
            Ok(bytes) => {
                bytes
                    .and_then(|it| check(&it).err())
                    .into_iter()
                    .for_each(|it| self.fail(&path, it));
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => return false,
            Err(error) => self.fail(path, error),
        }
        true
    }

    /// A missing directory is reported by [`Self::directories`].
    fn names_in(&self, directory: impl AsRef<Path>) -> Vec<OsString> {
        let mut names = self.copy.list(directory.as_ref()).unwrap_or_default();
        names.sort_unstable();
        names
    }

    /// The parent's listing decides, because S3 shows an empty directory only there.
    fn has_directory(&self, path: &Path, siblings: &[OsString]) -> bool {
        siblings.iter().any(|it| Some(&**it) == path.file_name()) && self.copy.find(path).is_err()
    }

    fn directories(&mut self, settings: &Settings) {
        let mut required = REQUIRED_DIRECTORIES.to_vec();
        // Follows `dsm_postmaster_startup`.
        let memory = settings.get("dynamic_shared_memory_type");
        required.extend(memory.filter(|it| it.eq_ignore_ascii_case("mmap")).map(|_| "pg_dynshmem"));
        if Release::nearest(self.dir.cluster().control.version).has_statistics_collector {
            required.push("pg_stat");
            required
                .extend((!settings.contains_key("stats_temp_directory")).then_some("pg_stat_tmp"));
        }
        let mut listings = HashMap::new();
        for path in required.into_iter().map(Path::new) {
            let parent = path.parent().unwrap_or(path);
            let siblings = listings.entry(parent).or_insert_with(|| self.names_in(parent));
            if !self.has_directory(path, siblings) {
                self.fail(path, "the directory is missing");
            }
        }
    }

    /// Follows `ValidatePgVersion`. WAL replay can create a database, so this reads its result.
    fn version_files(&mut self, databases: &[PathBuf]) {
        let version = self.dir.cluster().control.version;
        for directory in [PathBuf::new()].iter().chain(databases) {
            let path = directory.join("PG_VERSION");
            let text = self.dir.files().read_small(&path).map(String::from_utf8);
            let why = match text.map(|it| it.ok()?.parse::<MajorVersion>().ok()) {
                Ok(Some(found)) if found == version => continue,
                Ok(_) => format!("the file does not hold the version number {version}"),
                Err(error) if error.kind() != io::ErrorKind::NotFound => error.to_string(),
                // The database may have been dropped during the copy.
                Err(_) if path.iter().count() > 1 && !self.dir.cluster().trust.is_exact() => {
                    continue;
                }
                Err(_) => "the file is missing".to_owned(),
            };
            self.fail(path, why);
        }
    }

    fn configuration(&mut self) -> Settings {
        let (mut automatic, mut includes) = (Settings::new(), Vec::new());
        self.settings(Path::new("postgresql.auto.conf"), &mut automatic, &mut includes);
        let mut values = automatic.clone();
        self.main_configuration(&mut values, includes);
        values.extend(automatic);
        values
    }

    /// Debian and others keep the configuration outside the data directory. So a file counts as
    /// missing only if another file of the copy calls for it.
    fn main_configuration(&mut self, values: &mut Settings, mut includes: Vec<(String, PathBuf)>) {
        let options = self.copy.read_small(Path::new("postmaster.opts")).unwrap_or_default();
        let options = String::from_utf8_lossy(&options).replace('-', "_");
        if options.contains("config_file") {
            return;
        }
        if !self.settings(Path::new("postgresql.conf"), values, &mut includes) {
            if self.copy.find(Path::new("pg_hba.conf")).is_ok() {
                self.lacks("postgresql.conf", "the file is missing, although pg_hba.conf is there");
            }
            return;
        }
        // Barman adds the files from such a place to its backup, but not the files that they include.
        let mut is_complete = !values.contains_key("data_directory");
        for _ in 0..MAX_CONFIGURATION_FILES {
            let Some((directive, path)) =
                includes.pop().filter(|_| !values.contains_key("data_directory"))
            else {
                break;
            };
            if !path.components().all(|it| matches!(it, std::path::Component::Normal(_))) {
                is_complete = false;
            } else if directive == "include_dir" {
                if !self.has_directory(&path, &self.names_in(path.parent().unwrap_or(&path))) {
                    self.fail(
                        &path,
                        "the configuration includes this directory, but it is missing",
                    );
                }
                let is_included = |name: &&OsString| {
                    name.to_str().is_some_and(|it| it.ends_with(".conf") && !it.starts_with('.'))
                };
                let files = self.names_in(&path);
                includes.extend(
                    files.iter().filter(is_included).map(|it| (String::new(), path.join(it))),
                );
            } else if !self.settings(&path, values, &mut includes) {
                is_complete = false;
                if directive == "include" {
                    self.lacks(&path, "the configuration includes this file, but it is missing");
                }
            }
        }
        if !values.contains_key("hba_file")
            && !options.contains("hba_file")
            && is_complete
            && !self.check_file("pg_hba.conf", check_authentication)
        {
            self.lacks("pg_hba.conf", "the file is missing, and no setting names another one");
        }
    }

    /// Follows `CheckTablespaceDirectory`, which runs in any recovery but that from a crash. A server
    /// that finds `tablespace_map` makes the links itself.
    fn tablespace_links(&mut self, settings: &Settings) {
        let has = |name: &str| self.copy.find(Path::new(name)).is_ok();
        if !["backup_label", "standby.signal", "recovery.signal"].into_iter().any(has)
            || has("tablespace_map")
            || settings.contains_key("allow_in_place_tablespaces")
        {
            return;
        }
        // Only a local directory can show the difference. The paths below it are those of the
        // tablespaces themselves.
        let links = self.copy.full_path(Path::new("pg_tblspc"));
        for name in self.names_in("pg_tblspc") {
            let is_oid = name.as_encoded_bytes().iter().all(u8::is_ascii_digit);
            if is_oid && links.join(&name).symlink_metadata().is_ok_and(|it| it.is_dir()) {
                let why = format!(
                    "{} is a directory, but a server in recovery needs a link",
                    name.display()
                );
                self.fail("pg_tblspc", why);
            }
        }
    }

    /// Checks a configuration file, and returns whether it exists. Adds its settings, and
    /// each of its includes as the directive and the path.
    fn settings(
        &mut self,
        path: &Path,
        values: &mut Settings,
        includes: &mut Vec<(String, PathBuf)>,
    ) -> bool {
        self.check_file(path, |text| {
            for (name, value) in parse_settings(text)? {
                if matches!(&*name, "include" | "include_if_exists" | "include_dir") {
                    let included = path.with_file_name(value.trim_start_matches("./"));
                    includes.push((name, included.components().collect()));
                } else {
                    values.insert(name, value);
                }
            }
            Ok::<(), String>(())
        })
    }

    fn recovery_files(&mut self) {
        let refuse = |_: &[u8]| Err("PostgreSQL 12 and later refuse this file");
        self.check_file("recovery.conf", refuse);
        // Follows `CreateLockFile`.
        self.check_file("postmaster.pid", |text| {
            let first = text.strip_prefix(b"-").unwrap_or(text).first();
            matches!(first, Some(b'1'..=b'9')).then_some(()).ok_or("the file has no process ID")
        });
        // Follows `read_tablespace_map`. A server ignores the file if there is no label.
        if self.dir.cluster().is_backup {
            self.check_file("tablespace_map", |text| {
                let begins_with_oid = text.first().is_none_or(u8::is_ascii_digit);
                let is_whole = matches!(text.last(), None | Some(b'\n' | b'\r'));
                (begins_with_oid && is_whole).then_some(()).ok_or("the file is cut off or damaged")
            });
        }
    }

    fn state_files(&mut self) {
        self.check_file("pg_logical/replorigin_checkpoint", check_replication_origins);
        for name in self.names_in("pg_replslot") {
            // `StartupReplicationSlots` removes a slot that was being created or dropped.
            let slot = Path::new("pg_replslot").join(name);
            let is_slot =
                slot.extension().is_none_or(|it| it != "tmp") && self.copy.find(&slot).is_err();
            if is_slot && !self.check_file(slot.join("state"), check_replication_slot) {
                self.fail(slot.join("state"), "the state of this replication slot is missing");
            }
        }
        // A server reads these before replay, even if the WAL then ends their transactions.
        let release = Release::nearest(self.dir.cluster().control.version);
        for name in self.names_in(two_phase::DIRECTORY) {
            let Some(xid) = name.to_str().and_then(two_phase::xid_in_name) else { continue };
            let path = Path::new(two_phase::DIRECTORY).join(name);
            let check = |file: pagefile::FileSpan| {
                two_phase::check_file(file.size(), |range| file.read(range), xid, release)
            };
            if let Err(error) = self.copy.find(&path).and_then(check) {
                self.fail(path, error);
            }
        }
    }

    /// `TrimCLOG` and `TrimMultiXact` read the page that each counter is on, unless the counter is
    /// at the start of a page.
    fn counters(&mut self) {
        let control = &self.dir.cluster().control;
        let (size, multixacts) =
            (control.layout.block_size(), Release::nearest(control.version).multixacts);
        let status_page = xact::status_page(control.next_xid, size);
        let offset = multixacts.offset_place(control.next_multi, size);
        let member = multixacts.member_place(control.next_multi_offset, size);
        let is_first_xid = control.next_xid == xact::first_xid_of(status_page, size);
        for (layout, page, is_at_start, what) in [
            (SlruLayout::statuses(size), status_page.into(), is_first_xid, "transaction"),
            (multixacts.offsets(size), offset.0, offset.1 == 0, "multixact"),
            (multixacts.members(size), member.page, member.status == 0, "member of a multixact"),
        ] {
            let name = layout.file_name(page / SLRU_PAGES_PER_SEGMENT);
            let path = Path::new(layout.directory).join(name);
            let start = page % SLRU_PAGES_PER_SEGMENT * size as u64;
            let why = match self
                .dir
                .files()
                .find(&path)
                .and_then(|it| it.read(start..start + size as u64))
            {
                _ if is_at_start => continue,
                Ok(bytes) if bytes.len() == size => continue,
                Ok(_) => "the file is too short".to_owned(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    "the file is missing".into()
                }
                Err(error) => error.to_string(),
            };
            self.fail(path, format_args!("the page of the next {what} cannot be read ({why})"));
        }
    }
}
