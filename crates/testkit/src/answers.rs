//! Asking a server for its statistics. The `pgstattuple` extension must be installed.

use serde_json::Value;

use crate::cluster::quote;
use crate::{Cluster, Relation};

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
    /// The relation of that name, with its statistics.
    pub fn relation(&self, name: &str) -> Relation {
        let mut found = self.relations_where(&format!("relname = {}", quote(name)));
        assert_eq!(found.len(), 1, "expected one relation named {name}");
        found.remove(0)
    }

    /// Every B-tree and hash index of the database, catalogs included, ordered by name.
    pub fn indexes(&self) -> Vec<Relation> {
        self.relations_where("relkind = 'i' AND amname IN ('btree', 'hash')")
    }

    fn relations_where(&self, condition: &str) -> Vec<Relation> {
        // From 12 on, a positive value prints the shortest digits that parse back exactly.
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
