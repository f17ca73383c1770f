//! All that a server says of all its relations, and holding pgscan's JSON to it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Cluster;

/// One relation, as the server describes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Described {
    /// The fields that every command gives, from `database` to `size`.
    pub about: Map<String, Value>,
    /// `reloptions`.
    pub options: Vec<String>,
    /// For an index.
    pub unique: Option<bool>,
    /// Whether it is an index with a predicate.
    pub partial: bool,
    /// Each one's name and type.
    pub columns: Vec<(String, u32)>,
    /// The blocks of all its forks.
    pub blocks: u64,
    /// `None` where the server has no statistics for it. NaN is `"NaN"`.
    pub stats: Option<Map<String, Value>>,
}

impl Described {
    /// One of the fields of `about`; empty for null.
    pub fn text(&self, field: &str) -> &str {
        self.about[field].as_str().unwrap_or_default()
    }

    /// Whether a command has a row for it.
    pub fn is_for(&self, command: &str) -> bool {
        match command {
            "index" => self.text("kind") == "index",
            "table" => !["index", "sequence"].contains(&self.text("kind")),
            _ => true,
        }
    }
}

/// Every relation of a cluster that has files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Census(pub Vec<Described>);

impl Cluster {
    /// Asks every database that takes connections. Each needs `pgstattuple` and `pageinspect`.
    ///
    /// Asking sets hint bits, and may prune the catalogs.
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

/// The columns of `expected` in which `found` is not exactly the same.
pub fn differences(expected: &Map<String, Value>, found: &Value) -> Vec<String> {
    let differ = |(column, expected): (&String, &Value)| match found.get(column) {
        Some(found) if found == expected || (found.is_null() && expected == "NaN") => None,
        // JSON does not tell 0 from 0.0.
        Some(found) if expected.is_number() && found.as_f64() == expected.as_f64() => None,
        Some(found) => Some(format!("{column} is {found}, but the server says {expected}")),
        None => Some(format!("{column} is missing")),
    };
    expected.iter().filter_map(differ).collect()
}

impl Census {
    /// The relation of that name in a database.
    pub fn get(&self, database: &str, name: &str) -> &Described {
        let is_it = |it: &&Described| (it.text("database"), it.text("name")) == (database, name);
        let mut found = self.0.iter().filter(is_it);
        let first = found.clone().find(|it| it.text("schema") == "public").or(found.next());
        first.unwrap_or_else(|| panic!("{database} has no relation {name}"))
    }

    /// For files that were copied before the server was asked: forgets the figures of the catalogs'
    /// tables, which asking may have changed.
    pub fn without_catalog_figures(mut self) -> Self {
        let is_catalog =
            |it: &&mut Described| it.is_for("table") && it.text("schema") == "pg_catalog";
        self.0.iter_mut().filter(is_catalog).for_each(|it| it.stats = Some(Map::new()));
        self
    }

    /// Where the JSON of `list`, `index`, `table`, `verify` or `prewarm` on the whole cluster is not
    /// what the server says: in its rows, their order, or any field.
    pub fn differences(&self, command: &str, document: &Value) -> Vec<String> {
        let rows = document["relations"].as_array().expect("no relations").iter();
        let rows: Vec<_> = rows.filter(|row| row["kind"] != "database").collect();
        let keys: Vec<_> =
            rows.iter().map(|row| key(row.as_object().expect("no object"))).collect();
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
