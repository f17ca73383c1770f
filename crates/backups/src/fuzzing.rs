//! Private parsers, for the targets in `fuzz/`. Only `cargo fuzz` builds this.

use std::path::Path;

use pagefile::{FileSpan, Layout, ScanOptions};

use crate::{incremental, manifest, tablespaces};

/// Reads `bytes` as a `tablespace_map` of an old server and of a new one.
pub fn tablespace_map(bytes: &[u8]) {
    tablespaces::parse_map(bytes, false);
    tablespaces::parse_map(bytes, true);
}

/// Reads `bytes` as a `backup_manifest`, and looks up what it lists. Returns whether it is valid.
pub fn manifest(bytes: &[u8]) -> bool {
    let read = manifest::read(&FileSpan::from_bytes(bytes.to_vec()), &ScanOptions::new());
    let Ok(Ok(manifest)) = read else { return false };
    for at in 0..manifest.files.len() {
        let path = manifest.files.get(at).path;
        assert_eq!(manifest.files.position(path), Some(at));
        assert!(path.is_relative() && !path.iter().any(|name| name == ".."));
        manifest.files.names_in(path.parent().unwrap_or(Path::new("")));
    }
    true
}

/// Puts backups together, the newest first, as an incremental chain.
pub fn chain(
    backups: Vec<std::sync::Arc<dyn pagefile::Files>>,
    layout: Layout,
) -> impl pagefile::Files {
    incremental::Chain::new(backups, layout)
}
