//! An earlier run's JSON.
//!
//! Any release may have written it. So only a few fields are looked at, and one that is missing or
//! of another type is taken as unknown.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::path::Path;

use pagefile::Cluster;
use pgscan::Subject;
use serde::Deserialize;
use serde_json::Value;

use crate::limits;

#[derive(Deserialize)]
struct RawReport {
    #[serde(default)]
    cluster: Value,
    relations: Vec<RawRelation>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawRelation {
    database: Value,
    schema: Value,
    name: Value,
    size: Value,
    reclaimable_bytes: Value,
}

/// Database, schema and name. A lone file has none of them, and so matches any other.
type Name = [Option<String>; 3];

/// A relation as it was.
#[derive(Clone, Copy)]
pub struct Earlier {
    pub size: u64,
    pub reclaimable_bytes: Option<u64>,
}

pub struct Baseline {
    pub as_of: Option<String>,
    system_identifier: Option<String>,
    relations: HashMap<Name, Earlier>,
}

impl Baseline {
    pub fn read(path: &Path) -> io::Result<Self> {
        let parsed = serde_json::from_reader(BufReader::new(limits::open_baseline(path)?));
        let RawReport { cluster, relations } = parsed.map_err(|error| match error.is_io() {
            true => io::Error::from(error),
            false => io::Error::other(format!("it is not pgscan's JSON: {error}")),
        })?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let relation = |it: RawRelation| {
            let (size, reclaimable_bytes) = (it.size.as_u64()?, it.reclaimable_bytes.as_u64());
            Some((
                [&it.database, &it.schema, &it.name].map(text),
                Earlier { size, reclaimable_bytes },
            ))
        };
        Ok(Self {
            as_of: text(&cluster["as_of"]),
            system_identifier: text(&cluster["system_identifier"]),
            relations: relations.into_iter().filter_map(relation).collect(),
        })
    }

    pub fn get(&self, subject: &Subject) -> Option<Earlier> {
        subject.path()?;
        let (database, entry) = (subject.database(), subject.entry());
        let name = [
            database.map(|database| database.name.clone()),
            entry.map(|entry| entry.schema.to_string()),
            entry.map(|entry| entry.name.clone()),
        ];
        self.relations.get(&name).copied()
    }

    pub fn warning(&self, cluster: Option<&Cluster>) -> Option<String> {
        let (then, now) = (self.system_identifier.as_ref()?, cluster?);
        (*then != now.control.system_identifier.to_string()).then(|| {
            "the baseline is of another cluster, or of this one before pg_upgrade; relations are \
             matched by name all the same"
                .to_owned()
        })
    }
}
