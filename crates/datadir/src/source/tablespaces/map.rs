//! Parses `tablespace_map`, which a backup in tar format has instead of symbolic links.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use pagefile::Oid;

/// Parses lines that have an OID and a path, as `read_tablespace_map` does. If
/// `escapes_backslashes` is set, a backslash escapes any byte. Older servers escape only line
/// breaks.
pub(crate) fn parse(text: &[u8], escapes_backslashes: bool) -> BTreeMap<Oid, PathBuf> {
    let (mut lines, mut bytes) = (vec![Vec::new()], text.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        let last = lines.len() - 1;
        let is_escaped = |next: &u8| escapes_backslashes || matches!(next, b'\n' | b'\r');
        match byte {
            b'\\' => lines[last].push(bytes.next_if(is_escaped).unwrap_or(byte)),
            b'\n' | b'\r' => lines.push(Vec::new()),
            _ => lines[last].push(byte),
        }
    }
    let parse = |mut line: Vec<u8>| {
        let path = line.split_off(line.iter().position(|&byte| byte == b' ')? + 1);
        Some((str::from_utf8(&line).ok()?.trim().parse().ok()?, OsString::from_vec(path).into()))
    };
    lines.into_iter().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_may_have_spaces_escapes_and_noise() {
        let map = parse(b"16400 /mnt/my disk\r\n16401 /a\\\nb\\\\c\nnoise\n\n", true);
        let expected = [(16400, "/mnt/my disk".into()), (16401, "/a\nb\\c".into())];
        assert_eq!(map, BTreeMap::from(expected));
    }

    #[test]
    fn old_servers_escape_only_line_breaks() {
        let map = parse(b"16400 /a\\b\\\nc\n", false);
        assert_eq!(map, BTreeMap::from([(16400, "/a\\b\nc".into())]));
    }
}
