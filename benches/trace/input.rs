//! The trace and the settings, from the environment.

use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fs};

use fastrand::Rng;
use lab::{Lab, words};
use readstream::StreamOptions;
use readstream::sim::Profile;

pub struct Input {
    pub file: PathBuf,
    pub block_size: usize,
    /// The byte range of each line of the trace.
    pub ranges: Vec<Range<u64>>,
    /// The same as block numbers, if every line is a whole block.
    pub blocks: Option<Vec<u32>>,
    /// A name and options for each combination of the settings.
    pub settings: Vec<(String, StreamOptions)>,
}

impl Input {
    pub fn read(lab: &Lab) -> Result<Self, String> {
        let block_size = match numbers("PGSCAN_BENCH_BLOCK_SIZE")?[..] {
            [None] => lab::BLOCK_SIZE,
            [Some(size @ 1..)] => size,
            _ => return Err("PGSCAN_BENCH_BLOCK_SIZE must be one positive number of bytes".into()),
        };
        let (file, trace) = match ["PGSCAN_BENCH_FILE", "PGSCAN_BENCH_TRACE"].map(env::var_os) {
            [Some(file), Some(trace)] => {
                let text = fs::read_to_string(&trace);
                (file.into(), text.map_err(|why| format!("{}: {why}", trace.display()))?)
            }
            [None, None] => example(lab),
            _ => return Err("set both PGSCAN_BENCH_FILE and PGSCAN_BENCH_TRACE, or neither".into()),
        };
        let len = fs::metadata(&file).map_err(|why| format!("{}: {why}", file.display()))?.len();
        let ranges = parse(&trace, block_size as u64, len)?;
        let as_block = |range: &Range<u64>| {
            let size = block_size as u64;
            let is_block = range.start.is_multiple_of(size) && range.end - range.start == size;
            u32::try_from(range.start / size).ok().filter(|_| is_block)
        };
        let blocks = ranges.iter().map(as_block).collect();
        Ok(Self { file, block_size, ranges, blocks, settings: settings()? })
    }
}

/// Generates a file, and a trace of ranges of up to 20 kB that lie in clusters.
fn example(lab: &Lab) -> (PathBuf, String) {
    let len = lab.size(1 << 20, 256 << 20, 256 << 20);
    let (mut random, mut offset) = (Rng::with_seed(1), 0);
    let line = |index: u64| {
        offset = if index.is_multiple_of(4) {
            random.u64(..len - 200_000)
        } else {
            offset + random.u64(..40_000)
        };
        format!("{offset} {}\n", random.u64(1..20_000))
    };
    (words::file(&lab.directory("engines"), "one", len), (0..len >> 16).map(line).collect())
}

/// A line holds a block number, or an offset and a length. `#` begins a comment.
fn parse(trace: &str, block_size: u64, file_len: u64) -> Result<Vec<Range<u64>>, String> {
    let mut ranges = Vec::new();
    for (line, number) in trace.trim_start_matches('\u{feff}').lines().zip(1..) {
        let fields = line.split('#').next().unwrap_or_default().split([' ', '\t', ',']);
        let fields: Result<Vec<u64>, _> =
            fields.filter(|it| !it.is_empty()).map(str::parse).collect();
        let range = match fields.as_deref() {
            Ok([]) => continue,
            // The last block may be incomplete.
            Ok(&[block]) => {
                let start = block.saturating_mul(block_size);
                start..start.saturating_add(block_size).min(file_len)
            }
            Ok(&[offset, len]) if len > 0 => offset..offset.saturating_add(len),
            _ => {
                return Err(format!(
                    "line {number} of the trace is neither a block number nor an offset and a length: {line:.60}"
                ));
            }
        };
        if range.is_empty() || range.end > file_len {
            return Err(format!(
                "line {number} of the trace goes past the end of the file, at {file_len} bytes"
            ));
        }
        ranges.push(range);
    }
    if ranges.is_empty() { Err("the trace is empty".into()) } else { Ok(ranges) }
}

/// The values of a variable, separated by commas; a single `None` if it is not set.
fn numbers<T: FromStr>(variable: &str) -> Result<Vec<Option<T>>, String> {
    let Ok(text) = env::var(variable) else { return Ok(vec![None]) };
    let values = text.split(',').map(|value| value.trim().parse().map(Some));
    values
        .collect::<Result<_, _>>()
        .map_err(|_| format!("{variable} must hold whole numbers, not `{text}`"))
}

fn settings() -> Result<Vec<(String, StreamOptions)>, String> {
    type Setter = fn(StreamOptions, u32) -> StreamOptions;
    let choices: [(_, _, Setter); 3] = [
        ("PGSCAN_BENCH_DEPTH", "depth", StreamOptions::io_concurrency),
        ("PGSCAN_BENCH_COMBINE", "combine limit", StreamOptions::io_combine_limit),
        ("PGSCAN_BENCH_GAP", "gap", |options, bytes| options.max_gap(bytes as usize)),
    ];
    let mut all = vec![("stream".to_owned(), StreamOptions::new())];
    for (variable, label, set) in choices {
        let values = numbers(variable)?;
        let vary = |(name, options): (String, StreamOptions)| {
            values.iter().map(move |value| match *value {
                Some(value) => (format!("{name}, {label} {value}"), set(options.clone(), value)),
                None => (name.clone(), options.clone()),
            })
        };
        all = all.into_iter().flat_map(vary).collect();
    }
    Ok(all)
}

pub fn disk() -> Result<(String, Profile), String> {
    let name = env::var("PGSCAN_BENCH_DISK").unwrap_or("cloud".into()).to_lowercase();
    let profile = match &*name {
        "nvme" => Profile::NVME,
        "cloud" => Profile::CLOUD_VOLUME,
        "spinning" => Profile::SPINNING_DISK,
        _ => return Err(format!("PGSCAN_BENCH_DISK is nvme, cloud or spinning, not `{name}`")),
    };
    Ok((name, profile))
}
