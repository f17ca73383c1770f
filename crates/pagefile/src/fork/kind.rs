//! The forks that a relation can have, as in `common/relpath.h`.

use std::fmt;
use std::path::{Path, PathBuf};

/// The kind of a relation's fork: `ForkNumber`. It displays in words, such as `free space map`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ForkKind {
    /// The main fork, which holds the data.
    #[default]
    Main,
    /// The free space map, with the suffix `_fsm`.
    FreeSpaceMap,
    /// The visibility map, with the suffix `_vm`.
    VisibilityMap,
    /// The initialization fork of an unlogged relation, with the suffix `_init`.
    Init,
}

impl ForkKind {
    /// The name that the server's functions use: `main`, `fsm`, `vm` or `init`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::FreeSpaceMap => "fsm",
            Self::VisibilityMap => "vm",
            Self::Init => "init",
        }
    }

    /// Returns the path of this fork's first segment, given the path of the main fork's first
    /// segment.
    pub fn path(self, main: &Path) -> PathBuf {
        let mut path = main.as_os_str().to_owned();
        if self != Self::Main {
            path.push(format!("_{}", self.name()));
        }
        path.into()
    }
}

impl fmt::Display for ForkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Main => "main fork",
            Self::FreeSpaceMap => "free space map",
            Self::VisibilityMap => "visibility map",
            Self::Init => "initialization fork",
        })
    }
}
