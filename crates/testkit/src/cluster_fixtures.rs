//! The whole clusters under `fixtures/clusters`, each a [`shop`](crate::shop) in an archive.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::fixtures::{self, ANSWERS_FILE};
use crate::{Census, Copied, Inspected};

/// What the server said of a fixture's cluster.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answers {
    /// Every relation.
    pub census: Census,
    /// Some pages.
    pub pages: Vec<Inspected>,
}

/// A `.tar.zst` of `data/`, a data directory that was shut down, and of the answers.
pub fn archive(major: u32) -> PathBuf {
    fixtures::path(&format!("clusters/pg{major}.tar.zst"))
}

/// Unpacks a copy of its own for the caller to damage.
pub fn unpack(major: u32) -> (Copied, Answers) {
    let copied = Copied::new();
    fixtures::unpack(&archive(major), copied.home());
    let answers = fs::read(copied.home().join(ANSWERS_FILE)).expect("the answers are missing");
    (copied, serde_json::from_slice(&answers).expect("the answers are malformed"))
}
