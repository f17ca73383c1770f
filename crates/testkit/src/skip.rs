//! Reports that a test cannot run on this machine.

use std::fmt::Display;
use std::io::{self, Write};

/// The only skips that continuous integration accepts, each with its reason.
const ALLOWED_IN_CI: [(&str, &str); 9] = [
    ("lz4 on PostgreSQL 14", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 15", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 15", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 16", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 16", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 19", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 19", BUILT_WITHOUT_IT),
    ("pg_checksums on PostgreSQL 19", NOT_IN_THE_PACKAGE),
    ("pg_verifybackup on PostgreSQL 19", NOT_IN_THE_PACKAGE),
];
const BUILT_WITHOUT_IT: &str = "the package of that server is built without this compression";
const NOT_IN_THE_PACKAGE: &str = "the only package of that server lacks this program";

/// Reports on stderr that the check `what` is skipped, and why.
///
/// If the variable `CI` is set, this panics unless the check is on a short list of accepted skips.
/// Otherwise a missing program could switch tests off, and nobody would notice.
pub fn skip(what: &str, why: impl Display) {
    // The test harness would hide the output of `eprintln!`.
    writeln!(io::stderr().lock(), "SKIPPED {what}: {why}").ok();
    if std::env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false") {
        let allowed = ALLOWED_IN_CI.iter().find(|(allowed, _)| *allowed == what);
        let (_, reason) = allowed.unwrap_or_else(|| panic!("CI must not skip {what}: {why}"));
        writeln!(io::stderr().lock(), "CI accepts that, because {reason}.").ok();
    }
}
