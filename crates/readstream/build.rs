//! Defines short `cfg` names for platform conditions that the source files would otherwise repeat.

use std::env;

fn main() {
    let target = |key: &str| env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    let feature = |name: &str| env::var_os(format!("CARGO_FEATURE_{name}")).is_some();
    let (os, arch) = (target("OS"), target("ARCH"));
    let has_uring = os == "linux"
        && ["x86_64", "aarch64", "riscv64", "loongarch64", "powerpc64"].contains(&&*arch);

    println!("cargo::rerun-if-changed=build.rs");
    for (name, holds) in [
        ("with_io_uring", has_uring && feature("IO_URING")),
        ("with_tokio_uring", has_uring && feature("TOKIO_URING")),
        // The system has `O_DIRECT` and `posix_fadvise`.
        ("with_cache_control", ["linux", "android", "freebsd"].contains(&&*os)),
    ] {
        println!("cargo::rustc-check-cfg=cfg({name})");
        if holds {
            println!("cargo::rustc-cfg={name}");
        }
    }
}
