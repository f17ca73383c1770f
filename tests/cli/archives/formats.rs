//! Every archive format must give the same results as the directory.

use std::fs;

use testkit::runner::as_json;
use testkit::{MAJORS, cluster_fixtures};

use super::small_shop;
use crate::cluster::Shop;
use crate::support::{BLOCK, methods, writable};

#[test]
fn each_versions_archive_gives_its_servers_answers() {
    for (turn, major) in MAJORS.into_iter().enumerate() {
        let (shop, commands) = (Shop::new(major), ["list", "index", "table", "verify"]);
        for command in [commands[turn % 4], commands[(turn + 2) % 4]] {
            let run = as_json(command, &cluster_fixtures::archive(major), &[]);
            shop.assert_equals_server(command, &run);
        }
    }
}

#[test]
fn compression_is_recognized_by_content_and_may_have_many_frames() {
    let Some(shop) = small_shop(&["tar", "gzip", "pigz", "zstd", "pzstd", "lz4"]) else { return };
    shop.sh("tar cf plain data; split -b 3000001 plain part-");
    let expected = shop.unpacked("verify");
    for script in [
        "cat plain",
        "pigz -1 <plain",
        "for part in part-*; do gzip -1 <$part; done; head -c 700 /dev/zero",
        "zstd -1 --long=28 <plain",
        "pzstd -1 -p2 <plain",
        "for part in part-*; do zstd -1 --no-check <$part; done",
        "lz4 -B4 -BD -BX <plain",
        r"for part in part-*; do lz4 <$part; printf 'P*M\x18\2\0\0\0hi'; done",
    ] {
        shop.sh(&format!("({script}) >copy.tar.bz2"));
        println!("{script}");
        expected.assert_of(&shop.beside("copy.tar.bz2"), &[]);
    }
}

#[cfg(all(feature = "brotli", feature = "lzma", feature = "xz"))]
#[test]
fn xz_is_recognized_by_content_and_brotli_and_lzma_by_name() {
    let Some(shop) = small_shop(&["tar", "brotli", "xz"]) else { return };
    shop.sh("tar cf plain data; split -b 3000001 plain part-");
    let expected = shop.unpacked("index");
    for (script, name) in [
        ("xz -0 -T2 --block-size=1M <plain", "copy"),
        ("for part in part-*; do xz -0 <$part; head -c 8 /dev/zero; done", "copy.tar.gz"),
        ("xz -0 --format=lzma <plain", "copy.tar.lzma"),
        ("brotli -q 1 <plain", "copy.tar.br"),
    ] {
        shop.sh(&format!("({script}) >{name}"));
        expected.assert_of(&shop.beside(name), &[]);
        let refused = as_json("page", &shop.beside(name), &["shop.public.orders", "--block=0"]);
        let (_, unpack) = refused.stderr.split_once("unpack it with: ").unwrap();
        shop.sh(&format!("rm -rf pgdata; {}; diff -r data pgdata/data", unpack.trim()));
    }
}

#[test]
fn every_io_method_gives_the_same_results() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    shop.sh("tar cf plain data; zstd -q1 plain");
    let expected = shop.unpacked("table");
    for archive in ["plain", "plain.zst"].map(|name| shop.beside(name)) {
        for (method, more) in methods().into_iter().zip(["-j1", "--io-combine-limit=3", "--direct"])
        {
            expected.assert_of(&archive, &["--io-method", method, more]);
        }
    }
}

#[test]
fn leading_folders_may_be_long_or_absent() {
    let Some(shop) = small_shop(&["tar"]) else { return };
    let (long, expected) = ("ü folder/".repeat(9), shop.unpacked("index"));
    for arguments in [
        format!("--format=gnu --transform 's,^,{long}{long}{long},' data"),
        format!(
            "--format=pax --pax-option=comment=hello --transform 's,^,{long}{long}{long},' data"
        ),
        format!("--format=ustar --transform 's,^,{long},' data"),
        "--format=v7 -C data .".to_owned(),
        "--label=Monday --listed-incremental=snapshot data".to_owned(),
        "-P \"$PWD/data\"".to_owned(),
        "-P data/../data".to_owned(),
    ] {
        println!("{arguments}");
        shop.sh(&format!("tar cf copy {arguments}"));
        expected.assert_of(&shop.beside("copy"), &[]);
    }
}

