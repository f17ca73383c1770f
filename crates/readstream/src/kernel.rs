//! The system calls for which the nix crate has no safe wrapper. On systems other than Linux,
//! `read_cached` fails as unsupported and the others do nothing.

use std::fs::File;
use std::io::{self, IoSliceMut};

/// Selects when the kernel should back a range of memory with huge pages.
#[derive(Clone, Copy)]
pub(crate) enum HugePages {
    /// `MADV_HUGEPAGE` applies to the parts that have not been touched yet.
    OnFirstUse,
    /// `MADV_COLLAPSE` applies to the parts that have been touched. It also works where transparent
    /// huge pages are switched off.
    Now,
    /// `MADV_NOHUGEPAGE` keeps the huge pages that exist, but keeps the kernel from filling in the
    /// parts that are [discarded](discard) later.
    NotAgain,
}

/// Asks the kernel to use huge pages for `memory`, which must begin at a page boundary. This is
/// only a hint, so errors are ignored.
#[cfg(target_os = "linux")]
pub(crate) fn advise_huge_pages(pages: HugePages, memory: &mut [u8]) {
    use nix::libc;

    /// The libc crate defines this constant only for glibc.
    const MADV_COLLAPSE: libc::c_int = 25;
    let advice = match pages {
        HugePages::OnFirstUse => libc::MADV_HUGEPAGE,
        HugePages::Now => MADV_COLLAPSE,
        HugePages::NotAgain => libc::MADV_NOHUGEPAGE,
    };
    // SAFETY: none of this advice changes the contents of memory or unmaps any of it.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), advice) };
}

/// Gives the pages that lie entirely within `memory` back to the kernel. They then read as zeros.
#[cfg(target_os = "linux")]
pub(crate) fn discard(memory: &mut [u8]) {
    use nix::libc;
    use nix::unistd::{SysconfVar, sysconf};

    let Ok(Some(page)) = sysconf(SysconfVar::PAGE_SIZE).map(|it| it.map(|it| it as usize)) else {
        return;
    };
    let start = memory.len().min(memory.as_ptr().addr().wrapping_neg() % page);
    let pages = &mut memory[start..];
    // SAFETY: the range consists of whole pages of memory that is borrowed exclusively, and any
    // contents are valid for bytes.
    unsafe {
        libc::madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, libc::MADV_DONTNEED)
    };
}

/// Calls `preadv2` with `RWF_NOWAIT`, which returns the bytes that are cached, or fails with
/// `EAGAIN`.
#[cfg(target_os = "linux")]
#[inline]
pub(crate) fn read_cached(
    file: &File,
    slices: &mut [IoSliceMut<'_>],
    position: u64,
) -> io::Result<usize> {
    use std::os::fd::AsRawFd;

    use nix::libc::{self, c_long, c_ulong};

    // Older C libraries have no wrapper for `preadv2`. The system call takes the position as a low
    // and a high half. A 64-bit kernel takes the whole position from the first.
    let (low, high) = (position as c_ulong, (position >> 32) as c_ulong);
    let (descriptor, flags) = (c_long::from(file.as_raw_fd()), c_long::from(libc::RWF_NOWAIT));
    // SAFETY: `IoSliceMut` has the layout of `iovec`, and the slices are mutably borrowed until the
    // call returns. The kernel does not access them after that.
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
pub(crate) fn advise_huge_pages(_: HugePages, _: &mut [u8]) {}

#[cfg(not(target_os = "linux"))]
pub(crate) fn discard(_: &mut [u8]) {}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_cached(_: &File, _: &mut [IoSliceMut<'_>], _: u64) -> io::Result<usize> {
    Err(io::ErrorKind::Unsupported.into())
}
