//! Random damage to repositories, to manifests and to incremental files.
//!
//! No damage may cause a panic or a hang. Where a checksum covers the bytes, no command may give a
//! wrong figure with exit status 0. The seed is fixed, and `PROPTEST_CASES` and `PROPTEST_RNG_SEED`
//! select more cases.

use std::fs;
use std::process::Command;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use testkit::runner::Run;

use super::answers::{PASSPHRASE, Repository, SODIUM_KEY, agreeing, answers_for};
use crate::support::PGSCAN;

/// The bytes at the start of a file that hold the headers of most formats.
const HEADER_BYTES: usize = 32;
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Debug)]
enum Damage {
    Flip { at: Index, bit: u8, is_in_header: bool },
    ZeroSector(Index),
    Truncate(Index),
    Remove,
}

fn any_damage() -> impl Strategy<Value = Damage> {
    let flip = (any::<Index>(), 0..8_u8, prop::bool::weighted(0.3))
        .prop_map(|(at, bit, is_in_header)| Damage::Flip { at, bit, is_in_header });
    prop_oneof![
        6 => flip,
        1 => any::<Index>().prop_map(Damage::ZeroSector),
        1 => any::<Index>().prop_map(Damage::Truncate),
        1 => Just(Damage::Remove),
    ]
}

impl Damage {
    /// Returns the damaged contents, or `None` if the file is removed.
    fn apply(&self, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let len = bytes.len();
        match self {
            Self::Flip { at, bit, is_in_header } => {
                let range = if *is_in_header { len.min(HEADER_BYTES) } else { len };
                bytes[at.index(range)] ^= 1 << bit;
            }
            Self::ZeroSector(at) => {
                let sector = at.index(len) / SECTOR_BYTES;
                bytes.chunks_mut(SECTOR_BYTES).nth(sector).unwrap().fill(0);
            }
            Self::Truncate(at) => bytes.truncate(at.index(len)),
            Self::Remove => return None,
        }
        Some(bytes)
    }
}

/// The commands that must notice damage to a file.
#[derive(Clone, Copy, PartialEq)]
pub enum CheckedBy {
    /// Every command notices the damage, or gives the right figures in spite of it.
    EveryCommand,
    /// Only a manifest's checksum covers all of the file, so only `verify` is sure to notice.
    Verify,
}

/// Runs a command on the newest backup, with 256 MB of memory and a minute of CPU time.
fn run_with_limits(repository: &Repository, command: &str) -> Run {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -d 262144 && ulimit -t 60 && exec timeout 600 \"$@\"", "sh"]);
    shell.args([PGSCAN, command]).arg(&repository.path).envs([PASSPHRASE, SODIUM_KEY]);
    shell.args(["--format", "json", "--backup", repository.labels()[2]]);
    let run = Run::of(shell.env_remove("WALG_LIBSODIUM_KEY_TRANSFORM"));
    let fits_status = match run.status {
        0 | 1 => run.damaged().is_empty() == (run.status == 0),
        2 => run.stdout.is_empty() && !run.stderr.is_empty(),
        4 => command != "verify" && run.stderr.contains("the manifest cannot be used"),
        _ => false,
    };
    assert!(fits_status, "{command} gave {}: {}", run.status, run.stderr);
    run
}

/// Damages one file at a time. Each of the shell `patterns` is equally likely to supply it.
pub fn damage_randomly(
    repository: &Repository,
    patterns: &[&str],
    checked_by: CheckedBy,
    cases: u32,
) {
    let files = |pattern: &&str| -> Vec<String> {
        repository.sh(&format!("ls -d {pattern}")).lines().map(String::from).collect()
    };
    let file = select(patterns.iter().map(files).collect::<Vec<_>>()).prop_flat_map(select);
    let config = ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    };
    let answers = &repository.answers[repository.labels()[2]];
    proptest!(config, |(file in file, damage in any_damage())| {
        let path = repository.path.join(file);
        let sound = fs::read(&path).unwrap();
        let damaged = damage.apply(sound.clone());
        prop_assume!(damaged.as_ref() != Some(&sound));
        damaged.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        let [verify, index, table] =
            ["verify", "index", "table"].map(|command| run_with_limits(repository, command));
        fs::write(&path, sound).unwrap();

        if checked_by == CheckedBy::Verify {
            prop_assert_ne!(verify.status, 0);
            return Ok(());
        }
        for (command, run) in [("index", index), ("table", table)] {
            prop_assert!(run.status == 0 || verify.status != 0, "verify missed: {}", run.stderr);
            if run.status == 0 {
                let right = agreeing(command, answers, &run.json()).len();
                prop_assert_eq!(right, answers_for(command, answers).count(), "{}", run.stderr);
            }
        }
    });
}

#[test]
fn damage_to_a_pgbackrest_repository_never_gives_a_wrong_figure() {
    for name in ["pgbackrest-zst", "pgbackrest-gz-aes"] {
        let repository = Repository::unpack(name);
        // The copies would hide any damage to the info files and manifests.
        repository.sh("find . -name '*.copy' -delete");
        // The backup ends in this segment. Its number is the top byte of an LSN such as 0/110028B8.
        let end = repository.run("list", &[]).json()["cluster"]["replayed_to"].take();
        let wal = format!("archive/shop/*/*/*00{}-*", &end.as_str().unwrap()[2..4]);
        let patterns = [
            "*/shop/*.info backup/shop/*I/backup.manifest",
            "backup/shop/*F/bundle/*",
            "backup/shop/*[DI]/bundle/* backup/shop/*I/pg_data/*.*",
            &wal,
        ];
        damage_randomly(&repository, &patterns, CheckedBy::EveryCommand, 6);
    }
}

#[test]
fn damage_to_a_wal_g_repository_never_gives_a_wrong_figure() {
    let patterns = [
        "basebackups_005/*.json basebackups_005/*/files_metadata.json",
        "basebackups_005/*/tar_partitions/part_*",
        "basebackups_005/*/tar_partitions/{backup_label,pg_control}*",
        "wal_005/*15.*",
    ];
    for name in ["wal-g-lz4", "wal-g-zstd-sodium"] {
        damage_randomly(&Repository::unpack(name), &patterns, CheckedBy::EveryCommand, 6);
    }
}

#[test]
fn damage_to_barmans_files_manifests_and_incremental_files_is_noticed() {
    let repository = Repository::unpack("barman");
    let [_, full, incremental] = repository.labels()[..] else { panic!("the fixture has changed") };
    let (full, incremental) = (format!("shop/base/{full}"), format!("shop/base/{incremental}"));
    let metadata = [
        "shop/meta/*",
        "shop/wals/*/*0[AB]",
        &format!("{{{full},{incremental}}}/data/backup_manifest"),
        &format!("{incremental}/data/{{backup_label,pg_xact/*,global/pg_control}}"),
    ];
    damage_randomly(&repository, &metadata, CheckedBy::EveryCommand, 8);
    let relations: [&str; 3] = [
        &format!("{incremental}/data/base/5/INCREMENTAL.16???"),
        &format!("{incremental}/data/base/5/INCREMENTAL.12?? {incremental}/*/PG_*/5/INCR*"),
        &format!("$(find {full}/data/base/5/16??? -size +0)"),
    ];
    damage_randomly(&repository, &relations, CheckedBy::Verify, 8);
}
