//! Replays blocks as they are read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use pagefile::format::page::PageHeaderData;
use pagefile::format::xact::set_status;
use pagefile::span::{self, Filler, Patch, Splice};
use pagefile::{
    BlockNumber, ControlFile, FileSpan, Files, Lsn, Page, ProblemKind, ScanOptions, checksum,
};

use crate::edit::{ImagePlace, PageEdit};
use crate::fields::{FieldAccess, RecordError, Result};
use crate::format::Rules;
use crate::history::History;
use crate::read::WalSegments;
use crate::record::BlockChange;
use crate::redo;
use crate::store::EditStore;

/// The state that all files of one replayed copy share.
#[derive(Debug)]
pub(crate) struct Redo {
    /// The files before replay.
    pub copy: Arc<dyn Files>,
    pub store: EditStore,
    pub segments: WalSegments,
    pub rules: Rules,
    /// The control file before replay.
    pub control: ControlFile,
}

/// The kind of pages in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageKind {
    Relation,
    VisibilityMap,
    /// Pages without headers, as in `pg_xact`.
    Slru,
}

impl Redo {
    /// Whether there is a change to any of these blocks that no truncation has discarded.
    pub(super) fn touches(
        &self,
        history: &History,
        blocks: Range<BlockNumber>,
    ) -> io::Result<bool> {
        let mut any = false;
        for layer in &history.layers {
            self.store.visit(layer.id, overlap(&layer.blocks, &blocks), |_, _| {
                any = true;
                Ok(())
            })?;
        }
        Ok(any)
    }

    /// Returns a replayed file of `size` bytes, whose first block has the number `first_block`.
    /// `copied` is its content before replay.
    pub(super) fn file(
        self: &Arc<Self>,
        content: PageKind,
        history: &History,
        first_block: BlockNumber,
        copied: Option<FileSpan>,
        size: u64,
    ) -> FileSpan {
        let block_size = self.control.layout.block_size() as u64;
        let copied_blocks = copied.as_ref().map_or(0, |it| it.size() / block_size) as BlockNumber;
        let mut start = Splice::new();
        match &copied {
            Some(copied) => start.push(copied, 0..size),
            None => start.push_zeros(size),
        }
        let offset = |block: BlockNumber| u64::from(block.saturating_sub(first_block)) * block_size;
        let changed =
            history.layers.iter().map(|it| offset(it.blocks.start)..offset(it.blocks.end));
        let mut ranges: Vec<_> = changed.filter(|it| !it.is_empty() && it.start < size).collect();
        if content == PageKind::Slru {
            ranges.push(0..size);
        }
        if ranges.is_empty() {
            return start.finish();
        }
        let (redo, history) = (Arc::clone(self), history.clone());
        let patch = FilePatch { redo, content, history, first_block, copied_blocks };
        start.finish().patched(ranges, Arc::new(patch))
    }
}

fn overlap(a: &Range<BlockNumber>, b: &Range<BlockNumber>) -> Range<BlockNumber> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The state of one page during its replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PageState {
    /// The page is unchanged, and has not been checked.
    Copied,
    /// The page is unchanged, and its header and checksum are valid.
    Checked,
    /// The page is unchanged and damaged. It is left as it is, so that the reader's own checks
    /// report it.
    Damaged,
    Changed,
    /// The record that ends at this LSN could not be applied.
    Failed(Lsn, RecordError),
}

impl PageState {
    #[inline]
    fn after(lsn: Lsn, result: Result<()>) -> Self {
        result.map_or_else(|why| Self::Failed(lsn, why), |()| Self::Changed)
    }
}

struct FilePatch {
    redo: Arc<Redo>,
    content: PageKind,
    history: History,
    first_block: BlockNumber,
    /// The number of whole blocks that come from the copy. The others start as zeros.
    copied_blocks: BlockNumber,
}

impl Patch for FilePatch {
    fn block_size(&self) -> usize {
        self.redo.control.layout.block_size()
    }

    fn apply(&self, offset: u64, bytes: &mut [u8], reject: &mut dyn FnMut(u64, io::Error)) {
        let block_size = self.block_size();
        let first = self.first_block.saturating_add((offset / block_size as u64) as BlockNumber);
        let blocks = first..first.saturating_add((bytes.len() / block_size) as BlockNumber);
        let mut state = vec![PageState::Copied; blocks.len()];
        let mut filler = Filler::new(ScanOptions::new());
        let replayed = self.history.layers.iter().try_for_each(|layer| {
            self.redo.store.visit(layer.id, overlap(&layer.blocks, &blocks), |block, edit| {
                let index = (block - first) as usize;
                let page = &mut bytes[index * block_size..][..block_size];
                let edit = PageEdit::decode(block, edit).map_err(io::Error::other)?;
                state[index] = self.step(&edit, block, page, state[index], &mut filler)?;
                Ok(())
            })
        });
        for ((block, page), state) in blocks.zip(bytes.chunks_mut(block_size)).zip(state) {
            let outcome = replayed.as_ref().map_err(span::copy_error);
            if let Err(error) = outcome.and_then(|()| self.finish(block, page, state)) {
                reject(offset + u64::from(block - first) * block_size as u64, error);
            }
        }
    }
}

