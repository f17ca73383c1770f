//! Fuzzes WAL replay. The input is a version, the position and value of one damaged byte, and WAL
//! records that are each preceded by their length.
//!
//! The records are given correct links, CRCs and page headers, which the fuzzer would never find by
//! itself. Then the byte is damaged, the WAL is replayed over a cluster, and the files that it
//! refers to are read. The same WAL is also checked as an archive.
#![no_main]

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use pagefile::{Cluster, Directory, FileSpan, Files, Lsn, ScanOptions};
use pgscan_fuzz::{fixture, scan_options};
use wal::{RecoveryPoint, WalSource};

/// Major versions with their `XLOG_PAGE_MAGIC`. The input's first byte selects one.
const VERSIONS: [(u32, u16); 4] = [(12, 0xD101), (15, 0xD110), (18, 0xD118), (19, 0xD122)];
const PAGE: usize = 1024;
const SEGMENT: usize = 1 << 20;
/// The WAL starts on the last page of a segment, so that most inputs continue into the next one.
const START: usize = 2 * SEGMENT - PAGE;

static CLUSTERS: LazyLock<[(Arc<dyn Files>, Cluster); 4]> = LazyLock::new(|| {
    VERSIONS.map(|(major, _)| {
        let files: Arc<dyn Files> = Arc::new(Directory::new(fixture(major)));
        let mut cluster = Cluster::read(&*files).unwrap();
        let control = &mut cluster.control;
        (control.redo, control.recovery.checkpoint) =
            (Lsn(START as u64 + 24), Lsn(START as u64 + 24));
        control.recovery.wal_segment_size = SEGMENT as u32;
        control.recovery.wal_page_size = PAGE as u32;
        (files, cluster)
    })
});

/// The WAL, starting at [`START`].
struct Wal {
    magic: u16,
    system_identifier: u64,
    bytes: Vec<u8>,
}

impl Wal {
    fn page_header(&self, lsn: usize, remaining: usize) -> Vec<u8> {
        let is_first = lsn.is_multiple_of(SEGMENT);
        let flags = u16::from(remaining > 0) | u16::from(is_first) << 1;
        let mut header = [self.magic.to_le_bytes(), flags.to_le_bytes()].concat();
        header.extend(1_u32.to_le_bytes());
        header.extend([lsn as u64, remaining as u64].map(u64::to_le_bytes).concat());
        if is_first {
            header.extend(self.system_identifier.to_le_bytes());
            header.extend([SEGMENT as u32, PAGE as u32].map(u32::to_le_bytes).concat());
        }
        header
    }

    fn start_page_if_full(&mut self, remaining: usize) {
        if self.bytes.len().is_multiple_of(PAGE) {
            self.bytes.extend(self.page_header(START + self.bytes.len(), remaining));
        }
    }

    /// Appends a record, and returns its LSN.
    fn append(&mut self, record: &[u8], previous: u64) -> u64 {
        let mut record = record.to_vec();
        let len = record.len() as u32;
        record[..4].copy_from_slice(&len.to_le_bytes());
        record[8..16].copy_from_slice(&previous.to_le_bytes());
        let crc = crc32c::crc32c_append(crc32c::crc32c(&record[24..]), &record[..20]);
        record[20..24].copy_from_slice(&crc.to_le_bytes());

        self.start_page_if_full(0);
        let (lsn, mut rest) = (START + self.bytes.len(), &record[..]);
        while !rest.is_empty() {
            self.start_page_if_full(rest.len());
            let room = PAGE - self.bytes.len() % PAGE;
            self.bytes.extend(rest.split_off(..room.min(rest.len())).unwrap());
        }
        self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
        lsn as u64
    }
}

impl WalSource for Wal {
    fn names(&self) -> io::Result<Vec<String>> {
        Ok((1..=2).map(|segment| format!("00000001{segment:016X}")).collect())
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        let all = FileSpan::from_bytes(self.bytes.clone());
        match self.names()?.iter().position(|it| it == name) {
            Some(0) => {
                let mut segment = pagefile::span::Splice::new();
                let header = FileSpan::from_bytes(self.page_header(SEGMENT, 0));
                segment.push(&header, 0..(SEGMENT - PAGE) as u64);
                segment.push(&all, 0..PAGE as u64);
                Ok(segment.finish())
            }
            Some(_) => Ok(all.slice(PAGE as u64..all.size())),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// An archive has only whole segments.
    fn stream(&self, name: &str, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.open(name)?.reader(options).chain(io::repeat(0)).take(SEGMENT as u64)))
    }
}

fuzz_target!(|input: &[u8]| {
    let Some((&[version, low, high, damage], mut rest)) = input.split_first_chunk() else { return };
    let version = usize::from(version) % VERSIONS.len();
    let (files, cluster) = &CLUSTERS[version];
    let system_identifier = cluster.control.system_identifier;
    let mut wal = Wal { magic: VERSIONS[version].1, system_identifier, bytes: Vec::new() };

    let (mut previous, mut blocks) = (0, Vec::<(PathBuf, u32)>::new());
    while let Some((&len, after)) = rest.split_first_chunk() {
        let record;
        (record, rest) = after.split_at(usize::from(u16::from_le_bytes(len)).min(after.len()));
        if record.len() >= 24 {
            previous = wal.append(record, previous);
            wal::inspect::with_record(cluster.control.version, record, |record| {
                blocks.extend(record.blocks().map(|block| (block.path(), block.block)));
            });
        }
    }
    wal.bytes.resize(wal.bytes.len().next_multiple_of(PAGE), 0);
    if let Some(byte) = wal.bytes.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
        *byte ^= damage;
    }

    if wal.bytes.len() > PAGE {
        let mut start = RecoveryPoint::default();
        (start.timeline, start.end) = (1, Lsn(2 * SEGMENT as u64 + 8));
        _ = wal::check_archive(&cluster.control, start, &wal, &[], &scan_options());
    }
    let Ok(replayed) = wal::replay(Arc::clone(files), cluster, &wal, &scan_options()) else {
        return;
    };
    let files = &*replayed.files;
    let read = |path: &Path, block: u64| files.find(path)?.read(block * 8192..(block + 2) * 8192);
    assert!(Cluster::read(files).unwrap().trust.is_exact());
    blocks.sort();
    blocks.dedup();
    for (path, block) in blocks.iter().take(8) {
        let (segment, block) = (block >> 17, u64::from(block & 0x1_FFFF));
        _ = read(
            &if segment == 0 { path.clone() } else { path.with_extension(segment.to_string()) },
            block,
        );
    }
    for directory in [
        "pg_xact",
        "pg_multixact/offsets",
        "pg_multixact/members",
        "pg_twophase",
        "base",
        "pg_tblspc",
        "global",
    ] {
        let directory = Path::new(directory);
        for name in files.list(directory).unwrap_or_default().iter().rev().take(3) {
            _ = (read(&directory.join(name), 0), read(&directory.join(name), 30));
        }
    }
});
