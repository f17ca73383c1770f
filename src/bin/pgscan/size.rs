//! Sizes as people type them: `256kB`, `1.5 G`, `10MiB`.

/// A number of bytes, or a bare number whose unit depends on the option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Bare(u64),
    Bytes(u64),
}

impl std::str::FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a number, with or without a unit such as kB, MB or GB";
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let shift = match unit {
            "" => return number.parse().map(Self::Bare).map_err(|_| EXPECTED),
            "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            "t" | "tb" | "tib" => 40,
            _ => return Err(EXPECTED),
        };
        let bytes =
            number.trim_end().parse::<f64>().map_err(|_| EXPECTED)? * (1_u64 << shift) as f64;
        if (0.0..u64::MAX as f64).contains(&bytes) {
            Ok(Self::Bytes(bytes as u64))
        } else {
            Err(EXPECTED)
        }
    }
}

/// For an option whose bare numbers are bytes.
pub fn bytes(text: &str) -> Result<u64, &'static str> {
    text.parse().map(|(Size::Bare(bytes) | Size::Bytes(bytes))| bytes)
}

/// `8 kB`, `1.5 GB`: in the largest unit that leaves a whole one.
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
    use super::Size;

    #[test]
    fn units_are_powers_of_1024_in_any_case() {
        for (text, bytes) in
            [("256kB", 256 << 10), ("1 MIB", 1 << 20), ("1.5g", 3 << 29), ("9B", 9)]
        {
            assert_eq!(text.parse(), Ok(Size::Bytes(bytes)), "{text}");
        }
        assert_eq!("16".parse(), Ok(Size::Bare(16)));
        for text in ["", "kB", "-1MB", "1.5", "1e3", "nan", "1,5MB", "16 blocks", "99999999TB"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }
}