impl FilePatch {
    #[inline]
    fn step(
        &self,
        edit: &PageEdit<'_>,
        block: BlockNumber,
        page: &mut [u8],
        state: PageState,
        filler: &mut Filler,
    ) -> io::Result<PageState> {
        Ok(match *edit {
            PageEdit::Image { end, layout, place } => {
                let restored = match place {
                    ImagePlace::Segment { record, offset } => {
                        let stored =
                            self.redo.segments.read(filler, record, offset, layout.stored_len)?;
                        layout.restore(&stored, page)
                    }
                    ImagePlace::Copied(stored) => layout.restore(stored, page),
                };
                let header = PageHeaderData::of(page);
                if !header.is_new() {
                    header.set_lsn(end);
                }
                PageState::after(end, restored)
            }
            PageEdit::Change { ref change, .. } if self.content == PageKind::VisibilityMap => {
                let state = self.zeroed_if_damaged(block, page, state);
                match change.is_needed_by(PageHeaderData::of(page).lsn()) {
                    true => {
                        PageState::after(change.lsn, change.apply_to_map(page, self.redo.rules))
                    }
                    false => state,
                }
            }
            PageEdit::TruncateMap(table_blocks) => {
                self.zeroed_if_damaged(block, page, state);
                redo::truncate_map(page, table_blocks);
                PageState::Changed
            }
            PageEdit::Change { ref change, initializes: true } => {
                page.fill(0);
                PageState::after(change.lsn, change.apply(page, self.redo.rules))
            }
            PageEdit::Change { ref change, initializes: false } => {
                self.change(change, page, self.checked(block, page, state))
            }
            PageEdit::UnsupportedInit => self.zeroed_if_damaged(block, page, state),
            PageEdit::Zero => {
                page.fill(0);
                PageState::Changed
            }
            PageEdit::Status { xid, status } => {
                set_status(page, xid, status);
                state
            }
            PageEdit::Write { at, bytes } => {
                page.put(at.into(), bytes).map_err(io::Error::other)?;
                // The offset of the next multixact can be the first write to a page, and can come
                // before the record that creates the page.
                if at == 0 { PageState::Changed } else { state }
            }
        })
    }

    /// Checks a page of the copy before its first change. A changed page gets a new, valid
    /// checksum, which would hide any damage.
    #[inline]
    fn checked(&self, block: BlockNumber, page: &[u8], state: PageState) -> PageState {
        if state != PageState::Copied {
            return state;
        }
        let is_sound = Page::parse(page).is_ok_and(|parsed| {
            parsed.is_new()
                || !self.redo.control.checksums
                || parsed.stored_checksum() == Some(checksum(page, block))
        });
        if is_sound { PageState::Checked } else { PageState::Damaged }
    }

    /// Handles a page that may be torn without any harm: either a server would overwrite it here, or
    /// it belongs to a visibility map and is zeroed when it is read (`vm_readbuf`).
    fn zeroed_if_damaged(
        &self,
        block: BlockNumber,
        page: &mut [u8],
        state: PageState,
    ) -> PageState {
        match self.checked(block, page, state) {
            PageState::Damaged | PageState::Failed(..) => {
                page.fill(0);
                PageState::Changed
            }
            sound => sound,
        }
    }

    /// Applies a change unless the page already contains it. Follows `XLogReadBufferForRedo`.
    #[inline]
    fn change(&self, change: &BlockChange<'_>, page: &mut [u8], state: PageState) -> PageState {
        if matches!(state, PageState::Damaged | PageState::Failed(..)) {
            return state;
        }
        // This is not explained by a later drop or truncation, because those discard the change.
        if PageHeaderData::of(page).is_new() {
            return PageState::Failed(change.lsn, RecordError("the page is missing or all zeros"));
        }
        if !change.is_needed_by(PageHeaderData::of(page).lsn()) {
            return state;
        }
        PageState::after(change.lsn, change.apply(page, self.redo.rules))
    }

    fn finish(&self, block: BlockNumber, page: &mut [u8], state: PageState) -> io::Result<()> {
        match (self.content, state) {
            (_, PageState::Failed(lsn, why)) => Err(span::Fault::error(
                ProblemKind::Wal,
                format!(
                    "the WAL record that ends at {lsn} cannot be applied to block {block}: {why}"
                ),
            )),
            (PageKind::Relation | PageKind::VisibilityMap, PageState::Changed)
                if self.redo.control.checksums && !PageHeaderData::of(page).is_new() =>
            {
                PageHeaderData::of(page).pd_checksum = checksum(page, block).into();
                Ok(())
            }
            // A page of zeros would make all other transactions on it look aborted.
            (PageKind::Slru, PageState::Copied) if block >= self.copied_blocks => {
                let message = format!("page {block} is neither in the copy nor created by its WAL");
                Err(span::Fault::error(ProblemKind::Missing, message))
            }
            _ => Ok(()),
        }
    }
}
