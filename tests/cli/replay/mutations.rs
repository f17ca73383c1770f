//! Seeded random damage to WAL segments, the backup label and the timeline history.
//!
//! The command must not panic or hang, and must not call a wrong figure exact. The variable
//! `PGSCAN_MUTATION_SEED` selects another seed, to search further.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use fastrand::Rng;
use pgscan::pagefile::{Cluster, Directory, Files};
use serde_json::Value;
use testkit::runner::Run;
use wal::WalDirectory;
use wal::inspect::{RecordView, for_each_record};

use super::{CHANGED, HISTORY, HotBackup, PAGE_BYTES, SEGMENT_BYTES, rows};
use crate::support::writable;

const CASES: usize = 24;
const RECORD_HEADER_BYTES: usize = 24;
const RECORD_CRC_AT: usize = 20;

fn rng() -> Rng {
    Rng::with_seed(env::var("PGSCAN_MUTATION_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// A record that is contained in one page, so that its bytes are contiguous in the segment.
struct Record {
    segment: PathBuf,
    offset: u64,
    bytes: Vec<u8>,
}

impl HotBackup {
    /// Returns one record of each type and approximate size, so that rare types are damaged too.
    fn sample_records(&self) -> Vec<Record> {
        let files: Arc<dyn Files> = Arc::new(Directory::new(self.path("data")));
        let (mut seen, mut records) = (std::collections::HashSet::new(), Vec::new());
        let collect = |record: &RecordView<'_>| {
            let (lsn, len) = (record.start.0, record.bytes.len() as u64);
            if lsn % PAGE_BYTES + len <= PAGE_BYTES
                && seen.insert((record.rmgr, record.info, len.ilog2()))
            {
                let segment = self.wal(&format!("00000001{:016X}", lsn / SEGMENT_BYTES));
                records.push(Record {
                    segment,
                    offset: lsn % SEGMENT_BYTES,
                    bytes: record.bytes.to_vec(),
                });
            }
        };
        let wal = WalDirectory::new(Arc::clone(&files), "pg_wal");
        for_each_record(&*files, &Cluster::read(&*files).unwrap(), &wal, collect).unwrap();
        records
    }

    /// Runs the command, and checks that its exit status agrees with its output.
    fn survive(&self, case: &str) -> Run {
        let run = self.run_limited(256, &[]);
        let is_valid = match run.status {
            0 | 1 => {
                let is_damaged = rows(&run.json()).iter().any(|row| row["status"] == "damaged");
                is_damaged == (run.status == 1)
            }
            2 => run.stdout.is_empty() && !run.stderr.is_empty(),
            _ => false,
        };
        assert!(is_valid, "{case}: exit status {}: {}", run.status, run.stderr);
        run
    }

    /// Returns whether the command calls the copy consistent. If it does, its figures must be those
    /// of the recovered files. If it does not, it must say why.
    fn is_exact(&self, expected: &Value, case: &str) -> bool {
        let run = self.survive(case);
        let is_exact = run.status != 2 && run.json()["cluster"]["consistent"] == true;
        if is_exact {
            assert!(rows(&run.json()) == rows(expected), "{case}: wrong figures");
        } else {
            assert!(!run.stderr.is_empty(), "{case}: no warning");
        }
        is_exact
    }
}

#[test]
fn damage_to_a_segment_never_changes_a_figure_unnoticed() {
    let (hot, mut rng) = (HotBackup::new(), rng());
    let (records, expected) = (hot.sample_records(), hot.run("table", "recovered", &[CHANGED]));
    let mut refused = 0;
    for _ in 0..CASES {
        let Record { segment, offset, bytes } = &records[rng.usize(..records.len())];
        let page = offset - offset % PAGE_BYTES;
        let (file, mut before) = (writable(segment), vec![0; PAGE_BYTES as usize]);
        fs::File::open(segment).unwrap().read_exact_at(&mut before, page).unwrap();
        let (mut after, start) = (before.clone(), (offset - page) as usize);
        let kind = rng.u8(..4);
        match kind {
            0 => after[start + rng.usize(..bytes.len())] ^= 1 << rng.u8(..8),
            1 => after[rng.usize(..24)] ^= 1 << rng.u8(..8),
            2 => after[start..].fill(0),
            _ => rng.fill(&mut after[start..]),
        }
        file.write_all_at(&after, page).unwrap();
        let case = format!("damage {kind} at {offset} of {}", segment.display());
        refused += usize::from(!hot.is_exact(&expected.json(), &case));
        file.write_all_at(&before, page).unwrap();
    }
    assert!(refused > CASES / 2, "only {refused} cases were refused");
}

/// A changed record with a valid CRC can describe another valid change, so the figures may differ.
#[test]
fn a_changed_record_with_a_valid_crc_causes_no_panic_or_hang() {
    let (hot, mut rng) = (HotBackup::new(), rng());
    let (records, mut replayed) = (hot.sample_records(), 0);
    for _ in 0..CASES {
        let Record { segment, offset, bytes } = &records[rng.usize(..records.len())];
        let mut changed = bytes.clone();
        // Block references are near the start of a record, and the main data is near its end.
        let near = rng.usize(..bytes.len().min(64));
        let at = if rng.bool() { near } else { bytes.len() - 1 - near };
        changed[at] = [0, 0xFF, rng.u8(..)][rng.usize(..3)];
        let crc = crc32c::crc32c(&changed[RECORD_HEADER_BYTES..]);
        let crc = crc32c::crc32c_append(crc, &changed[..RECORD_CRC_AT]);
        changed[RECORD_CRC_AT..RECORD_HEADER_BYTES].copy_from_slice(&crc.to_le_bytes());

        writable(segment).write_all_at(&changed, *offset).unwrap();
        let run = hot.survive(&format!("byte {at} of the record at {offset} of {segment:?}"));
        replayed += usize::from(run.status != 2 && run.json()["cluster"]["consistent"] == true);
        writable(segment).write_all_at(bytes, *offset).unwrap();
    }
    assert!(replayed > CASES / 4, "only {replayed} cases passed the checks of the reader");
}

/// These files have no checksum. A standby's backup is the harder case, because no WAL record
/// repeats its start.
#[test]
fn damage_to_the_label_or_the_history_never_changes_a_figure_unnoticed() {
    let (hot, mut rng) = (HotBackup::with_timeline_switch(), rng());
    let (expected, mut refused) = (hot.run("table", "recovered", &[CHANGED]).json(), 0);
    for file in [hot.path("data/backup_label"), hot.wal(HISTORY)] {
        let before = fs::read(&file).unwrap();
        let digits: Vec<_> = (0..before.len()).filter(|&at| before[at].is_ascii_digit()).collect();
        for _ in 0..CASES / 2 {
            let (mut after, at) = (before.clone(), rng.usize(..before.len()));
            match rng.u8(..6) {
                0 => after.truncate(at),
                1 => after[at] = rng.u8(..),
                2 => _ = after.remove(at),
                _ => after[digits[rng.usize(..digits.len())]] = rng.digit(10) as u8,
            }
            fs::write(&file, &after).unwrap();
            refused += usize::from(!hot.is_exact(&expected, &String::from_utf8_lossy(&after)));
        }
        fs::write(&file, before).unwrap();
    }
    assert!((1..CASES).contains(&refused), "{refused} cases were refused");
}
