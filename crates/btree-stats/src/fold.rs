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

    /// A page that knows of blocks past the end, and what it says. In a cluster that was shut down
    /// this means that blocks are lost; in another, the index may have grown while it was copied.
    fn reference_past_end(&self) -> Option<(BlockNumber, IndexPageError)>;
}
