//! Lets the check of one backup leave out what the checks of later ones have read.
//!
//! Only a fork that is stored in the same bytes as one that was found sound is left out. If any of
//! its bytes differ, it is read whole: the later backup may hide a damaged page behind a newer
//! version, and the structure of an index can only be checked as a whole.

use datadir::{FileCheck, SharedChecks};

use crate::plan::manifest::Owners;
use crate::plan::{Step, Survey};

#[derive(Default)]
pub(crate) struct Shared {
    pub(super) checks: SharedChecks,
    /// The fingerprints of the forks that were found sound.
    sound_forks: foldhash::HashSet<u64>,
}

impl Shared {
    /// Removes the steps that need not be read, and returns the fingerprints of the others with
    /// their targets.
    pub(super) fn leave_out(&self, steps: &mut Vec<Step>) -> Vec<(usize, u64)> {
        let mut read = Vec::new();
        steps.retain(|Step { target, fork, .. }| {
            // Reading a fork also reports what was wrong when it was opened.
            let is_whole = fork.findings().problems.is_empty() && fork.findings().doubts.is_empty();
            match fork.fingerprint().filter(|_| is_whole) {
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