#[test]
fn sparse_members_have_their_holes_filled() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    // tar searches a file for zeros only if it has a hole. It then finds those within pages too.
    for name in ["orders", "orders_pkey"] {
        let file = writable(&shop.file(name));
        file.set_len(file.metadata().unwrap().len() + 200 * BLOCK).unwrap();
    }
    shop.sh("cp -R --sparse=always data sparse");
    let expected = [shop.unpacked("table"), shop.unpacked("verify")];
    let page = ["shop.public.orders_pkey", "--block", "4"];
    let pax = ["0.0", "0.1", "1.0"].map(|it| format!("--format=pax --sparse-version={it}"));
    for (turn, format) in pax.iter().map(String::as_str).chain(["--format=gnu"]).enumerate() {
        shop.sh(&format!("tar cSf copy {format} --hole-detection=raw sparse; zstd -qf1 copy"));
        let dense: u64 = shop.sh("tar c sparse | wc -c").parse().unwrap();
        assert!(fs::metadata(shop.beside("copy")).unwrap().len() < dense - 300 * BLOCK);
        expected[turn % 2].assert_of(&shop.beside("copy"), &[]);
        expected[1 - turn % 2].assert_of(&shop.beside("copy.zst"), &[]);
        assert_eq!(
            as_json("page", &shop.beside("copy"), &page).row(),
            shop.json("page", &page).row()
        );
    }
}

#[test]
fn segments_may_come_in_any_order() {
    const SEGMENT_BLOCKS: u32 = 5;
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let whole = ["index", "table"].map(|command| shop.unpacked(command));
    let control = shop.root().join("global/pg_control");
    let mut bytes = fs::read(&control).unwrap();
    bytes[220..224].copy_from_slice(&SEGMENT_BLOCKS.to_le_bytes());
    let crc = crc32c::crc32c(&bytes[..292]);
    bytes[292..296].copy_from_slice(&crc.to_le_bytes());
    fs::write(control, bytes).unwrap();
    for file in shop.sh("find data/{base,global,pg_tblspc} -type f -size +40k").lines() {
        let (path, segment) = (shop.beside(file), SEGMENT_BLOCKS as usize * BLOCK as usize);
        for (number, bytes) in fs::read(&path).unwrap().chunks(segment).enumerate() {
            let suffix = if number == 0 { String::new() } else { number.to_string() };
            fs::write(path.with_extension(suffix), bytes).unwrap();
        }
    }
    let listing = shop.sh("find data -type f | sort");
    let mut files: Vec<_> = listing.lines().collect();
    fastrand::Rng::with_seed(7).shuffle(&mut files);
    fs::write(shop.beside("files"), files.join("\n")).unwrap();
    shop.sh("tar cf copy -T files; zstd -q1 copy");
    // The segment size can change the estimate for a rebuilt index, so `report` is run again.
    for expected in whole.into_iter().chain([shop.unpacked("report")]) {
        expected.assert_of(&shop.beside("copy"), &[]);
        expected.assert_of(&shop.beside("copy.zst"), &[]);
    }
}

#[test]
fn hard_links_and_replaced_members_are_what_tar_would_unpack() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let (orders, ledger) = (shop.file("orders"), shop.file("ledger"));
    // Two relations share one member, and other files are stored as hard links to other names.
    fs::remove_file(&ledger).unwrap();
    fs::hard_link(&orders, &ledger).unwrap();
    shop.sh("mkdir first; n=0
             for file in data/global/{pg_control,pg_filenode.map} data/pg_xact/*; do
                 ln $file first/x$((n += 1))
             done
             tar cf copy first data");
    let takings = shop.server("takings").text("path");
    fs::copy(&orders, shop.file("takings")).unwrap();
    shop.sh(&format!("tar rf copy data/{takings}; zstd -q1 copy"));
    let expected = shop.unpacked("table");
    expected.assert_of(&shop.beside("copy"), &[]);
    expected.assert_of(&shop.beside("copy.zst"), &[]);
}
