//! Values and names as text that is safe to print.

use std::borrow::Cow;

use serde_json::Value;

/// `3 blocks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As psql prints it: no quotes, and no `.0` on a whole number.
pub fn text<'a>(value: &'a Value, null: &'a str) -> Cow<'a, str> {
    match value {
        Value::Null => null.into(),
        Value::String(text) => text.into(),
        Value::Array(items) if items.is_empty() => "".into(),
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap_or_default().to_string().into()
        }
        other => other.to_string().into(),
    }
}

/// Whether a terminal would obey it: a control character, or one that reorders text.
pub fn is_obeyed(it: char) -> bool {
    it.is_control() || matches!(it, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Spells out what a terminal would obey.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_obeyed) {
        return text.into();
    }
    let spell =
        |it: char| if is_obeyed(it) { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(spell).collect::<String>().into()
}
