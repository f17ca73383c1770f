//! Commits, aborts, prepared transactions and multixacts.
//!
//! The layouts are in `access/xact.h`, `access/clog.h` and `access/multixact.h`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use foldhash::HashMap;
use pagefile::format::two_phase::{self, TwoPhaseHeader, xid_in_name};
use pagefile::format::xact::{
    ABORTED, COMMITTED, FIRST_NORMAL_XID, MultixactLayout, SLRU_PAGES_PER_SEGMENT, SlruLayout,
    precedes, status_page,
};
use pagefile::release::Release;
use pagefile::{BlockNumber, ControlFile, Files};

use crate::edit::PageEdit;
use crate::fields::{FieldAccess, FieldReader, Result, TOO_SHORT, u32s};
use crate::format::WalFormat;
use crate::history::{FileTree, History};
use crate::record::{Locator, Record, UNKNOWN_TYPE};
use crate::store::StoreBuilder;

pub(crate) const TYPE_MASK: u8 = 0x70;
const HAS_FLAGS: u8 = 0x80;
pub(crate) const COMMIT: u8 = 0x00;
const PREPARE: u8 = 0x10;
pub(crate) const ABORT: u8 = 0x20;
pub(crate) const COMMIT_PREPARED: u8 = 0x30;
pub(crate) const ABORT_PREPARED: u8 = 0x40;
const ASSIGNMENT: u8 = 0x50;

const HAS_DATABASE: u32 = 0x001;
const HAS_SUBTRANSACTIONS: u32 = 0x002;
const HAS_DROPPED_FILES: u32 = 0x004;
const HAS_INVALIDATIONS: u32 = 0x008;
const HAS_DROPPED_STATISTICS: u32 = 0x100;
const INVALIDATION_SIZE: usize = 16;

/// The changes to `pg_xact`, `pg_multixact/offsets` or `pg_multixact/members`.
#[derive(Debug)]
pub(crate) struct SlruHistory {
    pub layout: SlruLayout,
    pub segments: BTreeMap<u64, History>,
    /// The ranges of segments that were removed. The copy's files for these segments are ignored.
    removed: Vec<Range<u64>>,
}

impl SlruHistory {
    pub fn new(layout: SlruLayout) -> Self {
        Self { layout, segments: BTreeMap::new(), removed: Vec::new() }
    }

    pub fn was_removed(&self, segment: u64) -> bool {
        self.removed.iter().any(|range| range.contains(&segment))
    }

    #[inline]
    pub fn add(&mut self, page: u64, edit: &PageEdit<'_>, store: &mut StoreBuilder) {
        let history = self.segments.entry(page / SLRU_PAGES_PER_SEGMENT).or_default();
        history.add((page % SLRU_PAGES_PER_SEGMENT) as BlockNumber, edit, store);
    }

    /// Removes the segments that precede the segment of `oldest_page`, as `SimpleLruTruncate` does.
    ///
    /// Segment numbers wrap around. The segments that are kept run from that of `oldest_page` to
    /// the one after that of `newest_page`, because the server may already have created that one.
    pub fn truncate(&mut self, oldest_page: u64, newest_page: u64) {
        let count = self.layout.segment_count;
        let oldest = oldest_page / SLRU_PAGES_PER_SEGMENT % count;
        let newest = newest_page / SLRU_PAGES_PER_SEGMENT % count;
        let kept = (newest + count - oldest) % count + 2;
        // Like the server, keep segments that are more than half of the number range behind.
        let len = count.saturating_sub(kept).min(count / 2);
        let ranges =
            [oldest.saturating_sub(len)..oldest, count - len.saturating_sub(oldest)..count];
        self.segments.retain(|segment, _| !ranges.iter().any(|range| range.contains(segment)));
        self.removed.extend(ranges);
    }
}

#[derive(Debug)]
pub(crate) struct TransactionLog {
    format: &'static WalFormat,
    release: &'static Release,
    page_size: usize,
    pub statuses: SlruHistory,
    pub offsets: SlruHistory,
    pub members: SlruHistory,
    /// The contents of the `pg_twophase` file for each transaction that was prepared in the WAL and
    /// is not finished.
    pub prepared: HashMap<u32, Vec<u8>>,
    /// For each transaction that has a file in the copy's `pg_twophase`, whether the WAL commits or
    /// aborts it.
    copied_prepared: HashMap<u32, bool>,
    /// The first page of `pg_xact` that the WAL creates.
    pub first_new_status_page: Option<u32>,
    pub next_xid: u32,
    pub next_multi: u32,
    pub next_multi_offset: u64,
    /// The page and the value of the last multixact offset that was written in advance to the start
    /// of a page. The record that zeroes this page can come later, and the offset must then be
    /// written again.
    early_offset: Option<(u64, u64)>,
}

