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
