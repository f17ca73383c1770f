//! Runs every command on a cluster with random damage. The seed is fixed. Set `PROPTEST_CASES` and
//! `PROPTEST_RNG_SEED` to try more cases.

use std::fs;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;
use testkit::runner::Run;

use super::limits::capped;
use super::{Shop, file_states};
use crate::support::{self};

const BLOCK: usize = support::BLOCK as usize;

/// The relations that [`COMMANDS`] name, and one of each other kind.
const RELATIONS: &str = "orders orders_pkey orders_customer orders_open orders_by_hash ledger \
    narrow customers customers_email_key customers_tags customers_home events_2025 sessions";
const CATALOGS: &str = "pg_class pg_attribute pg_index pg_inherits pg_namespace pg_am pg_opclass \
    pg_type pg_partitioned_table";

/// These commands run in the directory above the cluster.
const COMMANDS: [&str; 13] = [
    "verify",
    "verify --deep",
    "collations --sql collations.sql",
    "list",
    "index",
    "table",
    "table --sample 20",
    "report --html report.html --sql report.sql",
    "prewarm",
    "page shop.public.orders_pkey --block 1",
    "scan shop.public.ledger --backward",
    "scan shop.public.orders --index orders_customer --from 5 --to 500",
    "lookup shop.public.orders_pkey --keys keys --pool-size 64kB",
];

#[derive(Clone, Debug)]
enum Damage {
    Flip { block: Index, offset: usize, bit: u8 },
    Swap(Index, Index),
    Zero(Index),
    Cut { at: Index, between_pages: bool },
    Remove,
}

fn flip_or_swap() -> impl Strategy<Value = Damage> {
    // The page header, a metapage's fields and the special space are small but important, so they
    // are hit more often.
    let offset = prop_oneof![0..64_usize, BLOCK - 16..BLOCK, BLOCK - 512..BLOCK, 0..BLOCK];
    prop_oneof![
        3 => (any::<Index>(), offset, 0..8_u8)
            .prop_map(|(block, offset, bit)| Damage::Flip { block, offset, bit }),
        1 => any::<(Index, Index)>().prop_map(|(a, b)| Damage::Swap(a, b)),
    ]
}

fn any_damage() -> impl Strategy<Value = Damage> {
    prop_oneof![
        7 => flip_or_swap(),
        1 => any::<Index>().prop_map(Damage::Zero),
        1 => any::<(Index, bool)>().prop_map(|(at, between_pages)| Damage::Cut { at, between_pages }),
        1 => Just(Damage::Remove),
    ]
}

impl Damage {
    /// Returns the damaged contents, or `None` if the file is removed.
    fn apply(&self, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let (len, size) = (bytes.len(), bytes.len().min(BLOCK));
        let start = |block: &Index| block.index(len / size) * size;
        match self {
            Self::Flip { block, offset, bit } => bytes[start(block) + offset % size] ^= 1 << bit,
            Self::Swap(a, b) => (0..size).for_each(|at| bytes.swap(start(a) + at, start(b) + at)),
            Self::Zero(block) => bytes[start(block)..][..size].fill(0),
            Self::Cut { at, between_pages: true } => bytes.truncate(start(at)),
            Self::Cut { at, between_pages: false } => bytes.truncate(at.index(len)),
            Self::Remove => return None,
        }
        Some(bytes)
    }
}

/// A changed file, which is restored when this is dropped.
struct Changed {
    path: PathBuf,
    before: Option<Vec<u8>>,
    after: Option<Vec<u8>>,
}

impl Changed {
    fn new(path: PathBuf, change: impl FnOnce(Option<Vec<u8>>) -> Option<Vec<u8>>) -> Self {
        let before = fs::read(&path).ok();
        let after = change(before.clone());
        put(&path, &after);
        Self { path, before, after }
    }
}

impl Drop for Changed {
    fn drop(&mut self) {
        put(&self.path, &self.before);
    }
}

fn put(path: &Path, contents: &Option<Vec<u8>>) {
    contents.as_ref().map_or_else(|| fs::remove_file(path), |it| fs::write(path, it)).unwrap();
}

impl Shop {
    fn with_keys(major: u32) -> Self {
        let shop = Self::new(major);
        let keys: String = (0..4000).step_by(97).map(|key| format!("{key}\n")).collect();
        fs::write(shop.copied.home().join("keys"), keys).unwrap();
        shop
    }

    /// The paths are relative to the data directory, so that a failure prints the same text each
    /// time.
    fn paths(&self, names: &str) -> Vec<String> {
        names.split_whitespace().map(|name| self.server(name).text("path").to_owned()).collect()
    }

    fn other_files(&self) -> Vec<String> {
        let (orders, shared) = (&self.paths("orders")[0], &self.answers.census);
        let prepared = fs::read_dir(self.root().join("pg_twophase")).unwrap();
        let prepared = prepared.map(|entry| entry.unwrap().file_name()).min().unwrap();
        let mut paths = vec![
            format!("{orders}_vm"),
            format!("{}/pg_filenode.map", orders.rsplit_once('/').unwrap().0),
            format!("pg_twophase/{}", prepared.display()),
        ];
        let fixed = "global/pg_control global/pg_filenode.map pg_xact/0000 pg_xact/0001 \
            pg_multixact/offsets/0001 pg_multixact/members/0001";
        paths.extend(fixed.split_whitespace().map(String::from));
        paths.extend(
            ["pg_database", "pg_tablespace"].map(|it| shared.get("", it).text("path").into()),
        );
        paths
    }

