//! Bounds-checked access to the little-endian fields of records and pages.

/// The reason why a record cannot be decoded or applied. The caller adds the LSN and the block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct RecordError(pub &'static str);

pub(crate) type Result<T, E = RecordError> = std::result::Result<T, E>;

pub(crate) const TOO_SHORT: RecordError =
    RecordError("a field extends beyond the end of its record or item");

/// Returns an error with `cause` if `condition` is false.
#[inline]
pub(crate) fn ensure(condition: bool, cause: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(RecordError(cause)) }
}

/// Reads and writes fields at fixed offsets.
pub(crate) trait FieldAccess: AsRef<[u8]> + AsMut<[u8]> {
    #[inline]
    fn bytes_at(&self, at: usize, len: usize) -> Result<&[u8]> {
        self.bytes_from(at)?.get(..len).ok_or(TOO_SHORT)
    }

    #[inline]
    fn bytes_from(&self, at: usize) -> Result<&[u8]> {
        self.as_ref().get(at..).ok_or(TOO_SHORT)
    }

    /// The last `len` bytes.
    fn last_bytes(&self, len: usize) -> Result<&[u8]> {
        self.bytes_from(self.as_ref().len().checked_sub(len).ok_or(TOO_SHORT)?)
    }

    #[inline]
    fn array_at<const N: usize>(&self, at: usize) -> Result<[u8; N]> {
        self.bytes_from(at)?.first_chunk().copied().ok_or(TOO_SHORT)
    }

    #[inline]
    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        let target = self.as_mut().get_mut(at..).and_then(|rest| rest.get_mut(..bytes.len()));
        target.ok_or(TOO_SHORT)?.copy_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn u8_at(&self, at: usize) -> Result<u8> {
        self.array_at(at).map(u8::from_le_bytes)
    }

    #[inline]
    fn u16_at(&self, at: usize) -> Result<u16> {
        self.array_at(at).map(u16::from_le_bytes)
    }

    #[inline]
    fn u32_at(&self, at: usize) -> Result<u32> {
        self.array_at(at).map(u32::from_le_bytes)
    }

    #[inline]
    fn u64_at(&self, at: usize) -> Result<u64> {
        self.array_at(at).map(u64::from_le_bytes)
    }
}

impl FieldAccess for [u8] {}

/// Reads consecutive fields from the start of a slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FieldReader<'a>(pub &'a [u8]);

impl<'a> FieldReader<'a> {
    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(TOO_SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(TOO_SHORT)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Takes `count` items of `size` bytes each.
    #[inline]
    pub fn items(&mut self, count: impl Into<u64>, size: usize) -> Result<&'a [u8]> {
        let len = count.into().saturating_mul(size as u64);
        self.take(usize::try_from(len).map_err(|_| TOO_SHORT)?)
    }
}

/// The values of an array of 16-bit numbers, such as line pointer numbers.
pub(crate) fn u16s(bytes: &[u8]) -> impl DoubleEndedIterator<Item = u16> + ExactSizeIterator {
    bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes)
}

/// The values of an array of 32-bit numbers, such as transaction IDs.
pub(crate) fn u32s(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}
