//! Converting a value from the text that the server prints to the bytes that it stores.

use std::net::IpAddr;
use std::str::FromStr;

use datadir::Encoding;
use pagefile::format::{array, numeric};
use pagefile::{KeyOrder, KeyType};

use super::array::ArrayText;
use super::times::{days, interval, microseconds, time_of_day};

/// Returns the type of a key, or of the elements of an array.
pub(super) fn key_type(order: &KeyOrder) -> Option<KeyType> {
    match order {
        KeyOrder::Known(key_type) | KeyOrder::Collated(key_type, _) => Some(*key_type),
        KeyOrder::LowerCase(_, order) | KeyOrder::Array(_, order) => key_type(order),
        _ => None,
    }
}

/// Returns the stored form of `text`. The error describes what was expected.
pub(super) fn parse(order: &KeyOrder, text: &str, encoding: Encoding) -> Result<Vec<u8>, String> {
    match (order, key_type(order)) {
        (KeyOrder::Enum(values), _) => {
            let value = values.iter().find(|(_, label)| label == text);
            value
                .map(|(oid, _)| oid.to_le_bytes().into())
                .ok_or_else(|| "a label of its enum".to_owned())
        }
        (KeyOrder::Array(column, order), _) => {
            let ArrayText { shape, elements } =
                ArrayText::parse(text).ok_or("an array such as {1,2}")?;
            let value =
                |it: &Option<String>| it.as_ref().map(|it| parse(order, it, encoding)).transpose();
            let values: Result<Vec<_>, _> = elements.iter().map(value).collect();
            Ok(array::encode(
                column,
                &shape,
                &values.map_err(|it| format!("each element to be {it}"))?,
            ))
        }
        (_, Some(key_type)) => scalar(key_type, text, encoding),
        // The search refuses a column whose sort order is not known, and gives the reason.
        (_, None) => Ok(text.into()),
    }
}

fn scalar(key_type: KeyType, text: &str, encoding: Encoding) -> Result<Vec<u8>, String> {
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
        KeyType::Time => (time_of_day(word, false), "a time of day such as 02:00:07"),
        KeyType::TimeTz => (time_of_day(word, true), "a time of day such as 02:00:07+01"),
        KeyType::Interval => (interval(word), "an interval such as 1 mon 2 days 03:00:00"),
        KeyType::Numeric => (numeric::encode(word), "a number"),
        KeyType::Inet => (network(word), "an address such as 192.0.2.1 or 2001:db8::/32"),
        KeyType::MacAddr => (mac_address(word, 6), "a MAC address of 6 bytes"),
        KeyType::MacAddr8 => (mac_address(word, 8), "a MAC address of 8 bytes"),
        KeyType::Char => (one_byte(text), "one byte"),
        KeyType::Money => (None, "a value of type money, which only a server can read"),
        KeyType::OidVector => (None, "a value of type oidvector, which only a server can read"),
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

/// Returns the family, the length of the mask and the address, as in `inet_struct`.
fn network(word: &str) -> Option<Vec<u8>> {
    let (address, bits) =
        word.split_once('/').map_or((word, None), |(address, bits)| (address, Some(bits)));
    let (family, address) = match address.parse().ok()? {
        IpAddr::V4(address) => (2, address.octets().to_vec()),
        IpAddr::V6(address) => (3, address.octets().to_vec()),
    };
    let all = 8 * address.len() as u8;
    let bits = bits.map_or(Some(all), |it| it.parse().ok()).filter(|&it| it <= all)?;
    Some([vec![family, bits], address].concat())
}

fn mac_address(word: &str, size: usize) -> Option<Vec<u8>> {
    hex::decode(word.replace([':', '-', '.'], "")).ok().filter(|bytes| bytes.len() == size)
}

/// Follows `charin`. A byte outside ASCII is written in octal.
fn one_byte(text: &str) -> Option<Vec<u8>> {
    match text.strip_prefix('\\').filter(|digits| digits.len() == 3) {
        Some(digits) => u8::from_str_radix(digits, 8).ok().map(|byte| vec![byte]),
        None => (text.len() <= 1).then(|| vec![text.bytes().next().unwrap_or(0)]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_that_underflows_is_refused() {
        assert!(
            float("1e-60", f32::to_le_bytes).is_none() && float("0e5", f32::to_le_bytes).is_some()
        );
    }
}
