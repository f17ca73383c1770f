//! The settings of a run, from the environment and the command line, which follows Criterion's.

use std::ffi::OsString;
use std::path::{self, PathBuf};
use std::{env, fmt, fs};

use regex_lite::Regex;
use tempfile::TempDir;
use testkit::Installation;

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
        let runs = env::var("PGSCAN_BENCH_RUNS").ok().map(|it| runs("PGSCAN_BENCH_RUNS", &it));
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

/// Criterion's options that are accepted and ignored: first those without a value, then those with
/// one.
const IGNORED_FLAGS: [&str; 9] = [
    "--noplot",
    "-n",
    "--verbose",
    "-v",
    "--quiet",
    "--quick",
    "--nocapture",
    "--show-output",
    "--discard-baseline",
];
const IGNORED_OPTIONS: [&str; 12] = [
    "--color",
    "-c",
    "--format",
    "--output-format",
    "--plotting-backend",
    "--warm-up-time",
    "--measurement-time",
    "--profile-time",
    "--nresamples",
    "--noise-threshold",
    "--confidence-level",
    "--significance-level",
];

#[derive(Debug, Default)]
pub(crate) struct Arguments {
    /// The filters as they were typed.
    pub filters: Vec<String>,
    /// Each pattern, and whether a case must match it (or must not match it).
    patterns: Vec<(Regex, bool)>,
    pub list: bool,
    pub sample_size: Option<usize>,
    pub save_baseline: Option<String>,
    pub baseline: Option<String>,
    /// Whether a missing baseline is ignored.
    pub is_lenient: bool,
}

impl Arguments {
    pub fn parse(arguments: &[OsString]) -> Result<Self, String> {
        let (mut parsed, mut exact) = (Self::default(), false);
        let mut arguments = arguments.iter().map(|it| it.to_string_lossy().into_owned());
        while let Some(argument) = arguments.next() {
            let (name, attached) = match argument.split_once('=') {
                Some((name, value)) if name.starts_with("--") => (name, Some(value.to_owned())),
                _ => (&*argument, None),
            };
            // Cargo puts `--bench` after the user's arguments, so it can follow an option without a value.
            let value = || {
                let value = attached.or_else(|| arguments.next().filter(|it| !it.starts_with('-')));
                value.ok_or(format!("{name} needs a value"))
            };
            match name {
                "--bench" | "--test" => {}
                "--list" => parsed.list = true,
                "--exact" => exact = true,
                "--save-baseline" | "-s" => parsed.save_baseline = Some(baseline_name(value()?)?),
                "--baseline" | "-b" | "--baseline-lenient" => {
                    parsed.baseline = Some(baseline_name(value()?)?);
                    parsed.is_lenient = name == "--baseline-lenient";
                }
                "--sample-size" => parsed.sample_size = Some(runs(name, &value()?)?),
                _ if IGNORED_FLAGS.contains(&name) => {}
                _ if IGNORED_OPTIONS.contains(&name) => _ = value()?,
                _ if name.starts_with('-') => {
                    return Err(format!(
                        "unknown option {name}; a benchmark takes filters, --exact, --list, \
                         --sample-size N, --save-baseline NAME and --baseline NAME"
                    ));
                }
                _ => parsed.filters.push(argument),
            }
        }
        for filter in &parsed.filters {
            let (pattern, is_wanted) = match filter.strip_prefix("no-") {
                _ if exact => (format!("^{}$", regex_lite::escape(filter)), true),
                Some(unwanted) => (unwanted.to_owned(), false),
                None => (filter.clone(), true),
            };
            let regex =
                Regex::new(&pattern).map_err(|why| format!("the filter `{filter}`: {why}"))?;
            parsed.patterns.push((regex, is_wanted));
        }
        Ok(parsed)
    }

    pub fn selects(&self, case: &str) -> bool {
        self.patterns.iter().all(|(pattern, is_wanted)| pattern.is_match(case) == *is_wanted)
    }
}

fn runs(setting: &str, text: &str) -> Result<usize, String> {
    let runs = text.parse().ok().filter(|&runs| runs > 0);
    runs.ok_or(format!("{setting} must be a positive whole number, not `{text}`"))
}

/// Checks a baseline's name, which is used as a file name.
fn baseline_name(name: String) -> Result<String, String> {
    match name.is_empty() || name.contains('/') {
        true => Err(format!("`{name}` cannot be the name of a baseline")),
        false => Ok(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Arguments, String> {
        Arguments::parse(&Vec::from_iter(line.split('|').chain(["--bench"]).map(OsString::from)))
    }

    #[test]
    fn the_value_of_an_option_is_no_filter() {
        for line in ["--save-baseline|before", "--save-baseline=before", "--color|never|-s|before"]
        {
            let arguments = parse(line).unwrap();
            assert!(arguments.filters.is_empty() && arguments.save_baseline.unwrap() == "before");
        }
        assert_eq!(parse("--baseline").unwrap_err(), "--baseline needs a value");
        assert!(parse("--save-basline|before").unwrap_err().starts_with("unknown option"));
    }

    #[test]
    fn filters_are_regular_expressions_that_must_all_hold() {
        let cases = ["key, 1M rows, cold", "key, 10M rows, cold", "hash, 1M rows, cached"];
        let selected = |line| cases.map(|case| parse(line).unwrap().selects(case));
        assert_eq!(selected("1M.*c[oa]"), [true, false, true]);
        assert_eq!(selected("key|cold|no-10M"), [true, false, false]);
        assert_eq!(selected("--exact|key"), [false; 3]);
        assert_eq!(selected("key, 10M rows, cold|--exact"), [false, true, false]);
    }
}