/// A page number has 32 bits before PostgreSQL 17, and 64 bits from then on.
fn page_number(main: &[u8]) -> Result<u64> {
    main.u64_at(0).or_else(|_| main.u32_at(0).map(u64::from))
}

impl TransactionLog {
    pub fn new(copy: &dyn Files, control: &ControlFile, format: &'static WalFormat) -> Self {
        // An error can be ignored here. Listing the replayed directory fails in the same way, and
        // that failure is reported.
        let names = copy.list(Path::new(two_phase::DIRECTORY)).unwrap_or_default();
        let copied_xids = names.iter().filter_map(|name| xid_in_name(name.to_str()?));
        let (release, page_size) = (Release::nearest(control.version), control.layout.block_size());
        Self {
            format,
            release,
            page_size,
            statuses: SlruHistory::new(SlruLayout::statuses(page_size)),
            offsets: SlruHistory::new(release.multixacts.offsets(page_size)),
            members: SlruHistory::new(release.multixacts.members(page_size)),
            prepared: HashMap::default(),
            copied_prepared: copied_xids.map(|xid| (xid, false)).collect(),
            first_new_status_page: None,
            next_xid: control.next_xid,
            next_multi: control.next_multi,
            next_multi_offset: control.next_multi_offset,
            early_offset: None,
        }
    }

    #[inline]
    pub fn saw_xid(&mut self, xid: u32) {
        if xid >= FIRST_NORMAL_XID && !precedes(xid, self.next_xid) {
            self.next_xid = xid.wrapping_add(1).max(FIRST_NORMAL_XID);
        }
    }

    /// Whether the copy's file of this name in `pg_twophase` is out of date.
    pub fn supersedes_prepared(&self, name: &str) -> bool {
        xid_in_name(name).is_some_and(|xid| {
            self.prepared.contains_key(&xid) || self.copied_prepared.get(&xid) == Some(&true)
        })
    }

    pub fn transaction_record(
        &mut self,
        record: &Record<'_>,
        main: &[u8],
        tree: &mut FileTree,
        store: &mut StoreBuilder,
    ) -> Result<()> {
        let kind = record.info & TYPE_MASK;
        let status = match kind {
            COMMIT | COMMIT_PREPARED => COMMITTED,
            ABORT | ABORT_PREPARED => ABORTED,
            PREPARE => return self.prepare(main),
            ASSIGNMENT => {
                u32s(main.bytes_from(8)?).for_each(|xid| self.saw_xid(xid));
                return Ok(());
            }
            _ => return Ok(()),
        };

        // Follows ParseCommitRecord. A timestamp comes first. The optional parts that follow are
        // not in the order of their flag bits.
        let mut fields = FieldReader(main.bytes_from(8)?);
        let flags = if record.info & HAS_FLAGS != 0 { fields.u32()? } else { 0 };
        fields.take(if flags & HAS_DATABASE != 0 { 8 } else { 0 })?;
        let mut list = |flag: u32, size: usize| {
            let count = if flags & flag != 0 { fields.u32()? } else { 0 };
            fields.items(count, size)
        };
        let subtransactions = list(HAS_SUBTRANSACTIONS, 4)?;
        let dropped_files = list(HAS_DROPPED_FILES, Locator::SIZE)?;
        list(HAS_DROPPED_STATISTICS, self.format.stats_item_size)?;
        list(HAS_INVALIDATIONS, INVALIDATION_SIZE)?;

        let mut xid = record.xid;
        if matches!(kind, COMMIT_PREPARED | ABORT_PREPARED) {
            xid = fields.u32()?;
            self.prepared.remove(&xid);
            if let Some(is_finished) = self.copied_prepared.get_mut(&xid) {
                *is_finished = true;
            }
        }
        for xid in u32s(subtransactions).chain([xid]) {
            self.saw_xid(xid);
            let page = status_page(xid, self.page_size);
            self.statuses.add(page.into(), &PageEdit::Status { xid, status }, store);
        }
        for locator in dropped_files.chunks(Locator::SIZE) {
            tree.drop_relation(Locator::parse(locator)?);
        }
        Ok(())
    }

    /// A PREPARE record holds the contents of the file in `pg_twophase`, without the final CRC.
    fn prepare(&mut self, state: &[u8]) -> Result<()> {
        let header = TwoPhaseHeader::parse(state, self.release).ok_or(TOO_SHORT)?;
        let Range { start, end } = header.subtransactions;
        let subtransactions = state.get(start as usize..end as usize).ok_or(TOO_SHORT)?;
        u32s(subtransactions).for_each(|it| self.saw_xid(it));
        self.prepared.insert(header.xid, two_phase::file_contents(state));
        Ok(())
    }

