//! WAL that exceeds a limit in docs/wal.md is refused with a message that names the limit.

use std::fs;
use std::os::unix::fs::FileExt;

use super::{CHANGED, FIRST, HISTORY, HotBackup, PAGE_BYTES, SEGMENT_BYTES, assert_broken};
use crate::support::writable;

/// The offset of the first record in a segment, which is the size of the long page header.
const FIRST_RECORD: u64 = 40;
const MAX_RECORD_BYTES: u32 = (1 << 30) - 1;

#[test]
fn the_length_of_a_record() {
    let hot = HotBackup::new();
    for (len, words) in [(MAX_RECORD_BYTES + 1, "1 GiB"), (MAX_RECORD_BYTES, "not continued")] {
        writable(&hot.wal(FIRST)).write_all_at(&len.to_le_bytes(), FIRST_RECORD).unwrap();
        assert_broken(&hot.run_limited(256, &[]), &[FIRST, words]);
    }
}

/// The record continues over five segments, whose pages have nothing but their headers.
#[test]
#[cfg(target_os = "linux")]
fn a_record_that_does_not_fit_in_memory() {
    let hot = HotBackup::new();
    let template = fs::read(hot.wal(FIRST)).unwrap()[..FIRST_RECORD as usize].to_vec();
    writable(&hot.wal(FIRST)).write_all_at(&MAX_RECORD_BYTES.to_le_bytes(), FIRST_RECORD).unwrap();
    let mut remaining = MAX_RECORD_BYTES - (PAGE_BYTES - FIRST_RECORD) as u32;
    for segment in 3..8 {
        let file = writable(&hot.wal(&format!("00000001{segment:016X}")));
        file.set_len(SEGMENT_BYTES).unwrap();
        for at in (0..SEGMENT_BYTES).step_by(PAGE_BYTES as usize).skip((segment == 3).into()) {
            // The flags are XLP_FIRST_IS_CONTRECORD (1) and XLP_LONG_HEADER (2).
            let (mut header, flags) =
                if at == 0 { (template.clone(), 3) } else { (template[..24].to_vec(), 1) };
            header[2] = flags;
            header[8..16].copy_from_slice(&(segment * SEGMENT_BYTES + at).to_le_bytes());
            header[16..20].copy_from_slice(&remaining.to_le_bytes());
            file.write_all_at(&header, at).unwrap();
            remaining -= PAGE_BYTES as u32 - header.len() as u32;
        }
    }
    hot.run_limited(100, &[]).assert_could_not_run("not enough memory for the WAL record");
}

#[test]
fn the_size_and_order_of_a_history_file() {
    let hot = HotBackup::with_timeline_switch();
    fs::write(hot.wal(HISTORY), "1\t0/4000000\n2\t0/5000000\n").unwrap();
    assert_broken(&hot.run_limited(256, &[]), &[HISTORY, "increasing order"]);

    writable(&hot.wal(HISTORY)).set_len(10 << 30).unwrap();
    let not_replayed = hot.run_limited(256, &[]);
    assert_eq!(not_replayed.assert_says("limit of 1 MiB").json()["cluster"]["consistent"], false);
    hot.run("table", "data", &[CHANGED, "--wal=on"]).assert_could_not_run("limit of 1 MiB");
}

#[test]
fn only_the_start_of_a_huge_label_or_segment_is_read() {
    let hot = HotBackup::new();
    for file in [hot.path("data/backup_label"), hot.wal(FIRST)] {
        writable(&file).set_len(10 << 30).unwrap();
    }
    assert_eq!(hot.run_limited(256, &[]).json()["cluster"]["consistent"], true);
}

#[test]
#[cfg(feature = "zstd")]
fn a_compressed_segment_that_unpacks_to_more_than_1_gib() {
    // A zstd frame with a window of 128 kB, and blocks that each repeat a zero byte 128 k times.
    const FRAME_HEADER: [u8; 6] = [0x28, 0xB5, 0x2F, 0xFD, 0, 0x38];
    const BLOCK: [u8; 4] = [0b010, 0, 0x10, 0];
    const LAST_BLOCK: [u8; 4] = [0b011, 0, 0x10, 0];
    let hot = HotBackup::new();
    fs::remove_file(hot.wal(FIRST)).unwrap();
    let frame = [&FRAME_HEADER[..], &BLOCK.repeat(8192), &LAST_BLOCK].concat();
    fs::write(hot.wal(&format!("{FIRST}.zst")), frame).unwrap();
    assert_broken(&hot.run_limited(256, &[]), &[FIRST, "1073741824 bytes"]);
}
