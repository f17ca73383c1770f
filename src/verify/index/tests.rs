//! Tests of the checks, on indexes that real servers wrote. The live tests compare the results for
//! damaged indexes with the server's.

use std::fs;
use std::sync::Arc;

use btree_stats::{AccessMethod, BtreeLeaf};
use pagefile::{
    Column, Findings, Fold, Fork, IndexDescriptor, IndexKey, KeyOrder, KeyType, Page, Relation,
    ScanOptions,
};
use testkit::{MAJORS, fixtures};

use super::{EntryCheck, StructureCheck, StructureOutcome};
use crate::plan::scratch::Scratch;

const BLOCK: usize = 8192;

fn open(major: u32, name: &str) -> (Arc<Fork>, Vec<u8>) {
    let path = fixtures::for_major(major).path(name);
    (Relation::open(&path).unwrap().storage(), fs::read(path).unwrap())
}

fn pages(bytes: &[u8]) -> Vec<(u32, Page<'_>)> {
    (0..).zip(bytes.chunks(BLOCK).map(|page| Page::parse(page).unwrap())).collect()
}

fn int4_index() -> IndexDescriptor {
    let (mut index, mut key) = (IndexDescriptor::default(), IndexKey::default());
    key.order = KeyOrder::Known(KeyType::Int4);
    index.columns.extend(Column::new("k", 23, 4, b'i'));
    index.keys.push(key);
    index
}

/// Runs the check in chunks of three blocks.
fn check_order(check: &EntryCheck, fork: &Fork, bytes: &[u8], findings: &mut Findings) {
    let mut whole = check.start();
    for chunk in pages(bytes).chunks(3) {
        let mut part = check.start();
        chunk.iter().for_each(|&(block, page)| part.add(block, page, |_| {}).unwrap());
        whole.merge(part);
    }
    whole.finish(fork, findings);
}

#[test]
fn only_an_unfinished_deletion_needs_a_second_pass_which_finds_no_damage() {
    let names = ["ordered", "random", "deleted", "half_dead", "zero_pages", "empty", "duplicates"];
    let current = MAJORS.into_iter().flat_map(|major| names.map(|name| (major, name)));
    for (major, name) in current.chain([(16, "version2"), (16, "version3")]) {
        let (fork, options) = (open(major, name).0, ScanOptions::new());
        let empty = StructureCheck::new(AccessMethod::Btree, &fork).unwrap();
        let mut first = fork.scan(&options, || empty.clone()).unwrap().0;
        match first.fold.finish(&fork, &[], &mut first.findings) {
            StructureOutcome::Sound if name != "half_dead" => {}
            StructureOutcome::NeedsSecondPass(search) if name == "half_dead" => {
                let mut second = fork.scan(&options, || search.clone()).unwrap().0;
                second.fold.finish(&fork, &mut second.findings);
                assert_eq!(second.findings, Findings::default(), "{major}");
            }
            other => panic!("{name} of {major}: {other:?}"),
        }
    }
}

/// Runs both passes of the structure check over `bytes`, and returns the problems' messages.
fn link_problems(method: AccessMethod, fork: &Fork, bytes: &[u8]) -> Vec<(u32, String)> {
    let (mut first, mut findings) =
        (StructureCheck::new(method, fork).unwrap(), Findings::default());
    pages(bytes).into_iter().for_each(|(block, page)| first.add(block, page).unwrap());
    let StructureOutcome::NeedsSecondPass(mut second) = first.finish(fork, &[], &mut findings)
    else {
        panic!("the first pass did not ask for a second one");
    };
    pages(bytes).into_iter().for_each(|(block, page)| second.add(block, page).unwrap());
    second.finish(fork, &mut findings);
    findings.problems.listed().iter().map(|it| (it.block.unwrap(), it.message.clone())).collect()
}

#[test]
fn a_wrong_link_is_reported_with_what_was_expected_and_what_was_found() {
    // Blocks 1 and 2 of a hash index are the primary pages of buckets 0 and 1.
    let (fork, mut bytes) = open(18, "hash");
    bytes.copy_within(2 * BLOCK..3 * BLOCK, BLOCK);
    let message = "expected the primary page of bucket 0, found the primary page of bucket 1";
    assert_eq!(link_problems(AccessMethod::Hash, &fork, &bytes), [(1, message.to_owned())]);

    // The leaves begin with blocks 1, 2 and 4. Make the right link of block 1 skip block 2.
    let (fork, mut bytes) = open(18, "ordered");
    bytes[2 * BLOCK - 12] = 4;
    let message =
        "its right link leads to block 4, whose left link leads to block 2 instead of back to it";
    assert_eq!(link_problems(AccessMethod::Btree, &fork, &bytes)[0], (1, message.to_owned()));
}

#[test]
fn keys_of_every_btree_version_are_in_order() {
    for (major, name) in
        [(16, "version2"), (16, "version3"), (12, "duplicates"), (18, "duplicates")]
    {
        let ((fork, bytes), mut findings) = (open(major, name), Findings::default());
        let check = EntryCheck::new(AccessMethod::Btree, &int4_index(), &Scratch::new(1 << 20));
        check_order(&check.unwrap(), &fork, &bytes, &mut findings);
        assert_eq!(findings, Findings::default(), "{name} of {major}");
    }
}

#[test]
fn keys_that_go_to_the_temporary_file_show_the_same_problems() {
    let (fork, mut bytes) = open(18, "random");
    let mut lowered = Vec::new();
    for (block, page) in pages(&bytes.clone()) {
        let leaf = BtreeLeaf::parse(page).unwrap().filter(|it| it.left_sibling().is_some());
        if let Some(first) = leaf.and_then(|it| it.entries().next()).filter(|_| block != 2) {
            let key = page.line_pointer(first.unwrap().number()).unwrap().offset() + 8;
            bytes[block as usize * BLOCK + key..][..4].copy_from_slice(&i32::MIN.to_le_bytes());
            lowered.push(block);
        }
    }
    assert!(lowered.len() > 3);
    for budget in [1 << 20, 2000, 0] {
        let mut findings = Findings::default();
        let check = EntryCheck::new(AccessMethod::Btree, &int4_index(), &Scratch::new(budget));
        check_order(&check.unwrap(), &fork, &bytes, &mut findings);
        let mut blocks: Vec<_> =
            findings.problems.listed().iter().filter_map(|it| it.block).collect();
        blocks.sort_unstable();
        assert_eq!(blocks, lowered, "{budget}");
    }
}
