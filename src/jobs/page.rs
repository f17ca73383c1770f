//! Decoding one page.

use std::sync::Arc;

use btree_stats::IndexPage;
use datadir::{Columns, Kind};
use heapscan::{HeapPage, HeapPageError, Visibility, Xid};
use pagefile::readstream::BoxError;
use pagefile::{BlockNumber, Findings, Fork, IoReport, ItemState, Page, PageHeader, Tid};

use crate::plan::{Plan, Survey, Wanted};
use crate::{Error, Job, Report, Subject};

/// One page, as the `pageinspect` extension shows it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecodedPage {
    /// The block number.
    pub block: BlockNumber,
    /// The page header, as `page_header` shows it.
    pub header: PageHeader,
    /// The contents after the header. It is `None` if the page is all zeros, is damaged, or is of a
    /// kind that cannot be decoded.
    pub body: Option<PageBody>,
}

/// The contents of a page after its header.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PageBody {
    /// The line pointers of a table page.
    Heap(Vec<HeapItem>),
    /// A page of an index.
    Index(IndexPage),
}

/// A line pointer and its tuple, with the column names of `heap_page_items`. The tuple's fields are
/// only present for a normal line pointer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeapItem {
    /// The number of the line pointer, counted from 1.
    pub lp: u16,
    /// The offset of the tuple in the page or, for a redirect, the number of the target line
    /// pointer.
    pub lp_off: usize,
    /// The state of the line pointer: unused, normal, redirect or dead.
    pub lp_flags: ItemState,
    /// The length of the tuple, in bytes.
    pub lp_len: usize,
    /// The transaction that inserted the tuple.
    pub t_xmin: Option<Xid>,
    /// The transaction or multixact that deleted, updated or locked the tuple.
    pub t_xmax: Option<Xid>,
    /// The TID of the next version of the row, or of this tuple if there is none.
    pub t_ctid: Option<Tid>,
    /// The number of columns, and the flags for HOT chains.
    pub t_infomask2: Option<u16>,
    /// The hint bits and other flags.
    pub t_infomask: Option<u16>,
    /// Whether a query would see the tuple, or `None` if that is not known. `heap_page_items` has
    /// no such column.
    pub visible: Option<bool>,
}

impl Job<'_> {
    /// Decodes one page of the selected relation. A page with a wrong checksum is reported as
    /// damaged, but is still decoded.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job), and also [`Error::NotOne`] and [`Error::NoBlock`].
    pub fn page(&self, block: BlockNumber) -> Result<Report<DecodedPage>, Error> {
        self.run(|plan| plan.page(block))
    }
}

impl Plan<'_> {
    fn page(&self, block: BlockNumber) -> Result<Report<DecodedPage>, Error> {
        let (mut survey, target) = Survey::of_one(self, Wanted::All, Columns::None)?;
        let (mut decoded, mut findings) = (None, Findings::default());
        if let Ok(fork) = &target.fork {
            let block_count = fork.block_count();
            if block >= block_count {
                return Err(Error::NoBlock {
                    subject: target.subject.to_string(),
                    block,
                    block_count,
                });
            }
            let (mut bytes, io) = self.read_block(fork, block, &mut findings)?;
            survey.add_io(Some(io));
            if bytes.is_none() {
                let lenient = Arc::new(fork.lenient());
                bytes = self.read_block(&lenient, block, &mut Findings::default())?.0;
            }
            if let Some(page) = bytes.as_deref().and_then(|bytes| Page::parse(bytes).ok()) {
                let transactions = self.input.transactions();
                let body = decode(&target.subject, block, page, Visibility::new(&transactions));
                let body = body.unwrap_or_else(|error| {
                    // A page that may be torn has a doubt already.
                    let is_torn = !findings.doubts.is_empty();
                    if is_torn { &mut findings.doubts } else { &mut findings.problems }
                        .push(fork.problem(block, error));
                    None
                });
                survey.report.warn_about_rows(&transactions, 0, "");
                decoded = Some(DecodedPage { block, header: page.header(), body });
            }
        }
        survey.finish_one(self, target, decoded, findings)
    }

    fn read_block(
        &self,
        fork: &Arc<Fork>,
        block: BlockNumber,
        findings: &mut Findings,
    ) -> Result<(Option<Vec<u8>>, IoReport), Error> {
        let mut stream = self.scan.per_stream().open(Arc::clone(fork), block..=block)?;
        let bytes = match stream.next_page() {
            Ok(page) => page.map(|page| page.to_vec()),
            Err(error) => {
                fork.read_error(error).record(findings)?;
                None
            }
        };
        Ok((bytes, IoReport::of(&stream)))
    }
}

fn decode(
    subject: &Subject,
    block: BlockNumber,
    page: Page<'_>,
    visibility: Visibility,
) -> Result<Option<PageBody>, BoxError> {
    Ok(match (subject.index_method(), subject.kind()) {
        (Some(method), _) => IndexPage::decode(method, block, page)?.map(PageBody::Index),
        (None, kind) if subject.may_be_heap() && !page.is_new() => {
            match heap_items(page, visibility) {
                // A single file whose first page is damaged may not be a table at all.
                Err(HeapPageError::Foreign) if kind.is_none_or(Kind::is_index) => None,
                items => Some(PageBody::Heap(items?)),
            }
        }
        _ => None,
    })
}

fn heap_items(page: Page<'_>, mut visibility: Visibility) -> Result<Vec<HeapItem>, HeapPageError> {
    let heap = HeapPage::parse(page)?;
    let items = page.line_pointers().zip(1..).map(|(pointer, lp)| {
        let tuple = heap.tuple(lp)?;
        Ok(HeapItem {
            lp,
            lp_off: pointer.offset(),
            lp_flags: pointer.state(),
            lp_len: pointer.size(),
            t_xmin: tuple.map(|it| it.xmin()),
            t_xmax: tuple.map(|it| it.xmax()),
            t_ctid: tuple.map(|it| it.ctid()),
            t_infomask2: tuple.map(|it| it.infomask2()),
            t_infomask: tuple.map(|it| it.infomask()),
            visible: tuple.and_then(|it| Some(visibility.verdict(it).ok()?.is_visible())),
        })
    });
    items.collect()
}
