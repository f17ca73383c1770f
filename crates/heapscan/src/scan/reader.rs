//! Fetches rows by TIDs that are not known in advance.

use std::sync::Arc;

use pagefile::readstream::{self, AccessClass, OwnedPage, StreamOptions};
use pagefile::{Fork, IoReport, PageReader, ReadError, Tid};

use super::chain::{check_block, visible_version};
use super::{Row, Table, parse_verified, row_at};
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

    /// Returns the visible version of the row that an index entry with this TID points to, or
    /// `None` if no version is visible.
    ///
    /// # Errors
    /// If the TID has no valid target in the table, or its block is damaged.
    pub fn fetch(&mut self, tid: Tid) -> Result<Option<Row<'_>>, ReadError> {
        check_block(&self.fork, tid)?;
        let held = self.page.take().filter(|page| page.block() == tid.block);
        let page = held.map_or_else(|| self.reader.read(tid.block, AccessClass::default()), Ok)?;
        let page = self.page.insert(page);
        let offset = visible_version(
            &self.fork,
            parse_verified(page),
            tid,
            &mut self.visibility,
            &mut self.unknown,
        )?;
        Ok(offset.map(|offset| row_at(page, offset)))
    }

    /// Returns the number of TIDs so far whose row's visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }

    /// Returns the I/O statistics so far.
    pub fn io(&self) -> IoReport {
        self.reader.io()
    }
}
