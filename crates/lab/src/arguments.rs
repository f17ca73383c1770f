//! The command line of a benchmark, which follows Criterion's.

use std::ffi::OsString;

use regex_lite::Regex;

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

pub(crate) fn runs(setting: &str, text: &str) -> Result<usize, String> {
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
