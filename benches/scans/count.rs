//! `pgscan scan` beside one process's `count(*)`, on a table in the kernel's cache.

use crate::support::report::{self, Timing};
use crate::support::{self, Settings, cache};

const ROWS: u64 = 10_000_000;
const COUNT: &str = "SET max_parallel_workers_per_gather = 0;\nSELECT count(*) FROM numbers";

pub fn measure(settings: &Settings) {
    let build = format!(
        "CREATE TABLE IF NOT EXISTS numbers AS SELECT generate_series(1, {ROWS}) AS k;
         VACUUM ANALYZE numbers;"
    );
    let cluster = settings.cluster("count", &build);
    let path = cluster.data_dir().join(cluster.sql("SELECT pg_relation_filepath('numbers')"));
    cache::load(&support::segments(&path));

    let mut timings = [("-j1", 4.0), ("", 8.0)]
        .map(|(options, target)| Timing::new("in the kernel's cache", options, Some(target)));
    for _ in 0..settings.runs {
        for timing in &mut timings {
            let (server, rows) = support::time_sql(&cluster, COUNT);
            let arguments = format!("postgres.public.numbers {}", timing.options);
            let (time, output) =
                support::time(&mut support::pgscan("scan", cluster.data_dir(), &arguments));
            assert_eq!(support::json(&output)["relations"][0]["rows"].to_string(), rows);
            timing.add(server, time);
        }
    }
    report::print_setup(&cluster, &format!("a vacuumed table of {ROWS} integers"));
    report::print_timings(&timings);
}
