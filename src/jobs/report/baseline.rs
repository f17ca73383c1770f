//! Comparing a report with an earlier run's JSON.
//!
//! Any release may have written that. So only a few fields are read, and one that is missing or has
//! another type counts as unknown.

use std::collections::HashMap;
use std::io::{self, BufReader, Read};

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::advice::{Advice, Change};
use crate::{Report, Subject, WarningKind};

/// An earlier report, read from the JSON that any release of the `pgscan` command wrote. It needs
/// the feature `baseline`.
#[derive(Clone, Debug)]
pub struct Baseline {
    cluster: SavedCluster,
    relations: HashMap<Name, Earlier>,
}

/// Database, schema and name. A single file has none of them, and so matches any other single file.
type Name = [Option<String>; 3];

#[derive(Clone, Copy, Debug)]
struct Earlier {
    size: u64,
    reclaimable_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct SavedReport {
    #[serde(default, deserialize_with = "if_known")]
    cluster: Option<SavedCluster>,
    relations: Vec<SavedRelation>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct SavedCluster {
    #[serde(deserialize_with = "if_known")]
    as_of: Option<String>,
    #[serde(deserialize_with = "if_known")]
    system_identifier: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SavedRelation {
    #[serde(deserialize_with = "if_known")]
    database: Option<String>,
    #[serde(deserialize_with = "if_known")]
    schema: Option<String>,
    #[serde(deserialize_with = "if_known")]
    name: Option<String>,
    #[serde(deserialize_with = "if_known")]
    size: Option<u64>,
    #[serde(deserialize_with = "if_known")]
    reclaimable_bytes: Option<u64>,
}

/// `None` for a value of any other type than `T`.
fn if_known<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    json: D,
) -> Result<Option<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Field<T> {
        Known(T),
        Unknown(IgnoredAny),
    }
    Ok(match Field::deserialize(json)? {
        Field::Known(value) => Some(value),
        Field::Unknown(_) => None,
    })
}

impl Baseline {
    /// Reads the JSON to its end. The reader needs no buffer.
    ///
    /// # Errors
    /// The reader's error, or one of the kind [`InvalidData`](io::ErrorKind::InvalidData) if the
    /// text is not JSON with a list of relations.
    pub fn from_json(json: impl Read) -> io::Result<Self> {
        let parsed = serde_json::from_reader(BufReader::new(json));
        let SavedReport { cluster, relations } = parsed.map_err(|error| match error.is_io() {
            true => io::Error::from(error),
            false => io::Error::new(
                io::ErrorKind::InvalidData,
                format!("it is not pgscan's JSON: {error}"),
            ),
        })?;
        let relation = |it: SavedRelation| {
            let earlier = Earlier { size: it.size?, reclaimable_bytes: it.reclaimable_bytes };
            Some(([it.database, it.schema, it.name], earlier))
        };
        let relations = relations.into_iter().filter_map(relation).collect();
        Ok(Self { cluster: cluster.unwrap_or_default(), relations })
    }

    /// The time of the copy that it describes, as the JSON has it: `2026-12-25T10:18:52Z`.
    pub fn as_of(&self) -> Option<&str> {
        self.cluster.as_of.as_deref()
    }

    /// Sets [`Advice::change`] in each row. Relations are matched by name, because a rebuild or an
    /// upgrade changes their numbers. It adds a warning if the baseline is of another cluster.
    pub fn compare(&self, report: &mut Report<Advice>) {
        for row in &mut report.rows {
            if let Some(advice) = &mut row.figures {
                advice.change = self.change(&row.subject, row.size, advice);
            }
        }
        if let (Some(then), Some(now)) = (&self.cluster.system_identifier, &report.cluster)
            && *then != now.control.system_identifier.to_string()
        {
            let message = "the baseline is of another cluster, or of this one before pg_upgrade; \
                           relations are matched by name all the same";
            report.warn(WarningKind::ForeignBaseline, message);
        }
    }

    fn change(&self, subject: &Subject, size: u64, advice: &Advice) -> Option<Change> {
        subject.path()?;
        let (database, entry) = (subject.database(), subject.entry());
        let earlier = self.relations.get(&[
            database.map(|database| database.name.clone()),
            entry.map(|entry| entry.schema.to_string()),
            entry.map(|entry| entry.name.clone()),
        ])?;
        let difference =
            |now: u64, then: u64| i64::try_from(i128::from(now) - i128::from(then)).ok();
        let both = advice.index.as_ref().zip(earlier.reclaimable_bytes);
        Some(Change {
            size: difference(size, earlier.size)?,
            reclaimable_bytes: both.and_then(|(now, then)| difference(now.reclaimable_bytes, then)),
        })
    }
}
