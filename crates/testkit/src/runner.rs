//! Runs the `pgscan` command, and inspects its output.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::fixtures::{self, Fixture};
use crate::process::succeeds;
use crate::shop::SHOP;

/// Returns the path of the `pgscan` that Cargo built for the running test or benchmark.
pub fn program() -> PathBuf {
    // Older versions of Cargo set this variable only for the compiler. They put a test in `deps`,
    // which is next to the program.
    env::var_os("CARGO_BIN_EXE_pgscan").map(PathBuf::from).unwrap_or_else(|| {
        let test = env::current_exe().expect("cannot find this program");
        test.parent().expect("a program is in a directory").with_file_name("pgscan")
    })
}

/// Returns the command `pgscan NAME`, to which the caller adds the other arguments.
pub fn command(name: &str) -> Command {
    let mut pgscan = Command::new(program());
    pgscan.arg(name);
    pgscan
}

/// Runs `pgscan NAME PATH ARGS`.
pub fn pgscan(name: &str, path: &Path, args: &[&str]) -> Run {
    Run::of(command(name).arg(path).args(args))
}

/// Like [`pgscan`], with `--format json`.
pub fn as_json(name: &str, path: &Path, args: &[&str]) -> Run {
    pgscan(name, path, &[args, &["--format", "json"]].concat())
}

/// Whether io_uring is unavailable here, as it is in a default container.
pub static LACKS_IO_URING: LazyLock<bool> = LazyLock::new(|| {
    let file = fixtures::for_major(18).path("empty");
    !succeeds(command("index").arg(file).arg("--io-method=io_uring"))
});

/// Without io_uring, almost every run warns that it uses another method. [`Run`] hides that
/// warning, so that a test can expect no warnings on any machine.
fn is_expected_fallback(warning: &str) -> bool {
    warning.contains("io_uring is not available") && *LACKS_IO_URING
}

/// The exit status and the output of a finished command.
#[derive(Debug)]
pub struct Run {
    /// The exit status.
    pub status: i32,
    /// The standard output.
    pub stdout: String,
    /// The standard error.
    pub stderr: String,
    /// The command line, for the messages of failed assertions.
    command: String,
}

impl Run {
    /// Runs a command, which may fail but must not be killed, and must write valid UTF-8.
    pub fn of(command: &mut Command) -> Self {
        Self::decoded(command, |bytes| String::from_utf8(bytes).unwrap())
    }

    /// Like [`Run::of`], for a command such as `psql`, which writes names in their own encoding.
    pub fn lossy(command: &mut Command) -> Self {
        Self::decoded(command, |bytes| String::from_utf8_lossy(&bytes).into())
    }

    fn decoded(command: &mut Command, text: fn(Vec<u8>) -> String) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let status = output.status.code().expect("killed by a signal");
        let is_kept =
            |line: &&str| !line.strip_prefix("pgscan: warning: ").is_some_and(is_expected_fallback);
        let stderr = text(output.stderr).split_inclusive('\n').filter(is_kept).collect();
        Self { status, stdout: text(output.stdout), stderr, command: format!("{command:?}") }
    }

    /// Parses the standard output.
    pub fn json(&self) -> Value {
        let mut document: Value =
            serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"));
        if let Some(Value::Array(warnings)) = document.get_mut("warnings") {
            warnings.retain(|warning| !warning.as_str().is_some_and(is_expected_fallback));
        }
        document
    }

    /// Returns the first element of `relations`.
    pub fn row(&self) -> Value {
        self.json()["relations"][0].take()
    }

    /// Returns all of `relations`.
    pub fn rows(&self) -> Vec<Value> {
        serde_json::from_value(self.json()["relations"].take()).unwrap()
    }

    /// Returns the row of a relation in the schema `public` of the database `shop`.
    pub fn named(&self, name: &str) -> Value {
        let is_it = |row: &Value| {
            [&row["database"], &row["schema"], &row["name"]] == [SHOP, "public", name]
        };
        self.rows().into_iter().find(is_it).unwrap_or_else(|| panic!("no {name}: {}", self.stderr))
    }

    /// Returns the rows of the damaged relations.
    pub fn damaged(&self) -> Vec<Value> {
        self.rows().into_iter().filter(|row| row["status"] == "damaged").collect()
    }

    /// Asserts exit status 0.
    #[track_caller]
    pub fn assert_succeeded(&self) -> &Self {
        assert_eq!(self.status, 0, "{}: {}", self.command, self.stderr);
        self
    }

    /// Asserts exit status 4, and a reason for it that contains `words`.
    #[track_caller]
    pub fn assert_not_verified(&self, words: &str) -> &Self {
        let mut reasons = self.stderr.lines().filter(|it| it.starts_with("pgscan: not verified: "));
        let has_reason = reasons.any(|reason| reason.contains(words));
        assert!(
            self.status == 4 && has_reason,
            "{}: {}: {}",
            self.command,
            self.status,
            self.stderr
        );
        self
    }

    /// Asserts that the standard error contains `words`.
    #[track_caller]
    pub fn assert_says(&self, words: &str) -> &Self {
        assert!(self.stderr.contains(words), "no {words:?} in {self:?}");
        self
    }

    /// Asserts exit status 0, and that the first row has the server's statistics for `name`.
    #[track_caller]
    pub fn assert_equals_server(&self, fixture: &Fixture, name: &str) -> &Self {
        assert_eq!(self.status, 0, "{self:?}");
        let differences = fixture.relation(name).differences(&self.row());
        assert!(differences.is_empty(), "{name} on {}: {differences:?}", fixture.major);
        self
    }

    /// Asserts exit status 2, no output, and an error that contains `words`.
    #[track_caller]
    pub fn assert_could_not_run(&self, words: &str) -> &Self {
        assert_eq!((self.status, &*self.stdout), (2, ""), "{self:?}");
        self.assert_says(words)
    }

    /// Asserts exit status 1, no statistics, and exactly this one problem, both in JSON and on
    /// stderr.
    #[track_caller]
    pub fn assert_damaged(&self, file: &Path, block: Option<u64>, words: &str) {
        let row = self.row();
        assert_eq!((self.status, row["status"].as_str()), (1, Some("damaged")), "{self:?}");
        assert!(row.get("version").is_none() && row["reason"].is_string(), "{self:?}");
        let [problem] = &row["problems"].as_array().unwrap()[..] else { panic!("{self:?}") };
        assert_eq!((problem["block"].as_u64(), problem["fork"].as_str()), (block, Some("main")));
        let message = problem["message"].as_str().unwrap();
        let block = block.map(|block| format!("block {block}: ")).unwrap_or_default();
        self.assert_says(&format!("{}: {block}{message}", file.display())).assert_says(words);
    }
}
