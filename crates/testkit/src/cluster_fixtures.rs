//! The whole clusters under `fixtures/clusters`, each a [`shop`](crate::shop) in an archive.

use std::fs::{self, File};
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
    fixtures::directory(major).with_file_name(format!("clusters/pg{major}.tar.zst"))
}

/// Unpacks a copy of its own for the caller to damage.
pub fn unpack(major: u32) -> (Copied, Answers) {
    let (path, copied) = (archive(major), Copied::new());
    File::open(&path)
        .and_then(zstd::Decoder::new)
        .and_then(|decoder| tar::Archive::new(decoder).unpack(copied.home()))
        .unwrap_or_else(|error| panic!("{}: {error}; run fixtures/remake", path.display()));
    let answers = fs::read(copied.home().join(ANSWERS_FILE)).expect("the answers are missing");
    (copied, serde_json::from_slice(&answers).expect("the answers are malformed"))
}
