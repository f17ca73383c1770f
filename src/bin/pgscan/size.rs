//! Sizes and rates as people type them: `256kB`, `1.5 G`, `10MiB`, `8192 bytes`, `50MB/s`.
//!
//! As in PostgreSQL's `pg_size_bytes`, every unit is a power of 1024 and can be in any letter case.

use std::num::NonZeroU64;

/// A number of bytes, or a number without a unit, whose meaning depends on the option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Bare(u64),
    Bytes(u64),
}

fn parse(text: &str) -> Result<Size, &'static str> {
    const EXPECTED: &str = "expected a whole number, or a number with a unit such as kB, MB or GB";
    let text = text.trim().trim_start_matches('+').to_ascii_lowercase();
    if text.contains(',') {
        // `1,500` is 1500 in some countries and 1.5 in others.
        return Err("write the number without commas, such as 1500MB or 1.5GB");
    }
    if !text.ends_with(char::is_alphabetic) {
        return text.parse().map(Size::Bare).map_err(|_| EXPECTED);
    }
    // `pg_size_bytes` also accepts `.5GB` and `8192 bytes`.
    let zero = if text.starts_with('.') { "0" } else { "" };
    let text = text.replace("bytes", "b").replace("byte", "b").replace(char::is_whitespace, " ");
    match parse_size::Config::new().with_binary().parse_size(format!("{zero}{text}")) {
        Ok(bytes) => Ok(Size::Bytes(bytes)),
        Err(parse_size::Error::PosOverflow) => Err("the size is too large"),
        Err(_) => Err(EXPECTED),
    }
}

/// Parses a size. A number without a unit is a number of bytes.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    parse(text).map(|(Size::Bare(bytes) | Size::Bytes(bytes))| bytes)
}

/// Parses a size for an option whose default unit is the block: `16`, `16 blocks` or `128kB`.
pub fn blocks_or_bytes(text: &str) -> Result<Size, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_suffix("blocks").or(text.strip_suffix("block")) {
        Some(number) => {
            number.trim().parse().map(Size::Bare).map_err(|_| "expected a whole number of blocks")
        }
        None => parse(&text),
    }
}

/// Parses a number of bytes per second: a size, which can be followed by `/s`.
pub fn rate(text: &str) -> Result<NonZeroU64, &'static str> {
    const MIN_RATE: u64 = 1024;
    let (size, period) = text.split_once('/').unwrap_or((text, "s"));
    if !["s", "sec", "second"].iter().any(|it| period.trim().eq_ignore_ascii_case(it)) {
        return Err("expected a rate per second, such as 50MB/s");
    }
    // Someone who types `50` means megabytes. At 50 bytes per second the scan would never end.
    let rate = NonZeroU64::new(bytes(size)?).filter(|rate| rate.get() >= MIN_RATE);
    rate.ok_or("expected 1kB or more, such as 50MB")
}

/// Formats a size such as `8 kB` or `1.5 GB`, in the largest unit that gives a number of at least
/// 1.
pub fn human(bytes: u64) -> String {
    let (mut number, mut units) =
        (bytes as f64, ["bytes", "kB", "MB", "GB", "TB", "PB"].as_slice());
    while let [_, larger @ ..] = units
        && !larger.is_empty()
        && number >= 1024.0
    {
        (number, units) = (number / 1024.0, larger);
    }
    let decimals = usize::from(number < 100.0 && number.fract() != 0.0);
    format!("{number:.decimals$} {}", units[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_powers_of_1024_in_any_letter_case() {
        for (text, expected) in [
            ("16", 16),
            ("9B", 9),
            ("1 byte", 1),
            ("8192 bytes", 8192),
            ("256kB", 256 << 10),
            (" 1\u{A0}MIB ", 1 << 20),
            ("512Mi", 512 << 20),
            ("1 500 MB", 1500 << 20),
            ("+2mb", 2 << 20),
            ("0.1MB", 104_858),
            ("1.5g", 3 << 29),
            (".5GB", 1 << 29),
            ("2.TB", 2 << 40),
            ("1 PB", 1 << 50),
        ] {
            assert_eq!(bytes(text), Ok(expected), "{text}");
        }
        for text in ["", "kB", "-1MB", "1.5", "1e3", "nan", "1,5MB", "16 blocks", "99999999TB"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_number_without_a_unit_of_bytes_counts_blocks() {
        for text in ["16", "16 blocks", "16Block"] {
            assert_eq!(blocks_or_bytes(text), Ok(Size::Bare(16)), "{text}");
        }
        assert_eq!(blocks_or_bytes("16 bytes"), Ok(Size::Bytes(16)));
        assert!(blocks_or_bytes("16k blocks").is_err());
    }

    #[test]
    fn a_rate_is_in_bytes_per_second() {
        for text in ["50MB", "50MB/s", "50 MiB / S", "50m/sec", "52428800 bytes/second"] {
            assert_eq!(rate(text).map(u64::from), Ok(50 << 20), "{text}");
        }
        for text in ["50", "50/s", "50MB/", "50MB/min", "50Mbps", "50Mbit/s"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }
}
