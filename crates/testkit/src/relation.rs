//! A relation and its statistics, as a server reports them.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Cluster;
use crate::cluster::quote;

/// The result of a statistics function, with the server's column names and in its order.
///
/// NaN is stored as `null`. A `float8` is always a JSON float, even if the server printed `0`.
pub type Stats = Map<String, Value>;

/// An access method, by its name in `pg_am`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AccessMethod {
    /// A B-tree. Its statistics come from `pgstatindex`.
    Btree,
    /// A hash index. Its statistics come from `pgstathashindex`.
    Hash,
    /// A GIN index. Its statistics come from `pgstatginindex`.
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
    /// The statistics, or `None` if there is no index statistics function for the access method.
    pub stats: Option<Stats>,
}

impl Relation {
    /// Returns one column of the statistics. Panics if there is no such column.
    pub fn column(&self, name: &str) -> &Value {
        let value = self.stats.as_ref().and_then(|stats| stats.get(name));
        value.unwrap_or_else(|| panic!("{} has no column {name}", self.name))
    }

    /// Returns an integer column.
    pub fn count(&self, name: &str) -> u64 {
        self.column(name).as_u64().unwrap_or_else(|| panic!("{name} is not a count"))
    }

    /// Returns a `float8` column, which may be NaN.
    pub fn float(&self, name: &str) -> f64 {
        self.column(name).as_f64().unwrap_or(f64::NAN)
    }

    /// Compares the statistics with `row`, an element of `relations` in pgscan's JSON. Returns a
    /// message for each difference.
    pub fn differences(&self, row: &Value) -> Vec<String> {
        let stats = self.stats.as_ref().expect("the server has no statistics for this relation");
        crate::differences(stats, row)
    }
}

const FLOAT_COLUMNS: [&str; 3] = ["avg_leaf_density", "leaf_fragmentation", "free_percent"];

const DESCRIBE: &str = "
    SELECT json_build_object(
        'name', relname,
        'path', pg_relation_filepath(c.oid),
        'access_method', amname,
        'stats', CASE amname
            WHEN 'btree' THEN row_to_json(pgstatindex(c.oid::regclass))
            WHEN 'hash' THEN row_to_json(pgstathashindex(c.oid::regclass))
            WHEN 'gin' THEN row_to_json(pgstatginindex(c.oid::regclass))
        END)
    FROM pg_class c JOIN pg_am ON pg_am.oid = relam";

impl Cluster {
    /// Returns the relation of that name with its statistics. This needs `pgstattuple`.
    pub fn relation(&self, name: &str) -> Relation {
        let mut found = self.relations_where(&format!("relname = {}", quote(name)));
        assert_eq!(found.len(), 1, "expected one relation named {name}");
        found.remove(0)
    }

    /// Returns every B-tree and hash index of the database `postgres`, including those of the
    /// catalogs, sorted by name. This needs `pgstattuple`.
    pub fn indexes(&self) -> Vec<Relation> {
        self.relations_where("relkind = 'i' AND amname IN ('btree', 'hash')")
    }

    fn relations_where(&self, condition: &str) -> Vec<Relation> {
        // Since PostgreSQL 12, a positive value prints the shortest text that parses back exactly.
        let query =
            format!("SET extra_float_digits = 3; {DESCRIBE} WHERE {condition} ORDER BY relname");
        self.sql(&query).lines().map(parse_relation).collect()
    }
}

fn parse_relation(row: &str) -> Relation {
    let mut relation: Relation =
        serde_json::from_str(row).unwrap_or_else(|error| panic!("{error} in {row}"));
    for (column, value) in relation.stats.iter_mut().flatten() {
        if FLOAT_COLUMNS.contains(&column.as_str()) {
            assert!(value.is_number() || value == "NaN", "{column} is {value}");
            *value = Value::from(value.as_f64());
        }
    }
    relation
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
