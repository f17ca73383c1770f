//! The one page of a sequence.

use pagefile::Page;

use super::RowError;
use crate::{HeapPage, HeapPageError};

/// Checks what `read_seq_tuple` relies on: the magic number, and a tuple at the first line pointer.
///
/// # Errors
/// If the page lacks either of them.
pub fn check_sequence(page: Page<'_>) -> Result<(), RowError> {
    let sequence = HeapPage::parse(page).ok().filter(|_| !page.special().is_empty());
    sequence.ok_or(RowError::NotSequence)?.tuple(1)?.ok_or(HeapPageError::Tuple(1))?;
    Ok(())
}
