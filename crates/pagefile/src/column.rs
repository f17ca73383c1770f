//! Columns, and finding their values in a tuple of a table or an index.

use std::slice;

/// An object's number in the catalogs.
pub type Oid = u32;

/// The objects that `initdb` makes have lower numbers: `FirstNormalObjectId`.
pub const FIRST_USER_OID: Oid = 16384;

/// A column of a table or an index, as `pg_attribute` describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// Its name.
    pub name: String,
    /// Its type; 0 if it was dropped. Old tuples still hold a dropped column's values.
    pub type_oid: Oid,
    width: Width,
    alignment: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Width {
    Fixed(u16),
    Varlena,
    CString,
}

impl Column {
    /// `None` unless `attlen` is positive, -1 or -2, and `attalign` is one of `c`, `s`, `i` and `d`.
    pub fn new(name: impl Into<String>, type_oid: Oid, attlen: i16, attalign: u8) -> Option<Self> {
        let width = match attlen {
            1.. => Width::Fixed(attlen as u16),
            -1 => Width::Varlena,
            -2 => Width::CString,
            _ => return None,
        };
        let alignment = 1 << b"csid".iter().position(|&code| code == attalign)?;
        Some(Self { name: name.into(), type_oid, width, alignment })
    }

    /// The multiple of bytes at which a value starts, unless it has a one-byte header.
    #[doc(hidden)]
    pub fn alignment(&self) -> usize {
        self.alignment.into()
    }

    /// The bytes of each value; `None` if that varies.
    pub fn fixed_size(&self) -> Option<usize> {
        match self.width {
            Width::Fixed(size) => Some(size.into()),
            Width::Varlena | Width::CString => None,
        }
    }
}

/// A value runs past the end of its tuple, or has an impossible header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a value runs past the end of its tuple")]
#[non_exhaustive]
pub struct ValueError;

/// The bytes of one value that is not NULL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    raw: &'a [u8],
    width: Width,
}

impl<'a> Value<'a> {
    /// As it is stored: with its length header or closing zero, if it has one.
    #[inline]
    pub fn raw(&self) -> &'a [u8] {
        self.raw
    }

    /// Without those; `None` if it is compressed or lies in a TOAST table.
    #[inline]
    pub fn contents(&self) -> Option<&'a [u8]> {
        match (self.width, self.raw) {
            (Width::Fixed(_), raw) => Some(raw),
            (Width::CString, raw) => raw.split_last().map(|(_, text)| text),
            (Width::Varlena, [TOAST_POINTER, ..] | []) => None,
            (Width::Varlena, [first, rest @ ..]) if first & 1 == 1 => Some(rest),
            (Width::Varlena, raw) => raw.get(4..).filter(|_| raw[0] & 3 == 0),
        }
    }
}

const TOAST_POINTER: u8 = 0x01;
const ON_DISK_TAG: u8 = 18;
const TOAST_POINTER_SIZE: usize = 18;

/// The values of a tuple, in order; `None` for NULL. It ends after an error.
#[derive(Clone, Debug)]
pub struct Values<'a, 'c> {
    data: &'a [u8],
    nulls: Option<&'a [u8]>,
    columns: slice::Iter<'c, Column>,
    number: usize,
    position: usize,
}

impl<'a, 'c> Values<'a, 'c> {
    /// `data` follows the tuple's header. `nulls` is its bitmap, in which a set bit means a value.
    #[inline]
    pub fn new(data: &'a [u8], nulls: Option<&'a [u8]>, columns: &'c [Column]) -> Self {
        Self { data, nulls, columns: columns.iter(), number: 0, position: 0 }
    }

    /// Passes over what comes before column `number`, counted from 0, whose value would start at or
    /// after `position`. The columns given must begin with that one.
    #[must_use]
    #[doc(hidden)]
    pub fn starting_at(self, number: usize, position: usize) -> Self {
        Self { number, position, ..self }
    }

    /// The bytes of data that the values so far take, with the padding between them.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    fn take_value(&mut self, &Column { width, alignment, .. }: &Column) -> Option<Value<'a>> {
        // Padding is zeros, and the one-byte header of a value that goes without padding is not.
        let is_packed = width == Width::Varlena && *self.data.get(self.position)? != 0;
        let mask = if is_packed { 0 } else { usize::from(alignment) - 1 };
        let start = (self.position + mask) & !mask;
        let rest = self.data.get(start..)?;
        let size = match (width, rest) {
            (Width::Fixed(size), _) => size.into(),
            (Width::CString, _) => rest.iter().position(|&byte| byte == 0)? + 1,
            (Width::Varlena, [TOAST_POINTER, tag, ..]) => {
                (*tag == ON_DISK_TAG).then_some(TOAST_POINTER_SIZE)?
            }
            (Width::Varlena, [first @ 3..=255, ..]) if first & 1 == 1 => usize::from(first >> 1),
            (Width::Varlena, _) => Some((u32::from_le_bytes(*rest.first_chunk()?) >> 2) as usize)
                .filter(|&it| it >= 4)?,
        };
        self.position = start + size;
        Some(Value { raw: rest.get(..size)?, width })
    }
}

impl<'a> Iterator for Values<'a, '_> {
    type Item = Result<Option<Value<'a>>, ValueError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (column, number) = (self.columns.next()?, self.number);
        self.number += 1;
        let is_set =
            |bits: &[u8]| bits.get(number / 8).is_some_and(|it| it >> (number % 8) & 1 == 1);
        if !self.nulls.is_none_or(is_set) {
            return Some(Ok(None));
        }
        let value = self.take_value(column);
        if value.is_none() {
            self.columns = [].iter();
        }
        Some(value.map(Some).ok_or(ValueError))
    }
}
