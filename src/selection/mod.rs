//! Selecting relations by name.

mod matcher;
mod resolve;

pub(crate) use self::resolve::{SearchedDatabase, Selected};
use crate::Pattern;

/// The relations that a job reads. By default, it reads every relation of every database.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selection {
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
    databases: Vec<Pattern>,
}

impl Selection {
    /// Returns a selection of all relations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects only the relations that match this pattern or another included one. A table includes
    /// its indexes, partitions and TOAST table.
    pub fn include(mut self, relations: Pattern) -> Self {
        self.included.push(relations);
        self
    }

    /// Leaves out the relations that match this pattern, with their indexes, partitions and TOAST
    /// tables.
    pub fn exclude(mut self, relations: Pattern) -> Self {
        self.excluded.push(relations);
        self
    }

    /// Selects only relations in the databases that match this pattern or another database pattern.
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
