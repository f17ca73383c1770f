//! Describes the machine that a benchmark ran on.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{major, minor};

const UNKNOWN: &str = "unknown";

/// The threads that pgscan uses by default.
pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Returns a Markdown list that describes the machine and the disk that holds `directory`.
pub(crate) fn describe(directory: &Path) -> String {
    let directory = fs::canonicalize(directory).expect("the directory has gone");
    let field = |file: &str, name: &str| {
        let text = read(file)?;
        let (_, value) = text.lines().find_map(|line| line.strip_prefix(name)?.split_once(':'))?;
        Some(value.trim().to_owned())
    };
    let cpu = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let facts = [
        ("CPU", Some(format!("{} of {cpu}", cpus()))),
        ("Memory", field("/proc/meminfo", "MemTotal")),
        ("Kernel", read("/proc/sys/kernel/osrelease").map(|it| format!("Linux {it}"))),
        (
            "Huge pages",
            read("/sys/kernel/mm/transparent_hugepage/enabled").map(|it| chosen(&it).into()),
        ),
        ("File system", read("/proc/self/mounts").and_then(|it| file_system(&it, &directory))),
        ("Device", device(&directory)),
    ];
    facts.map(|(name, fact)| format!("- {name}: {}", fact.as_deref().unwrap_or(UNKNOWN))).join("\n")
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// In a list of choices, the kernel puts brackets around the one in use.
fn chosen(setting: &str) -> &str {
    setting.split(['[', ']']).nth(1).unwrap_or(setting)
}

/// Finds the mount that holds `directory`: the deepest one above it, and of several at one path the
/// last.
fn file_system(mounts: &str, directory: &Path) -> Option<String> {
    let mounts = mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [source, place, kind, options, ..]
            if directory.starts_with(place.replace("\\040", " ")) =>
        {
            Some((place.len(), format!("{kind} on {source} ({options})")))
        }
        _ => None,
    });
    Some(mounts.max_by_key(|(depth, _)| *depth)?.1)
}

fn device(directory: &Path) -> Option<String> {
    let number = directory.metadata().ok()?.dev();
    let node =
        fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number))).ok()?;
    // A partition uses the queue of its disk.
    let disk = node.ancestors().find(|it| it.join("queue").exists())?;
    let mut facts = vec![disk.file_name()?.display().to_string()];
    facts.extend(read(disk.join("device/model")));
    for name in ["scheduler", "read_ahead_kb", "max_sectors_kb", "nr_requests"] {
        let Some(value) = read(disk.join("queue").join(name)) else { continue };
        facts.push(format!("{name} {}", chosen(&value)));
    }
    Some(facts.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_mount_counts() {
        let mounts = "a / ext4 rw 0 0\nb /my\\040disk xfs ro 0 0\nc /my tmpfs rw 0 0";
        let of = |path| file_system(mounts, Path::new(path)).unwrap();
        assert_eq!(of("/my disk/x"), "xfs on b (ro)");
        assert_eq!(of("/mystery"), "ext4 on a (rw)");
    }
}
