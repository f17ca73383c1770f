//! The names of relation files: `[t<backend>_]<filenode>[_<fork>][.<segment>]`.

use std::fmt;
use std::path::{Path, PathBuf};

/// One of the files that a relation has beside its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum SideFork {
    /// `_fsm`.
    FreeSpaceMap,
    /// `_vm`.
    VisibilityMap,
    /// `_init`.
    Init,
}

impl SideFork {
    /// As in file names and the server's functions: `fsm`, `vm` or `init`.
    pub fn name(self) -> &'static str {
        match self {
            Self::FreeSpaceMap => "fsm",
            Self::VisibilityMap => "vm",
            Self::Init => "init",
        }
    }

    /// Its first segment, given that of the main fork.
    pub fn path_beside(self, main: &Path) -> PathBuf {
        let mut path = main.as_os_str().to_owned();
        path.push(format!("_{}", self.name()));
        path.into()
    }
}

impl fmt::Display for SideFork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::FreeSpaceMap => "free space map",
            Self::VisibilityMap => "visibility map",
            Self::Init => "initialization fork",
        })
    }
}

/// The name of a relation's file, taken apart.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileName<'a> {
    /// The name of the main fork's first segment.
    pub main: &'a str,
    /// `None` for the main fork.
    pub fork: Option<SideFork>,
    /// Counted from 0.
    pub segment: u32,
}

pub(crate) fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// The number of a later segment, as the server spells it.
pub(crate) fn segment_number(suffix: &str) -> Option<u32> {
    (is_number(suffix) && !suffix.starts_with('0')).then(|| suffix.parse().ok())?
}

impl<'a> FileName<'a> {
    /// `None` unless a server could have given a relation's file this name.
    pub fn parse(name: &'a str) -> Option<Self> {
        let (name, segment) = match name.split_once('.') {
            Some((name, suffix)) => (name, segment_number(suffix)?),
            None => (name, 0),
        };
        let (main, fork) = match name.rsplit_once('_') {
            Some((main, "fsm")) => (main, Some(SideFork::FreeSpaceMap)),
            Some((main, "vm")) => (main, Some(SideFork::VisibilityMap)),
            Some((main, "init")) => (main, Some(SideFork::Init)),
            _ => (name, None),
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
    fn names_are_taken_apart() {
        let parts = |name| FileName::parse(name).map(|it| (it.main, it.fork, it.segment));
        assert_eq!(parts("16418"), Some(("16418", None, 0)));
        assert_eq!(parts("16418.12"), Some(("16418", None, 12)));
        assert_eq!(parts("16418_vm.1"), Some(("16418", Some(SideFork::VisibilityMap), 1)));
        assert_eq!(parts("t3_16418_fsm"), Some(("t3_16418", Some(SideFork::FreeSpaceMap), 0)));
        for other in ["", "16418.bak", "16418.01", "16418.", "_fsm", "t_1", "1_x", "pg_control"] {
            assert_eq!(parts(other), None, "{other}");
        }
    }
}
