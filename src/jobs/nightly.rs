//! The report and the checks of `verify` in one reading.

use datadir::Columns;

use crate::bloat::Estimator;
use crate::plan::{Either, Results, Step, Survey};
use crate::verify::Verifier;
use crate::{Advice, Error, Job, Report, ReportOptions, Verification, VerifyOptions};

impl Job<'_> {
    /// Does the work of [`report`](Self::report) and of [`verify`](Self::verify), and reads each
    /// block once for both.
    ///
    /// The report takes the verification's damage into account. It has a damaged row for each
    /// damaged row of the verification, and it advises no rebuild that the damage makes unsafe. It is
    /// [not verified](Report::not_verified) if the verification is not.
    ///
    /// # Errors
    /// The same as for [`verify`](Self::verify).
    pub fn report_and_verify(
        &self,
        report: &ReportOptions,
        verify: &VerifyOptions,
    ) -> Result<(Report<Advice>, Verification), Error> {
        self.run_with(true, |plan| {
            let mut verifier = Verifier::new(plan, verify, Columns::All, None)?;
            let mut estimator = match plan.dir().zip(verifier.selected.take()) {
                Some((dir, selected)) => {
                    Estimator::of_survey(plan, report, Survey::of_selected(plan, dir, selected))?
                }
                None => Estimator::new(plan, report)?,
            };
            estimator.share_forks(&verifier.survey);

            let count = verifier.steps.len();
            let moved =
                |step: &Step| Step { after: step.after.map(|it| it + count), ..step.clone() };
            let steps = verifier.steps.iter().cloned().chain(estimator.steps.iter().map(moved));
            let Results { steps, io } = verifier.survey.read(
                plan,
                &Vec::from_iter(steps),
                verifier.watched_files(),
                |at| match at.checked_sub(count) {
                    None => Either::Left(verifier.fold(at)),
                    Some(at) => Either::Right(estimator.fold(at)),
                },
                |at, fold, findings| match fold {
                    Either::Left(fold) => Either::Left(verifier.finish(at, fold, findings)),
                    Either::Right(fold) => {
                        Either::Right(estimator.finish(at - count, fold, findings))
                    }
                },
            )?;
            let (mut checked, mut estimated) = (Vec::new(), Vec::new());
            for (result, findings) in steps {
                match result {
                    Either::Left(result) => checked.push((result, findings)),
                    Either::Right(result) => estimated.push((result, findings)),
                }
            }
            let verification = verifier.conclude(Results { steps: checked, io })?;
            let estimated = Results { steps: estimated, io: verification.report.io.clone() };
            let mut report = estimator.conclude(estimated, Some(&verification))?;
            for warning in verification.report.not_verified() {
                report.warnings.retain(|it| it.message != warning.message);
                report.warnings.push(warning.clone());
            }
            Ok((report, verification))
        })
    }
}
