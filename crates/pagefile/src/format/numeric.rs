//! Values of the type `numeric`, as `numeric.c` stores them.

use std::cmp::Ordering;

/// The classes of `numeric` values, in the order that `cmp_numerics` gives them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    MinusInfinity,
    Negative,
    Zero,
    Positive,
    Infinity,
    NotANumber,
}

/// Returns a number's class, the weight of its first digit, and its digits in base 10,000.
/// `make_result` strips leading and trailing zeros, so equal numbers have the same digits.
fn decode(bytes: &[u8]) -> (Class, i16, impl Iterator<Item = u16>) {
    let mut words = bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes);
    let header = words.next().unwrap_or(0);
    // The highest bits mark a special value (`NUMERIC_SPECIAL`), the short format, or the sign.
    let (is_negative, weight) = match header >> 12 {
        0xD => return (Class::Infinity, 0, words),
        0xF => return (Class::MinusInfinity, 0, words),
        0xC | 0xE => return (Class::NotANumber, 0, words),
        // The short format (`NUMERIC_SHORT`) stores the weight as a signed number in its lowest
        // seven bits.
        0x8.. => (header & 0x2000 != 0, (header << 9) as i16 >> 9),
        _ => (header & 0x4000 != 0, words.next().unwrap_or(0) as i16),
    };
    match is_negative {
        _ if words.len() == 0 => (Class::Zero, 0, words),
        true => (Class::Negative, weight, words),
        false => (Class::Positive, weight, words),
    }
}

/// Compares two values without their length headers. Follows `cmp_numerics`.
pub fn compare(a: &[u8], b: &[u8]) -> Ordering {
    let ((class, weight, digits), (other_class, other_weight, other_digits)) =
        (decode(a), decode(b));
    let magnitude = || weight.cmp(&other_weight).then_with(|| digits.cmp(other_digits));
    class.cmp(&other_class).then_with(|| match class {
        Class::Positive => magnitude(),
        Class::Negative => magnitude().reverse(),
        _ => Ordering::Equal,
    })
}

/// Appends the same bytes for equal numbers, such as 1.0 and 1.00.
pub fn normalize(bytes: &[u8], out: &mut Vec<u8>) {
    let (class, weight, digits) = decode(bytes);
    out.extend([class as u16, weight as u16].into_iter().chain(digits).flat_map(u16::to_le_bytes));
}

/// Encodes `NaN`, `Infinity` or a decimal number with an optional exponent, without a length header.
/// The display scale is left at zero, because comparisons ignore it.
pub fn encode(text: &str) -> Option<Vec<u8>> {
    let text = text.to_ascii_lowercase();
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(&text);
    let words = match (text.starts_with('-'), unsigned) {
        (false, "nan") => vec![0xC000],
        (false, "infinity" | "inf") => vec![0xD000],
        (true, "infinity" | "inf") => vec![0xF000],
        (is_negative, _) => {
            let (weight, digits) = to_base_10000(unsigned)?;
            [vec![if is_negative { 0x4000 } else { 0 }, weight as u16], digits].concat()
        }
    };
    Some(words.into_iter().flat_map(u16::to_le_bytes).collect())
}

/// Returns the weight of the first digit, and the digits without zeros at either end.
fn to_base_10000(unsigned: &str) -> Option<(i16, Vec<u16>)> {
    let (mantissa, exponent) = unsigned.split_once('e').unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let decimals = whole.chars().chain(fraction.chars()).map(|it| Some(it.to_digit(10)? as u16));
    let decimals = decimals.collect::<Option<Vec<_>>>().filter(|it| !it.is_empty())?;
    let point = whole.len() as i64 + i64::from(exponent.parse::<i32>().ok()?);
    // Zeros in front move the decimal point to a border between groups of four digits.
    let padding = (-point).rem_euclid(4);
    let decimals = [vec![0; padding as usize], decimals].concat();
    let digit = |group: &[u16]| group.iter().zip([1000, 100, 10, 1]).map(|(a, b)| a * b).sum();
    let digits: Vec<u16> = decimals.chunks(4).map(digit).collect();
    let Some(first) = digits.iter().position(|&it| it != 0) else { return Some((0, Vec::new())) };
    let last = digits.iter().rposition(|&it| it != 0)?;
    let weight = (point + padding) / 4 - 1 - first as i64;
    Some((weight.try_into().ok()?, digits[first..=last].to_vec()))
}
