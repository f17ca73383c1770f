//! Lets the check of one backup leave out what the checks of later ones have read.
//!
//! Only a fork that is stored in the same bytes as one that was found sound is left out. If any of
//! its bytes differ, it is read whole: the later backup may hide a damaged page behind a newer
//! version, and the structure of an index can only be checked as a whole.

use std::sync::Arc;

use datadir::{FileCheck, SharedChecks};
use pagefile::{Fork, ForkKind};

use super::index::hash;
use crate::plan::manifest::Owners;
use crate::plan::{Step, Survey, Target};

#[derive(Default)]
pub(crate) struct Shared {
    pub(super) checks: SharedChecks,
    /// The fingerprints of the forks that were found sound.
    sound_forks: foldhash::HashSet<u64>,
}

impl Shared {
    /// Removes the steps that need not be read, and returns the fingerprints of the others with
    /// their targets.
    pub(super) fn leave_out(&self, targets: &[Target], steps: &mut Vec<Step>) -> Vec<(usize, u64)> {
        // Reading a fork also reports what was wrong when it was opened.
        let is_whole =
            |it: &&Arc<Fork>| it.findings().problems.is_empty() && it.findings().doubts.is_empty();
        let own = |fork: &Arc<Fork>| Some(fork).filter(is_whole)?.fingerprint();
        let mut read = Vec::new();
        steps.retain(|Step { target, fork, .. }| {
            // A table and its visibility map are checked against each other.
            let is_compared =
                |it: &&Arc<Fork>| matches!(it.kind(), ForkKind::Main | ForkKind::VisibilityMap);
            let pair = targets[*target].forks().filter(is_compared).filter(|_| is_compared(&fork));
            let parts: Option<Vec<_>> = pair.chain([fork]).map(own).collect();
            match parts.map(hash) {
                Some(fingerprint) if self.sound_forks.contains(&fingerprint) => false,
                fingerprint => {
                    read.extend(fingerprint.map(|it| (*target, it)));
                    true
                }
            }
        });
        read
    }

    /// Notes what was found sound. Any other relation is read again for each backup that has it, so
    /// that each verdict names its damage.
    pub(super) fn remember(
        &mut self,
        survey: &Survey,
        read: &[(usize, u64)],
        check: &FileCheck<'_>,
    ) {
        let is_sound = |target: usize| {
            let target = &survey.targets[target];
            !target.is_damaged() && target.findings.doubts.is_empty()
        };
        if survey.trust().is_exact() {
            self.sound_forks.extend(read.iter().filter(|it| is_sound(it.0)).map(|it| it.1));
            let owners = Owners::new(&survey.targets);
            check.share(&mut self.checks, &|path| owners.of(path).is_none_or(is_sound));
        }
    }
}
