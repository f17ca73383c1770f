//! Shortcuts for running the command, and copies of the fixtures for it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use testkit::fixtures::{self, Fixture};
use testkit::process::succeeds;
use testkit::runner::{LACKS_IO_URING, Run, as_json, pgscan};

pub const PGSCAN: &str = env!("CARGO_BIN_EXE_pgscan");
pub const BLOCK: u64 = 8192;
pub const WAL_OFF: &str = "--wal=off";

pub fn plain(path: &Path, args: &[&str]) -> Run {
    pgscan("index", path, args)
}

pub fn json(path: &Path, args: &[&str]) -> Run {
    as_json("index", path, args)
}

/// Returns the I/O methods that work here, and reports a skip if io_uring does not.
pub fn methods() -> Vec<&'static str> {
    if *LACKS_IO_URING {
        let probe = plain(&fixtures::for_major(18).path("empty"), &["--io-method", "io_uring"]);
        testkit::skip(
            "io_uring",
            probe.assert_could_not_run("io_uring is not available").stderr.trim(),
        );
        return vec!["sync", "worker"];
    }
    vec!["sync", "worker", "io_uring"]
}

/// Returns whether strace works here, and reports a skip if it does not.
pub fn has_strace() -> bool {
    let works = succeeds(Command::new("strace").args(["-o", "/dev/null", "true"]));
    if !works {
        testkit::skip("a test of system calls", "strace is missing or forbidden");
    }
    works
}

/// Returns a command that runs a shell script and then pgscan, without privileges. If the test runs
/// as root, it switches to `nobody`, who gets a copy of the program in `home` and may read
/// everything there.
pub fn unprivileged(home: &Path, script: &str) -> Command {
    let program = home.join("pgscan");
    if !program.exists() {
        assert!(succeeds(Command::new("cp").arg(PGSCAN).arg(&program)));
        assert!(succeeds(Command::new("chmod").args(["-R", "a+rX"]).arg(home)));
    }
    let mut command = Command::new("sh");
    command.args(["-ec", &format!("{script}\nexec \"$0\" \"$@\"")]).arg(program).current_dir(home);
    if nix::unistd::geteuid().is_root() {
        command.uid(65534).gid(65534);
    }
    command
}

/// A copy of one relation and of its cluster's control file, which a test can move and damage.
pub struct Copy {
    pub fixture: Fixture,
    pub root: PathBuf,
    pub file: PathBuf,
    _directory: TempDir,
}

impl Copy {
    pub fn new(major: u32, name: &str) -> Self {
        let (fixture, directory) = (fixtures::for_major(major), tempfile::tempdir().unwrap());
        let root = directory.path().canonicalize().unwrap().join("données 1");
        let relative = Path::new(&fixture.relation(name).path).to_owned();
        for file in [&relative, Path::new("global/pg_control"), Path::new("PG_VERSION")] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), fs::read(fixture.data_dir.join(file)).unwrap()).unwrap();
        }
        Self { file: root.join(relative), fixture, root, _directory: directory }
    }

    pub fn control(&self) -> PathBuf {
        self.root.join("global/pg_control")
    }

    pub fn segment(&self, number: u64) -> PathBuf {
        if number == 0 { self.file.clone() } else { self.file.with_extension(number.to_string()) }
    }

    pub fn patch(&self, offset: u64, bytes: &[u8]) {
        writable(&self.file).write_all_at(bytes, offset).unwrap();
    }

    /// Sets a field of the control file, and updates its CRC.
    pub fn set_control(&self, offset: usize, value: u32) {
        let mut bytes = fs::read(self.control()).unwrap();
        let crc_at = if self.fixture.major >= 18 { 292 } else { 288 };
        bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        let crc = crc32c::crc32c(&bytes[..crc_at]);
        bytes[crc_at..crc_at + 4].copy_from_slice(&crc.to_le_bytes());
        fs::write(self.control(), bytes).unwrap();
    }

    /// Splits the file as a server that was compiled with a tiny segment size would have written
    /// it.
    pub fn cut_into_segments(&self, blocks: u32) {
        self.set_control(220, blocks);
        let bytes = fs::read(&self.file).unwrap();
        for (segment, number) in bytes.chunks(blocks as usize * BLOCK as usize).zip(0..) {
            fs::write(self.segment(number), segment).unwrap();
        }
    }
}

pub fn writable(path: &Path) -> File {
    File::options().write(true).create(true).truncate(false).open(path).unwrap()
}
