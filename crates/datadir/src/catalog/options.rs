//! Storage parameters (`reloptions`). The catalog stores their values as the user typed them, so
//! they must be parsed by the server's rules.

use pagefile::format::varlena::{self, Varlena};

/// The size of the header of a one-dimensional array, without its length word.
pub(super) const ARRAY_HEADER_SIZE: usize = 20;

/// Parses the contents of a `text[]` whose elements have the form `name=value`.
pub(crate) fn parse(array: &[u8]) -> Option<Vec<(String, String)>> {
    let count = u32::from_le_bytes(*array.get(12..)?.first_chunk()?);
    let (mut options, mut rest) = (Vec::new(), array.get(ARRAY_HEADER_SIZE..)?);
    for _ in 0..count {
        let text = String::from_utf8_lossy(Varlena::parse(rest)?.contents()?);
        let (name, value) = text.split_once('=')?;
        options.push((name.to_owned(), value.to_owned()));
        rest = rest.get(varlena::size(rest)?.next_multiple_of(4)..).unwrap_or_default();
    }
    Some(options)
}

pub(crate) fn find<'a>(options: &'a [(String, String)], name: &str) -> Option<&'a str> {
    options.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

/// Follows `parse_int`. It accepts decimal, octal and hexadecimal numbers as in C. A fraction is
/// rounded to the nearest integer, and to the even one in a tie.
pub(crate) fn integer(text: &str) -> Option<u16> {
    let text = text.trim().trim_start_matches('+').to_ascii_lowercase();
    match (text.strip_prefix("0x"), text.strip_prefix('0')) {
        (Some(hexadecimal), _) => u16::from_str_radix(hexadecimal, 16).ok(),
        _ if text.contains(['.', 'e']) => Some(text.parse::<f64>().ok()?.round_ties_even() as u16),
        (None, Some(octal)) => u16::from_str_radix(octal, 8).ok(),
        (None, None) => text.parse().ok(),
    }
}

/// Follows `parse_bool`. It accepts any prefix of a word, except `o`, which could be `on` or `off`.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    let text = text.to_ascii_lowercase();
    let begins = |words: [&str; 4]| words.iter().any(|word| word.starts_with(&text));
    let is_true = begins(["true", "yes", "on", "1"]);
    (is_true != begins(["false", "no", "off", "0"])).then_some(is_true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_be_spelt_in_many_ways() {
        for text in ["70", " +70 ", "0x46", "0106", "70.4", "70.5", "69.5", "7e1"] {
            assert_eq!(integer(text), Some(70), "{text}");
        }
        assert_eq!(["of", "N", "false", "0"].map(boolean), [Some(false); 4]);
        assert_eq!(["ON", "t", "ye", "1"].map(boolean), [Some(true); 4]);
        assert_eq!(["o", "", "maybe"].map(boolean), [None; 3]);
    }
}
