//! Starts the crate's background threads.

use std::{io, thread};

/// Starts a thread that may run on the CPUs of the process's main thread as well as on those of the
/// caller. It can outlive the caller and serve others, so it must not be pinned where the caller is.
pub(crate) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = thread::Builder::new().name("readstream".into()).spawn(|| {
        // If a sandbox forbids this, the thread still works where it is.
        #[cfg(target_os = "linux")]
        let _ = widen_affinity();
        work();
    });
    thread.map(drop)
}

#[cfg(target_os = "linux")]
fn widen_affinity() -> nix::Result<()> {
    use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
    use nix::unistd::Pid;

    let this_thread = Pid::from_raw(0);
    let (mut own, main) = (sched_getaffinity(this_thread)?, sched_getaffinity(Pid::this())?);
    (0..CpuSet::count())
        .filter(|&cpu| main.is_set(cpu) == Ok(true))
        .try_for_each(|it| own.set(it))?;
    sched_setaffinity(this_thread, &own)
}
