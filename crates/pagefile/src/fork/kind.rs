//! The forks that a relation can have, as in `common/relpath.h`.

use std::fmt;
use std::path::{Path, PathBuf};

/// Which of a relation's forks: `ForkNumber`. It displays in words, such as `free space map`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ForkKind {
    /// The data.
    #[default]
    Main,
    /// `_fsm`.
    FreeSpaceMap,
    /// `_vm`.
    VisibilityMap,
    /// `_init`.
    Init,
}

impl ForkKind {
    /// As in the server's functions: `main`, `fsm`, `vm` or `init`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::FreeSpaceMap => "fsm",
            Self::VisibilityMap => "vm",
            Self::Init => "init",
        }
    }

    /// Its first segment, given that of the main fork.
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
