//! The small binary files that a server reads at startup, and that make it stop if they are damaged.

const ORIGINS_MAGIC: u32 = 0x1257_DADE;
/// The size of `ReplicationStateOnDisk`.
const ORIGIN_BYTES: usize = 16;
const SLOT_MAGIC: u32 = 0x0105_1CA1;
/// The size of the fields of `ReplicationSlotOnDisk` that are the same in every version: the magic
/// number, the CRC, the version and the length.
const SLOT_HEADER_BYTES: usize = 16;

const TOO_SHORT: &str = "the file is too short";
const WRONG_MAGIC: &str = "the file does not begin with its magic number";
const WRONG_CRC: &str = "the file has a wrong CRC";

fn word(bytes: &[u8], at: usize) -> Result<u32, &'static str> {
    let word = bytes.get(at..).and_then(<[u8]>::first_chunk);
    word.copied().map(u32::from_le_bytes).ok_or(TOO_SHORT)
}

fn require(is_right: bool, why: &'static str) -> Result<(), &'static str> {
    if is_right { Ok(()) } else { Err(why) }
}

/// Checks `pg_logical/replorigin_checkpoint`, as `StartupReplicationOrigin` does.
///
/// # Errors
/// Returns what is wrong with the file.
pub fn check_replication_origins(bytes: &[u8]) -> Result<(), &'static str> {
    require(word(bytes, 0)? == ORIGINS_MAGIC, WRONG_MAGIC)?;
    // The magic number comes before the origins, and the CRC after them.
    require(bytes.len() % ORIGIN_BYTES == 8, TOO_SHORT)?;
    let end = bytes.len() - 4;
    require(word(bytes, end)? == crc32c::crc32c(&bytes[..end]), WRONG_CRC)
}

/// Checks the file `state` of a replication slot, as `RestoreSlotFromDisk` does.
///
/// # Errors
/// Returns what is wrong with the file.
pub fn check_replication_slot(bytes: &[u8]) -> Result<(), &'static str> {
    require(word(bytes, 0)? == SLOT_MAGIC, WRONG_MAGIC)?;
    let end = SLOT_HEADER_BYTES.saturating_add(word(bytes, 12)? as usize);
    let covered = bytes.get(8..end).ok_or(TOO_SHORT)?;
    require(word(bytes, 4)? == crc32c::crc32c(covered), WRONG_CRC)
}
