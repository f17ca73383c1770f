//! Lets the check of one backup leave out what the checks of later ones have read.
//!
//! | A fork | Is |
//! |---|---|
//! | is stored in the same bytes as one that was found sound | not read, and passes |
//! | has other bytes, but one of its files has already matched a manifest | not read, and is an omission. The manifest's check reads its other files |
//! | is anything else | read |
//!
//! The structure of an index can only be checked as a whole. So without the second rule, a busy
//! relation would be read once for every incremental backup.

use std::path::Path;

use datadir::{FileCheck, SharedChecks};
use pagefile::ForkKind;

use super::verdict::{Coverage, OmittedCheck};
use crate::plan::manifest::Owners;
use crate::plan::{Step, Survey, Target};

const SHARED_FILES: &str = "they share files with a later backup, and match the manifest";

#[derive(Default)]
pub(crate) struct Shared {
    pub(super) checks: SharedChecks,
    /// The fingerprints of the forks that were found sound.
    sound_forks: foldhash::HashSet<u64>,
}

impl Shared {
    /// Removes the steps that need not be read, and returns the fingerprints of the others with
    /// their targets. `known` are the files that have already matched their manifests.
    pub(super) fn leave_out(
        &self,
        steps: &mut Vec<Step>,
        targets: &[Target],
        known: &[impl AsRef<Path>],
        coverage: &Coverage,
    ) -> Vec<(usize, u64)> {
        let owners = Owners::new(targets);
        let partly_known = known.iter().filter_map(|it| owners.of_main_fork(it.as_ref()));
        let (partly_known, mut read) = (foldhash::HashSet::from_iter(partly_known), Vec::new());
        steps.retain(|Step { target, fork, .. }| {
            // Reading a fork also reports what was wrong when it was opened.
            let is_whole = fork.findings().problems.is_empty() && fork.findings().doubts.is_empty();
            match fork.fingerprint().filter(|_| is_whole) {
                Some(fingerprint) if self.sound_forks.contains(&fingerprint) => false,
                _ if is_whole && fork.kind() == ForkKind::Main && partly_known.contains(target) => {
                    coverage.omit(&targets[*target].subject, OmittedCheck::Pages, SHARED_FILES);
                    false
                }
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
