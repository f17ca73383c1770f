//! Names to suggest for a pattern that matches nothing.

use crate::{Error, Pattern};

const MAX_SUGGESTIONS: usize = 3;
const MIN_LIKENESS: f64 = 0.6;

pub(super) struct Suggestions<'a> {
    pattern: &'a Pattern,
    /// With their likeness, the best first.
    best: Vec<(f64, String)>,
}

impl<'a> Suggestions<'a> {
    pub fn new(pattern: &'a Pattern) -> Self {
        Self { pattern, best: Vec::new() }
    }

    /// `name` is compared with the pattern, and `shown` is what would be suggested.
    pub fn consider(&mut self, name: &str, shown: impl FnOnce() -> String) {
        let likeness = self.pattern.likeness(name);
        let place = self.best.partition_point(|(better, _)| *better >= likeness);
        if likeness >= MIN_LIKENESS && place < MAX_SUGGESTIONS {
            let shown = shown();
            if self.best.iter().all(|(_, known)| *known != shown) {
                self.best.insert(place, (likeness, shown));
                self.best.truncate(MAX_SUGGESTIONS);
            }
        }
    }

    pub fn into_error(self, what: &'static str) -> Error {
        let near = self.best.into_iter().map(|(_, name)| name).collect();
        Error::NoMatch { what, pattern: self.pattern.to_string(), near }
    }
}
