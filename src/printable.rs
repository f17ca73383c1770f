//! Showing names from the input safely.

use std::borrow::Cow;

/// Returns whether this is a control character, or a character that changes the direction of text.
pub(crate) fn is_control(it: char) -> bool {
    it.is_control() || matches!(it, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Escapes control characters, including line breaks, and characters that change the direction of
/// text.
///
/// A relation's name can contain any character, so use this before printing one to a terminal.
///
/// ```
/// assert_eq!(pgscan::printable("café\n"), "café\\n");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let escape =
        |it: char| if is_control(it) { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(escape).collect::<String>().into()
}
