//! fio, as the measure of what a disk can do.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pagefile::readstream::IoMethod;

use crate::{Lab, Sample, process};

impl Lab {
    /// Returns fio's engine for asynchronous reads, if this run compares with fio.
    pub fn fio_engine(&self) -> Option<&'static str> {
        if self.has_peers() && !process::exists("fio") {
            self.skip("fio", "it is not installed");
            return None;
        }
        let has_ring = self.methods().contains(&IoMethod::IoUring);
        self.has_peers().then_some(if has_ring { "io_uring" } else { "libaio" })
    }
}

/// Returns the time that reading `bytes` would take at fio's rate on `file`, without fio's
/// start-up.
pub fn time(file: &Path, bytes: u64, options: &str) -> Sample {
    let mut fio = Command::new("fio");
    fio.args(["--name=peer", "--readonly", "--thread", "--group_reporting", "--gtod_reduce=1"]);
    // The trial prepares the cache itself, before the timing starts.
    fio.args(["--invalidate=0", "--output-format=json"]).args(options.split_whitespace());
    // Its buffers get huge pages, as ours do.
    fio.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1").arg("--iomem_align=4096");
    // fio reads a colon as the separator between two file names.
    fio.arg(format!("--filename={}", file.display()).replace(':', "\\:"));
    let read = &process::time_json(&mut fio).1["jobs"][0]["read"];
    assert!(read["io_bytes"].as_u64() > Some(0), "{fio:?} read nothing");
    let [done, millis] = ["io_bytes", "runtime"].map(|it| read[it].as_f64().expect("no figure"));
    Sample::reported(Duration::from_secs_f64(millis.max(1.0) / 1000.0 * bytes as f64 / done))
}
