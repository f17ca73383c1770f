//! Hit ratios by the size of the pool, for keys of three distributions. No time is measured.

use std::fs;

use fastrand::Rng;

use crate::support::{self, Settings};

const ROWS: u64 = 3_200_000;
const LOOKUPS: usize = 200_000;
const POOL_SIZES: [&str; 6] = ["1MB", "4MB", "16MB", "32MB", "64MB", "128MB"];

pub fn measure(settings: &Settings) {
    let build = format!(
        "CREATE TABLE IF NOT EXISTS numbers AS SELECT generate_series(0, {ROWS} - 1) AS k;
         CREATE INDEX IF NOT EXISTS numbers_k ON numbers (k);"
    );
    let mut cluster = settings.cluster("lookup", &build);
    cluster.stop();
    let mut random = Rng::with_seed(1);
    let lists: [(_, Vec<_>); 3] = [
        ("ascending", (1..=20_000).map(|i| i * 160 % ROWS).collect()),
        ("uniform", (0..LOOKUPS).map(|_| random.u64(..ROWS)).collect()),
        ("Zipf", zipf(&mut random)),
    ];

    println!("\nHit ratios in percent, overall and of leaves, in an index of {ROWS} integers.\n");
    println!("| Keys | {} |\n|---|{}", POOL_SIZES.join(" | "), "--:|".repeat(POOL_SIZES.len()));
    for (name, keys) in lists {
        let file = tempfile::NamedTempFile::new().expect("cannot make a file");
        let lines: String = keys.iter().map(|key| format!("{key}\n")).collect();
        fs::write(&file, lines).expect("cannot write the keys");
        let mut lookup = support::pgscan("lookup", cluster.data_dir(), "postgres.public.numbers_k");
        lookup.arg("--keys").arg(file.path()).arg("--pool-size").args(POOL_SIZES);
        let report = support::json(&support::time(&mut lookup).1);

        print!("| {} {name} |", keys.len());
        for pool in report["relations"][0]["pools"].as_array().expect("no pools") {
            assert_eq!(pool["found"], keys.len());
            print!(" {} / {} |", pool["hit_ratio"], pool["leaf_hit_ratio"]);
        }
        println!();
    }
}

/// The `n`th most popular key comes up in proportion to 1/`n`. Popular keys are not neighbours.
fn zipf(random: &mut Rng) -> Vec<u64> {
    let mut by_rank: Vec<_> = (0..ROWS).collect();
    random.shuffle(&mut by_rank);
    let mut total = 0.0;
    let cumulative: Vec<f64> = (1..=ROWS)
        .map(|rank| 1.0 / rank as f64)
        .map(|it| {
            total += it;
            total
        })
        .collect();
    let mut draw = |_| {
        let point = random.f64() * total;
        by_rank[cumulative.partition_point(|&below| below < point)]
    };
    (0..LOOKUPS).map(&mut draw).collect()
}
