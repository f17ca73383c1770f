//! Archives that are cut off or damaged.

use std::fs;
use std::os::unix::fs::FileExt;

use pgscan::{Input, Job};
use testkit::runner::{Run, as_json, pgscan};

use super::{COMPRESSORS, ONLY_SHOP, small_shop};
use crate::cluster::Shop;
use crate::support::WAL_OFF;
use crate::support::writable;

impl Shop {
    /// Makes the archive `copy`, with these relations as its last members. Returns the name of each
    /// member and the offset of its header, as GNU tar lists it.
    fn pack_ending_in<const N: usize>(&self, last: [&str; N]) -> [(String, u64); N] {
        let last = last.map(|name| format!("data/{}", self.server(name).text("path")));
        let excluded = last.each_ref().map(|it| format!("--exclude={it}")).join(" ");
        self.sh(&format!("tar cf copy {excluded} data; tar rf copy {}", last.join(" ")));
        last.map(|member| {
            let line = self.sh(&format!("tar tRf copy {member} | sed -n 1p"));
            let block: u64 = line["block ".len()..].split_once(':').unwrap().0.parse().unwrap();
            (member, block * 512)
        })
    }
}

/// Asserts that the archive has a row of its own, that the `lost` relations are damaged, and that
/// all other rows equal those in `sound`.
#[track_caller]
fn assert_loses(run: &Run, sound: &[serde_json::Value], lost: &[&str]) {
    assert_eq!(run.status, 1, "{run:?}");
    let rows = run.rows();
    assert!(rows[0]["name"].is_null() && rows[0]["status"] == "damaged", "{}", rows[0]);
    assert_eq!(rows.len(), sound.len() + 1);
    for (row, sound) in rows[1..].iter().zip(sound) {
        match row["schema"] == "public" && lost.iter().any(|name| row["name"] == *name) {
            true => assert_eq!(row["status"], "damaged", "{row}"),
            false => assert_eq!(row, sound),
        }
    }
}

#[test]
fn a_truncated_archive_names_the_member_and_keeps_earlier_ones_readable() {
    let Some(shop) = small_shop(&["tar", "gzip", "zstd", "lz4"]) else { return };
    // Add a label, because a file that is simply absent from a backup does not count as damage.
    let shop = shop.with_label("");
    let sound = shop.json("table", &ONLY_SHOP).rows();
    let [(orders, header), (_, next)] = shop.pack_ending_in(["orders", "ledger"]);
    let (cut, size) = (shop.beside("cut"), next - header - 512);
    for (compressor, suffix) in COMPRESSORS {
        // The second frame begins within the member, and lacks its last bytes.
        let within = header + 512 + 10_000;
        shop.sh(&format!(
            "head -c {within} copy | {compressor} >cut
             head -c {} copy | tail -c 20000 | {compressor} | head -c -40 >>cut",
            within + 20_000
        ));
        let run = as_json("table", &cut, &["-dshop", WAL_OFF]);
        assert_loses(&run, &sound, &["orders", "ledger"]);
        run.assert_says(&format!("cut: the archive is cut off in {orders}, after "));
        run.assert_says(&format!("of its {size} bytes")).assert_says("not in the part");
        assert!(suffix != "tar" || run.stderr.contains("after 29960 of"), "{}", run.stderr);
    }
    shop.sh(&format!("head -c {next} copy >cut"));
    let run = as_json("table", &cut, &["-dshop", WAL_OFF]);
    assert_loses(run.assert_says(&format!("cut off after {orders};")), &sound, &["ledger"]);
    let files = shop.sh("tar tvf cut | grep -c ^-");
    run.assert_says(&format!("the {files} files before that are whole"));
}

#[test]
fn a_backup_that_is_cut_before_its_control_file_says_where() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    shop.back_up("cat", "tar");
    shop.sh("cd backup; head -c 3000001 base.tar | zstd >base.tar.zst; rm base.tar");
    let last = shop.sh("tar tf backup/base.tar.zst 2>/dev/null | tail -1 || true");
    pgscan("verify", &shop.beside("backup"), &[])
        .assert_could_not_run("the archive is cut off")
        .assert_says(&last)
        .assert_says("global/pg_control is lost");
}

#[test]
fn a_damaged_header_loses_only_its_member() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let sound = shop.json("table", &ONLY_SHOP).rows();
    let [(before, _), (_, header), _] = shop.pack_ending_in(["takings", "orders", "ledger"]);
    for noise in [&[0x55; 3][..], &[0; 4096]] {
        writable(&shop.beside("copy")).write_all_at(noise, header).unwrap();
        shop.sh("zstd -qf1 copy");
        for archive in ["copy", "copy.zst"] {
            let run = as_json("table", &shop.beside(archive), &ONLY_SHOP);
            run.assert_says(&format!("header after {before}, at byte {header}, is damaged"));
            assert_loses(&run, &sound, &["orders"]);
        }
    }
}

