//! The faults that the tests inject into the relations of a stopped cluster.

use std::fs;
use std::path::PathBuf;

use fastrand::Rng;

use super::pages::{
    BLOCK, FLAGS, LEFT, LEVEL, LOWER, LP_DEAD, LP_NORMAL, LP_REDIRECT, Pages, RIGHT,
};

/// The offset of the key in an index tuple that has no NULLs.
const KEY: usize = 8;
/// The offset of `btm_fastroot` in a B-tree's metapage.
const FAST_ROOT: usize = 40;
const BTP_LEAF: usize = 0x01;
const BTP_DELETED: usize = 0x04;
const BTP_HALF_DEAD: usize = 0x10;
const BTP_HAS_GARBAGE: usize = 0x40;
const BTP_HAS_FULLXID: usize = 0x100;
const LH_OVERFLOW_PAGE: usize = 0x01;

/// Creates and fills the table `{t}`. Its keys are even, so that a key can be changed by one and
/// still be in order. The outdated copies of the files are taken after this.
pub const FIRST_ROWS: &str = "
    CREATE TABLE {t} (k int, few int, label text, v int) WITH (fillfactor = 70);
    INSERT INTO {t} SELECT 4 * n, n % 5, 'label ' || n, 0 FROM generate_series(1, 600) n;
    CREATE INDEX {t}_i ON {t} {index};";
/// Splits index pages, and leaves redirect line pointers in the table.
pub const LATER_ROWS: &str = "
    INSERT INTO {t} SELECT 4 * n + 2, n % 5, 'later ' || n, 0 FROM generate_series(1, 600) n;
    UPDATE {t} SET v = 1 WHERE k % 40 = 0;
    VACUUM {t};";

pub const BTREE: &str = "(k) WITH (fillfactor = 10)";
/// An index with full pages, which [`LATER_ROWS`] will split.
const PACKED: &str = "(k) WITH (fillfactor = 100)";
pub const LISTS: &str = "(few) WITH (fillfactor = 10)";
pub const TEXT: &str = "(label DESC) INCLUDE (few) WITH (fillfactor = 10)";
const HASH: &str = "USING hash ((few / 5))";
const HASH_OF_KEY: &str = "USING hash (k)";
const GIN: &str = "USING gin ((ARRAY[k, few])) WITH (fastupdate = off)";
const GIST: &str = "USING gist (point(k, few))";
const SPGIST: &str = "USING spgist (point(k, few))";
const BRIN: &str = "USING brin (k)";

/// The files of one table that a fault can be injected into.
pub struct TableFiles {
    pub table: PathBuf,
    pub index: PathBuf,
    pub sequence: PathBuf,
    /// The content of the index's file before [`LATER_ROWS`].
    pub old_index: Vec<u8>,
    pub old_table: Vec<u8>,
    pub rng: Rng,
}

impl TableFiles {
    pub fn index(&mut self, edit: impl FnOnce(&mut Pages, &mut Rng)) {
        let mut pages = Pages::read(&self.index);
        edit(&mut pages, &mut self.rng);
        pages.save();
    }

    pub fn table(&mut self, edit: impl FnOnce(&mut Pages, &mut Rng)) {
        let mut pages = Pages::read(&self.table);
        edit(&mut pages, &mut self.rng);
        pages.save();
    }

    fn leaf(&mut self, edit: impl FnOnce(&mut Pages, usize)) {
        self.index(|pages, rng| {
            let leaf = pages.inner_leaf(rng);
            edit(pages, leaf);
        });
    }

    /// Calls `edit` with the block of a leaf and the offset of one of its entries.
    fn entry(&mut self, edit: impl FnOnce(&mut Pages, usize, usize)) {
        self.leaf(|pages, leaf| edit(pages, leaf, pages.item(leaf, 3).start));
    }

    /// Calls `edit` with the block and the offset of a tuple that has never been updated.
    fn tuple(&mut self, edit: impl FnOnce(&mut Pages, usize, usize)) {
        self.table(|pages, rng| {
            let block = pages.any(rng, |block| pages.state(block, 1) == LP_NORMAL);
            edit(pages, block, pages.item(block, 1).start);
        });
    }

