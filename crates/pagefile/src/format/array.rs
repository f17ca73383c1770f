//! Arrays, as in `utils/array.h`. The types `int2vector` and `oidvector` have the same layout.

use std::slice;

use super::page::align;
use super::varlena;
use crate::{Column, Value, Values};

/// The size of the number of dimensions, the offset of the data and the type of the elements.
const FIXED_SIZE: usize = 12;
/// `MAXDIM`.
const MAX_DIMENSIONS: usize = 6;

/// An array whose header has been checked.
#[derive(Clone, Copy, Debug)]
pub struct Array<'a> {
    /// The length of each dimension, and then the lower bound of each.
    shape: &'a [[u8; 4]],
    count: usize,
    nulls: Option<&'a [u8]>,
    data: &'a [u8],
}

impl<'a> Array<'a> {
    /// Parses an array without its length header. Returns `None` if it is malformed.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([dimensions, data_offset, _], rest) = bytes.as_chunks().0.split_first_chunk()?;
        let [dimensions, data_offset] =
            [dimensions, data_offset].map(|it| u32::from_le_bytes(*it) as usize);
        let shape = rest.get(..2 * Some(dimensions).filter(|&it| it <= MAX_DIMENSIONS)?)?;
        let mut lengths = shape[..dimensions].iter().map(|it| u32::from_le_bytes(*it) as usize);
        let count = lengths.try_fold(usize::from(dimensions > 0), usize::checked_mul)?;
        // The offset counts the length header, and is zero if there is no bitmap of NULLs.
        let end = FIXED_SIZE + size_of_val(shape);
        let (nulls, start) = match data_offset.checked_sub(varlena::HEADER_SIZE) {
            Some(start) => (Some(bytes.get(end..start).filter(|it| count <= 8 * it.len())?), start),
            None => (None, align(varlena::HEADER_SIZE + end) - varlena::HEADER_SIZE),
        };
        let data = bytes.get(start..).filter(|it| nulls.is_some() || count <= it.len())?;
        Some(Self { shape, count, nulls, data })
    }

    /// The number of elements in all dimensions.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The length of each dimension, and then the lower bound of each.
    pub fn shape(&self) -> impl ExactSizeIterator<Item = i32> + use<'a> {
        self.shape.iter().copied().map(i32::from_le_bytes)
    }

    /// The bytes of the elements that are not NULL.
    #[inline]
    pub fn data(&self) -> &'a [u8] {
        self.data
    }

    /// Returns the elements, which are stored like the values of the column `element`. It yields
    /// `None` for NULL, and ends early at a malformed element.
    pub fn elements(self, element: &Column) -> impl Iterator<Item = Option<Value<'a>>> {
        let mut position = 0;
        (0..self.count).map_while(move |number| {
            let values = Values::new(self.data, self.nulls, slice::from_ref(element));
            let mut values = values.starting_at(number, position);
            let value = values.next()?.ok()?;
            position = values.position();
            Some(value)
        })
    }
}

/// Encodes an array without its length header. `shape` is as [`Array::shape`] returns it, and the
/// values have no length headers.
pub fn encode(element: &Column, shape: &[i32], values: &[Option<Vec<u8>>]) -> Vec<u8> {
    let bits = |eight: &[Option<Vec<u8>>]| {
        eight.iter().rfold(0, |byte, value| byte << 1 | u8::from(value.is_some()))
    };
    let nulls = Vec::from_iter(values.chunks(8).map(bits));
    let start = align(varlena::HEADER_SIZE + FIXED_SIZE + size_of_val(shape) + nulls.len());
    let fixed = [0, shape.len() as i32 / 2, start as i32, element.type_oid as i32];
    let mut bytes = Vec::from_iter(fixed.iter().chain(shape).flat_map(|it| it.to_le_bytes()));
    bytes.extend(nulls);
    bytes.resize(start, 0);
    for value in values.iter().flatten() {
        if element.fixed_size().is_none() {
            bytes.extend((((value.len() + varlena::HEADER_SIZE) as u32) << 2).to_le_bytes());
        }
        bytes.extend(value);
        bytes.resize(bytes.len().next_multiple_of(element.alignment()), 0);
    }
    bytes.split_off(varlena::HEADER_SIZE)
}
