//! The names of relation files: `[t<backend>_]<filenode>[_<fork>][.<segment>]`, as in
//! `common/relpath.h`.

use std::fmt;
use std::path::{Path, PathBuf};

/// The kind of a relation's fork: `ForkNumber`. It displays in words, such as `free space map`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ForkKind {
    /// The main fork, which holds the data.
    #[default]
    Main = 0,
    /// The free space map, with the suffix `_fsm`.
    FreeSpaceMap = 1,
    /// The visibility map, with the suffix `_vm`.
    VisibilityMap = 2,
    /// The initialization fork of an unlogged relation, with the suffix `_init`.
    Init = 3,
}

impl ForkKind {
    /// All forks, indexed by their numbers.
    pub const ALL: [Self; 4] = [Self::Main, Self::FreeSpaceMap, Self::VisibilityMap, Self::Init];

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

/// The parts of the name of a relation's file.
#[derive(Debug, PartialEq, Eq)]
pub struct FileName<'a> {
    /// The name of the main fork's first segment.
    pub main: &'a str,
    /// The fork.
    pub fork: ForkKind,
    /// The segment number, counted from 0.
    pub segment: u32,
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Parses the suffix of a segment after the first, in the form in which the server writes it.
pub(crate) fn segment_number(suffix: &str) -> Option<u32> {
    (is_number(suffix) && !suffix.starts_with('0')).then(|| suffix.parse().ok())?
}

impl<'a> FileName<'a> {
    /// Parses a file name. Returns `None` if a server would not give this name to a relation's
    /// file.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (name, segment) = match name.split_once('.') {
            Some((name, suffix)) => (name, segment_number(suffix)?),
            None => (name, 0),
        };
        let (main, fork) = match name.rsplit_once('_') {
            Some((main, "fsm")) => (main, ForkKind::FreeSpaceMap),
            Some((main, "vm")) => (main, ForkKind::VisibilityMap),
            Some((main, "init")) => (main, ForkKind::Init),
            _ => (name, ForkKind::Main),
        };
        let temporary = main.strip_prefix('t').and_then(|rest| rest.split_once('_'));
        let is_relation = temporary.map_or(is_number(main), |(a, b)| is_number(a) && is_number(b));
        is_relation.then_some(Self { main, fork, segment })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_are_parsed() {
        let parts = |name| FileName::parse(name).map(|it| (it.main, it.fork, it.segment));
        assert_eq!(parts("16418"), Some(("16418", ForkKind::Main, 0)));
        assert_eq!(parts("16418.12"), Some(("16418", ForkKind::Main, 12)));
        assert_eq!(parts("16418_vm.1"), Some(("16418", ForkKind::VisibilityMap, 1)));
        assert_eq!(parts("t3_16418_fsm"), Some(("t3_16418", ForkKind::FreeSpaceMap, 0)));
        for other in ["", "16418.bak", "16418.01", "16418.", "_fsm", "t_1", "1_x", "pg_control"] {
            assert_eq!(parts(other), None, "{other}");
        }
    }
}
