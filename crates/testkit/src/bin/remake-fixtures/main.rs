//! Remakes the fixtures. Run it as `fixtures/remake`; `fixtures/README.md` explains the arguments.

mod clusters;
mod export;
mod pack;
mod relations;
mod wal;

use std::process::ExitCode;

use testkit::{Installation, MAJORS};

const WITHOUT_CHECKSUMS: [u32; 2] = [13, 16];

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--demo"] => Installation::find(clusters::DEMO_MAJOR).map(|_| clusters::remake_demo()),
        ["--wal"] => Installation::find(wal::MAJOR).map(|_| wal::remake()),
        ["--clusters", ref majors @ ..] => remake(majors, true),
        ref majors => remake(majors, false),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

fn remake(majors: &[&str], only_clusters: bool) -> Result<(), String> {
    let majors = parse_majors(majors)?;
    // Look for all servers first, so that no fixture is changed if one is missing.
    for &major in &majors {
        Installation::find(major)?;
    }
    if majors.contains(&relations::UPGRADED_MAJOR) && !only_clusters {
        for (_, major) in relations::OLD_BTREES {
            Installation::find(major)?;
        }
    }

    if majors.contains(&clusters::DEMO_MAJOR) && !only_clusters {
        clusters::remake_demo();
    }
    for major in majors {
        let checksums = !WITHOUT_CHECKSUMS.contains(&major);
        if !only_clusters {
            relations::remake(major, checksums);
        }
        clusters::remake(major, checksums);
    }
    Ok(())
}

/// An empty list stands for all selected versions.
fn parse_majors(words: &[&str]) -> Result<Vec<u32>, String> {
    if words.is_empty() {
        return Ok(MAJORS.into_iter().filter(|&major| testkit::is_selected(major)).collect());
    }
    let usage = "usage: fixtures/remake --demo | --wal | [--clusters] [MAJOR]...";
    let parse = |word: &&str| {
        let major = word.parse().ok().filter(|major| MAJORS.contains(major));
        major.ok_or_else(|| format!("{usage}, where MAJOR is one of {MAJORS:?}"))
    };
    words.iter().map(parse).collect()
}
