//! Compares each replayed page with the page image that `wal_consistency_checking` logs.
//!
//! With that setting, each record carries an image of the page after the change. Our page must
//! equal it, except in the bytes that the server's own check masks (`verifyBackupPageConsistency`).

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use pagefile::ForkKind;

use super::open;
use super::recovered::assert_same_page;

const BLOCK: usize = 8192;

// Resource manager IDs, from `rmgrlist.h`.
const TRANSACTION: u8 = 1;
const STORAGE: u8 = 2;
const CLOG: u8 = 3;
const DATABASE: u8 = 4;
const TABLESPACE: u8 = 5;
const MULTIXACT: u8 = 6;
const RELATION_MAP: u8 = 7;
const HEAP2: u8 = 9;
const HEAP: u8 = 10;
const BTREE: u8 = 11;
const HASH: u8 = 12;
pub const GIN: u8 = 13;
pub const GIST: u8 = 14;
const SEQUENCE: u8 = 15;
pub const SPGIST: u8 = 16;
pub const BRIN: u8 = 17;
pub const GENERIC: u8 = 20;

/// The records whose redo must be checked: the resource manager, the record type, the block IDs,
/// and the first and last major version that writes the record.
#[rustfmt::skip]
const PAGE_RECORDS: &[(u8, u8, &[u8], [u32; 2])] = &[
    (HEAP, 0x00, &[0], ALL), (HEAP, 0x80, &[0], ALL), (HEAP, 0x10, &[0], ALL),
    (HEAP, 0x20, &[0, 1], ALL), (HEAP, 0xA0, &[0, 1], ALL), (HEAP, 0x40, &[0], ALL),
    (HEAP, 0x50, &[0], ALL), (HEAP, 0x60, &[0], ALL), (HEAP, 0x70, &[0], ALL),
    (HEAP2, 0x10, &[0], ALL), (HEAP2, 0x20, &[0], ALL), (HEAP2, 0x30, &[0], [14, 99]),
    (HEAP2, 0x40, &[1], [12, 18]), (HEAP2, 0x50, &[0], ALL), (HEAP2, 0xD0, &[0], ALL),
    (HEAP2, 0x60, &[0], ALL),
    (BTREE, 0x00, &[0], ALL), (BTREE, 0x10, &[0, 1], ALL), (BTREE, 0x20, &[0, 1, 2], ALL),
    (BTREE, 0x30, &[0, 1, 2, 3], ALL), (BTREE, 0x40, &[0, 1, 2, 3], ALL),
    (BTREE, 0x50, &[0], [13, 99]), (BTREE, 0x60, &[0], [13, 99]), (BTREE, 0x70, &[0], ALL),
    (BTREE, 0x80, &[0, 1, 2, 3], ALL), (BTREE, 0x90, &[0, 2, 4], ALL), (BTREE, 0xA0, &[0, 1, 2], ALL),
    (BTREE, 0xB0, &[0, 1], ALL), (BTREE, 0xC0, &[0], ALL), (BTREE, 0xE0, &[0], ALL),
    (HASH, 0x00, &[0], ALL), (HASH, 0x10, &[0, 1], ALL), (HASH, 0x20, &[0, 1], ALL),
    (HASH, 0x30, &[0, 1, 2, 4], ALL), (HASH, 0x40, &[0, 1, 2], ALL), (HASH, 0x60, &[0, 1], ALL),
    (HASH, 0x70, &[1, 2], ALL), (HASH, 0x80, &[1, 3, 5, 6], ALL), (HASH, 0x90, &[1], ALL),
    (HASH, 0xA0, &[0], ALL), (HASH, 0xB0, &[0], ALL), (HASH, 0xC0, &[0, 1], ALL),
    (GIN, 0x10, &[0], ALL), (GIN, 0x20, &[0, 1], ALL), (GIN, 0x30, &[3], ALL), (GIN, 0x50, &[0, 1, 2], ALL),
    (GIN, 0x60, &[0, 1], ALL), (GIN, 0x70, &[0], ALL), (GIN, 0x80, &[0, 1, 2], ALL), (GIN, 0x90, &[0], ALL),
    (GIST, 0x00, &[0, 1], ALL), (GIST, 0x10, &[0], ALL), (GIST, 0x30, &[0, 1, 2, 3], ALL), (GIST, 0x60, &[0, 1], ALL),
    (SPGIST, 0x10, &[0, 1], ALL), (SPGIST, 0x20, &[0, 1, 2], ALL), (SPGIST, 0x30, &[0, 1, 2], ALL),
    (SPGIST, 0x40, &[0, 1], ALL), (SPGIST, 0x50, &[0, 1, 2, 3], ALL), (SPGIST, 0x60, &[0], ALL),
    (SPGIST, 0x70, &[0], ALL), (SPGIST, 0x80, &[0], ALL),
    (BRIN, 0x00, &[0], ALL), (BRIN, 0x10, &[0, 1], ALL), (BRIN, 0x90, &[0, 1], ALL), (BRIN, 0x20, &[0, 1, 2], ALL),
    (BRIN, 0xA0, &[0, 1, 2], ALL), (BRIN, 0x30, &[0], ALL), (BRIN, 0x40, &[0, 1], ALL), (BRIN, 0x50, &[0, 1], ALL),
    (SEQUENCE, 0x00, &[0], ALL), (GENERIC, 0x00, &[0], ALL),
];

