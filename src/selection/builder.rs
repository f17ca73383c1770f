//! The patterns of a selection.

use crate::Pattern;

/// Which relations a job is for. By default, every one of every database.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selection {
    pub(super) included: Vec<Pattern>,
    pub(super) excluded: Vec<Pattern>,
    pub(super) databases: Vec<Pattern>,
}

impl Selection {
    /// Everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only the relations that match this or another included pattern. A table brings its indexes,
    /// partitions and TOAST along.
    pub fn include(mut self, relations: Pattern) -> Self {
        self.included.push(relations);
        self
    }

    /// Not these, nor what they bring along.
    pub fn exclude(mut self, relations: Pattern) -> Self {
        self.excluded.push(relations);
        self
    }

    /// Only in the databases that match this or another such pattern.
    pub fn database(mut self, databases: Pattern) -> Self {
        self.databases.push(databases);
        self
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.included.is_empty() && self.excluded.is_empty() && self.databases.is_empty()
    }

    pub(crate) fn has_patterns(&self) -> bool {
        !self.included.is_empty()
    }
}
