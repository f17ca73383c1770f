//! Formatting single values as text.

use std::borrow::Cow;
use std::time::SystemTime;

use jiff::civil::{DateTime, date};
use serde_json::Value;

/// Formats a time in UTC and whole seconds, as in `2026-01-31T02:00:07Z`. Scripts depend on this
/// form.
pub fn timestamp(time: SystemTime) -> String {
    // A control file can hold any time up to the end of 9999, and `jiff::Timestamp` ends a day
    // earlier.
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let utc = DateTime::from(date(1970, 1, 1)).saturating_add(since_epoch);
    format!("{utc:.0}Z")
}

/// Formats a number and a noun, as in `1 block` or `3 blocks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Formats a value as psql would: without quotes, and without `.0` after a whole number.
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The expected values are those of `date -u -d @SECONDS +%FT%TZ`.
    #[test]
    fn timestamps_have_whole_seconds_up_to_the_year_9999() {
        for (milliseconds, text) in [
            (0, "1970-01-01T00:00:00Z"),
            (1_769_824_807_999, "2026-01-31T02:00:07Z"),
            (253_402_300_799_000, "9999-12-31T23:59:59Z"),
        ] {
            assert_eq!(
                timestamp(SystemTime::UNIX_EPOCH + Duration::from_millis(milliseconds)),
                text
            );
        }
    }
}
