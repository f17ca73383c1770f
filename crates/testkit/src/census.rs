//! Collects a server's description of all its relations, and compares pgscan's JSON with it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Cluster;

/// One relation, as the server describes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Described {
    /// The fields that every pgscan command outputs, from `database` to `size`.
    pub about: Map<String, Value>,
    /// `reloptions`.
    pub options: Vec<String>,
    /// Whether the index is unique, or `None` if the relation is not an index.
    pub unique: Option<bool>,
    /// Whether it is an index with a predicate.
    pub partial: bool,
    /// The name and type OID of each column.
    pub columns: Vec<(String, u32)>,
    /// The number of blocks in all forks.
    pub blocks: u64,
    /// The statistics, or `None` if the server has no function for them. NaN is stored as `"NaN"`.
    pub stats: Option<Map<String, Value>>,
}

impl Described {
    /// Returns a field of `about`, or an empty string if it is null.
    pub fn text(&self, field: &str) -> &str {
        self.about[field].as_str().unwrap_or_default()
    }

    /// Whether the output of `command` has a row for this relation.
    pub fn is_for(&self, command: &str) -> bool {
        match command {
            "index" => self.text("kind") == "index",
            "table" => !["index", "sequence"].contains(&self.text("kind")),
            _ => true,
        }
    }
}

/// The descriptions of all relations of a cluster that have files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Census(pub Vec<Described>);

impl Cluster {
    /// Queries every database that allows connections. Each of them needs the extensions
    /// `pgstattuple` and `pageinspect`.
    ///
    /// The queries set hint bits, and may prune pages of the catalogs.
    pub fn census(&self) -> Census {
        let databases =
            self.sql("SELECT datname FROM pg_database WHERE datallowconn AND datconnlimit <> -2");
        let mut all = Vec::new();
        for database in databases.lines() {
            for line in self.sql_in(database, include_str!("census.sql")).lines() {
                let mut one: Described =
                    serde_json::from_str(line).unwrap_or_else(|it| panic!("{it}: {line}"));
                if !one.about["database"].is_null() {
                    one.about["database"] = database.into();
                }
                all.push(one);
            }
        }
        all.sort_by_cached_key(|one| key(&one.about));
        Census(all)
    }
}

fn key(row: &Map<String, Value>) -> [String; 3] {
    ["database", "schema", "name"].map(|field| row[field].as_str().unwrap_or_default().to_owned())
}

/// Returns a message for each column of `expected` that has a different value in `found`.
pub fn differences(expected: &Map<String, Value>, found: &Value) -> Vec<String> {
    let differ = |(column, expected): (&String, &Value)| match found.get(column) {
        Some(found) if found == expected || (found.is_null() && expected == "NaN") => None,
        // JSON does not distinguish 0 from 0.0.
        Some(found) if expected.is_number() && found.as_f64() == expected.as_f64() => None,
        Some(found) => Some(format!("{column} is {found}, but the server says {expected}")),
        None => Some(format!("{column} is missing")),
    };
    expected.iter().filter_map(differ).collect()
}

impl Census {
    /// Returns the relation of that name in a database, preferring the schema `public`.
    pub fn get(&self, database: &str, name: &str) -> &Described {
        let is_it = |it: &&Described| (it.text("database"), it.text("name")) == (database, name);
        let mut found = self.0.iter().filter(is_it);
        let first = found.clone().find(|it| it.text("schema") == "public").or(found.next());
        first.unwrap_or_else(|| panic!("{database} has no relation {name}"))
    }

    /// Removes the statistics of the catalog tables. Use this for files that were copied before the
    /// census, because its queries may have changed the catalogs.
    pub fn without_catalog_figures(mut self) -> Self {
        let is_catalog =
            |it: &&mut Described| it.is_for("table") && it.text("schema") == "pg_catalog";
        self.0.iter_mut().filter(is_catalog).for_each(|it| it.stats = Some(Map::new()));
        self
    }

    /// Compares the JSON output of `list`, `index`, `table`, `verify` or `prewarm` for the whole
    /// cluster with the census. Returns a message for each difference in the rows, their order, or
    /// their fields.
    pub fn differences(&self, command: &str, document: &Value) -> Vec<String> {
        let rows = document["relations"].as_array().expect("`relations` is not an array").iter();
        let rows: Vec<_> = rows.filter(|row| row["kind"] != "database").collect();
        let keys: Vec<_> =
            rows.iter().map(|row| key(row.as_object().expect("a row is not an object"))).collect();
        let mut found =
            Vec::from_iter((!keys.is_sorted_by(|a, b| a < b)).then(|| "out of order".into()));
        let mut rows: BTreeMap<_, _> = keys.into_iter().zip(rows).collect();
        for one in self.0.iter().filter(|one| one.is_for(command)) {
            let name = key(&one.about);
            let Some(row) = rows.remove(&name) else {
                found.push(format!("{name:?} is missing"));
                continue;
            };
            let mut expected = one.about.clone();
            expected.insert("status".into(), json!("ok"));
            match (command, &one.stats) {
                ("index" | "table", Some(stats)) => expected.extend(stats.clone()),
                ("index" | "table", None) => expected["status"] = json!("skipped"),
                ("verify", _) => _ = expected.insert("blocks".into(), one.blocks.into()),
                ("prewarm", _) => {
                    _ = expected.insert(
                        "blocks".into(),
                        json!(one.about["size"].as_u64().map(|it| it / 8192)),
                    )
                }
                _ => {}
            }
            found.extend(differences(&expected, row).iter().map(|it| format!("{name:?}: {it}")));
        }
        found.extend(rows.keys().map(|name| format!("{name:?} is not on the server")));
        found
    }
}
