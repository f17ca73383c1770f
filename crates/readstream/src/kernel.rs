//! The two system calls that nix lacks. Off Linux, one is unsupported and the other does nothing.

use std::fs::File;
use std::io::{self, IoSliceMut};

/// What to ask for a range of memory.
#[derive(Clone, Copy)]
pub(crate) enum HugePages {
    /// `MADV_HUGEPAGE`: for the parts that have yet to be touched.
    OnFirstUse,
    /// `MADV_COLLAPSE`: for what is there. It also works where the first is switched off.
    Now,
}

/// Only a hint: the memory serves without. It must begin at a page.
#[cfg(target_os = "linux")]
pub(crate) fn ask_for(pages: HugePages, memory: &mut [u8]) {
    use nix::libc;

    /// The libc crate has it for glibc only.
    const MADV_COLLAPSE: libc::c_int = 25;
    let advice = match pages {
        HugePages::OnFirstUse => libc::MADV_HUGEPAGE,
        HugePages::Now => MADV_COLLAPSE,
    };
    // SAFETY: neither advice changes the contents of memory, or what is mapped.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), advice) };
}

/// `preadv2` with `RWF_NOWAIT`: what the kernel has in its cache, or `EAGAIN`.
#[cfg(target_os = "linux")]
#[inline]
pub(crate) fn read_cached(
    file: &File,
    slices: &mut [IoSliceMut<'_>],
    position: u64,
) -> io::Result<usize> {
    use std::os::fd::AsRawFd;

    use nix::libc::{self, c_long, c_ulong};

    // Older C libraries have no wrapper. The kernel takes the position in halves, of which a 64-bit
    // one uses only the first.
    let (low, high) = (position as c_ulong, (position >> 32) as c_ulong);
    let (descriptor, flags) = (c_long::from(file.as_raw_fd()), c_long::from(libc::RWF_NOWAIT));
    // SAFETY: `IoSliceMut` has the layout of `iovec`, and the slices are borrowed for writing until
    // the call returns. After that the kernel has no hold on them.
    let bytes = unsafe {
        libc::syscall(
            libc::SYS_preadv2,
            descriptor,
            slices.as_mut_ptr(),
            slices.len(),
            low,
            high,
            flags,
        )
    };
    usize::try_from(bytes).map_err(|_| io::Error::last_os_error())
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn ask_for(_: HugePages, _: &mut [u8]) {}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_cached(_: &File, _: &mut [IoSliceMut<'_>], _: u64) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
