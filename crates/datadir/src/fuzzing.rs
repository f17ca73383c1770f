//! Exposes private parsers to the targets in `fuzz/`. Only `cargo fuzz` builds this module.

use std::path::Path;

use pagefile::{FileSpan, Layout, ScanOptions};

use crate::Encoding;
use crate::catalog::entry::{parse_bool, parse_int, parse_options};
use crate::catalog::rows::parse_map;
use crate::source::incremental::Chain;
use crate::source::manifest::postgres::read_manifest;
use crate::source::repository::barman::info::BarmanInfo;
use crate::source::repository::pgbackrest::block_map::parse_block_map;
use crate::source::repository::pgbackrest::info::StanzaInfo;
use crate::source::repository::pgbackrest::manifest::{BlockSizes, Manifest};
use crate::source::repository::tool::parse_time;
use crate::source::repository::walg::delta::{FilesMetadata, Sentinel, apply_increment, read_json};
use crate::source::tablespaces::parse_tablespace_map;

/// The encoding that has this number in `pg_database`.
pub fn encoding(id: u32) -> Encoding {
    Encoding(id)
}

/// Parses `bytes` as a `pg_filenode.map` with this many slots.
pub fn relation_map(bytes: &[u8], slots: usize) {
    let _ = parse_map(bytes, slots);
}

/// Parses `array` as `reloptions`, and then parses each value as an integer and as a boolean.
pub fn storage_parameters(array: &[u8]) {
    for (_, value) in parse_options(array).unwrap_or_default() {
        let _ = (parse_int(&value), parse_bool(&value));
    }
}

/// Parses `bytes` as a `tablespace_map`, by the rules of old and of new servers.
pub fn tablespace_map(bytes: &[u8]) {
    parse_tablespace_map(bytes, false);
    parse_tablespace_map(bytes, true);
}

/// Reads `bytes` as a `backup_manifest`, and looks up what it lists. Returns whether it is valid.
pub fn manifest(bytes: &[u8]) -> bool {
    let read = read_manifest(&FileSpan::from_bytes(bytes.to_vec()), &ScanOptions::new());
    let Ok(Ok(manifest)) = read else { return false };
    for at in 0..manifest.files.len() {
        let path = manifest.files.get(at).path;
        assert_eq!(manifest.files.position(path), Some(at));
        assert!(path.is_relative() && !path.iter().any(|name| name == ".."));
        manifest.files.names_in(path.parent().unwrap_or(Path::new("")));
    }
    true
}

/// Combines backups, given newest first, into an incremental chain.
pub fn chain(
    backups: Vec<std::sync::Arc<dyn pagefile::Files>>,
    layout: Layout,
) -> impl pagefile::Files {
    Chain { backups, layout }
}

/// Reads `bytes` as a manifest and as an info file of pgBackRest.
pub fn pgbackrest_manifest(bytes: &[u8]) {
    let _ = StanzaInfo::read(bytes);
    let Ok(manifest) = Manifest::read(bytes) else { return };
    assert_eq!(manifest.files.len(), manifest.places.len());
    for (at, place) in manifest.places.iter().enumerate() {
        let stored =
            Path::new(&manifest.references[place.reference]).join(manifest.files.get(at).path);
        assert!(stored.is_relative() && !stored.iter().any(|name| name == ".."));
    }
}

/// Reads `map` as a block map of pgBackRest, and checks what the reader of blocks relies on.
pub fn pgbackrest_block_map(map: &[u8], pages_per_block: u8, hash_size: u8) {
    let (block_size, hash_size) =
        (8192 * (1 + u64::from(pages_per_block)), 1 + usize::from(hash_size % 16));
    let blocks = BlockSizes { block_size, map_size: map.len() as u64, hash_size };
    let mut held = std::collections::HashMap::new();
    for piece in parse_block_map(map, blocks).unwrap_or_default() {
        let before = held.insert(piece.super_block.reference, piece.super_block);
        assert!(!piece.resumes || before == Some(piece.super_block));
        assert!(!piece.bytes.is_empty() && piece.bytes.end as u64 <= piece.super_block.plain_size);
        assert_eq!(
            map[piece.hashes].len(),
            piece.bytes.len().div_ceil(block_size as usize) * hash_size
        );
    }
}

/// Reads `bytes` as each of WAL-G's JSON files, and as an increment.
pub fn walg(bytes: &[u8]) {
    if let Ok(sentinel) = read_json::<Sentinel>(bytes) {
        sentinel.start_time.as_deref().map(parse_time);
    }
    let _ = read_json(bytes).map(FilesMetadata::into_lists);
    // Give the increment the length that its header implies, which the fuzzer would seldom find.
    let count = bytes.get(12).map_or(0, |&count| usize::from(count % 8));
    let mut increment = bytes.to_vec();
    increment.resize(16 + count * (4 + 8192), 1);
    let older = FileSpan::from_bytes(vec![2; 3 * 8192]);
    if let Ok(file) = apply_increment(&older, &FileSpan::from_bytes(increment)) {
        assert!(bytes.get(4..12).is_none_or(|size| size == file.size().to_le_bytes()));
        file.read(0..10 * 8192).expect("it is in memory");
    }
}

/// Reads `bytes` as Barman's `backup.info`.
pub fn barman_info(bytes: &[u8]) {
    let info = BarmanInfo::parse(&String::from_utf8_lossy(bytes));
    info.tablespaces();
    info.get("begin_time").map(parse_time);
}
