//! A damaged file gets a message with the file, the block and the cause, and never statistics.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use testkit::runner::Run;

use crate::support::{BLOCK, Copy, PGSCAN, json, plain, unprivileged, writable};

fn noise(len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

#[test]
fn a_file_that_is_not_a_relation_is_refused() {
    let copy = Copy::new(18, "random");
    for (contents, words) in [
        (Vec::new(), "empty"),
        (b"hello\n".to_vec(), "text file"),
        ("naïve,1\n".repeat(8192).into_bytes(), "text file"),
        (b"PGDMP\x01\x0f\x00\x04".to_vec(), "pg_dump"),
        (b"\x1f\x8b\x08\x00".to_vec(), "cut off before its first member"),
        ([&0xD3AE_1F0D_u32.to_le_bytes()[..], &[0; 8]].concat(), "a part of an incremental backup"),
    ] {
        fs::write(&copy.file, contents).unwrap();
        json(&copy.file, &[]).assert_could_not_run(words).assert_says(copy.file.to_str().unwrap());
    }
    fs::remove_file(&copy.file).unwrap();
    json(&copy.file, &[]).assert_could_not_run("No such file");
}

#[test]
fn a_pipe_is_refused_with_advice() {
    let copy = Copy::new(18, "random");
    let fifo = copy.root.join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    // A shell turns `<(...)` into a path such as the third.
    for path in ["-", "/dev/stdin", "/dev/fd/0", fifo.to_str().unwrap()] {
        for arguments in [
            &["index", path][..],
            &["backups", path],
            &["verify", ".", "--prior", path],
            &["verify", ".", "--wal-dir", path],
        ] {
            let mut pgscan = Command::new(PGSCAN);
            Run::of(pgscan.args(arguments).current_dir(&copy.root).stdin(Stdio::piped()))
                .assert_could_not_run("cannot read from a pipe")
                .assert_says("Save the data to a file");
        }
    }
    // An embedder gets an error too, and does not wait for a writer.
    let error = pgscan::Input::open(&fifo).unwrap_err().to_string();
    assert!(error.contains("not a regular file"), "{error}");
}

#[test]
fn a_file_that_ends_within_a_page_is_damaged() {
    for (len, block) in [(8 * BLOCK + 100, 8), (4000, 0)] {
        let copy = Copy::new(18, "random");
        writable(&copy.file).set_len(len).unwrap();
        json(&copy.file, &[]).assert_damaged(&copy.file, Some(block), "cut after");
    }
}

#[test]
fn an_index_that_has_lost_its_last_pages_is_damaged() {
    let copy = Copy::new(18, "ordered");
    writable(&copy.file).set_len(6 * BLOCK).unwrap();
    json(&copy.file, &[]).assert_damaged(&copy.file, Some(5), "refers to block 6");
    // A running server may have added that block while the file was copied.
    copy.set_control(16, 6);
    json(&copy.file, &[]).assert_says("refers to block 6").assert_not_verified("not recovered");
    writable(&copy.file).set_len(3 * BLOCK).unwrap();
    assert_eq!(json(&copy.file, &[]).assert_says("lies past the end").row()["status"], "skipped");
}

#[test]
fn missing_short_and_long_segments_are_damage() {
    let cut = || {
        let copy = Copy::new(18, "random");
        copy.cut_into_segments(2);
        copy
    };
    let copy = cut();
    (1..=3).for_each(|segment| fs::remove_file(copy.segment(segment)).unwrap());
    json(&copy.file, &[]).assert_damaged(&copy.segment(1), None, "missing");

    for (blocks, words) in [(1, "follows"), (3, "a segment has at most")] {
        let copy = cut();
        writable(&copy.segment(2)).set_len(blocks * BLOCK).unwrap();
        json(&copy.file, &[]).assert_damaged(&copy.segment(2), None, words);
    }
}

#[test]
fn random_bytes_in_a_page_are_damage_with_and_without_checksums() {
    for (major, name) in [(18, "random"), (16, "random"), (18, "hash"), (16, "hash")] {
        for block in [0, 2] {
            let copy = Copy::new(major, name);
            copy.patch(block * BLOCK, &noise(BLOCK));
            json(&copy.file, &[]).assert_damaged(&copy.file, Some(block), "invalid page header");
        }
    }
}

#[test]
fn a_wrong_checksum_is_reported_with_the_segment_file_and_the_block_number() {
    let copy = Copy::new(18, "random");
    copy.patch(5 * BLOCK + 8000, &noise(4));
    copy.cut_into_segments(4);
    json(&copy.file, &[]).assert_damaged(&copy.segment(1), Some(5), "wrong checksum");
    json(&copy.file, &["--checksums", "off"]).assert_equals_server(&copy.fixture, "random");
    let table = plain(&copy.file, &[]).stdout;
    assert!(table.contains("damaged") && !table.contains("leaf_pages"), "{table}");
}

#[test]
fn a_valid_page_in_the_wrong_place_is_damage() {
    let page_of = |copy: &Copy, name, block: u64| {
        fs::read(copy.fixture.path(name)).unwrap()[(block * BLOCK) as usize..][..BLOCK as usize]
            .to_vec()
    };
    for (index, block, from, from_block, words) in [
        ("random", 2, "table", 0, "not a btree page"),
        ("random", 2, "hash", 1, "not a btree page"),
        ("random", 2, "random", 0, "which are not valid for this page"),
        ("random", 0, "random", 1, "metapage is missing"),
        ("hash", 2, "random", 1, "not a hash page"),
    ] {
        let copy = Copy::new(16, index);
        copy.patch(block * BLOCK, &page_of(&copy, from, from_block));
        json(&copy.file, &[]).assert_damaged(&copy.file, Some(block), words);
    }
    let copy = Copy::new(16, "random");
    copy.patch(0, &[0; BLOCK as usize]);
    json(&copy.file, &[]).assert_damaged(&copy.file, Some(0), "all zeros");
}

#[test]
fn a_metapage_with_the_wrong_root_is_damage() {
    for (offset, value) in [(32, 0_u32), (32, 1), (36, 5)] {
        let copy = Copy::new(16, "random");
        copy.patch(offset, &value.to_le_bytes());
        json(&copy.file, &[]).assert_damaged(&copy.file, Some(0), "is block 3 at level 1");
    }
}

#[test]
fn a_zeroed_page_that_the_index_needs_is_damage() {
    for name in ["random", "deleted", "hash"] {
        let (copy, mut damaged) = (Copy::new(18, name), 0);
        let (sound, bytes) = (json(&copy.file, &[]).row(), fs::read(&copy.file).unwrap());
        for block in 1..bytes.len() as u64 / BLOCK {
            copy.patch(block * BLOCK, &[0; BLOCK as usize]);
            damaged += u64::from(json(&copy.file, &[]).status == 1);
            fs::write(&copy.file, &bytes).unwrap();
        }
        // No link leads to a deleted or an unused page.
        let server = copy.fixture.relation(name);
        let needed = match sound["access_method"] == "btree" {
            true => &["internal_pages", "leaf_pages", "empty_pages"][..],
            false => &["bucket_pages", "overflow_pages", "bitmap_pages"],
        };
        assert_eq!(damaged, needed.iter().map(|it| server.count(it)).sum::<u64>(), "{name}");
    }
}

#[test]
fn many_problems_are_counted_and_the_first_hundred_are_listed() {
    let copy = Copy::new(18, "random");
    copy.patch(9 * BLOCK, &noise(5000 * BLOCK));
    let run = json(&copy.file, &["-j3"]);
    let problems = run.assert_says("4900 more problems").row()["problems"].take();
    let blocks = problems.as_array().unwrap().iter().map(|it| it["block"].as_u64().unwrap());
    assert!(blocks.eq(9..109));
}

#[test]
fn a_file_without_read_permission_is_reported() {
    let copy = Copy::new(18, "random");
    copy.cut_into_segments(8);
    let run = || {
        let mut command = unprivileged(copy.root.parent().unwrap(), "");
        Run::of(command.arg("index").arg(&copy.file).args(["--format", "json"]))
    };
    run().assert_equals_server(&copy.fixture, "random");
    fs::set_permissions(copy.segment(1), Permissions::from_mode(0o000)).unwrap();
    run().assert_damaged(&copy.segment(1), None, "Permission denied");
    fs::set_permissions(&copy.file, Permissions::from_mode(0o000)).unwrap();
    run().assert_could_not_run("Permission denied").assert_says(copy.file.to_str().unwrap());
}
