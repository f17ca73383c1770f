//! Decompresses values that are compressed inline. The formats are those of `varatt.h` and
//! `common/pg_lzcompress.h`.
//!
//! An index has no TOAST table, but `index_form_tuple` compresses a value of more than about 500
//! bytes.

const SIZE_BITS: u32 = 30;
const PGLZ: u32 = 0;
const LZ4: u32 = 1;
/// Neither method can expand one byte of input into more bytes than this.
const MAX_COMPRESSION_RATIO: usize = 255;

/// Decompresses a value that is given with its header, like `toast_decompress_datum`. Returns
/// `None` if it is malformed.
#[cold]
pub fn decompress(raw: &[u8]) -> Option<Vec<u8>> {
    let (header, rest) = raw.split_first_chunk::<4>()?;
    let (info, input) = rest.split_first_chunk().filter(|_| header[0] & 3 == 2)?;
    let info = u32::from_le_bytes(*info);
    let size = (info & ((1 << SIZE_BITS) - 1)) as usize;
    let output = match info >> SIZE_BITS {
        _ if size > input.len() * MAX_COMPRESSION_RATIO => None,
        PGLZ => pglz(input, size),
        LZ4 => lz4_flex::block::decompress(input, size).ok(),
        _ => None,
    };
    output.filter(|output| output.len() == size)
}

/// Decodes the format of `pglz_decompress`. Each control byte describes the next eight items,
/// lowest bit first. A set bit means a copy of earlier output, and a clear bit means a literal
/// byte.
fn pglz(input: &[u8], size: usize) -> Option<Vec<u8>> {
    const LONG_COPY: usize = 18;
    let (mut input, mut output) = (input.iter().copied(), Vec::with_capacity(size));
    while let Some(control) = input.next() {
        for bit in 0..8 {
            let Some(first) = input.next() else { break };
            if control >> bit & 1 == 0 {
                output.push(first);
                continue;
            }
            let distance = usize::from(first >> 4) << 8 | usize::from(input.next()?);
            let mut length = usize::from(first & 0x0F) + 3;
            if length == LONG_COPY {
                length += usize::from(input.next()?);
            }
            // A copy may overlap its own output, which repeats the overlapping bytes.
            let from = output.len().checked_sub(distance)?;
            for at in from..from + length {
                output.push(*output.get(at)?);
            }
        }
    }
    Some(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(method: u32, size: u32, input: &[u8]) -> Vec<u8> {
        let header = (input.len() as u32 + 8) << 2 | 2;
        [&header.to_le_bytes(), &(method << SIZE_BITS | size).to_le_bytes(), input].concat()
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
