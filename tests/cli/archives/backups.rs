//! Base backups in tar format, their tablespaces, and links in archives.

use std::fs;

use testkit::runner::{Run, as_json, pgscan};

use super::{COMPRESSORS, ONLY_SHOP, small_shop};
use crate::cluster::Shop;

impl Shop {
    /// Writes `backup/` as `pg_basebackup --format=tar` does, and returns the tablespace's OID.
    pub(super) fn back_up(&self, compressor: &str, suffix: &str) -> String {
        let oid = self.tablespace().file_name().unwrap().to_str().unwrap().to_owned();
        fs::write(self.root().join("tablespace_map"), format!("{oid} /mnt/fast disk\n")).unwrap();
        self.sh(&format!(
            "rm -rf backup; mkdir backup; cd data
             (find . ! -type d ! -path './pg_tblspc/*' ! -name pg_control; echo global/pg_control) |
                 tar c -T - | {compressor} >../backup/base.{suffix}
             cd pg_tblspc/{oid}; tar c PG_* | {compressor} >../../../backup/{oid}.{suffix}"
        ));
        oid
    }
}

/// Asserts that exactly the relations of the tablespace are damaged, and that the message has
/// `words`.
#[track_caller]
fn assert_lacks_tablespace(run: &Run, words: &str) {
    assert_eq!(run.status, 1, "{}", run.stderr);
    assert!(!run.damaged().is_empty());
    for row in run.rows() {
        assert_eq!(row["status"] == "damaged", row["tablespace"] == "Fast Disk", "{row}");
    }
    run.assert_says(words);
}

#[test]
fn a_backup_is_named_by_its_directory_or_its_base_archive() {
    let Some(shop) = small_shop(&["tar", "gzip", "zstd", "lz4"]) else { return };
    let expected = shop.unpacked("table");
    for (compressor, suffix) in COMPRESSORS {
        let oid = shop.back_up(compressor, suffix);
        expected.assert_of(&shop.beside("backup"), &[]);
        pgscan("list", &shop.beside(&format!("backup/{oid}.{suffix}")), &[])
            .assert_could_not_run("holds one tablespace of a base backup");
    }
    shop.sh("lz4 -q --rm -d backup/base.tar.lz4 backup/base.tar");
    // Without the map, the base archive has no trace of the tablespace, as for an in-place one.
    shop.sh("tar -f backup/base.tar --delete ./tablespace_map");
    expected.assert_of(&shop.beside("backup/base.tar"), &[]);
    pgscan("prewarm", &shop.beside("backup"), &[]).assert_could_not_run("needs random access");
}

#[test]
fn relations_of_a_missing_tablespace_archive_are_damaged_until_it_is_mapped() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let (oid, backup) = (shop.back_up("zstd -1", "tar.zst"), shop.beside("backup"));
    shop.sh(&format!("mv backup/{oid}.tar.zst moved"));
    let words = format!("{oid}.tar.zst, the archive of /mnt/fast disk, is missing");
    assert_lacks_tablespace(&as_json("table", &backup, &ONLY_SHOP), &words);

    let expected = shop.unpacked("table");
    for new in [shop.beside("moved"), shop.tablespace()] {
        expected.assert_of(&backup, &["-T", &format!("/mnt/fast disk={}", new.display())]);
    }
    shop.sh(&format!("touch backup/{oid}.tar.zst"));
    assert_lacks_tablespace(&as_json("table", &backup, &ONLY_SHOP), "is not a tar archive");
}

#[test]
fn links_lead_to_other_members_and_nowhere_else() {
    let Some(shop) = small_shop(&["tar", "zstd"]) else { return };
    let (expected, link) = (shop.unpacked("table"), shop.tablespace().display().to_string());
    let (copy, elsewhere) = (shop.beside("copy"), shop.beside("elsewhere"));
    shop.sh(&format!("mv {link} elsewhere; mv data/pg_xact status; ln -s ../status data/pg_xact"));
    for target in ["../../elsewhere", elsewhere.to_str().unwrap()] {
        shop.sh(&format!("ln -sfn {target} {link}; tar c data status elsewhere | zstd -1 >copy"));
        expected.assert_of(&copy, &[]);
        // The link's target exists in the file system, but not in the archive.
        shop.sh("tar cf copy data status");
        assert_lacks_tablespace(&as_json("table", &copy, &ONLY_SHOP), &format!("link to {target}"));
    }
    shop.sh(&format!("ln -sfn {link} {link}; tar cf copy data status"));
    assert_lacks_tablespace(&as_json("table", &copy, &ONLY_SHOP), "only a link");
}

#[test]
fn random_access_is_refused_with_a_working_unpack_command() {
    let Some(shop) = small_shop(&["tar", "gzip", "zstd", "lz4"]) else { return };
    let page = ["shop.public.events_2025", "--block", "1"];
    let expected = shop.json("page", &page).row();
    for (compressor, suffix) in COMPRESSORS {
        shop.back_up(compressor, suffix);
        shop.sh("rm -rf pgdata \"it's here\"; mv backup \"it's here\"");
        let (mut run, backup) =
            (as_json("page", &shop.beside("it's here"), &page), shop.beside("it's here"));
        if suffix == "tar" {
            shop.unpacked("prewarm").assert_of(&backup, &[]);
        } else {
            run.assert_could_not_run("needs random access");
            shop.sh(run.stderr.split_once("unpack it with: ").unwrap().1);
            run = as_json("page", &shop.beside("pgdata"), &page);
        }
        assert_eq!((run.status, run.row()), (0, expected.clone()));
    }
}

#[test]
fn scans_read_a_plain_tar_and_refuse_a_compressed_one_at_once() {
    let Some(shop) = small_shop(&["tar", "gzip"]) else { return };
    // The compressed archive is cut off, so the message would differ if pgscan read it.
    shop.sh("tar cf copy data; head -c 999 copy | gzip >compressed; seq 2000 >keys");
    let keys = format!("--keys={}", shop.beside("keys").display());
    for (command, args) in [
        ("scan", &["shop.public.orders"][..]),
        ("scan", &["shop.public.orders", "--index=orders_pkey", "--from=300"]),
        ("lookup", &["shop.public.orders_pkey", &keys, "--pool-size=1MB"]),
        ("table", &["shop.public.orders", "--sample=10"]),
    ] {
        let run = as_json(command, &shop.beside("copy"), args);
        assert_eq!((run.status, run.rows()), (0, shop.json(command, args).rows()));
        pgscan(command, &shop.beside("compressed"), args).assert_could_not_run("random access");
    }
}

#[test]
fn other_archives_are_refused_with_a_description_of_their_contents() {
    let Some(shop) = small_shop(&["tar", "gzip", "zstd"]) else { return };
    shop.sh("mkdir -p {a,b}/global; echo a/global b/global | xargs -n1 cp data/global/pg_control
             touch toc.dat base.tar.gz 000000010000000000000002");
    for (script, words) in [
        ("tar c a b", "several (a, b)"),
        ("tar c toc.dat", "pg_dump"),
        ("tar c base.tar.gz", "the archives of a base backup"),
        ("tar cz 00*", "the WAL of a base backup"),
        ("tar c data/pg_xact", "no global/pg_control in the archive"),
        ("gzip <expected.json", "compressed with gzip, but is not a tar archive"),
        ("echo 'SELECT 1' | zstd", "compressed with zstd, but is not a tar archive"),
    ] {
        shop.sh(&format!("({script}) >copy"));
        pgscan("list", &shop.beside("copy"), &[]).assert_could_not_run(words);
    }
}
