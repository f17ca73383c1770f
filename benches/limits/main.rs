//! How near pgscan comes to what the machine can do, on one large index.

mod cached;
mod disk;
mod mapped;

use std::cell::LazyCell;

use lab::{Built, Index, IndexKind, Lab, Sample, process};

type Part = fn(&Lab, &Index);

lab::main!("The limits", measure);

fn measure(lab: &Lab) {
    let rows = lab.size(100_000, 20_000_000, 50_000_000);
    let index = LazyCell::new(|| {
        lab.own_index().unwrap_or_else(|| lab.index(IndexKind::Key, rows, Built::InOrder))
    });
    let parts: [(_, Part); 4] = [
        ("cached", cached::measure),
        ("mapped", mapped::measure),
        ("sequential", disk::sequential),
        ("random", disk::random),
    ];
    parts.into_iter().filter(|(name, _)| lab.wants(name)).for_each(|(_, part)| part(lab, &index));
    if lab.wants("growth") && !index.is_own() {
        cached::growth(lab, &lab.index(IndexKind::Key, rows / 10, Built::InOrder), &index);
    }
}

/// `pgscan index`, which verifies checksums unless the options say otherwise.
fn command(index: &Index, options: &str) -> std::process::Command {
    let mut command = lab::pgscan!("index", &index.relation.files[0], options);
    // The server that has built the index is still running, but idle.
    command.args(["--wal", "off"]);
    // Generated files have no control file that says whether checksums are enabled.
    if index.relation.fork.verifies_checksums() && !options.contains("--checksums") {
        command.args(["--checksums", "on"]);
    }
    command
}

/// Times the whole process.
fn time_command(index: &Index, options: &str) -> Sample {
    process::checked(command(index, options), |document| index.check_row(&document["relations"][0]))
}
