//! Compares each decoder with the program of its format.
//!
//! `list` decompresses an archive once, and reads little else.

use std::process::Command;

use lab::cache::State;
use lab::{Goal, Lab, process};

use crate::archives;

/// The extension of each format, the command that writes it, and the one that reads it.
const FORMATS: [(&str, &str, &str); 4] = [
    ("br", "brotli -q 3", "brotli -dc"),
    ("lzma", "xz -1 --format=lzma", "xz -dc --format=lzma"),
    ("sz", "snzip -c", "snzip -dc"),
    ("xz", "xz -1", "xz -dc"),
];

pub fn measure(lab: &Lab) {
    if !["brotli", "snzip", "xz", "zstd"].into_iter().all(testkit::process::exists) {
        return lab.skip("codecs", "brotli, snzip, xz or zstd is not installed");
    }
    let home = archives::prepare(lab, lab.size(5000, 0, 3_000_000));
    for (extension, write, read) in FORMATS {
        let files = [home.join(format!("copy.tar.{extension}"))];
        if !files[0].exists() {
            let script =
                format!("{write} <copy.tar >part; sync part; mv part copy.tar.{extension}");
            testkit::process::sh(&home, &script);
        }
        let script = format!("exec {read} <copy.tar.{extension} >/dev/null");
        let mut trial = State::Cached.trial(format!("codecs, {extension}"), &files);
        trial.cell(read, || {
            process::time(Command::new("sh").args(["-c", &script]).current_dir(&home)).0
        });
        trial.cell("list", archives::on("list", &files[0], &home)).against(read, Goal::Time(1.2));
        lab.run(trial);
    }
}
