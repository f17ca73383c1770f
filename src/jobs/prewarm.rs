//! Loading relations into the kernel's page cache.

use std::sync::Arc;

use datadir::Columns;
use pagefile::{BlockNumber, Findings, Fork};

use crate::survey::{Survey, Task, Wanted};
use crate::{Error, Job, Report, Subject};

/// The result of [`Job::prewarm`] for one relation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prewarmed {
    /// The number of blocks that were read, which is what `pg_prewarm` returns.
    pub blocks: BlockNumber,
}

impl Job<'_> {
    /// Reads the main fork of each selected relation into the kernel's page cache, as `pg_prewarm`
    /// does in the mode `read`.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job).
    pub fn prewarm(&self) -> Result<Report<Prewarmed>, Error> {
        self.input.check_random_access()?;
        let buffered = self.scan.per_stream().clone().direct(false);
        let job = self.clone().scan_options(self.scan.clone().stream_options(buffered));
        Survey::new(&job, Wanted::All, Columns::None)?.run(&job, &PrewarmTask)
    }
}

struct PrewarmTask;

impl Task for PrewarmTask {
    type Fold = ();
    type Figures = Prewarmed;

    fn plan(&self, subject: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        subject.why_opaque().map_or_else(|| Ok(Arc::clone(fork)), Err)
    }

    fn fold(&self, _: &Subject, _: &Fork) {}

    fn finish(&self, _: &Subject, fork: &Fork, (): (), _: &mut Findings) -> Option<Prewarmed> {
        Some(Prewarmed { blocks: fork.block_count() })
    }
}
