//! Parses pgBackRest's info files and manifests, which are INI files with JSON values.
//!
//! The entry `backrest-checksum` is the SHA-1 of all other entries, written as one compact JSON
//! object.

use std::io::{self, BufRead, Read};

use serde::de::IgnoredAny;
use sha1::{Digest, Sha1};

use crate::source::error::over_limit;

/// A line can be long, because it may list all damaged pages of a file.
const MAX_LINE_BYTES: u64 = 16 << 20;
const FORMAT: &str = "5";

pub(crate) struct Entry<'a> {
    pub section: &'a str,
    pub key: &'a str,
    value: &'a str,
}

impl<'a> Entry<'a> {
    pub fn value<T: serde::Deserialize<'a>>(&self) -> io::Result<T> {
        // Drop the parser's message, because it quotes the value, which may be a secret key.
        serde_json::from_str(self.value)
            .map_err(|_| io::Error::other(format!("the value of {} is not valid", self.key)))
    }
}

/// Calls `visit` for each entry. The checksum comes last, so the entries can be trusted only if
/// this returns `Ok`.
///
/// An unknown repository format gives [`io::ErrorKind::Unsupported`].
pub(crate) fn read(
    mut input: impl BufRead,
    mut visit: impl FnMut(Entry<'_>) -> io::Result<()>,
) -> io::Result<()> {
    let (mut line, mut section, mut hashed_section) = (String::new(), String::new(), None);
    let (mut digest, mut expected) = (Sha1::new_with_prefix("{"), None);
    loop {
        line.clear();
        match (&mut input).take(MAX_LINE_BYTES + 1).read_line(&mut line)? as u64 {
            0 => break,
            1..=MAX_LINE_BYTES => {}
            _ => {
                let megabytes = MAX_LINE_BYTES >> 20;
                return Err(over_limit(format!("a line is longer than {megabytes} MB")));
            }
        }
        let line = line.trim_end_matches(['\r', '\n']);
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            name.clone_into(&mut section);
            continue;
        } else if line.is_empty() {
            continue;
        }
        let (key, value) = split(line).ok_or_else(|| io::Error::other("a line is not valid"))?;
        let entry = Entry { section: &section, key, value };
        match (entry.section, key) {
            ("backrest", "backrest-checksum") => {
                expected = Some(entry.value::<String>()?);
                continue;
            }
            ("backrest", "backrest-format") if value != FORMAT => {
                let format: u32 = entry.value()?;
                let message = format!("repository format {format}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            _ => {}
        }
        if hashed_section.as_ref() == Some(&section) {
            digest.update(",");
        } else {
            digest.update(if hashed_section.is_some() { "}," } else { "" });
            digest.update(serde_json::to_string(&section)? + ":{");
            hashed_section = Some(section.clone());
        }
        digest.update(serde_json::to_string(key)? + ":");
        digest.update(value);
        visit(entry)?;
    }
    match expected {
        // The fuzzer would never produce a valid checksum.
        _ if cfg!(fuzzing) => Ok(()),
        None => Err(io::Error::other("it is cut off before its checksum")),
        Some(expected) if expected == hex::encode(digest.chain_update("}}").finalize()) => Ok(()),
        Some(_) => Err(io::Error::other("its own checksum does not match")),
    }
}

/// Splits a line into its key and its value. A key may be a file name with an equals sign, so this
/// splits at the first equals sign that is followed by valid JSON.
fn split(line: &str) -> Option<(&str, &str)> {
    const MAX_TRIES: usize = 256;
    let splits = line.match_indices('=').map(|(at, _)| (&line[..at], &line[at + 1..]));
    splits.take(MAX_TRIES).find(|(_, value)| serde_json::from_str::<IgnoredAny>(value).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_may_contain_an_equals_sign() {
        assert_eq!(split(r#"a=b={"c":"d=1"}"#), Some(("a=b", r#"{"c":"d=1"}"#)));
        assert_eq!(split("a=b"), None);
    }
}
