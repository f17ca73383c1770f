//! A relation as a server described it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The columns of a statistics function, in the server's order and under its names.
///
/// NaN is `null`. A `float8` is always a JSON float, also where the server printed `0`.
pub type Stats = Map<String, Value>;

/// A name in `pg_am`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccessMethod {
    /// Answered by `pgstatindex`.
    Btree,
    /// Answered by `pgstathashindex`.
    Hash,
    /// Answered by `pgstatginindex`.
    Gin,
    /// GiST.
    Gist,
    /// SP-GiST.
    Spgist,
    /// BRIN.
    Brin,
    /// A table.
    Heap,
}

/// A relation, with the server's statistics for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Relation {
    /// The name, without its schema.
    pub name: String,
    /// The main fork's first segment, relative to the data directory.
    pub path: PathBuf,
    /// How the relation is stored.
    pub access_method: AccessMethod,
    /// `None` where the access method has no index statistics function.
    pub stats: Option<Stats>,
}

impl Relation {
    /// One column of the statistics. Panics if there is none of that name.
    pub fn column(&self, name: &str) -> &Value {
        let value = self.stats.as_ref().and_then(|stats| stats.get(name));
        value.unwrap_or_else(|| panic!("{} has no column {name}", self.name))
    }

    /// An integer column.
    pub fn count(&self, name: &str) -> u64 {
        self.column(name).as_u64().unwrap_or_else(|| panic!("{name} is not a count"))
    }

    /// A `float8` column, which may be NaN.
    pub fn float(&self, name: &str) -> f64 {
        self.column(name).as_f64().unwrap_or(f64::NAN)
    }

    /// The columns in which `row`, one of pgscan's JSON `relations`, is not exactly the server's.
    pub fn differences(&self, row: &Value) -> Vec<String> {
        let stats = self.stats.as_ref().expect("the server has no statistics for this relation");
        crate::differences(stats, row)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_kind_of_difference_is_reported() {
        let stats = json!({"pages": 3, "density": 90.0, "fragmentation": null});
        let relation = Relation {
            name: "index".into(),
            path: "base/1/2".into(),
            access_method: AccessMethod::Btree,
            stats: stats.as_object().cloned(),
        };
        let count = |row| relation.differences(&row).len();
        assert_eq!(count(json!({"pages": 3, "density": 90, "fragmentation": null, "more": 1})), 0);
        assert_eq!(count(json!({"pages": 4, "density": 90.01, "fragmentation": 0})), 3);
        assert_eq!(count(json!({"pages": 3, "density": 90.0})), 1);
    }
}