    /// Runs a command, and checks that it stays within its limits and that its output agrees with
    /// its exit status.
    fn survive(&self, line: &str, path: &Path, format: &str) -> Run {
        let mut words = line.split(' ');
        let mut command = capped(words.next().unwrap(), path);
        command.args(words).args(["--format", format]).current_dir(self.copied.home());
        if path == self.root() {
            command.args(["-d", "shop"]);
        }
        let run = Run::of(&mut command);
        let is_right = match run.status {
            0 | 1 | 4 if format == "json" => {
                let (document, is_damaged) = (run.json(), !run.damaged().is_empty());
                let checks = document["checks"].as_object();
                let has_failed = checks.map(|it| it.values().any(|it| it["result"] == "failed"));
                let is_verified = document["not_verified"][0].is_null();
                is_damaged == (run.status == 1)
                    && has_failed.is_none_or(|it| it == is_damaged)
                    && (is_damaged || is_verified == (run.status == 0))
            }
            0 | 1 | 4 => !run.stdout.is_empty(),
            3 => line.starts_with("collations") && !run.stdout.is_empty(),
            2 => run.stdout.is_empty() && !run.stderr.is_empty(),
            _ => false,
        };
        assert!(is_right, "{line} gave {}: {}", run.status, run.stderr);
        run
    }
}

fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 40,
        ..ProptestConfig::default()
    }
}

fn survives_any_damage(major: u32) {
    let shop = Shop::with_keys(major);
    let file = prop_oneof![
        5 => select(shop.paths(RELATIONS)),
        2 => select(shop.paths(CATALOGS)),
        1 => select(shop.other_files()),
    ];
    let damages = prop::collection::btree_map(file, any_damage(), 1..6);
    let format = select(&["json", "table", "csv"][..]);
    proptest!(config(16), |(damages in damages, format in format, is_backup in any::<bool>())| {
        let damage = |(path, damage): (&String, &Damage)| {
            Changed::new(shop.root().join(path), |bytes| damage.apply(bytes.unwrap()))
        };
        let mut changed: Vec<_> = damages.iter().map(damage).collect();
        if is_backup {
            let label = b"START WAL LOCATION: 0/1000028\n".to_vec();
            changed.push(Changed::new(shop.root().join("backup_label"), |_| Some(label)));
        }
        let before = file_states(shop.root());

        for line in COMMANDS {
            shop.survive(line, shop.root(), format);
        }
        for line in ["index", "table", "report", "verify", "page --block 0"] {
            shop.survive(line, &changed[0].path, format);
        }

        prop_assert!(before == file_states(shop.root()), "the input has changed");
        // These files were written so recently that a second write could have the same timestamp.
        prop_assert!(changed.iter().all(|it| fs::read(&it.path).ok() == it.after));
    });
}

#[test]
fn every_command_survives_any_damage_with_checksums() {
    survives_any_damage(18);
}

#[test]
fn every_command_survives_any_damage_without_checksums() {
    survives_any_damage(16);
}

/// Returns the changed blocks that a checksum can detect. It cannot detect a block of zeros, or the
/// one change in 65,535 that keeps the checksum.
fn detectable_blocks(changed: &Changed) -> Vec<u32> {
    let [before, after] = [&changed.before, &changed.after].map(|it| it.as_ref().unwrap());
    let is_detectable = |&((before, after), block): &((&[u8], &[u8]), u32)| {
        before != after
            && after != [0; BLOCK]
            && pagefile::checksum(after, block).to_le_bytes() != after[8..10]
    };
    let pages = before.chunks(BLOCK).zip(after.chunks(BLOCK)).zip(0..);
    pages.filter(is_detectable).map(|(_, block)| block).collect()
}

#[test]
fn with_checksums_a_flip_or_a_swap_is_reported_and_changes_no_figure() {
    let shop = Shop::with_keys(18);
    let rows = |run: &Run| if run.status == 2 { Vec::new() } else { run.rows() };
    let sound = COMMANDS.map(|line| {
        let run = shop.survive(line, shop.root(), "json");
        assert_eq!(run.status, 0, "{run:?}");
        run.rows()
    });
    let relations = shop.paths(RELATIONS);
    let file = prop_oneof![4 => select(relations.clone()), 1 => select(shop.paths(CATALOGS))];
    proptest!(config(16), |(path in file, damage in flip_or_swap())| {
        let changed = Changed::new(shop.root().join(&path), |bytes| damage.apply(bytes.unwrap()));
        let blocks = detectable_blocks(&changed);
        prop_assume!(!blocks.is_empty());

        for (line, sound) in COMMANDS.iter().zip(&sound) {
            let run = shop.survive(line, shop.root(), "json");
            if *line == "verify" {
                prop_assert_eq!(run.status, 1);
                for block in &blocks {
                    run.assert_says(&format!("{path}: block {block}: "));
                }
            }
            let changed = |row: &Value| row["status"] != "damaged" && !sound.contains(row);
            let changed: Vec<_> = rows(&run).into_iter().filter(changed).collect();
            if run.status == 0 {
                prop_assert!(run.rows() == *sound, "{line} says nothing of {changed:?}");
            } else if relations.contains(&path) {
                // The advice for an index also depends on its table.
                let is_excused = |row: &Value| line.starts_with("report") && row["path"] != path;
                prop_assert!(changed.iter().all(is_excused), "{line}: {changed:?}");
            }
        }
    });
}
