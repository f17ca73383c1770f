//! Restores full-page images. An image may be compressed, and may omit the *hole*, which is the
//! unused space in the middle of the page.

use crate::fields::{Cursor, Fault, Result, ensure};

const BAD_COMPRESSION: Fault = Fault("its page image cannot be decompressed");

/// The values of `wal_compression`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Pglz,
    Lz4,
    Zstd,
}

impl Compression {
    /// All methods, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::None, Self::Pglz, Self::Lz4, Self::Zstd];

    /// Returns the Cargo feature that this method needs, if that feature is off.
    pub fn missing_feature(self) -> Option<&'static str> {
        match self {
            Self::Lz4 if !cfg!(feature = "lz4") => Some("lz4"),
            Self::Zstd if !cfg!(feature = "zstd") => Some("zstd"),
            _ => None,
        }
    }
}

/// Describes how an image is stored in its record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ImageLayout {
    pub stored_len: u16,
    pub hole_offset: u16,
    /// Only a compressed image stores the length of the hole. For an uncompressed image, the length
    /// is the page size minus `stored_len`.
    pub hole_len: u16,
    pub compression: Compression,
}

impl ImageLayout {
    /// Overwrites `page` with the image. Follows `RestoreBlockImage`.
    pub fn restore(&self, stored: &[u8], page: &mut [u8]) -> Result<()> {
        let len = match self.compression {
            Compression::None => stored.len(),
            _ => page.len().saturating_sub(self.hole_len.into()),
        };
        let hole_start = usize::from(self.hole_offset);
        ensure(hole_start <= len && len <= page.len(), "its page image has an impossible size")?;
        let hole_end = hole_start + page.len() - len;
        if self.compression == Compression::None {
            page[..hole_start].copy_from_slice(&stored[..hole_start]);
            page[hole_end..].copy_from_slice(&stored[hole_start..]);
        } else {
            if decompress(self.compression, stored, &mut page[..len]) != Some(len) {
                return Err(BAD_COMPRESSION);
            }
            page.copy_within(hole_start..len, hole_end);
        }
        page[hole_start..hole_end].fill(0);
        Ok(())
    }
}

/// Returns the number of bytes written.
fn decompress(method: Compression, stored: &[u8], out: &mut [u8]) -> Option<usize> {
    match method {
        Compression::Pglz => pglz(stored, out).ok(),
        #[cfg(feature = "lz4")]
        Compression::Lz4 => lz4_flex::block::decompress_into(stored, out).ok(),
        #[cfg(feature = "zstd")]
        Compression::Zstd => zstd::bulk::decompress_to_buffer(stored, out).ok(),
        _ => None,
    }
}

/// Decompresses PostgreSQL's own format, as `pglz_decompress` does. A control byte has one bit for
/// each of the next eight items. A 0 means a literal byte. A 1 means a copy of earlier output, with
/// a 12-bit distance and a 4-bit length.
fn pglz(stored: &[u8], out: &mut [u8]) -> Result<usize> {
    const MIN_COPY: usize = 3;
    const EXTENDED_COPY: usize = MIN_COPY + 0x0F;
    let (mut input, mut len) = (Cursor(stored), 0);
    while let Ok(control) = input.u8() {
        for bit in 0..8 {
            let Ok(first) = input.u8() else { break };
            if control >> bit & 1 == 0 {
                *out.get_mut(len).ok_or(BAD_COMPRESSION)? = first;
                len += 1;
                continue;
            }
            let distance = usize::from(first >> 4) << 8 | usize::from(input.u8()?);
            let mut count = MIN_COPY + usize::from(first & 0x0F);
            if count == EXTENDED_COPY {
                count += usize::from(input.u8()?);
            }
            if !(1..=len).contains(&distance) || count > out.len() - len {
                return Err(BAD_COMPRESSION);
            }
            // The source and the target of a copy may overlap, so each step copies only bytes that
            // have already been written.
            let (from, end) = (len - distance, len + count);
            while len < end {
                let step = (len - from).min(end - len);
                out.copy_within(from..from + step, len);
                len += step;
            }
        }
    }
    Ok(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pglz_copy_repeats_its_own_output() {
        let mut out = [0; 22];
        assert_eq!(pglz(&[0b100, b'a', b'b', 0x0F, 2, 2], &mut out), Ok(22));
        assert_eq!(out[..], b"ab".repeat(11));
    }

    #[test]
    fn a_pglz_copy_stays_within_the_output() {
        for (case, stored) in [
            ("no distance", &[0b10, b'a', 0, 0][..]),
            ("before the start", &[0b10, b'a', 0, 2]),
            ("past the end", &[0b10, b'a', 0x0E, 1]),
            ("cut short", &[0b10, b'a', 0]),
        ] {
            assert!(pglz(stored, &mut [0; 8]).is_err(), "{case}");
        }
    }
}
