//! The default sort orders of some more built-in types. Indexes on these types can be checked,
//! although they cannot be searched by key. The indexes of the system catalogs need `"char"` and
//! `oidvector`.

use std::cmp::Ordering;

use pagefile::{Column, IndexKey, KeyOrder, Oid};

// The OIDs of the types in `pg_type`.
const CHAR: Oid = 18;
const OIDVECTOR: Oid = 30;
const MACADDR8: Oid = 774;
const MONEY: Oid = 790;
const MACADDR: Oid = 829;
const TIME: Oid = 1083;
const NUMERIC: Oid = 1700;

type Compare = fn(&[u8], &[u8]) -> Ordering;

/// Returns the comparison for a key column that has the default operator class of one of these
/// types.
pub(super) fn order_of(column: &Column, key: &IndexKey) -> Option<Compare> {
    // The description begins with "type" only if the column has its type's default operator class.
    if !matches!(&key.order, KeyOrder::Foreign(name) if name.starts_with("type ")) {
        return None;
    }
    Some(match column.type_oid {
        CHAR | MACADDR8 | MACADDR => <[u8]>::cmp,
        OIDVECTOR => oid_vectors,
        MONEY | TIME => |a, b| int8(a).cmp(&int8(b)),
        NUMERIC => numerics,
        _ => return None,
    })
}

fn int8(bytes: &[u8]) -> Option<i64> {
    bytes.try_into().ok().map(i64::from_le_bytes)
}

/// Follows `btoidvectorcmp`: a shorter vector sorts first, and vectors of equal length are compared
/// element by element.
fn oid_vectors(a: &[u8], b: &[u8]) -> Ordering {
    fn oids(vector: &[u8]) -> impl Iterator<Item = u32> {
        const ARRAY_HEADER_WORDS: usize = 5;
        vector.as_chunks().0.iter().skip(ARRAY_HEADER_WORDS).copied().map(u32::from_le_bytes)
    }
    a.len().cmp(&b.len()).then_with(|| oids(a).cmp(oids(b)))
}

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
fn numeric(bytes: &[u8]) -> (Class, i16, impl Iterator<Item = u16>) {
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

fn numerics(a: &[u8], b: &[u8]) -> Ordering {
    let ((class, weight, digits), (other_class, other_weight, other_digits)) =
        (numeric(a), numeric(b));
    let magnitude = || weight.cmp(&other_weight).then_with(|| digits.cmp(other_digits));
    class.cmp(&other_class).then_with(|| match class {
        Class::Positive => magnitude(),
        Class::Negative => magnitude().reverse(),
        _ => Ordering::Equal,
    })
}