    pub fn clog_record(&mut self, info: u8, main: &[u8], store: &mut StoreBuilder) -> Result<()> {
        const ZERO_PAGE: u8 = 0x00;
        const TRUNCATE: u8 = 0x10;
        match info {
            ZERO_PAGE => {
                let page = page_number(main)?;
                self.first_new_status_page.get_or_insert(page as u32);
                self.statuses.add(page, &PageEdit::Zero, store);
            }
            // The page number has 32 or 64 bits, but its value always fits in the first 32.
            TRUNCATE => {
                let newest = status_page(self.next_xid, self.page_size);
                self.statuses.truncate(main.u32_at(0)?.into(), newest.into());
            }
            _ => return Err(UNKNOWN_TYPE),
        }
        Ok(())
    }

    pub fn multixact_record(
        &mut self,
        info: u8,
        main: &[u8],
        store: &mut StoreBuilder,
    ) -> Result<()> {
        const ZERO_OFFSET_PAGE: u8 = 0x00;
        const ZERO_MEMBER_PAGE: u8 = 0x10;
        const CREATE: u8 = 0x20;
        const TRUNCATE: u8 = 0x30;
        let (layout, page_size) = (self.release.multixacts, self.page_size);
        match info {
            ZERO_OFFSET_PAGE => {
                let page = page_number(main)?;
                self.offsets.add(page, &PageEdit::Zero, store);
                if let Some((_, offset)) = self.early_offset.take_if(|it| it.0 == page) {
                    self.write_offset((page, 0), offset, store);
                }
            }
            ZERO_MEMBER_PAGE => self.members.add(page_number(main)?, &PageEdit::Zero, store),
            CREATE => self.create_multixact(main, store)?,
            TRUNCATE => {
                let [multi_at, member_at] = self.format.multixact_cutoffs_at;
                // TruncateMultiXact keeps the page of the multixact before the oldest.
                let oldest = main.u32_at(multi_at)?.wrapping_sub(1);
                let pages =
                    [oldest, self.next_multi].map(|it| layout.offset_place(it, page_size).0);
                self.offsets.truncate(pages[0], pages[1]);
                let offsets = [read_offset(layout, main, member_at)?, self.next_multi_offset];
                let pages = offsets.map(|it| layout.member_place(it, page_size).page);
                self.members.truncate(pages[0], pages[1]);
            }
            _ => return Err(UNKNOWN_TYPE),
        }
        Ok(())
    }

    fn create_multixact(&mut self, main: &[u8], store: &mut StoreBuilder) -> Result<()> {
        let (layout, page_size) = (self.release.multixacts, self.page_size);
        let (multi, start) = (main.u32_at(0)?, read_offset(layout, main, layout.offset_size)?);
        let mut fields = FieldReader(main.bytes_from(2 * layout.offset_size)?);
        let count = fields.u32()?;

        let mut offset = start;
        for member in fields.items(count, 8)?.chunks(8) {
            let place = layout.member_place(offset, page_size);
            for (at, bytes) in [(place.xid, &member[..4]), (place.status, &member[4..5])] {
                self.members.add(place.page, &PageEdit::Write { at: at as u16, bytes }, store);
            }
            self.saw_xid(member.u32_at(0)?);
            offset = offset.wrapping_add(1) & layout.max_offset();
        }
        self.write_offset(layout.offset_place(multi, page_size), start, store);

        // A multixact ends where the next one starts. The record of the next one may be lost in a
        // crash, so its offset is written now. Both counters skip 0 when they wrap around.
        let following = multi.wrapping_add(1).max(1);
        let place = layout.offset_place(following, page_size);
        self.write_offset(place, offset.max(1), store);
        if place.1 == 0 {
            self.early_offset = Some((place.0, offset.max(1)));
        }
        if !precedes(multi, self.next_multi) {
            (self.next_multi, self.next_multi_offset) = (following, offset);
        }
        Ok(())
    }

    fn write_offset(&mut self, (page, at): (u64, usize), offset: u64, store: &mut StoreBuilder) {
        let bytes = &offset.to_le_bytes()[..self.release.multixacts.offset_size];
        self.offsets.add(page, &PageEdit::Write { at: at as u16, bytes }, store);
    }
}

fn read_offset(layout: MultixactLayout, main: &[u8], at: usize) -> Result<u64> {
    layout.read_offset(main.bytes_from(at)?).ok_or(TOO_SHORT)
}
