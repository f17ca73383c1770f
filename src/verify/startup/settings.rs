//! The syntax of the configuration files. Names and values are not checked, because the programs
//! and the machine of the restore decide which of them are valid.

use std::sync::LazyLock;

use regex_lite::Regex;

/// A line of `postgresql.conf`: a setting, a comment, both or neither. The value is a quoted string
/// or one word, as in `guc-file.l`.
static SETTING: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"([A-Za-z_\x80-\x{10FFFF}][\w.\x80-\x{10FFFF}]*)";
    let quoted = r"[ \t]*=?[ \t]*'((?:[^'\\]|\\.|'')*)'";
    let word = r"(?:[ \t]*=[ \t]*|[ \t]+)([\w.:/+\x80-\x{10FFFF}-]+)";
    let line = format!(r"^[ \t\r]*(?:{name}(?:{quoted}|{word}))?[ \t\r]*(?:#.*)?$");
    Regex::new(&line).expect("the expression is valid")
});

/// The words that a line of `pg_hba.conf` can begin with, and the position of its method.
const CONNECTION_TYPES: [(&str, usize); 6] = [
    ("local", 3),
    ("host", 4),
    ("hostssl", 4),
    ("hostnossl", 4),
    ("hostgssenc", 4),
    ("hostnogssenc", 4),
];

/// Returns the name, in lower case, and the value of each setting. Follows `ParseConfigFp`.
pub(super) fn parse_settings(text: &[u8]) -> Result<Vec<(String, String)>, String> {
    let mut settings = Vec::new();
    for (line, number) in String::from_utf8_lossy(text).split('\n').zip(1..) {
        // Most lines are comments, and this test is far faster than the expression.
        if line.trim_start().starts_with('#') {
            continue;
        }
        let parts =
            SETTING.captures(line).ok_or_else(|| format!("line {number} has a syntax error"))?;
        let text = |at| parts.get(at).map(|it| it.as_str().to_owned());
        settings.extend(text(1).map(|it| it.to_lowercase()).zip(text(2).or(text(3))));
    }
    Ok(settings)
}

/// Checks that `pg_hba.conf` has entries, and that each has a type and enough fields, as `load_hba`
/// and `parse_hba_line` require.
pub(super) fn check_authentication(text: &[u8]) -> Result<(), String> {
    let (text, mut has_entries, mut entry) = (String::from_utf8_lossy(text), false, String::new());
    for (line, number) in text.lines().zip(1..) {
        // A server reads a line up to its first zero byte. A backslash at the end continues it.
        let line = line.split('\0').next().unwrap_or_default();
        entry.push_str(line.strip_suffix('\\').unwrap_or(line));
        if line.ends_with('\\') {
            continue;
        }
        let line = std::mem::take(&mut entry);
        // Quotes can hide a `#`, so such a line is taken on trust.
        let fields = line.split('#').next().unwrap_or_default();
        let (has_quotes, words) = (fields.contains('"'), Vec::from_iter(fields.split_whitespace()));
        let Some(first) = words.first() else { continue };
        let is_whole =
            |&(name, method_at): &(&str, usize)| name == *first && words.len() > method_at;
        let is_opaque = has_quotes || first.starts_with('@') || first.starts_with("include");
        if !is_opaque && !CONNECTION_TYPES.iter().any(is_whole) {
            return Err(format!("line {number} is not a complete entry"));
        }
        has_entries = true;
    }
    has_entries.then_some(()).ok_or_else(|| "the file has no entries".to_owned())
}
