//! Applies BRIN records, as `brin_redo` does. The layouts are in `access/brin_xlog.h`.

use pagefile::Tid;
use pagefile::format::brin::{
    BRIN_PAGETYPE_META, BRIN_PAGETYPE_REGULAR, BRIN_PAGETYPE_REVMAP, BrinMetaData, BrinOpaque,
    MAGIC,
};
use zerocopy::IntoBytes;

use super::page::{INVALID_TID, PageMut, view};
use crate::fields::{FieldAccess, RecordError, Result};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const TYPE_MASK: u8 = 0x70;
const INIT_PAGE: u8 = 0x80;

const CREATE_INDEX: u8 = 0x00;
const INSERT: u8 = 0x10;
const UPDATE: u8 = 0x20;
const SAME_PAGE_UPDATE: u8 = 0x30;
const EXTEND_RANGE_MAP: u8 = 0x40;
const DESUMMARIZE: u8 = 0x50;

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, kind) = (change.main, change.info & TYPE_MASK);
    // An update has the number of the old tuple, and then the fields of an insert.
    let insert = main.bytes_from(if kind == UPDATE { 4 } else { 0 })?;
    match (kind, change.id) {
        (CREATE_INDEX, 0) => {
            init(page, BRIN_PAGETYPE_META);
            let meta = metadata(page)?;
            meta.brin_magic.set(MAGIC);
            meta.pages_per_range.set(main.u32_at(0)?);
            meta.brin_version.set(main.u16_at(4)?.into());
        }
        (INSERT | UPDATE, 0) => {
            if change.info & INIT_PAGE != 0 {
                init(page, BRIN_PAGETYPE_REGULAR);
            }
            page.place_tuple(insert.u16_at(8)?, change.data.len())?.put(0, change.data)?;
        }
        (INSERT | UPDATE, 1) => {
            let summary = Tid { block: change.required_block(0)?, offset: insert.u16_at(8)? };
            set_summary(page, insert.u32_at(0)?, insert.u32_at(4)?, summary)?;
        }
        (UPDATE, 2) => page.remove_in_place(main.u16_at(0)?)?,
        (SAME_PAGE_UPDATE, 0) => page.replace(main.u16_at(0)?, change.data)?,
        (EXTEND_RANGE_MAP, 0) => metadata(page)?.last_revmap_page.set(main.u32_at(0)?),
        (EXTEND_RANGE_MAP, 1) => init(page, BRIN_PAGETYPE_REVMAP),
        (DESUMMARIZE, 0) => set_summary(page, main.u32_at(4)?, main.u32_at(0)?, INVALID_TID)?,
        (DESUMMARIZE, 1) => page.remove_in_place(main.u16_at(8)?)?,
        _ => return Err(UNKNOWN_CHANGE),
    }
    Ok(())
}

fn init(page: &mut PageMut<'_>, page_type: u16) {
    page.init(BrinOpaque::new(page_type).as_bytes());
}

/// This also sets `pd_lower`, which a metapage from before PostgreSQL 11 has not set.
fn metadata<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut BrinMetaData> {
    view(page.reserve_contents(size_of::<BrinMetaData>())?)
}

/// Changes the range map's entry for the range that holds `table_block`. Follows
/// `brinSetHeapBlockItemptr`.
fn set_summary(
    page: &mut PageMut<'_>,
    table_block: u32,
    pages_per_range: u32,
    summary: Tid,
) -> Result<()> {
    let (entries, _) = page.contents().as_chunks_mut();
    let range = table_block.checked_div(pages_per_range);
    let index = range.and_then(|range| (range as usize).checked_rem(entries.len()));
    entries[index.ok_or(RecordError("its range is not in the range map"))?] = summary.to_bytes();
    Ok(())
}
