//! The default sort orders of the built-in types.

use std::cmp::Ordering;
use std::collections::HashMap;

use pagefile::format::array::Array;
use pagefile::format::numeric;
use pagefile::{Column, KeyType, Oid, Value};

use super::ValueOrder;

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;

/// Returns `None` for a type that this version does not know.
pub(super) fn built_in(key_type: KeyType) -> Option<ValueOrder> {
    use KeyType::*;
    Some(match key_type {
        Int2 => by(i16::from_le_bytes),
        Int4 | Date => by(i32::from_le_bytes),
        Int8 | Timestamp | TimestampTz | Money | Time => by(i64::from_le_bytes),
        Oid => by(u32::from_le_bytes),
        Float4 => float(|bytes| f32::from_le_bytes(bytes).into()),
        Float8 => float(f64::from_le_bytes),
        Bool | Uuid | Bytea | Text | Char | MacAddr | MacAddr8 => ValueOrder::new(<[u8]>::cmp),
        PaddedText => padded(built_in(Text)?),
        Numeric => ValueOrder::new(numeric::compare).normalizing(numeric::normalize),
        TimeTz => by(time_with_zone),
        Interval => by(interval).normalizing(|value, out| {
            out.extend(value.try_into().map_or(0, interval).to_le_bytes());
        }),
        Inet => ValueOrder::new(networks),
        OidVector => ValueOrder::new(oid_vectors),
        _ => return None,
    })
}

fn by<const N: usize, T: Ord>(decode: impl Fn([u8; N]) -> T + Send + Sync + 'static) -> ValueOrder {
    // A value can have the wrong size for its type only if the catalog is damaged.
    ValueOrder::new(move |a, b| a.try_into().ok().map(&decode).cmp(&b.try_into().ok().map(&decode)))
}

/// As in `float8_cmp_internal`, NaN equals itself and is greater than every other value, and the two
/// zeros are equal.
fn float<const N: usize>(decode: fn([u8; N]) -> f64) -> ValueOrder {
    let rank = move |bytes| match decode(bytes) {
        number if number.is_nan() => i64::MAX,
        number => number.abs().to_bits() as i64 * if number < 0.0 { -1 } else { 1 },
    };
    by(rank)
        .normalizing(move |value, out| out.extend(value.try_into().map_or(0, rank).to_le_bytes()))
}

/// Like `bpcharcmp`, this ignores trailing spaces.
pub(super) fn padded(text: ValueOrder) -> ValueOrder {
    fn unpadded(text: &[u8]) -> &[u8] {
        &text[..text.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
    }
    let shared = text.clone();
    ValueOrder::new(move |a, b| text.compare(unpadded(a), unpadded(b)))
        .normalizing(move |value, out| shared.normalize(unpadded(value), out))
}

/// Follows `timetz_cmp_internal`: the time in UTC decides, and then the zone.
fn time_with_zone([time @ .., a, b, c, d]: [u8; 12]) -> (i128, i32) {
    let seconds_west = i32::from_le_bytes([a, b, c, d]);
    (i128::from(i64::from_le_bytes(time)) + i128::from(seconds_west) * 1_000_000, seconds_west)
}

/// Follows `interval_cmp_value`: a month has 30 days, and a day has 24 hours.
fn interval([time @ .., a, b, c, d, e, f, g, h]: [u8; 16]) -> i128 {
    let [days, months] = [[a, b, c, d], [e, f, g, h]].map(|it| i128::from(i32::from_le_bytes(it)));
    (30 * months + days) * MICROSECONDS_PER_DAY + i128::from(i64::from_le_bytes(time))
}

/// Follows `network_cmp_internal`: the family decides, then the part of the network that both masks
/// cover, then the length of the mask, and then the whole address.
fn networks(a: &[u8], b: &[u8]) -> Ordering {
    let ([_, a_bits, ..], [_, b_bits, ..]) = (a, b) else { return a.cmp(b) };
    let common = u32::from(*a_bits.min(b_bits));
    let network = |value: &[u8]| {
        let bytes = value[2..].iter().chain(&[0; 16]).take(16);
        let address = bytes.fold(0_u128, |number, &byte| number << 8 | u128::from(byte));
        (value[0], address & !u128::MAX.checked_shr(common).unwrap_or(0))
    };
    (network(a), a).cmp(&(network(b), b))
}

/// Follows `btoidvectorcmp`: a shorter vector sorts first, and vectors of equal length are compared
/// element by element.
fn oid_vectors(a: &[u8], b: &[u8]) -> Ordering {
    fn oids(vector: &[u8]) -> impl Iterator<Item = u32> {
        let data = Array::parse(vector).map_or(&[][..], |it| it.data());
        data.as_chunks().0.iter().copied().map(u32::from_le_bytes)
    }
    a.len().cmp(&b.len()).then_with(|| oids(a).cmp(oids(b)))
}

/// `values` are in sort order. A value that is not among them, which only damage can cause, sorts
/// first.
pub(super) fn of_enum(values: &[(Oid, String)]) -> ValueOrder {
    let ranks: HashMap<_, _> = values.iter().map(|it| it.0).zip(0_u32..).collect();
    let order = by(move |bytes| (ranks.get(&Oid::from_le_bytes(bytes)).copied(), bytes));
    // Most neighbours in an index on an enum are equal.
    ValueOrder::new(move |a, b| if a == b { Ordering::Equal } else { order.compare(a, b) })
}

/// Follows `array_cmp`: the elements decide, with NULL last. Then their number decides, and then
/// the shape of the array.
pub(super) fn of_array(column: &Column, element: ValueOrder) -> ValueOrder {
    fn bytes(value: Value<'_>) -> &[u8] {
        value.contents().unwrap_or(value.raw())
    }
    let (column, shared) = (column.clone(), (column.clone(), element.clone()));
    let compare = move |a: &[u8], b: &[u8]| {
        let (Some(a), Some(b)) = (Array::parse(a), Array::parse(b)) else { return a.cmp(b) };
        let mut orderings = a.elements(&column).zip(b.elements(&column)).map(|pair| match pair {
            (Some(a), Some(b)) => element.compare(bytes(a), bytes(b)),
            (a, b) => a.is_none().cmp(&b.is_none()),
        });
        let sizes = |it: &Array<'_>| (it.count(), it.shape().len());
        let ordering = orderings.find(|it| it.is_ne());
        ordering.unwrap_or_else(|| sizes(&a).cmp(&sizes(&b)).then_with(|| a.shape().cmp(b.shape())))
    };
    ValueOrder::new(compare).normalizing(move |value, out| {
        let ((column, element), Some(array)) = (&shared, Array::parse(value)) else {
            return out.extend(value);
        };
        out.push(array.shape().len() as u8);
        out.extend(array.shape().flat_map(i32::to_le_bytes));
        array.elements(column).for_each(|it| element.normalize_field(it.map(bytes), out));
    })
}
