//! `list`.

use datadir::Columns;

use crate::survey::{Survey, Wanted};
use crate::{Error, Job, Report};

impl Job<'_> {
    /// Names every relation and measures its files. Only the catalogs are read.
    ///
    /// # Errors
    /// As for [any job](Job).
    pub fn list(&self) -> Result<Report<()>, Error> {
        let mut survey = Survey::new(self, Wanted::All, Columns::None)?;
        for target in std::mem::take(&mut survey.targets) {
            let findings = target.fork.as_ref().map(|fork| fork.findings().clone()).ok();
            let figures = findings.as_ref().map(|_| ());
            survey.add_row(target, figures, findings.unwrap_or_default());
        }
        Ok(survey.finish())
    }
}
