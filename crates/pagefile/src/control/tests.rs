use std::fs;

use testkit::fixtures::{self, Fixture};

use super::*;

fn bytes_of(fixture: &Fixture) -> Vec<u8> {
    fs::read(fixture.data_dir.join("global/pg_control")).unwrap()
}

/// Overwrites some bytes, and recomputes the CRC.
fn patched(fixture: &Fixture, at: usize, value: &[u8]) -> Vec<u8> {
    let mut bytes = bytes_of(fixture);
    let is_crc = |&at: &usize| bytes[at..at + 4] == crc32c::crc32c(&bytes[..at]).to_le_bytes();
    let crc_at = (4..512).find(is_crc).unwrap();
    bytes[at..at + value.len()].copy_from_slice(value);
    let crc = crc32c::crc32c(&bytes[..crc_at]);
    bytes[crc_at..crc_at + 4].copy_from_slice(&crc.to_le_bytes());
    bytes
}

#[test]
fn counters_and_recovery_fields_match_pg_controldata() {
    for fixture in fixtures::all() {
        let control = ControlFile::parse(&bytes_of(&fixture)).unwrap();
        let (server, recovery) = (|label: &str| &fixture.controldata[label], control.recovery);
        let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
        for (label, value) in [
            ("Latest checkpoint location", recovery.checkpoint),
            ("Latest checkpoint's REDO location", control.redo),
            ("Minimum recovery ending location", recovery.min_recovery_point),
            ("Backup start location", recovery.backup_start),
            ("Backup end location", recovery.backup_end),
        ] {
            assert_eq!(Lsn::parse(server(label)), Some(value), "{label} on {}", fixture.major);
        }
        for (label, value) in [
            ("Latest checkpoint's NextXID", format!("{}:{}", recovery.xid_epoch, control.next_xid)),
            ("Latest checkpoint's NextMultiXactId", control.next_multi.to_string()),
            ("Latest checkpoint's NextMultiOffset", control.next_multi_offset.to_string()),
            ("Latest checkpoint's oldestXID", recovery.oldest_xid.to_string()),
            ("Latest checkpoint's oldestMultiXid", recovery.oldest_multi.to_string()),
            ("Latest checkpoint's TimeLineID", recovery.timeline.to_string()),
            ("wal_log_hints setting", switch(recovery.wal_log_hints)),
            ("WAL block size", recovery.wal_page_size.to_string()),
            ("Bytes per WAL segment", recovery.wal_segment_size.to_string()),
        ] {
            assert_eq!(*server(label), value, "{label} on {}", fixture.major);
        }
    }
}

#[test]
fn any_change_or_truncation_of_the_longest_layout_is_detected() {
    let bytes = bytes_of(&fixtures::for_major(19));
    for at in 0..312 {
        let mut changed = bytes.clone();
        changed[at] ^= 0x10;
        assert!(ControlFile::parse(&changed).is_err() && ControlFile::parse(&bytes[..at]).is_err());
    }
}

#[test]
fn recovery_leaves_a_cluster_that_is_shut_down() {
    for fixture in fixtures::all() {
        let at = ControlLayout::of(MajorVersion(fixture.major));
        let points = vec![1; at.backup_end_required + 1 - at.min_recovery_point];
        let clean = ControlFile::parse(&bytes_of(&fixture)).unwrap();
        let offset = if fixture.major >= 19 { 5 << 32 } else { 5 };
        let expected =
            ControlFile { next_xid: 70_000, next_multi: 9, next_multi_offset: offset, ..clean };
        for (at, value) in [(STATE, &[6][..]), (at.min_recovery_point, &points)] {
            let before = patched(&fixture, at, value);
            let after = ControlFile::after_recovery(&before, 70_000, 9, offset).unwrap();
            assert_eq!(ControlFile::parse(&after).unwrap(), expected);
        }

        let about_to_wrap = patched(&fixture, at.next_xid, &u32::MAX.to_le_bytes());
        let wrapped = ControlFile::after_recovery(&about_to_wrap, 10, 1, 1).unwrap();
        let wrapped = ControlFile::parse(&wrapped).unwrap();
        assert_eq!((wrapped.recovery.xid_epoch, wrapped.next_xid), (1, 10));
    }
}

#[test]
fn a_file_that_is_being_rewritten_is_read_again() {
    let whole = bytes_of(&fixtures::for_major(18));
    let torn = |seed: u8| [&whole[..32], &[seed; 8], &whole[40..]].concat();
    let outcome = |versions: &mut dyn Iterator<Item = Vec<u8>>| {
        let mut reads = 0;
        let control = ControlFile::read_until_stable(|| {
            reads += 1;
            Ok(versions.next().unwrap())
        });
        (control.is_ok(), reads)
    };
    assert_eq!(outcome(&mut [whole.clone()].into_iter()), (true, 1));
    assert_eq!(outcome(&mut [torn(1), torn(2), whole.clone()].into_iter()), (true, 3));
    // If two reads return the same invalid bytes, the file is damaged.
    assert_eq!(outcome(&mut [torn(1), torn(1), whole.clone()].into_iter()), (false, 2));
    assert_eq!(outcome(&mut (1..).map(torn)), (false, 11));
}

#[test]
fn other_platforms_and_builds_are_refused_by_name() {
    let refusal = |major, at, value: &[u8]| {
        let bytes = patched(&fixtures::for_major(major), at, value);
        ControlFile::parse(&bytes).unwrap_err().to_string()
    };
    // WebAssembly has 8-byte alignment like a 64-bit machine, so only `float8ByVal` differs.
    for (major, at) in [(12, 249), (13, 248), (18, 248), (19, 260)] {
        assert!(refusal(major, at, &[0]).contains("32-bit"));
    }
    for (major, at, value, words) in [
        (18, 204, 4, "maximum alignment is 4"),
        (18, 208, 1, "floating-point"),
        (18, 236, 128, "columns in an index is 128"),
        (19, 232, 64, "pg_xact is 64"),
        (19, 268, 2, "checksum version is 2"),
        (19, 8, 1902, "a beta"),
    ] {
        let message = refusal(major, at, &u32::to_le_bytes(value));
        assert!(message.contains(words), "{message}");
    }
}
