//! Every statistic of an index equals the server's, however the file is read.

use std::fs;

use testkit::{AccessMethod, fixtures};

use crate::support::{BLOCK, Copy, json, methods, writable};

#[test]
fn every_index_of_every_version_equals_the_server_with_every_io_method() {
    let mut limits = ["1", "3", "16", "1MB", "24kB"].into_iter().cycle();
    let methods = methods();
    for fixture in fixtures::all() {
        let indexes = [AccessMethod::Btree, AccessMethod::Hash].map(|it| fixture.relations_of(it));
        for index in indexes.into_iter().flatten() {
            let path = fixture.path_of(index);
            let run = json(&path, &[]);
            run.assert_equals_server(&fixture, &index.name);
            assert_eq!(run.row()["size"], fs::metadata(&path).unwrap().len());
            for method in &methods {
                for direct in [None, Some("--direct")] {
                    let mut args = vec!["--io-method", method, "--io-combine-limit"];
                    args.extend(limits.next().into_iter().chain(direct));
                    let run = json(&path, &args);
                    assert_eq!(
                        run.assert_equals_server(&fixture, &index.name).json()["io"]["method"],
                        *method
                    );
                }
            }
        }
    }
}

#[test]
fn the_segment_size_comes_from_the_control_file() {
    for name in ["random", "hash"] {
        let copy = Copy::new(18, name);
        copy.cut_into_segments(3);
        // When the server truncates a relation, it leaves empty segment files.
        fs::write(copy.segment(7), "").unwrap();
        let run = json(&copy.file, &[]);
        let blocks =
            run.assert_equals_server(&copy.fixture, name).row()["size"].as_u64().unwrap() / BLOCK;
        assert_eq!(run.json()["io"]["reads"], blocks.div_ceil(3));
    }
}

/// The server counts an all-zero page as internal, as the fixture `zero_pages` shows.
#[test]
fn an_index_larger_than_four_gibibytes_is_counted_correctly() {
    let copy = Copy::new(18, "random");
    for segment in 0..4 {
        writable(&copy.segment(segment)).set_len(1 << 30).unwrap();
    }
    writable(&copy.segment(4)).set_len(5 * BLOCK).unwrap();
    let (server, size) = (copy.fixture.relation("random"), (4 << 30) + 5 * BLOCK);
    let padding = (size - server.count("index_size")) / BLOCK;

    let row = json(&copy.file, &["--direct", "-j3"]).row();
    assert_eq!([&row["index_size"], &row["size"], &row["zero_pages"]], [size, size, padding]);
    assert_eq!(row["internal_pages"], server.count("internal_pages") + padding);
    assert_eq!(row["avg_leaf_density"], server.float("avg_leaf_density"));
}

/// The index is enlarged with copies of its own leaves, which does not change its density. Each copy
/// of the leaves is linked only within itself.
#[test]
fn threads_do_not_change_the_figures() {
    let copy = Copy::new(16, "random");
    let (server, mut bytes) = (copy.fixture.relation("random"), fs::read(&copy.file).unwrap());
    let pages = bytes[BLOCK as usize..].to_vec();
    for _ in 1..1000 {
        let shift = (bytes.len() as u64 / BLOCK - 1) as u32;
        for page in pages.chunks(BLOCK as usize) {
            bytes.extend(page);
            let links = bytes.len() - 16..bytes.len() - 8;
            for link in bytes[links].as_chunks_mut().0.iter_mut().filter(|it| **it != [0; 4]) {
                *link = (u32::from_le_bytes(*link) + shift).to_le_bytes();
            }
        }
    }
    fs::write(&copy.file, bytes).unwrap();

    let alone = json(&copy.file, &["-j1"]).row();
    assert_eq!(alone["leaf_pages"], server.count("leaf_pages") * 1000);
    assert_eq!(alone["avg_leaf_density"], server.float("avg_leaf_density"));
    for method in methods() {
        for (jobs, limit) in [("2", "7"), ("3", "128"), ("1000", "1")] {
            let run =
                json(&copy.file, &["--io-method", method, "-j", jobs, "--io-combine-limit", limit]);
            assert_eq!(run.row(), alone);
            assert!(run.json()["io"]["threads"].as_u64() > Some(1));
            assert_eq!(run.json()["io"]["bytes"], alone["size"]);
        }
    }
}

#[test]
fn other_access_methods_are_skipped_by_name() {
    let fixture = fixtures::for_major(18);
    json(&fixture.path("gin"), &[]).assert_equals_server(&fixture, "gin");
    for name in ["gist", "spgist", "brin"] {
        let run = json(&fixture.path(name), &[]);
        assert_eq!(run.status, 0);
        assert_eq!([&run.row()["status"], &run.row()["access_method"]], ["skipped", name]);
    }
}
