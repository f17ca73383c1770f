//! The instructions that a stream spends on a block, which should not grow with its depth. Valgrind
//! counts them, since a virtual machine seldom has the CPU's own counters.

use std::env;
use std::process::Command;

use lab::cache;
use lab::{BLOCK_SIZE, Lab, Table};
use readstream::look_ahead::Fixed;
use readstream::{FileStorage, StreamOptions};

use crate::{Data, sum_pages};

const CHILD_FLAG: &str = "--count-instructions";
const MAX_GROWTH: f64 = 1.2;

/// If the arguments are `--count-instructions FILE DEPTH BLOCKS`, reads scattered blocks and
/// returns true.
pub fn run_as_child() -> bool {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [flag, path, depth, count] = &arguments[..] else { return false };
    if flag != CHILD_FLAG {
        return false;
    }
    let [depth, count] = [depth, count].map(|it| it.to_string_lossy().parse().expect("a number"));
    let storage = FileStorage::open(path, BLOCK_SIZE).expect("cannot open the file");
    let end = storage.block_count(Default::default());
    let blocks = (0..count).map(|index| index * 7919 % end);
    let options = StreamOptions::new().io_concurrency(depth).look_ahead(Fixed(depth));
    let mut stream = options.open(storage, blocks).expect("no stream");
    sum_pages(&mut stream);
    assert!(stream.counters().greatest_in_flight >= depth - 1, "the depth was not reached");
    true
}

pub fn measure(lab: &Lab, _: &str, data: &Data) {
    // Valgrind takes seconds even for a tiny run.
    if lab.size(true, false, false) || Command::new("valgrind").arg("--version").output().is_err() {
        return lab.skip("instructions", "it needs `cargo bench` and valgrind");
    }
    cache::load(&data.files);
    let instructions = |depth: u32, blocks: u32| -> f64 {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--tool=callgrind", "--callgrind-out-file=/dev/null"]);
        valgrind.arg(env::current_exe().expect("no path of its own")).arg(CHILD_FLAG);
        valgrind.arg(&data.files[0]).args([depth, blocks].map(|it| it.to_string()));
        let output = valgrind.output().expect("cannot run valgrind");
        let text = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{text}");
        let count =
            text.lines().find_map(|line| line.split_once("Collected :")).expect("no count").1;
        count.trim().parse().expect("no number")
    };
    // The difference of two runs leaves out the start of the process and the allocation of buffers.
    let per_block = |depth| (instructions(depth, 25_000) - instructions(depth, 5000)) / 20_000.0;
    let (shallow, deep) = (per_block(32), per_block(1000));
    let columns = ["cell", "depth 32", "depth 1,000", "ratio", "target", "result"];
    let mut table = Table::new("Instructions a block", columns);
    table.row([
        "stream".into(),
        format!("{shallow:.0}"),
        format!("{deep:.0}"),
        format!("{:.2}", deep / shallow),
        MAX_GROWTH.to_string(),
        lab::verdict(deep / shallow <= MAX_GROWTH).into(),
    ]);
    lab.table(&table);
}
