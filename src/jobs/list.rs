//! Listing relations.

use datadir::Columns;

use crate::survey::{Survey, Wanted};
use crate::{Error, Job, Report};

impl Job<'_> {
    /// Lists the selected relations with the sizes of their files. Only the catalogs are read.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn list(&self) -> Result<Report<()>, Error> {
        let mut survey = Survey::new(self, Wanted::All, Columns::None)?;
        for target in &mut survey.targets {
            if let Ok(fork) = &target.fork {
                target.findings = fork.findings().clone();
            }
        }
        self.input.check_storage()?;
        Ok(survey.finish_with(|_, target| target.fork.is_ok().then_some(())))
    }
}
