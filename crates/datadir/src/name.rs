//! Quotes names so that they can be used as patterns.

use std::fmt;

/// Displays a name. It adds double quotes if a pattern would otherwise change the name's case or
/// split it.
///
/// Keywords are not quoted, so the result is not safe to use in SQL.
#[derive(Clone, Copy, Debug)]
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if self.0.bytes().all(is_plain) && self.0.starts_with(|first: char| !first.is_ascii_digit())
        {
            f.write_str(self.0)
        } else {
            write!(f, "\"{}\"", self.0.replace('"', "\"\""))
        }
    }
}