#[test]
fn a_wrong_checksum_of_the_compression_is_damage() {
    let Some(shop) = small_shop(&["tar", "gzip", "zstd", "lz4"]) else { return };
    let sound = shop.json("table", &ONLY_SHOP).rows();
    let [(orders, header)] = shop.pack_ending_in(["orders"]);
    let within = header + 512 + 10_000;
    for (compressor, checksum_from_end) in [("gzip -1", 8), ("zstd -1", 4), ("lz4", 4)] {
        shop.sh(&format!(
            "head -c {within} copy | {compressor} >head; tail -c +{} copy | {compressor} >tail",
            within + 1
        ));
        let [head, tail] = ["head", "tail"].map(|name| fs::read(shop.beside(name)).unwrap());
        let run = |bytes: &[u8]| {
            fs::write(shop.beside("bad"), [&head, bytes].concat()).unwrap();
            as_json("table", &shop.beside("bad"), &ONLY_SHOP)
        };
        let mut flipped = tail.clone();
        flipped[tail.len() - checksum_from_end] ^= 1;
        assert_loses(run(&flipped).assert_says("any member may be wrong"), &sound, &[]);
        let cut = run(&tail[..tail.len() - 8]);
        assert_eq!(cut.assert_says("the archive is cut off").status, 1);
        let noise = run(&[0xEE; 999]);
        noise
            .assert_says("the archive is unreadable (")
            .assert_says(&format!("in {orders}, after"));
        assert_loses(&noise, &sound, &["orders"]);
    }
}

#[test]
fn damaged_pages_are_found_as_in_the_directory() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    shop.patch("orders", 3, 5000, b"noise");
    shop.patch("orders", 4, 12, &[0xFF; 4]);
    writable(&shop.file("orders_pkey")).set_len(20_000).unwrap();
    let expected = shop.unpacked("verify");
    assert_eq!(shop.json("verify", &ONLY_SHOP).damaged().len(), 2);
    shop.sh("tar cf copy data; zstd -q1 copy");
    expected.assert_of(&shop.beside("copy"), &[]);
    expected.assert_of(&shop.beside("copy.zst"), &[]);
}

#[test]
fn no_header_causes_a_panic() {
    let Some(shop) = small_shop(&["tar"]) else { return };
    shop.sh(&format!(
        "mkdir -p tiny/{{global,base/1}}; cp data/global/pg_control tiny/global; cd tiny/base/1
         for n in 0 3 7 11 15 19; do echo x | dd of=1 bs=8k seek=$n status=none; done
         truncate -s 200k 1; ln 1 2; ln -s 1 3; touch {}; cd ../../..
         for format in gnu 'pax --sparse-version=0.1' pax; do
             tar cS --hole-detection=raw --format=$format tiny | head -c -1024 >\"$format.tar\"
         done",
        "long".repeat(40)
    ));
    let (mut rng, path, mut opened) = (fastrand::Rng::with_seed(1), shop.beside("mutant"), 0);
    for name in ["gnu.tar", "pax --sparse-version=0.1.tar", "pax.tar"] {
        let sound = fs::read(shop.beside(name)).unwrap();
        let used: Vec<_> = (0..sound.len()).filter(|&at| sound[at] != 0).collect();
        for _ in 0..400 {
            let mut bytes = sound.clone();
            for _ in 0..3 {
                let at = used[rng.usize(..used.len())];
                let block = &mut bytes[at / 512 * 512..][..512];
                block[at % 512] = rng.choice(*b"0179\x80\xFF\0\n/SLx25").unwrap();
                if &block[257..262] == b"ustar" {
                    block[148..156].fill(b' ');
                    let sum: u32 = block.iter().copied().map(u32::from).sum();
                    block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
                }
            }
            fs::write(&path, bytes).unwrap();
            let Ok(input) = Input::open(&path) else { continue };
            opened += 1;
            // The archive has no catalogs and no valid pages.
            assert!(Job::new(&input).verify(&Default::default()).unwrap().report.found_damage());
        }
    }
    assert!((300..1200).contains(&opened), "{opened}");
}

#[test]
fn an_end_that_was_never_written_is_not_taken_for_padding() {
    let Some(shop) = small_shop(&["tar"]) else { return };
    let shop = shop.with_label("");
    let sound = shop.json("table", &ONLY_SHOP).rows();
    let [(_, header)] = shop.pack_ending_in(["ledger"]);
    shop.sh(&format!(
        "size=$(stat -c %s copy); truncate -s {header} copy; truncate -s $((size + (3 << \
         20) + 512)) copy"
    ));
    let run = as_json("table", &shop.beside("copy"), &["-dshop", WAL_OFF]);
    assert_loses(run.assert_says("only zeros"), &sound, &["ledger"]);

    let expected = shop.unpacked("list");
    for blocking_factor in [1, 37, 40, 100, 200, 2048, 20_480] {
        shop.sh(&format!("tar cf tape -b {blocking_factor} data"));
        expected.assert_of(&shop.beside("tape"), &[WAL_OFF]);
    }
    shop.sh(": >base.tar.gz");
    pgscan("verify", &shop.beside("base.tar.gz"), &[]).assert_could_not_run("may be empty");
}

#[test]
fn a_wrong_checksum_in_an_early_frame_puts_earlier_members_in_doubt() {
    let Some(shop) = small_shop(&["tar", "gzip"]) else { return };
    let [(_, header)] = shop.pack_ending_in(["ledger"]);
    shop.sh(&format!(
        "head -c {header} copy | gzip -1 | head -c -8 >two; printf 'wrong!!!' >>two
         tail -c +{} copy | gzip -1 >>two",
        header + 1
    ));
    assert_eq!(
        as_json("list", &shop.beside("two"), &ONLY_SHOP).assert_says("may be wrong too").status,
        1
    );
}

#[test]
fn a_tablespace_is_found_under_the_same_leading_folders() {
    let Some(shop) = small_shop(&["tar"]) else { return };
    let (expected, link) = (shop.unpacked("table"), shop.tablespace().display().to_string());
    shop.sh(&format!(
        "mkdir top; mv {link} top/ts; ln -s /srv/pg/ts {link}; mv data top; tar cf copy top"
    ));
    expected.assert_of(&shop.beside("copy"), &[]);
}
