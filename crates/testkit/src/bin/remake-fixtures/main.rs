//! Remakes the fixtures of the majors given, or of all. Run it as `fixtures/remake`.

mod clusters;
mod demo;
mod export;
mod features;
mod old_versions;
mod pack;

use std::process::ExitCode;

use testkit::{Cluster, Installation, MAJORS};

const WITHOUT_CHECKSUMS: [u32; 2] = [13, 16];
/// Holds the B-trees of older servers. Their pages have no checksums, so it must have none.
const UPGRADED_MAJOR: u32 = 16;
/// Holds the access methods other than B-tree and hash.
const ALL_METHODS_MAJOR: u32 = 18;

const RELATIONS: [&str; 11] = [
    "ordered",
    "random",
    "deleted",
    "half_dead",
    "zero_pages",
    "empty",
    "duplicates",
    "fillfactor",
    "hash",
    "hash_empty",
    "table",
];
const OTHER_METHODS: [&str; 4] = ["gin", "gist", "spgist", "brin"];

fn main() -> ExitCode {
    if std::env::args().skip(1).eq(["--demo"]) {
        demo::remake();
        return ExitCode::SUCCESS;
    }
    match requested_majors() {
        Ok((majors, only_clusters)) => {
            if !only_clusters && majors.contains(&demo::MAJOR) {
                demo::remake();
            }
            for major in majors {
                if !only_clusters {
                    remake(major);
                }
                let bytes = clusters::remake(major, !WITHOUT_CHECKSUMS.contains(&major));
                println!("fixtures/clusters/pg{major}.tar.zst: {} kB", bytes / 1024);
            }
            ExitCode::SUCCESS
        }
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

/// Also looks for every server needed, so that a missing one leaves all fixtures as they were.
fn requested_majors() -> Result<(Vec<u32>, bool), String> {
    let parse = |word: String| {
        let major = word.parse().ok().filter(|major| MAJORS.contains(major));
        major.ok_or_else(|| {
            format!(
                "usage: fixtures/remake --demo | [--clusters] [MAJOR]..., each one of {MAJORS:?}"
            )
        })
    };
    let mut words = std::env::args().skip(1).peekable();
    let only_clusters = words.next_if_eq("--clusters").is_some();
    let mut majors: Vec<u32> = words.map(parse).collect::<Result<_, _>>()?;
    if majors.is_empty() {
        majors.extend(MAJORS.into_iter().filter(|&major| testkit::is_selected(major)));
    }
    for &major in &majors {
        Installation::find(major)?;
    }
    if majors.contains(&UPGRADED_MAJOR) && !only_clusters {
        for (_, major) in old_versions::INDEXES {
            Installation::find(major)?;
        }
    }
    Ok((majors, only_clusters))
}

fn remake(major: u32) {
    let checksums = !WITHOUT_CHECKSUMS.contains(&major);
    let mut cluster = Cluster::builder(major).checksums(checksums).start();
    let mut names = RELATIONS.to_vec();

    cluster.sql(include_str!("relations.sql"));
    cluster.vacuum_until_half_dead("half_dead_rows");
    cluster.append_zero_pages("zero_pages", 2);
    cluster.sql(include_str!("hash.sql"));
    if major == UPGRADED_MAJOR {
        for (name, old_major) in old_versions::INDEXES {
            old_versions::carry_over(&mut cluster, name, old_major);
            names.push(name);
        }
    }
    if major == ALL_METHODS_MAJOR {
        cluster.sql(include_str!("other_methods.sql"));
        names.extend(OTHER_METHODS);
    }

    let relations: Vec<_> = names.iter().map(|name| cluster.relation(name)).collect();
    relations.iter().for_each(features::check);
    let bytes = export::write(&mut cluster, relations);
    println!(
        "fixtures/relations/pg{major}.tar.zst: {} relations, {} kB",
        names.len(),
        bytes / 1024
    );
}
