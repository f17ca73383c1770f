//! The scans: `cargo bench --bench scans [count] [prefetch] [lookup]`, all three by default.

mod count;
mod lookup;
mod prefetch;
#[path = "../support/mod.rs"]
mod support;

use std::env;
use std::process::ExitCode;

use crate::support::Settings;

type Part = fn(&Settings);

const PARTS: [(&str, Part); 3] =
    [("count", count::measure), ("prefetch", prefetch::measure), ("lookup", lookup::measure)];

fn main() -> ExitCode {
    support::main("scans", |settings| {
        let wanted: Vec<_> = env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
        if let Some(unknown) = wanted.iter().find(|it| PARTS.iter().all(|(name, _)| name != it)) {
            return Err(format!("{unknown} is not count, prefetch or lookup"));
        }
        let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|it| it == name);
        PARTS.iter().filter(|(name, _)| is_wanted(name)).for_each(|(_, part)| part(settings));
        Ok(())
    })
}
