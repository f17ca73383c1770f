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
