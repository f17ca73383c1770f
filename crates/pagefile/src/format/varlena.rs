//! Values of variable length, whose header gives their size. Follows `varatt.h`.

/// `VARHDRSZ`: the size of the long header.
pub const HEADER_SIZE: usize = 4;
/// `VARATT_SHORT_MAX`: the largest value, with its header, whose header can be one byte.
pub const MAX_SHORT_SIZE: usize = 127;
/// The size of a TOAST pointer, with its header.
pub const TOAST_POINTER_SIZE: usize = 18;

/// The first byte of a value that is stored elsewhere (`VARATT_IS_1B_E`).
const EXTERNAL: u8 = 0x01;
/// `VARTAG_ONDISK`. The other tags describe pointers to memory, which never reach a file.
const ON_DISK_TAG: u8 = 18;
/// The two bits above a size hold the compression method.
const SIZE_BITS: u32 = 30;
const SIZE_MASK: u32 = (1 << SIZE_BITS) - 1;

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
        Some(match bytes.get(..size(bytes)?)? {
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
