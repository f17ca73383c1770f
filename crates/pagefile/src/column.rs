//! Describes the columns of tables and indexes, which are in the catalogs and not in the pages, and
//! finds their values in a tuple.

use std::borrow::Cow;
use std::slice;

use crate::format::varlena;
use crate::format::varlena::Varlena;

/// An object identifier, as used in the system catalogs.
pub type Oid = u32;

/// `FirstNormalObjectId`. The objects that `initdb` creates have lower OIDs.
pub const FIRST_USER_OID: Oid = 16384;

/// A column of a table or an index, as `pg_attribute` describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// The column's name.
    pub name: String,
    /// The OID of the column's type, or 0 if the column was dropped. Old tuples still hold the
    /// values of a dropped column.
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
    /// Creates a column. Returns `None` unless `attlen` is positive, -1 or -2, and `attalign` is
    /// one of `c`, `s`, `i` and `d`.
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

    /// The alignment of a value in bytes. A value with a one-byte header is not aligned.
    pub fn alignment(&self) -> usize {
        self.alignment.into()
    }

    /// The size of each value in bytes, or `None` if the size varies.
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
    /// The value as it is stored, including its length header or terminating zero byte.
    #[inline]
    pub fn raw(&self) -> &'a [u8] {
        self.raw
    }

    /// The value without its length header or terminating zero byte. Returns `None` if the value is
    /// compressed or stored in a TOAST table.
    #[inline]
    pub fn contents(&self) -> Option<&'a [u8]> {
        match self.width {
            Width::Fixed(_) => Some(self.raw),
            Width::CString => self.raw.split_last().map(|(_, text)| text),
            Width::Varlena => self.varlena()?.contents(),
        }
    }

    /// Like [`contents`](Self::contents), but decompresses the value if necessary. Returns `None`
    /// if that fails, or if the value is stored in a TOAST table.
    #[inline]
    pub fn decompressed(&self) -> Option<Cow<'a, [u8]>> {
        self.contents().map(Cow::Borrowed).or_else(|| match self.varlena()? {
            Varlena::Compressed(value) => value.decompress().map(Cow::Owned),
            _ => None,
        })
    }

    /// The form in which the value is stored, or `None` if its type has no length header.
    #[inline]
    pub fn varlena(&self) -> Option<Varlena<'a>> {
        (self.width == Width::Varlena).then(|| Varlena::of_whole(self.raw))?
    }
}

/// An iterator over the values of a tuple. It yields `None` for NULL, and ends after an error.
/// Compare `heap_deform_tuple`.
#[derive(Clone, Debug)]
pub struct Values<'a, 'c> {
    data: &'a [u8],
    nulls: Option<&'a [u8]>,
    columns: slice::Iter<'c, Column>,
    number: usize,
    position: usize,
}

impl<'a, 'c> Values<'a, 'c> {
    /// `data` is the part of the tuple after its header. `nulls` is the tuple's null bitmap, in
    /// which a set bit means that the value is not NULL.
    #[inline]
    pub fn new(data: &'a [u8], nulls: Option<&'a [u8]>, columns: &'c [Column]) -> Self {
        Self { data, nulls, columns: columns.iter(), number: 0, position: 0 }
    }

    /// Starts at column `number`, counted from 0, whose value is at or after byte `position`. The
    /// columns that were given to `new` must begin with that column.
    #[must_use]
    pub fn starting_at(self, number: usize, position: usize) -> Self {
        Self { number, position, ..self }
    }

    /// The number of bytes that the values so far occupy, including the padding between them.
    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    fn take_value(&mut self, &Column { width, alignment, .. }: &Column) -> Option<Value<'a>> {
        // Padding bytes are zero, and a one-byte header is never zero. Follows att_align_pointer.
        let is_packed = width == Width::Varlena && *self.data.get(self.position)? != 0;
        let mask = if is_packed { 0 } else { usize::from(alignment) - 1 };
        let start = (self.position + mask) & !mask;
        let rest = self.data.get(start..)?;
        let size = match width {
            Width::Fixed(size) => size.into(),
            Width::CString => rest.iter().position(|&byte| byte == 0)? + 1,
            Width::Varlena => varlena::size(rest)?,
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