/// The records that must change a page of the visibility map. If one does not name that page, its
/// effect is checked by the next image of the page.
#[rustfmt::skip]
const MAP_RECORDS: &[(u8, &[u8], [u32; 2])] = &[
    (HEAP, &[0x00, 0x10, 0x20, 0x40, 0x60], ALL), (HEAP2, &[0x50], ALL), (HEAP2, &[0x40], [12, 18]),
    (HEAP2, &[0x20, 0x30], [19, 99]),
];

/// The records that change no page, or have only images. The workload must produce them, because `recovered.rs` checks
/// their effect after the same workload. The truncation of `pg_xact` and `pg_multixact` has its own
/// test.
#[rustfmt::skip]
const OTHER_RECORDS: &[(u8, &[u8], [u32; 2])] = &[
    (TRANSACTION, &[0x00, 0x10, 0x20, 0x30, 0x40], ALL), (STORAGE, &[0x10, 0x20], ALL),
    (CLOG, &[0x00], ALL), (DATABASE, &[0x00, 0x10], ALL), (DATABASE, &[0x20], [15, 99]),
    (TABLESPACE, &[0x00, 0x10], [13, 99]), (MULTIXACT, &[0x00, 0x10, 0x20], ALL),
    (RELATION_MAP, &[0x00], ALL), (GIN, &[0x40], ALL),
];

const ALL: [u32; 2] = [12, 99];

/// The types of record that a WAL has, by resource manager.
pub struct Seen {
    all: BTreeSet<(u8, u8)>,
    /// Those whose page was compared with an image, with the block's ID.
    pub compared: BTreeSet<(u8, u8, u8)>,
    changed_map: BTreeSet<(u8, u8)>,
}

/// Asserts that each record gives the page that it has logged.
pub fn compare(data_dir: &Path, major: u32) -> Seen {
    let (files, cluster, wal) = open(data_dir);
    let mut pages = HashMap::new();
    let (mut records, mut checked, mut count) = (BTreeSet::new(), BTreeSet::new(), 0);
    let mut changed_map = BTreeSet::new();
    let (mut logged, mut masked) = (vec![0; BLOCK], vec![0; BLOCK]);
    let visit = |record: &wal::inspect::RecordView<'_>| {
        let (rmgr, info) = (record.rmgr, record.info);
        records.insert((rmgr, info & 0x70));
        // A truncation changes the visibility map without a reference to any block.
        if (rmgr, info) == (STORAGE, 0x20) {
            pages.retain(|(path, _): &(PathBuf, _), _| !path.to_str().unwrap().ends_with("_vm"));
        }
        for block in record.blocks() {
            let key = (block.path(), block.block);
            let place = || format!("{} ({rmgr}, {info:#x}), ID {} {key:?}", record.start, block.id);
            let has_image = block.restore_image(&mut logged).map(Result::unwrap).is_some();
            let known = pages.remove(&key).or(block.will_init.then(|| vec![0; BLOCK]));
            let redone = known.and_then(|mut page| {
                block.redo(&mut page)?.unwrap_or_else(|why| panic!("{}: {why}", place()));
                Some(page)
            });
            // Continue from our own page, so that errors accumulate as they would in a real replay.
            let Some(page) = redone else {
                pages.extend(has_image.then(|| (key, logged.clone())));
                continue;
            };
            if block.fork == ForkKind::VisibilityMap {
                changed_map.insert((rmgr, info & 0x70));
                // The server's mask would hide all bits of a map, so only the LSN is masked here.
                logged[..8].copy_from_slice(&page[..8]);
                if has_image {
                    assert_same_page(&page, &logged, place);
                }
            } else if has_image {
                masked.copy_from_slice(&page);
                mask(&mut masked, rmgr, block.block, major);
                mask(&mut logged, rmgr, block.block, major);
                assert_same_page(&masked, &logged, place);
                checked.insert((rmgr, info, block.id));
                count += 1;
            }
            pages.insert(key, page);
        }
    };
    wal::inspect::for_each_record(&*files, &cluster, &wal, visit).unwrap();
    println!("{count} page changes match their logged images");
    Seen { all: records, compared: checked, changed_map }
}

