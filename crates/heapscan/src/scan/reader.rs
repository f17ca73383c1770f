//! Fetching rows by TIDs that are not known in advance.

use std::sync::Arc;

use pagefile::readstream::{self, AccessClass, OwnedPage, StreamOptions};
use pagefile::{Fork, IoReport, PageReader, ReadError, Tid};

use super::chain::{check_block, visible_version};
use super::{Row, Table, checked, row_at};
use crate::{UnknownRows, Visibility};

/// Fetches rows one TID at a time, without look-ahead. [`Table::reader`] opens one.
#[derive(Debug)]
pub struct RowReader {
    fork: Arc<Fork>,
    visibility: Visibility,
    unknown: UnknownRows,
    reader: PageReader,
    page: Option<OwnedPage>,
}

impl RowReader {
    pub(super) fn open(table: &Table, options: &StreamOptions) -> Result<Self, readstream::Error> {
        Ok(Self {
            fork: Arc::clone(table.source.fork()),
            visibility: table.visibility(),
            unknown: UnknownRows::default(),
            reader: PageReader::open(&table.source, options)?,
            page: None,
        })
    }

    /// The row that an index entry with this TID stands for; `None` if no version of it is visible.
    ///
    /// # Errors
    /// If the TID leads nowhere, or to a damaged block.
    pub fn fetch(&mut self, tid: Tid) -> Result<Option<Row<'_>>, ReadError> {
        check_block(&self.fork, tid)?;
        let held = self.page.take().filter(|page| page.block() == tid.block);
        let page = held.map_or_else(|| self.reader.read(tid.block, AccessClass::default()), Ok)?;
        let page = self.page.insert(page);
        let offset = visible_version(
            &self.fork,
            checked(page),
            tid,
            &mut self.visibility,
            &mut self.unknown,
        )?;
        Ok(offset.map(|offset| row_at(page, offset)))
    }

    /// The TIDs so far that led to a tuple that may or may not be a row.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// The reading so far.
    pub fn io(&self) -> IoReport {
        self.reader.io()
    }
}
