//! Converting a value from the text that the server prints to the bytes that it stores.

use std::str::FromStr;

use datadir::Encoding;
use jiff::civil::{Time, date};
use jiff::fmt::temporal::Pieces;
use pagefile::KeyType;

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
/// The Gregorian calendar repeats after 400 years, which have this many days.
const DAYS_PER_CYCLE: i128 = 146_097;

/// Returns the stored form of `text`. The error describes what was expected.
pub(super) fn parse(key_type: KeyType, text: &str, encoding: Encoding) -> Result<Vec<u8>, String> {
    let word = text.trim();
    let (bytes, expected) = match key_type {
        KeyType::Bool => (boolean(word), "true or false"),
        KeyType::Int2 => (number(word, i16::to_le_bytes), "a smallint"),
        KeyType::Int4 => (number(word, i32::to_le_bytes), "an integer of 32 bits"),
        KeyType::Int8 => (number(word, i64::to_le_bytes), "a bigint"),
        KeyType::Oid => (number(word, u32::to_le_bytes), "an oid"),
        KeyType::Float4 => (float(word, f32::to_le_bytes), "a real"),
        KeyType::Float8 => (float(word, f64::to_le_bytes), "a double precision number"),
        KeyType::Date => (days(word), "a date such as 2026-01-31"),
        KeyType::Timestamp => (microseconds(word, false), "a time such as 2026-01-31 02:00:07"),
        KeyType::TimestampTz => (microseconds(word, true), "a time such as 2026-01-31 02:00:07+00"),
        KeyType::Uuid => (uuid(word), "a uuid"),
        KeyType::Bytea => (bytea(text), "bytes such as \\x00ff"),
        KeyType::Text | KeyType::PaddedText if !text.contains('\0') => {
            return encoding
                .encode(text)
                .ok_or_else(|| format!("text that {encoding} can represent"));
        }
        _ => (None, "text without zero bytes"),
    };
    bytes.ok_or_else(|| expected.to_owned())
}

/// Returns whether the server would read `text` in the session's time zone. We read it as UTC.
pub(super) fn lacks_zone(key_type: KeyType, text: &str) -> bool {
    key_type == KeyType::TimestampTz && moment(text.trim()).is_some_and(|it| it.offset.is_none())
}

fn boolean(word: &str) -> Option<Vec<u8>> {
    match &*word.to_ascii_lowercase() {
        "t" | "true" | "y" | "yes" | "on" | "1" => Some(vec![1]),
        "f" | "false" | "n" | "no" | "off" | "0" => Some(vec![0]),
        _ => None,
    }
}

fn number<T: FromStr, const N: usize>(word: &str, encode: fn(T) -> [u8; N]) -> Option<Vec<u8>> {
    // A data frame, as in pandas, writes its integers as `5.0` if the column has an empty cell.
    let whole = word.split_once('.').filter(|(_, rest)| rest.bytes().all(|it| it == b'0'));
    whole.map_or(word, |(whole, _)| whole).parse().ok().map(|number| encode(number).into())
}

/// Like `float8in`, this refuses a number that overflows to infinity or underflows to zero.
fn float<T: FromStr + Copy + Into<f64>, const N: usize>(
    word: &str,
    encode: fn(T) -> [u8; N],
) -> Option<Vec<u8>> {
    let number: T = word.parse().ok()?;
    let mut digits = word.chars().take_while(|it| !"eE".contains(*it));
    let is_out_of_range = (number.into().is_infinite() || number.into() == 0.0)
        && digits.any(|it| matches!(it, '1'..='9'));
    (!is_out_of_range).then(|| encode(number).into())
}

fn uuid(word: &str) -> Option<Vec<u8>> {
    let bare = word.strip_prefix('{').and_then(|it| it.strip_suffix('}')).unwrap_or(word);
    hex::decode(bare.replace('-', "")).ok().filter(|bytes| bytes.len() == 16)
}

/// Accepts the hex format, or text without backslashes. The older escape format is not supported.
fn bytea(text: &str) -> Option<Vec<u8>> {
    match text.strip_prefix("\\x") {
        Some(digits) => hex::decode(digits.trim_end()).ok(),
        None => (!text.contains('\\')).then(|| text.into()),
    }
}