/// Like [`compare`], and also asserts that every type of record has occurred.
pub fn check(data_dir: &Path, major: u32) {
    let Seen { all: records, compared: checked, changed_map } = compare(data_dir, major);
    let applies = |[first, last]: [u32; 2]| (first..=last).contains(&major);
    let mut missing = Vec::new();
    for &(rmgr, info, ids, _) in PAGE_RECORDS.iter().filter(|it| applies(it.3)) {
        let ids = ids.iter().filter(|&&id| !checked.contains(&(rmgr, info, id)));
        missing.extend(ids.map(|id| format!("({rmgr}, {info:#x}) block {id}")));
    }
    for (expected, found, what) in
        [(OTHER_RECORDS, records, ""), (MAP_RECORDS, changed_map, " on a map")]
    {
        for &(rmgr, types, _) in expected.iter().filter(|it| applies(it.2)) {
            let types = types.iter().filter(|&&info| !found.contains(&(rmgr, info)));
            missing.extend(types.map(|info| format!("({rmgr}, {info:#x}){what}")));
        }
    }
    assert!(missing.is_empty(), "the workload lacks {missing:?}");
}

fn u16_at(page: &[u8], at: usize) -> usize {
    u16::from_le_bytes([page[at], page[at + 1]]).into()
}

fn clear_bits(page: &mut [u8], at: usize, bits: usize) {
    let value = (u16_at(page, at) & !bits) as u16;
    page[at..at + 2].copy_from_slice(&value.to_le_bytes());
}

/// Clears the bytes and bits that a primary changes without logging them. This follows `heap_mask`,
/// `btree_mask` and the functions of the other resource managers.
fn mask(page: &mut [u8], rmgr: u8, block: u32, major: u32) {
    let [lower, upper, special] = [12, 14, 16].map(|at| u16_at(page, at));
    // The LSN, the checksum, and the free space.
    page[..10].fill(0);
    // A page of BRIN's range map has its data there.
    if rmgr != BRIN || u16_at(page, special + 6) != 0xF092 {
        page[lower..upper].fill(0);
    }
    if matches!(rmgr, SEQUENCE | GENERIC) {
        return;
    }
    // The hint flags in `pd_flags`, and `pd_prune_xid`.
    clear_bits(page, 10, 0x7);
    page[20..24].fill(0);
    let pointers = (24..lower).step_by(4);
    let hide_dead_marks =
        |page: &mut [u8]| pointers.clone().for_each(|at| clear_bits(page, at + 1, 0x180));
    let hide_contents = |page: &mut [u8]| {
        page[12..16].fill(0);
        page[24..].fill(0);
    };
    match rmgr {
        HEAP | HEAP2 => {
            for (at, number) in pointers.clone().zip(1..) {
                let (start, len) = (u16_at(page, at) & 0x7FFF, u16_at(page, at + 2) >> 1);
                if len > 0 {
                    mask_tuple(&mut page[start..start + len], block, number);
                    page[start + len..start + len.next_multiple_of(8)].fill(0);
                }
            }
        }
        BTREE => {
            match u16_at(page, special + 12) {
                deleted if deleted & 0x04 != 0 && major < 14 => hide_contents(page),
                leaf if leaf & 0x01 != 0 => hide_dead_marks(page),
                _ => {}
            }
            // BTP_SPLIT_END and BTP_HAS_GARBAGE, and then the vacuum cycle ID.
            clear_bits(page, special + 12, 0x60);
            page[special + 14..].fill(0);
        }
        HASH => {
            match u16_at(page, special + 12) & 0x0F {
                0 => hide_contents(page),
                1 | 2 => hide_dead_marks(page),
                _ => {}
            }
            // LH_PAGE_HAS_DEAD_TUPLES.
            clear_bits(page, special + 12, 0x80);
        }
        GIN if u16_at(page, special + 6) & 0x04 != 0 => hide_contents(page),
        GIST => {
            if u16_at(page, special + 12) & 0x03 == 0x01 {
                hide_dead_marks(page);
            }
            // The NSN, and then F_FOLLOW_RIGHT and F_HAS_GARBAGE. Before PostgreSQL 19, redo also
            // sets F_TUPLES_DELETED where the primary does not, which `recovered.rs` confirms.
            page[special..special + 8].fill(0);
            clear_bits(page, special + 12, if major < 19 { 0x1C } else { 0x18 });
        }
        // BRIN_EVACUATE_PAGE.
        BRIN => clear_bits(page, special + 4, 0x01),
        _ => {}
    }
}

fn mask_tuple(tuple: &mut [u8], block: u32, number: u16) {
    // The hint bits in `t_infomask`, and the command ID.
    let is_frozen = u16_at(tuple, 20) & 0x0300 == 0x0300;
    clear_bits(tuple, 20, if is_frozen { 0x0C00 } else { 0xFFF0 });
    tuple[8..12].fill(0);
    // A speculative insertion has a token in `t_ctid`, where redo stores the tuple's own TID.
    if u16_at(tuple, 16) == 0xFFFE {
        tuple[12..16].copy_from_slice(&block.rotate_left(16).to_le_bytes());
        tuple[16..18].copy_from_slice(&number.to_le_bytes());
    }
}
