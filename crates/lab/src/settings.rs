//! The settings of a run, from the environment and the command line.

use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::{env, fmt, fs};

use tempfile::TempDir;
use testkit::Installation;

use crate::arguments::{self, Arguments};
use crate::server::MAJOR;

/// This is not in `/tmp`, which is often in memory, where nothing can be evicted. The user's id is
/// appended.
const DEFAULT_DIRECTORY: &str = "/var/tmp/pgscan-bench";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Size {
    /// The size under `cargo test`: each cell runs once, only to check its answer.
    Tiny,
    Quick,
    Full,
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub size: Size,
    pub with_peers: bool,
    pub directory: PathBuf,
    pub own_index: Option<PathBuf>,
    pub runs: Option<usize>,
    /// Whether the data stays for the next run.
    pub keeps_data: bool,
    pub arguments: Arguments,
    /// The directory of a tiny run, which is deleted afterwards.
    _scratch: Option<TempDir>,
}

impl Settings {
    pub fn read(arguments: &[OsString]) -> Result<Self, String> {
        let with_peers = match env::var("PGSCAN_BENCH").as_deref() {
            Err(_) | Ok("" | "quick") => false,
            Ok("full") => true,
            Ok(other) => return Err(format!("PGSCAN_BENCH is `quick` or `full`, not `{other}`")),
        };
        if with_peers {
            Installation::find(MAJOR)?;
        }
        let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
        let size = match has("--bench") && !has("--test") {
            false => Size::Tiny,
            true if with_peers => Size::Full,
            true => Size::Quick,
        };
        let runs =
            env::var("PGSCAN_BENCH_RUNS").ok().map(|it| arguments::runs("PGSCAN_BENCH_RUNS", &it));
        // `cargo test` passes on the test harness's options and filters. They are ignored.
        let arguments = match size {
            Size::Tiny => {
                Arguments::parse(&Vec::from_iter(has("--list").then(|| "--list".into())))?
            }
            Size::Quick | Size::Full => Arguments::parse(arguments)?,
        };
        let (directory, scratch) = directory(size)?;
        Ok(Self {
            size,
            with_peers,
            directory,
            own_index: env::var_os("PGSCAN_BENCH_INDEX").map(PathBuf::from),
            runs: arguments.sample_size.or(runs.transpose()?),
            keeps_data: size != Size::Full || env::var_os("PGSCAN_BENCH_KEEP").is_some(),
            arguments,
            _scratch: scratch,
        })
    }
}

fn directory(size: Size) -> Result<(PathBuf, Option<TempDir>), String> {
    let named = env::var_os("PGSCAN_BENCH_DIR")
        .unwrap_or(format!("{DEFAULT_DIRECTORY}-{}", nix::unistd::getuid()).into());
    let explain = |why: &dyn fmt::Display| format!("PGSCAN_BENCH_DIR, {}: {why}", named.display());
    let directory = path::absolute(&named).map_err(|why| explain(&why))?;
    if directory.ancestors().any(|it| it.join("global/pg_control").exists()) {
        return Err(explain(
            &"the benchmarks write there, and it is in a data directory; \
              to have one of its indexes read, name the file in PGSCAN_BENCH_INDEX",
        ));
    }
    fs::create_dir_all(&directory).map_err(|why| explain(&why))?;
    // Creating this directory also shows early that the place is writable.
    let scratch = tempfile::Builder::new().prefix("tiny-").tempdir_in(&directory);
    let scratch = scratch.map_err(|why| explain(&why))?;
    Ok(match size {
        Size::Tiny => (scratch.path().into(), Some(scratch)),
        Size::Quick | Size::Full => (directory, None),
    })
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.size {
            Size::Tiny => "A run at a tiny size, which checks the answers. Its times mean nothing.",
            Size::Quick => "The subset `quick`, on generated pages.",
            Size::Full => "The set `full`, on relations that a server built.",
        })?;
        match &self.arguments.filters[..] {
            [] => Ok(()),
            filters => write!(f, " Only the cases that match: {}.", filters.join(" ")),
        }
    }
}
