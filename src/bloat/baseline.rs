//! Compares a report with the JSON of an earlier run.
//!
//! That JSON may come from any release. So only a few fields are read, and a field that is missing
//! or has an unexpected type is treated as unknown.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Read};

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::advice::{Advice, Change};
use crate::{Report, Subject, WarningKind};

/// An earlier report, read from the JSON that any release of the `pgscan` command wrote. This type
/// needs the feature `baseline`.
#[derive(Clone, Debug)]
pub struct Baseline {
    cluster: SavedCluster,
    relations: HashMap<Name, EarlierSizes>,
}

/// A relation's database, schema and name. A single file has none of them, so it matches any other
/// single file.
type Name = [Option<String>; 3];

#[derive(Clone, Copy, Debug)]
struct EarlierSizes {
    size: u64,
    index_bloat: Option<u64>,
    table_bloat: Option<u64>,
}

#[derive(Deserialize)]
struct SavedReport {
    #[serde(default, deserialize_with = "none_if_other_type")]
    cluster: Option<SavedCluster>,
    relations: Vec<SavedRelation>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct SavedCluster {
    #[serde(deserialize_with = "none_if_other_type")]
    as_of: Option<String>,
    #[serde(deserialize_with = "none_if_other_type")]
    system_identifier: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SavedRelation {
    #[serde(deserialize_with = "none_if_other_type")]
    database: Option<String>,
    #[serde(deserialize_with = "none_if_other_type")]
    schema: Option<String>,
    #[serde(deserialize_with = "none_if_other_type")]
    name: Option<String>,
    #[serde(deserialize_with = "byte_count")]
    size: Option<u64>,
    #[serde(deserialize_with = "byte_count")]
    reclaimable_bytes: Option<u64>,
    #[serde(deserialize_with = "byte_count")]
    rewrite_reclaimable_bytes: Option<u64>,
}

/// Also accepts `8192.0`, which is how some tools write a whole number when they save the file.
fn byte_count<'de, D: Deserializer<'de>>(json: D) -> Result<Option<u64>, D::Error> {
    let number: Option<f64> = none_if_other_type(json)?;
    Ok(number.filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u64))
}

/// Deserializes a `T`, and returns `None` instead of an error if the value has another type.
fn none_if_other_type<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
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
    /// Reads all of the JSON into memory and parses it. The text must be UTF-8, or UTF-16 with a
    /// byte order mark, which is what Windows PowerShell writes.
    ///
    /// # Errors
    /// Returns the reader's error, or an error of the kind
    /// [`InvalidData`](io::ErrorKind::InvalidData) if the text is not JSON with a list of
    /// relations.
    pub fn from_json(mut json: impl Read) -> io::Result<Self> {
        let invalid = |cause: &dyn Display| {
            let message = format!("the text is not pgscan's JSON: {cause}");
            io::Error::new(io::ErrorKind::InvalidData, message)
        };
        let mut bytes = Vec::new();
        json.read_to_end(&mut bytes)?;
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(invalid(&format_args!("it is not valid {}", encoding.name())));
        }
        let SavedReport { cluster, relations } =
            serde_json::from_str(&text).map_err(|error| invalid(&error))?;
        let relation = |it: SavedRelation| {
            let earlier = EarlierSizes {
                size: it.size?,
                index_bloat: it.reclaimable_bytes,
                table_bloat: it.rewrite_reclaimable_bytes,
            };
            Some(([it.database, it.schema, it.name], earlier))
        };
        let relations = relations.into_iter().filter_map(relation).collect();
        Ok(Self { cluster: cluster.unwrap_or_default(), relations })
    }

    /// Returns the time of the copy that the baseline describes, in the form
    /// `2026-12-25T10:18:52Z`.
    pub fn as_of(&self) -> Option<&str> {
        self.cluster.as_of.as_deref()
    }

    /// Sets [`Advice::change`] in each row of `report`, and adds a warning if the baseline comes
    /// from another cluster. Relations are matched by name, because a rebuild or an upgrade changes
    /// their OIDs and file names.
    pub fn compare(&self, report: &mut Report<Advice>) {
        for row in &mut report.rows {
            if let Some(advice) = &mut row.figures {
                advice.change = self.change(&row.subject, row.size, advice);
            }
        }
        if let (Some(then), Some(now)) = (&self.cluster.system_identifier, &report.cluster)
            && *then != now.control.system_identifier.to_string()
        {
            let message = "the baseline comes from another cluster, or from this one before \
                           pg_upgrade; its relations are still matched by name";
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
        let of_index = advice.index.as_ref().map(|it| it.reclaimable_bytes);
        let of_table = advice.rewrite.as_ref().map(|it| it.reclaimable_bytes);
        let both = of_index.zip(earlier.index_bloat).or(of_table.zip(earlier.table_bloat));
        Some(Change {
            size: difference(size, earlier.size)?,
            reclaimable_bytes: both.and_then(|(now, then)| difference(now, then)),
        })
    }
}
