//! What the folds of all access methods have in common.

use pagefile::{BlockNumber, Fold};

use crate::IndexPageError;

/// A fold whose result is an index's statistics.
pub trait IndexFold: Fold<Error = IndexPageError> {
    /// The result.
    type Stats;

    /// The statistics, once every block from 0 on has been added or merged in.
    ///
    /// # Errors
    /// If the metapage is missing, or the root lies past the end.
    fn finish(&self) -> Result<Self::Stats, IndexPageError>;

    /// A page that the others contradict, and how. In a cluster that was shut down this is damage;
    /// in another, the index may have changed while it was copied.
    fn contradiction(&self) -> Option<(BlockNumber, IndexPageError)>;

    /// A sign that pages have been overwritten with zeros. No checksum shows that, and the figures
    /// are still the server's.
    fn sign_of_lost_pages(&self) -> Option<IndexPageError>;
}
