//! The complete clusters in `fixtures/clusters`. Each is an archive of a [`shop`](crate::shop).

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::fixtures::{self, ANSWERS_FILE};
use crate::{Census, Copied, Inspected};

/// The results that the server gave for a fixture's cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answers {
    /// The description of every relation.
    pub census: Census,
    /// Some pages, as `pageinspect` decoded them.
    pub pages: Vec<Inspected>,
}

/// Returns the path of a `.tar.zst` that contains the [`Answers`] and `data/`, a data directory
/// that was shut down cleanly.
pub fn archive(major: u32) -> PathBuf {
    fixtures::path(&format!("clusters/pg{major}.tar.zst"))
}

/// Unpacks the archive into a new temporary directory, which the caller may change.
pub fn unpack(major: u32) -> (Copied, Answers) {
    let copied = Copied::new();
    fixtures::unpack(&archive(major), copied.home());
    let answers = fs::read(copied.home().join(ANSWERS_FILE)).expect("the answers are missing");
    (copied, serde_json::from_slice(&answers).expect("the answers are malformed"))
}
