//! Fuzzes the redo of one WAL record, without a CRC check. The input is a version, a block ID, a
//! page, and the record to apply to the page.
#![no_main]

use libfuzzer_sys::fuzz_target;
use pagefile::MajorVersion;

const BLOCK: usize = 8192;

fuzz_target!(|input: &[u8]| {
    let [version, id, rest @ ..] = input else { return };
    let Some((page, record)) = rest.split_at_checked(BLOCK) else { return };
    let (oldest, newest) = (MajorVersion::OLDEST.0, MajorVersion::NEWEST.0);
    let version = MajorVersion(oldest + u32::from(*version) % (newest - oldest + 1));
    wal::inspect::with_record(version, record, |record| {
        for block in record.blocks().filter(|block| block.id == *id) {
            let mut page = page.to_vec();
            // The second call applies the record to a page that it has already changed.
            if block.redo(&mut page) == Some(Ok(())) {
                block.redo(&mut page);
            }
            block.restore_image(&mut page);
            // The smallest block size that a server can be built with.
            block.redo(&mut page[..1024]);
        }
    });
});
