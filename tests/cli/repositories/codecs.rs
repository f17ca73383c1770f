//! Repositories in brotli, lzma, xz and snappy.
//!
//! WAL-G did not write these files. They are those of a fixture, compressed again by the programs
//! `brotli` and `xz`. The live tests have Barman write snappy and xz.
#![cfg(all(feature = "brotli", feature = "lzma", feature = "snappy", feature = "xz"))]

use std::{fs, io};

use super::answers::Repository;
use super::mutations::{CheckedBy, damage_randomly};
use crate::archives::has_programs;

const PROGRAMS: [&str; 3] = ["brotli", "lz4", "xz"];
const BROTLI: (&str, &str) = ("br", "brotli -q 1");
const LZMA: (&str, &str) = ("lzma", "xz -0 --format=lzma");
const PARTS: &str = "basebackups_005/*/tar_partitions/*";
/// The segment that the newest backup needs.
const LAST_WAL: &str = "wal_005/*15.*";

/// Replaces the lz4 files that match a shell pattern.
fn recompress(repository: &Repository, files: &str, (extension, program): (&str, &str)) {
    repository.sh(&format!(
        "for file in {files}; do lz4 -dc $file | {program} >${{file%.lz4}}.{extension}; rm $file; done"
    ));
}

fn wal_g_in(codec: (&str, &str)) -> Repository {
    let repository = Repository::unpack("wal-g-lz4");
    recompress(&repository, &format!("{PARTS} {LAST_WAL} wal_005/*17.lz4"), codec);
    repository.sh(&format!("sed -i s/.tar.lz4/.tar.{}/g */*/files_metadata.json", codec.0));
    repository
}

/// These two formats have no checksum, so damage to a part may reach a page unnoticed. Only the
/// page checksums then show it.
#[test]
fn wal_g_in_brotli_or_lzma_gives_the_servers_figures_or_is_found_damaged() {
    if !has_programs(&PROGRAMS) {
        return;
    }
    for codec in [BROTLI, LZMA] {
        let repository = wal_g_in(codec);
        let label = repository.labels()[2];
        repository.assert_sound(label);
        let patterns = ["basebackups_005/*/tar_partitions/part_*", PARTS, LAST_WAL];
        damage_randomly(&repository, &patterns, CheckedBy::EveryCommand, 6);
        repository.sh("truncate -s -1 wal_005/*17.*");
        assert_eq!(repository.run("verify", &["orders"]).assert_says("00000017").status, 1);
        repository.sh(&format!("truncate -s -1 basebackups_005/{label}/*/part_001*"));
        assert_eq!(repository.run("index", &[]).assert_says("is cut off").status, 1);
    }
}

#[test]
fn damage_to_xz_or_snappy_never_gives_a_wrong_figure() {
    if !has_programs(&PROGRAMS) {
        return;
    }
    let patterns = ["basebackups_005/*/tar_partitions/part_*", LAST_WAL];
    damage_randomly(&wal_g_in(("xz", "xz -0")), &patterns, CheckedBy::EveryCommand, 4);

    let repository = wal_g_in(("snappy", "cat"));
    for file in repository.sh("find $PWD -name '*.snappy'").lines() {
        let (plain, mut packed) = (fs::read(file).unwrap(), Vec::new());
        io::copy(&mut snap::read::FrameEncoder::new(&plain[..]), &mut packed).unwrap();
        fs::write(file, packed).unwrap();
    }
    repository.assert_sound(repository.labels()[2]);
    damage_randomly(&repository, &patterns, CheckedBy::EveryCommand, 4);
}

#[test]
fn a_window_or_dictionary_past_the_limit_is_refused_and_is_no_damage() {
    if !has_programs(&PROGRAMS) {
        return;
    }
    // These two only state 512 MB in their headers, because `xz` would allocate several times that.
    let lzma = r"xz -0 --format=lzma | { printf '\x5d\0\0\0\x20'; tail -c +6; }";
    let xz = r"xz -0 -T1 -C none |
        { dd bs=12 count=1 status=none; printf '\2\0\x21\1\x22\0\0\0\x82\x40\xac\xdc'; tail -c +13; }";
    for (codec, words) in [
        (("br", "brotli -q 3 --large_window=25"), "window is larger than 16 MB"),
        (("lzma", lzma), "dictionary is larger than 256 MB"),
        (("xz", xz), "dictionary is larger than 256 MB"),
    ] {
        let repository = Repository::unpack("wal-g-lz4");
        let verify = || repository.run("verify", &["orders"]);
        recompress(&repository, "wal_005/*17.lz4", codec);
        verify().assert_not_verified(words);
        recompress(&repository, LAST_WAL, codec);
        verify().assert_not_verified(words);
        recompress(&repository, "basebackups_005/*15_D*/*/*.lz4", codec);
        repository
            .sh(&format!("sed -i s/.tar.lz4/.tar.{}/g */*15_D*/files_metadata.json", codec.0));
        verify().assert_could_not_run(words);
    }
}
