//! The default orders of some built-in types that can be checked, although a search cannot take them
//! as keys. The system catalogs' indexes need `"char"` and `oidvector`.

use std::cmp::Ordering;

use pagefile::{Column, IndexKey, KeyOrder};

type Compare = fn(&[u8], &[u8]) -> Ordering;

/// The order of a key column, if it has the default operator class of one of these types.
pub(super) fn order_of(column: &Column, key: &IndexKey) -> Option<Compare> {
    // Any other operator class is named as such.
    if !matches!(&key.order, KeyOrder::Foreign(name) if name.starts_with("type ")) {
        return None;
    }
    Some(match column.type_oid {
        // "char", macaddr8 and macaddr.
        18 | 774 | 829 => <[u8]>::cmp,
        30 => oid_vectors,
        // money and time.
        790 | 1083 => |a, b| int8(a).cmp(&int8(b)),
        1700 => numerics,
        _ => return None,
    })
}

fn int8(bytes: &[u8]) -> Option<i64> {
    bytes.try_into().ok().map(i64::from_le_bytes)
}

/// `btoidvectorcmp`: the shorter vector comes first.
fn oid_vectors(a: &[u8], b: &[u8]) -> Ordering {
    fn oids(vector: &[u8]) -> impl Iterator<Item = u32> {
        const ARRAY_HEADER_WORDS: usize = 5;
        vector.as_chunks().0.iter().skip(ARRAY_HEADER_WORDS).copied().map(u32::from_le_bytes)
    }
    a.len().cmp(&b.len()).then_with(|| oids(a).cmp(oids(b)))
}

/// The ranges of `numeric`, in the order of `cmp_numerics`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    MinusInfinity,
    Negative,
    Zero,
    Positive,
    Infinity,
    NotANumber,
}

/// A number's class, the weight of its first digit, and its digits in base 10,000. The server stores
/// neither leading nor trailing zeros.
fn numeric(bytes: &[u8]) -> (Class, i16, impl Iterator<Item = u16>) {
    let mut words = bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes);
    let header = words.next().unwrap_or(0);
    let (is_negative, weight) = match header >> 12 {
        0xD => return (Class::Infinity, 0, words),
        0xF => return (Class::MinusInfinity, 0, words),
        0xC | 0xE => return (Class::NotANumber, 0, words),
        // The short form has the weight in its lowest seven bits, with a sign.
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