    /// Calls `edit` with the block and the number of a redirect line pointer.
    fn redirect(&mut self, edit: impl FnOnce(&mut Pages, usize, usize)) {
        self.table(|pages, rng| {
            let find = |block| {
                (1..=pages.item_count(block)).find(|&it| pages.state(block, it) == LP_REDIRECT)
            };
            let block = pages.any(rng, |block| find(block).is_some());
            let number = find(block).unwrap();
            edit(pages, block, number);
        });
    }

    fn lose_visibility_map(&self) {
        fs::remove_file(format!("{}_vm", self.table.display())).unwrap();
    }
}

/// Which run of `verify` must find a fault.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Default,
    Deep,
    /// The default run. The fault is injected only if the cluster has checksums.
    Checksum,
}

pub struct Fault {
    pub name: &'static str,
    pub index: &'static str,
    pub depth: Depth,
    /// The `kind` that one of the problems must have.
    pub kind: &'static str,
    pub apply: fn(&mut TableFiles),
}

pub fn all() -> Vec<Fault> {
    let groups = [files(), btree_links(), other_indexes(), entries(), tuples()];
    let fault = |(name, index, depth, kind, apply)| Fault { name, index, depth, kind, apply };
    groups.into_iter().flatten().map(fault).collect()
}

type Row = (&'static str, &'static str, Depth, &'static str, fn(&mut TableFiles));

fn files() -> Vec<Row> {
    use Depth::*;
    vec![
        ("index lost", BTREE, Default, "missing", |it| fs::remove_file(&it.index).unwrap()),
        ("table lost", BTREE, Default, "missing", |it| fs::remove_file(&it.table).unwrap()),
        ("index emptied", BTREE, Default, "invalid_page", |it| {
            it.index(|pages, _| pages.truncate(0))
        }),
        ("index truncated", BTREE, Default, "structure", |it| {
            it.index(|pages, _| pages.truncate(pages.count() - 1));
        }),
        ("vacuumed table truncated", BTREE, Default, "file_length", |it| {
            it.table(|pages, _| pages.truncate(2))
        }),
        ("table without a map truncated", BTREE, Default, "file_length", |it| {
            it.lose_visibility_map();
            it.table(|pages, _| pages.truncate(2));
        }),
        ("vacuumed table's page zeroed", BTREE, Default, "structure", |it| {
            it.table(|pages, rng| pages.page(rng.usize(..4)).fill(0));
        }),
        ("page of a table without a map zeroed", BTREE, Deep, "index_entries", |it| {
            it.lose_visibility_map();
            it.table(|pages, rng| pages.page(rng.usize(..4)).fill(0));
        }),
        ("table and index swapped", BTREE, Default, "invalid_page", |it| {
            let (table, index) = (fs::read(&it.table).unwrap(), fs::read(&it.index).unwrap());
            fs::write(&it.table, index).and_then(|()| fs::write(&it.index, table)).unwrap();
        }),
        ("stale index", PACKED, Deep, "index_entries", |it| {
            fs::write(&it.index, &it.old_index).unwrap();
        }),
        ("stale table", BTREE, Default, "file_length", |it| {
            fs::write(&it.table, &it.old_table).unwrap();
        }),
        ("stale leaf from before a split", PACKED, Default, "structure", |it| {
            let old = it.old_index[BLOCK..][..BLOCK].to_vec();
            it.index(|pages, _| pages.page(1).copy_from_slice(&old));
        }),
        ("stale leaf", BTREE, Deep, "index_entries", |it| {
            let old = it.old_index[BLOCK..][..BLOCK].to_vec();
            it.index(|pages, _| pages.page(1).copy_from_slice(&old));
        }),
        ("bit flipped in free space", BTREE, Checksum, "page_checksum", |it| {
            let mut pages = Pages::read(&it.index);
            pages.page(1)[4000] ^= 1 << it.rng.u8(..8);
            pages.save_raw();
        }),
        ("table's pages swapped", BTREE, Checksum, "page_checksum", |it| {
            let mut pages = Pages::read(&it.table);
            pages.bytes[..2 * BLOCK].rotate_left(BLOCK);
            pages.save_raw();
        }),
        ("sequence emptied", BTREE, Default, "file_length", |it| {
            fs::write(&it.sequence, "").unwrap()
        }),
        ("sequence zeroed", BTREE, Default, "invalid_page", |it| {
            fs::write(&it.sequence, [0; BLOCK]).unwrap();
        }),
        ("sequence replaced by a table's page", BTREE, Default, "invalid_page", |it| {
            fs::write(&it.sequence, &it.old_table[..BLOCK]).unwrap();
        }),
    ]
}

fn btree_links() -> Vec<Row> {
    let of = |name, apply: fn(&mut TableFiles)| (name, BTREE, Depth::Default, "structure", apply);
    vec![
        of("leaf zeroed", |it| it.leaf(|pages, leaf| pages.page(leaf).fill(0))),
        of("root zeroed", |it| it.index(|pages, _| pages.page(pages.btree_root()).fill(0))),
        of("right link to the left sibling", |it| {
            it.leaf(|pages, leaf| pages.set_u32(leaf, RIGHT, pages.u32(leaf, LEFT)));
        }),
        of("left link to itself", |it| it.leaf(|pages, leaf| pages.set_u32(leaf, LEFT, leaf))),
        of("leaf left out of the chain", |it| {
            it.leaf(|pages, leaf| {
                let (left, right) = (pages.u32(leaf, LEFT), pages.u32(leaf, RIGHT));
                pages.set_u32(left, RIGHT, right);
                pages.set_u32(right, LEFT, left);
            });
        }),
        of("leaf marked as deleted", |it| {
            it.leaf(|pages, leaf| pages.set_u16(leaf, FLAGS, BTP_LEAF | BTP_DELETED))
        }),
        of("leaves swapped", |it| {
            it.index(|pages, _| pages.bytes[BLOCK..3 * BLOCK].rotate_left(BLOCK))
        }),
        of("high key changed", |it| {
            it.leaf(|pages, leaf| {
                let key = pages.item(leaf, 1).start + KEY;
                pages.page(leaf)[key] ^= 1;
            });
        }),
        of("downlink removed", |it| it.index(|pages, _| pages.remove_item(pages.btree_root(), 4))),
        of("downlink to the wrong leaf", |it| {
            it.index(|pages, _| {
                let root = pages.btree_root();
                pages.set_u16(root, pages.item(root, 5).start + 2, 1);
            });
        }),
        of("root's level changed", |it| {
            it.index(|pages, _| pages.set_u32(pages.btree_root(), LEVEL, 2))
        }),
        of("fast root changed", |it| it.index(|pages, _| pages.set_u32(0, FAST_ROOT, 2))),
        ("leaf marked as half-dead", BTREE, Depth::Default, "invalid_page", |it| {
            it.leaf(|pages, leaf| pages.set_u16(leaf, FLAGS, BTP_LEAF | BTP_HALF_DEAD));
        }),
        ("leaf with the flag of a deleted page", BTREE, Depth::Deep, "invalid_page", |it| {
            it.leaf(|pages, leaf| pages.set_u16(leaf, FLAGS, BTP_LEAF | BTP_HAS_FULLXID));
        }),
        ("root with the flag for dead items", BTREE, Depth::Deep, "invalid_page", |it| {
            it.index(|pages, _| {
                let root = pages.btree_root();
                pages.set_u16(root, FLAGS, pages.u16(root, FLAGS) | BTP_HAS_GARBAGE);
            });
        }),
    ]
}

fn other_indexes() -> Vec<Row> {
    use Depth::*;
    fn empty(files: &mut TableFiles) {
        files.index(|pages, _| pages.truncate(0));
    }
    fn remove_last_page(files: &mut TableFiles) {
        files.index(|pages, _| pages.truncate(pages.count() - 1));
    }
    fn zero_second(files: &mut TableFiles) {
        files.index(|pages, _| pages.page(1).fill(0));
    }
    fn replace_with_table(files: &mut TableFiles) {
        fs::copy(&files.table, &files.index).unwrap();
    }
    fn overflow_page(pages: &Pages, rng: &mut Rng) -> usize {
        pages.any(rng, |block| pages.u16(block, FLAGS) == LH_OVERFLOW_PAGE)
    }
    vec![
        ("hash bucket zeroed", HASH, Default, "structure", zero_second),
        ("hash overflow page zeroed", HASH, Default, "structure", |it| {
            it.index(|pages, rng| pages.page(overflow_page(pages, rng)).fill(0));
        }),
        ("hash chain ended early", HASH, Default, "structure", |it| {
            it.index(|pages, rng| {
                let previous = pages.u32(overflow_page(pages, rng), LEFT);
                pages.set_u32(previous, RIGHT, u32::MAX as usize);
            });
        }),
        ("GIN truncated to one block", GIN, Default, "structure", |it| {
            it.index(|pages, _| pages.truncate(1))
        }),
        ("GIN truncated", GIN, Default, "structure", remove_last_page),
        ("GIN root zeroed", GIN, Default, "structure", zero_second),
        ("GiST emptied", GIST, Default, "file_length", empty),
        ("GiST truncated", GIST, Default, "structure", remove_last_page),
        ("GiST leaf zeroed", GIST, Default, "structure", zero_second),
        ("GiST replaced by a table", GIST, Default, "invalid_page", replace_with_table),
        ("SP-GiST emptied", SPGIST, Default, "file_length", empty),
        ("SP-GiST truncated", SPGIST, Default, "structure", |it| {
            it.index(|pages, _| pages.truncate(4))
        }),
        ("SP-GiST root zeroed", SPGIST, Default, "structure", zero_second),
        ("BRIN emptied", BRIN, Default, "file_length", empty),
        ("BRIN truncated", BRIN, Default, "structure", remove_last_page),
        ("BRIN range map zeroed", BRIN, Default, "structure", zero_second),
        ("hash entry removed", HASH_OF_KEY, Deep, "index_entries", |it| {
            it.index(|pages, _| pages.remove_item(1, 2));
        }),
        ("hash code changed", HASH_OF_KEY, Deep, "key_order", |it| {
            it.index(|pages, _| {
                let code = pages.item(2, 2).start + KEY;
                pages.page(2)[code] ^= 1;
            });
        }),
        ("GiST entry removed", GIST, Deep, "index_entries", |it| {
            it.index(|pages, _| pages.remove_item(1, 2));
        }),
        ("stale SP-GiST", SPGIST, Deep, "index_entries", |it| {
            fs::write(&it.index, &it.old_index).unwrap();
        }),
    ]
}

fn entries() -> Vec<Row> {
    let of =
        |name, index, kind, apply: fn(&mut TableFiles)| (name, index, Depth::Deep, kind, apply);
    vec![
        of("entries swapped", BTREE, "key_order", |it| {
            it.leaf(|pages, leaf| pages.swap_items(leaf, 3))
        }),
        of("text entries swapped", TEXT, "key_order", |it| {
            it.leaf(|pages, leaf| pages.swap_items(leaf, 3));
        }),
        of("first key below the left sibling's", BTREE, "key_order", |it| {
            it.leaf(|pages, leaf| pages.set_u32(leaf, pages.item(leaf, 2).start + KEY, 1));
        }),
        of("last key above the high key", BTREE, "key_order", |it| {
            it.leaf(|pages, leaf| {
                let last = pages.item(leaf, pages.item_count(leaf)).start;
                pages.set_u32(leaf, last + KEY, 1_000_000);
            });
        }),
        of("key changed but still in order", BTREE, "index_entries", |it| {
            it.entry(|pages, leaf, entry| pages.page(leaf)[entry + KEY] ^= 1);
        }),
        of("included column changed", TEXT, "index_entries", |it| {
            it.leaf(|pages, leaf| {
                let few = pages.item(leaf, 3).start + 20;
                pages.page(leaf)[few] ^= 8;
            });
        }),
        of("entry removed", BTREE, "index_entries", |it| {
            it.leaf(|pages, leaf| pages.remove_item(leaf, 3))
        }),
        of("entry marked dead", BTREE, "index_entries", |it| {
            it.leaf(|pages, leaf| pages.page(leaf)[Pages::pointer(3) + 2] |= 1);
        }),
        of("entry points past the table", BTREE, "index_entries", |it| {
            it.entry(|pages, leaf, entry| pages.set_u16(leaf, entry + 2, 5000));
        }),
        of("entry points to another row", BTREE, "index_entries", |it| {
            it.entry(|pages, leaf, entry| {
                pages.set_u16(leaf, entry + 4, pages.u16(leaf, entry + 4) % 7 + 8)
            });
        }),
        of("posting list shortened", LISTS, "index_entries", |it| {
            it.index(|pages, _| {
                let list = pages.item(1, 2).start;
                pages.set_u16(1, list + 4, pages.u16(1, list + 4) - 1);
            });
        }),
        of("entry's length changed", BTREE, "tuple", |it| {
            it.entry(|pages, leaf, entry| pages.set_u16(leaf, entry + 6, 24));
        }),
    ]
}

fn tuples() -> Vec<Row> {
    // Offsets in `HeapTupleHeaderData`.
    const INFOMASK2: usize = 18;
    const INFOMASK: usize = 20;
    const HOFF: usize = 22;
    const DATA: usize = 24;
    let of = |name, kind, apply: fn(&mut TableFiles)| (name, BTREE, Depth::Deep, kind, apply);
    vec![
        of("row's key changed", "index_entries", |it| {
            it.tuple(|pages, block, tuple| pages.page(block)[tuple + DATA] ^= 1);
        }),
        of("last row of a page lost", "index_entries", |it| {
            it.table(|pages, _| {
                let last = pages.count() - 1;
                pages.set_u16(last, LOWER, pages.u16(last, LOWER) - 4);
            });
        }),
        of("row marked heap-only", "tuple", |it| {
            it.tuple(|pages, block, tuple| {
                // Sets HEAP_ONLY_TUPLE and HEAP_UPDATED.
                pages.page(block)[tuple + INFOMASK2 + 1] |= 0x80;
                pages.page(block)[tuple + INFOMASK + 1] |= 0x20;
            });
        }),
        of("too many columns", "tuple", |it| {
            it.tuple(|pages, block, tuple| pages.page(block)[tuple + INFOMASK2] = 9);
        }),
        of("header's length changed", "tuple", |it| {
            it.tuple(|pages, block, tuple| pages.page(block)[tuple + HOFF] = 32);
        }),
        of("value's length changed", "tuple", |it| {
            it.tuple(|pages, block, tuple| pages.page(block)[tuple + DATA + 8] = 0xFF);
        }),
        of("xmin in the future", "tuple", |it| {
            it.tuple(|pages, block, tuple| {
                pages.set_u32(block, tuple, 50_000_000);
                // Clears HEAP_XMIN_INVALID, so that the tuple is not frozen.
                pages.page(block)[tuple + INFOMASK + 1] &= !0x02;
            });
        }),
        of("redirect to a row that is not heap-only", "tuple", |it| {
            it.redirect(|pages, block, number| {
                pages.set_u32(block, Pages::pointer(number), LP_REDIRECT << 15 | 1)
            });
        }),
        of("redirect marked dead", "tuple", |it| {
            it.redirect(|pages, block, number| {
                pages.set_u32(block, Pages::pointer(number), LP_DEAD << 15)
            });
        }),
    ]
}

/// Flips one bit in a place where it is likely to matter. Returns a description of the change.
pub fn flip_random_bit(files: &mut TableFiles) -> String {
    let (is_index, mut change) = (files.rng.u8(..4) > 0, String::new());
    let flip = |pages: &mut Pages, rng: &mut Rng| {
        let block = rng.usize(..pages.count());
        let number = rng.usize(1..=pages.item_count(block));
        let places = match rng.u8(..6) {
            _ if is_index && block == 0 => 24..48,
            0 if is_index => LEFT..BLOCK,
            0 | 1 => Pages::pointer(number)..Pages::pointer(number + 1),
            _ if pages.state(block, number) == LP_NORMAL => pages.item(block, number),
            _ => LOWER..LOWER + 2,
        };
        let (at, bit) = (rng.usize(places.clone()), rng.u8(..8));
        pages.page(block)[at] ^= 1 << bit;
        change = format!("block {block}, item {number}: bit {bit} of byte {at} in {places:?}");
    };
    if is_index {
        files.index(flip)
    } else {
        files.table(flip)
    };
    format!("{} {change}", if is_index { "index" } else { "table" })
}
