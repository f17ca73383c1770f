//! Values of variable length, whose header gives their size. Follows `varatt.h`.

use super::pglz;

/// `VARHDRSZ`: the size of the long header.
pub const HEADER_SIZE: usize = 4;
/// `VARATT_SHORT_MAX`: the largest value, with its header, whose header can be one byte.
pub const MAX_SHORT_SIZE: usize = 127;
/// The size of a TOAST pointer, with its header.
const TOAST_POINTER_SIZE: usize = 18;

/// The first byte of a value that is stored elsewhere (`VARATT_IS_1B_E`).
const EXTERNAL: u8 = 0x01;
/// `VARTAG_ONDISK`. The other tags describe pointers to memory, which never reach a file.
const ON_DISK_TAG: u8 = 18;
/// The two bits above a size hold the compression method.
const SIZE_BITS: u32 = 30;
const SIZE_MASK: u32 = (1 << SIZE_BITS) - 1;
const PGLZ: u32 = 0;
const LZ4: u32 = 1;
/// Neither method can expand one byte of input into more bytes than this.
const MAX_COMPRESSION_RATIO: usize = 255;

/// A value in one of the forms that a tuple can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Varlena<'a> {
    /// The bytes after a one-byte header. This form is not aligned.
    Short(&'a [u8]),
    /// The bytes after a four-byte header.
    Long(&'a [u8]),
    /// A value that is compressed in its tuple.
    Compressed(Compressed<'a>),
    /// A value that is stored in the TOAST table. This form is not aligned.
    Toast(ToastPointer),
}

impl<'a> Varlena<'a> {
    /// Parses the value at the start of `bytes`. Returns `None` if its header is impossible, or if
    /// it is longer than `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::of_whole(bytes.get(..size(bytes)?)?)
    }

    /// Like [`parse`](Self::parse), for bytes that are known to have the value's [`size`].
    #[inline]
    pub(crate) fn of_whole(value: &'a [u8]) -> Option<Self> {
        Some(match value {
            [EXTERNAL, _, pointer @ ..] => {
                let word = |at: usize| Some(u32::from_le_bytes(*pointer.get(at..)?.first_chunk()?));
                Self::Toast(ToastPointer {
                    raw_size: word(0)?,
                    stored_size: word(4)? & SIZE_MASK,
                    value_oid: word(8)?,
                    table_oid: word(12)?,
                })
            }
            [first, contents @ ..] if first & 1 == 1 => Self::Short(contents),
            [first, _, _, _, rest @ ..] if first & 2 == 2 => Self::Compressed(Compressed(rest)),
            long => Self::Long(long.get(HEADER_SIZE..)?),
        })
    }

    /// The value without its header, unless it is compressed or in the TOAST table.
    #[inline]
    pub fn contents(self) -> Option<&'a [u8]> {
        match self {
            Self::Short(contents) | Self::Long(contents) => Some(contents),
            Self::Compressed(_) | Self::Toast(_) => None,
        }
    }
}

/// `VARSIZE_ANY`: the size, with its header, of the value that starts `bytes`. It reads only the
/// header, and returns `None` if that is impossible or incomplete.
#[inline]
pub fn size(bytes: &[u8]) -> Option<usize> {
    match *bytes {
        [EXTERNAL, ON_DISK_TAG, ..] => Some(TOAST_POINTER_SIZE),
        [EXTERNAL, ..] => None,
        [first, ..] if first & 1 == 1 => Some(usize::from(first >> 1)),
        _ => Some((u32::from_le_bytes(*bytes.first_chunk()?) >> 2) as usize)
            .filter(|&size| size >= HEADER_SIZE),
    }
}

/// The bytes after the header of a compressed value: `va_tcinfo`, and then the compressed data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressed<'a>(pub &'a [u8]);

impl Compressed<'_> {
    /// Decompresses the value, like `toast_decompress_datum`. Returns `None` if it is malformed.
    #[cold]
    pub fn decompress(self) -> Option<Vec<u8>> {
        let (info, input) = self.0.split_first_chunk()?;
        let info = u32::from_le_bytes(*info);
        let size = (info & SIZE_MASK) as usize;
        let mut output = (size <= input.len() * MAX_COMPRESSION_RATIO).then(|| vec![0; size])?;
        let written = match info >> SIZE_BITS {
            PGLZ => pglz::decompress(input, &mut output)?,
            LZ4 => lz4_flex::block::decompress_into(input, &mut output).ok()?,
            _ => return None,
        };
        (written == size).then_some(output)
    }
}

/// `varatt_external`: where a value is in the TOAST table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToastPointer {
    /// `va_rawsize`: the size of the value when it is not compressed, with a long header.
    pub raw_size: u32,
    /// The size in `va_extinfo`: the number of bytes in the value's chunks.
    pub stored_size: u32,
    /// `va_valueid`: the `chunk_id` of the value's chunks.
    pub value_oid: u32,
    /// `va_toastrelid`: the OID of the TOAST table.
    pub table_oid: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(method: u32, size: u32, input: &[u8]) -> Vec<u8> {
        let header = (input.len() as u32 + 8) << 2 | 2;
        [&header.to_le_bytes(), &(method << SIZE_BITS | size).to_le_bytes(), input].concat()
    }

    fn decompress(raw: &[u8]) -> Option<Vec<u8>> {
        let Some(Varlena::Compressed(value)) = Varlena::parse(raw) else { panic!("{raw:?}") };
        value.decompress()
    }

    #[test]
    fn each_kind_of_header_gives_its_size() {
        assert_eq!(Varlena::parse(&[7, b'a', b'b', 0]), Some(Varlena::Short(b"ab")));
        assert_eq!(Varlena::parse(&[20, 0, 0, 0, b'a', 0]), Some(Varlena::Long(b"a")));
        let words = [9, LZ4 << SIZE_BITS | 5, 3, 2].map(u32::to_le_bytes).concat();
        let pointer = ToastPointer { raw_size: 9, stored_size: 5, value_oid: 3, table_oid: 2 };
        let stored = [&[EXTERNAL, ON_DISK_TAG], &words[..]].concat();
        assert_eq!(Varlena::parse(&stored), Some(Varlena::Toast(pointer)));
        for malformed in [&[][..], &[7, b'a'], &[12, 0, 0, 0], &[EXTERNAL, 1], &stored[..17]] {
            assert_eq!(Varlena::parse(malformed), None, "{malformed:?}");
        }
    }

    #[test]
    fn an_overlapping_copy_repeats_its_bytes() {
        // Two literal bytes, and then a copy of 18 + 2 bytes from a distance of two.
        let repeated = value(PGLZ, 22, &[0b100, b'a', b'b', 0x0F, 2, 2]);
        assert_eq!(decompress(&repeated), Some(b"ab".repeat(11)));
    }

    #[test]
    fn malformed_values_are_refused() {
        for (what, raw) in [
            ("wrong size", value(PGLZ, 3, &[0, b'a', b'b'])),
            ("copy from before the start", value(PGLZ, 4, &[0b10, b'a', 0, 2])),
            ("copy from no distance", value(PGLZ, 4, &[0b10, b'a', 0, 0])),
            ("cut copy", value(PGLZ, 19, &[0b10, b'a', 0x0F, 1])),
            ("a gigabyte", value(LZ4, (1 << SIZE_BITS) - 1, &[0x10, b'a'])),
            ("unknown method", value(2, 1, &[0, b'a'])),
        ] {
            assert_eq!(decompress(&raw), None, "{what}");
        }
    }
}
