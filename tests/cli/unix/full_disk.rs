//! Output that does not fit on the disk or within the limit on file size.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use testkit::process::succeeds;
use testkit::runner::Run;

use super::{earlier_output, every_output, files_in};
use crate::cluster::Shop;
use crate::support::{PGSCAN, unprivileged};

#[test]
fn a_full_stdout_is_an_error() {
    let shop = Shop::new(18);
    for arguments in every_output(&shop) {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let run = Run::of(shop.command(&arguments).stdout(full));
        assert_eq!(run.status, 2, "{arguments}");
        run.assert_says("cannot write").assert_says("No space left");
    }
}

#[test]
fn a_file_that_does_not_fit_leaves_every_file_as_it_was() {
    let shop = Shop::new(18);
    let out = earlier_output(&shop);
    let before = files_in(&out);
    let limited = |arguments: &str| {
        Run::of(unprivileged(shop.home(), "ulimit -f 8").args(arguments.split(' ')))
    };
    for arguments in [
        "report data --json=out/last.json",
        "report data --html=out/new.html",
        // The JSON alone would fit.
        "report data shop.public.orders_pkey --json=out/last.json --html=out/new.html",
        "report data shop.public.orders_pkey --json=out/last.json --sql=/dev/full",
        "man --output-dir=out",
    ] {
        limited(arguments).assert_could_not_run("cannot write");
        assert_eq!(files_in(&out), before, "{arguments}");
    }

    // In a read-only directory, the file can only be overwritten in place.
    fs::set_permissions(&out, Permissions::from_mode(0o555)).unwrap();
    limited("report data --json=out/last.json").assert_could_not_run("cannot write");
    assert_eq!(files_in(&out), before);
    for old in ["old".to_owned(), "old".repeat(5000)] {
        fs::write(out.join("last.json"), old).unwrap();
        assert_eq!(limited("report data shop.public.orders_pkey --json=out/last.json").status, 0);
        let new: serde_json::Value = serde_json::from_str(&files_in(&out)[0].1).unwrap();
        assert_eq!(new["relations"][0]["name"], "orders_pkey");
    }
    fs::set_permissions(&out, Permissions::from_mode(0o755)).unwrap();
}

#[test]
fn a_disk_without_free_blocks_or_inodes_keeps_the_earlier_file() {
    let shop = Shop::new(18);
    earlier_output(&shop);
    // The mount is private to the shell, and disappears when the shell exits.
    let on_small_disk = |limit: &str, script: &str| {
        let mut unshare = Command::new("unshare");
        let script = format!("mount -t tmpfs -o {limit} small out && cd out && {{ {script}; }}");
        unshare.args(["--map-root-user", "--mount", "sh", "-c", &script, PGSCAN]);
        unshare.current_dir(shop.home());
        unshare
    };
    if !succeeds(&mut on_small_disk("size=16k", "true")) {
        return testkit::skip(
            "a test of a full disk",
            "no file system can be mounted in a namespace",
        );
    }
    for limit in ["size=16k", "nr_inodes=2"] {
        let script = "echo old >json; \"$0\" report ../data --json json; echo $?; ls -A; cat json";
        let run = Run::of(&mut on_small_disk(limit, script));
        assert_eq!(run.assert_says("No space left").stdout, "2\njson\nold\n", "{limit}");
    }
}

#[test]
fn a_replaced_file_keeps_its_mode_and_the_links_to_it() {
    let shop = Shop::new(18);
    let (out, link) = (earlier_output(&shop), shop.home().join("link"));
    symlink("out/last.json", &link).unwrap();
    assert_eq!(Run::of(&mut shop.command("report data -d shop --json=link")).status, 0);
    assert!(link.is_symlink() && files_in(&out)[0].1.contains("orders_pkey"));
    assert_eq!(link.metadata().unwrap().mode() & 0o777, 0o666);
}