struct Moment {
    /// The time since 2000-01-01 00:00, without the offset applied.
    microseconds: i128,
    /// The offset from UTC in microseconds, if the text has one.
    offset: Option<i128>,
}

/// Parses ISO 8601 with the server's range of years: up to seven digits, and the suffix `BC`.
fn moment(word: &str) -> Option<Moment> {
    let (word, is_bc) = word.strip_suffix(" BC").map_or((word, false), |word| (word, true));
    let (word, zone) = word.strip_suffix(" UTC").map_or((word, ""), |word| (word, "Z"));
    let (year, rest) = word.split_once('-').filter(|(year, _)| (4..=7).contains(&year.len()))?;
    let year = i128::from(year.parse::<u32>().ok().filter(|&year| year > 0)?);
    let year = if is_bc { 1 - year } else { year } - 2000;

    // jiff only knows years of four digits, so parse the same day in a 400-year cycle that it
    // knows.
    let rest = rest.replace(" +", "+").replace(" -", "-");
    let within_cycle = format!("{}-{rest}{zone}", 2000 + year.rem_euclid(400));
    let pieces = Pieces::parse(&within_cycle).ok()?;
    // jiff reads second 60 as 59, but the server carries it over into the next minute.
    let is_leap = rest.split(':').nth(2).is_some_and(|seconds| seconds.starts_with("60"));
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let nanoseconds = civil.duration_since(date(2000, 1, 1).into()).as_nanos()
        + i128::from(is_leap) * 1_000_000_000;
    let cycles = year.div_euclid(400) * DAYS_PER_CYCLE * MICROSECONDS_PER_DAY;
    Some(Moment {
        // Round half to even, like the `rint` in `ParseFractionalSecond`.
        microseconds: cycles + (nanoseconds + 499 + nanoseconds / 1000 % 2) / 1000,
        offset: pieces.to_numeric_offset().map(|it| i128::from(it.seconds()) * 1_000_000),
    })
}

/// Returns `Some(true)` for `infinity`, `Some(false)` for `-infinity`, and otherwise `None`.
fn infinity(word: &str) -> Option<bool> {
    let (is_positive, bare) = word.strip_prefix('-').map_or((true, word), |bare| (false, bare));
    bare.eq_ignore_ascii_case("infinity").then_some(is_positive)
}

fn days(word: &str) -> Option<Vec<u8>> {
    let days = match infinity(word) {
        Some(true) => i32::MAX,
        Some(false) => i32::MIN,
        // A spreadsheet can add the time 00:00:00 to a date.
        None => Some(moment(word)?.microseconds)
            .filter(|it| it % MICROSECONDS_PER_DAY == 0)
            .and_then(|it| i32::try_from(it / MICROSECONDS_PER_DAY).ok())?,
    };
    Some(days.to_le_bytes().into())
}

/// Like `timestamp_in`, this ignores an offset if the type has no time zone.
fn microseconds(word: &str, has_zone: bool) -> Option<Vec<u8>> {
    let microseconds = match infinity(word) {
        Some(true) => i64::MAX,
        Some(false) => i64::MIN,
        None => {
            let Moment { microseconds, offset } = moment(word)?;
            (microseconds - offset.filter(|_| has_zone).unwrap_or(0)).try_into().ok()?
        }
    };
    Some(microseconds.to_le_bytes().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The server considers the two values of each pair equal.
    #[test]
    fn times_are_rounded_as_the_server_does() {
        for (text, same) in [
            ("2016-12-31 23:59:60", "2017-01-01 00:00:00"),
            ("2020-01-02 00:00:00.0000005", "2020-01-02 00:00:00"),
            ("2020-01-02 00:00:00.0000015", "2020-01-02 00:00:00.000002"),
            ("2020-01-02 01:00 +01", "2020-01-02 00:00:00+00"),
        ] {
            assert_eq!(
                microseconds(text, true).unwrap(),
                microseconds(same, true).unwrap(),
                "{text}"
            );
        }
        assert!(
            float("1e-60", f32::to_le_bytes).is_none() && float("0e5", f32::to_le_bytes).is_some()
        );
    }
}
