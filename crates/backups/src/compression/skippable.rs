//! The kind of frame that zstd and lz4 share, and that holds no data.

/// The length of what follows this header, if it is one.
pub(super) fn size(header: [u8; 8]) -> Option<u64> {
    let [0x50..=0x5F, 0x2A, 0x4D, 0x18, size @ ..] = header else { return None };
    Some(u32::from_le_bytes(size).into())
}
