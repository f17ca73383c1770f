//! The command's own limits: on the files that it holds in memory, and on its descriptors.

use std::fs::File;
use std::io::{self, Read, Take};
use std::os::fd::AsFd;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::size::human;

/// More than the longest key that compresses into a third of an 8 kB page.
const MOST_LINE_BYTES: usize = 1 << 20;
/// They take about 5 GB as keys.
const MOST_LINES: usize = 50_000_000;
const MOST_KEY_BYTES: u64 = 2 << 30;
/// Some five million relations.
const MOST_BASELINE_BYTES: u64 = 4 << 30;
/// A scan's budget, and room for all else.
const OPEN_FILES: u16 = 256;

/// Makes sure of enough descriptors, so that no file seems unreadable for want of one.
pub fn reserve_descriptors() -> io::Result<()> {
    let (needed, (soft, hard)) = (OPEN_FILES.into(), getrlimit(Resource::RLIMIT_NOFILE)?);
    if hard < needed {
        let why = format!("{needed} open files are needed, and ulimit -n allows only {hard}");
        return Err(io::Error::other(why));
    } else if soft < needed {
        setrlimit(Resource::RLIMIT_NOFILE, needed, hard)?;
    }
    Ok(())
}

pub fn open_baseline(path: &Path) -> io::Result<Take<File>> {
    let file = File::open(path)?;
    check_size(file.metadata()?.len(), MOST_BASELINE_BYTES)?;
    Ok(file.take(MOST_BASELINE_BYTES))
}

/// Reads a list of keys, and stops as soon as it passes a limit: a pipe may never end.
pub fn read_keys(input: impl AsFd) -> io::Result<Vec<u8>> {
    let mut file = File::from(input.as_fd().try_clone_to_owned()?);
    check_size(file.metadata()?.len(), MOST_KEY_BYTES)?;
    let (mut bytes, mut line_start) = (Vec::new(), 0);
    // Lines end with either, or with both.
    let (mut feeds, mut returns) = (0, 0);
    loop {
        let start = bytes.len();
        if file.by_ref().take(64 << 10).read_to_end(&mut bytes)? == 0 {
            return Ok(bytes);
        }
        for (at, &byte) in (start..).zip(&bytes[start..]) {
            match byte {
                b'\n' => (feeds, line_start) = (feeds + 1, at + 1),
                b'\r' => (returns, line_start) = (returns + 1, at + 1),
                _ if at - line_start < MOST_LINE_BYTES => {}
                _ => {
                    let (line, most) = (feeds.max(returns) + 1, human(MOST_LINE_BYTES as u64));
                    return Err(io::Error::other(format!("line {line} is longer than {most}")));
                }
            }
        }
        if feeds.max(returns) > MOST_LINES {
            let millions = MOST_LINES / 1_000_000;
            return Err(io::Error::other(format!("there are more than {millions} million lines")));
        }
        check_size(bytes.len() as u64, MOST_KEY_BYTES)?;
    }
}

fn check_size(bytes: u64, most: u64) -> io::Result<()> {
    if bytes > most {
        return Err(io::Error::other(format!("it is larger than {}", human(most))));
    }
    Ok(())
}
