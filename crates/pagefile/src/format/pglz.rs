//! PostgreSQL's own compression format, which `common/pg_lzcompress.h` describes.
//!
//! A control byte has one bit for each of the next eight items, lowest bit first. A 0 means a
//! literal byte. A 1 means a copy of earlier output, with a 12-bit distance and a 4-bit length.

const MIN_COPY: usize = 3;
/// A copy of this length has a third byte, which is added to the length.
const EXTENDED_COPY: usize = MIN_COPY + 0x0F;

/// Decompresses `input` into `output`, like `pglz_decompress`, and returns the number of bytes
/// written. Returns `None` if the input is malformed or the output is too short.
pub fn decompress(input: &[u8], output: &mut [u8]) -> Option<usize> {
    let (mut input, mut len) = (input.iter().copied(), 0);
    while let Some(control) = input.next() {
        for bit in 0..8 {
            let Some(first) = input.next() else { break };
            if control >> bit & 1 == 0 {
                *output.get_mut(len)? = first;
                len += 1;
                continue;
            }
            let distance = usize::from(first >> 4) << 8 | usize::from(input.next()?);
            let mut count = MIN_COPY + usize::from(first & 0x0F);
            if count == EXTENDED_COPY {
                count += usize::from(input.next()?);
            }
            if !(1..=len).contains(&distance) || count > output.len() - len {
                return None;
            }
            // The source and the target of a copy may overlap, so each step copies only bytes that
            // have already been written.
            let (from, end) = (len - distance, len + count);
            while len < end {
                let step = (len - from).min(end - len);
                output.copy_within(from..from + step, len);
                len += step;
            }
        }
    }
    Some(len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_repeats_its_own_output() {
        // Two literal bytes, and then a copy of 18 + 2 bytes from a distance of two.
        let mut output = [0; 22];
        assert_eq!(decompress(&[0b100, b'a', b'b', 0x0F, 2, 2], &mut output), Some(22));
        assert_eq!(output[..], b"ab".repeat(11));
    }

    #[test]
    fn a_copy_stays_within_the_output() {
        for (case, input) in [
            ("no distance", &[0b10, b'a', 0, 0][..]),
            ("before the start", &[0b10, b'a', 0, 2]),
            ("past the end", &[0b10, b'a', 0x0E, 1]),
            ("cut short", &[0b10, b'a', 0]),
            ("cut before the third byte", &[0b10, b'a', 0x0F, 1]),
        ] {
            assert_eq!(decompress(input, &mut [0; 8]), None, "{case}");
        }
    }
}
