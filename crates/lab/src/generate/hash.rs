//! Generates a hash index. Its entries can be counted, but their hash values are not real.

use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{HEADER_SIZE, LINE_POINTER_SIZE, Page, Writer, tid_bytes, words};
use crate::BLOCK_SIZE;

const MAGIC: u32 = 0x644_0640;
const LH_OVERFLOW_PAGE: u32 = 1;
const LH_BUCKET_PAGE: u32 = 2;
const LH_BITMAP_PAGE: u32 = 4;
const LH_META_PAGE: u32 = 8;
const NO_BLOCK: u32 = u32::MAX;
const CAPACITY: usize = BLOCK_SIZE - HEADER_SIZE - 16;
const TUPLE_SIZE: usize = 16;
const PAGE_ITEMS: u64 = (CAPACITY / (TUPLE_SIZE + LINE_POINTER_SIZE)) as u64;
/// The number of entries per bucket at the default fillfactor.
const FILL: u64 = 307;

/// Returns what `pgstathashindex` would say.
pub(crate) fn write(path: &Path, rows: u64) -> Value {
    // Up to 512 buckets, their number doubles at each split point. After that it doubles at every
    // fourth.
    let buckets = rows.div_ceil(FILL).next_power_of_two() as u32;
    let split_point = buckets.ilog2() + 3 * buckets.ilog2().saturating_sub(9);
    let (mut random, mean) = (Rng::with_seed(1), rows / u64::from(buckets));
    let sizes: Vec<_> = (0..buckets).map(|_| random.u64(..=mean * 2)).collect();
    let overflowing = || (0..buckets).filter(|&bucket| sizes[bucket as usize] > PAGE_ITEMS);
    let overflow_pages = overflowing().count() as u32;

    let mut writer = Writer::create(path);
    let mut metapage = page(LH_META_PAGE, NO_BLOCK, NO_BLOCK);
    let fill_and_capacity = FILL as u32 | (CAPACITY as u32) << 16;
    metapage.append(&words(&[MAGIC, 4, 0, 0, fill_and_capacity, 0, buckets - 1, 0, 0]));
    metapage.append(&words(&[split_point, 0, 1, 0]));
    metapage.append(&words(&vec![1 + overflow_pages; split_point as usize + 1]));
    writer.push(metapage);

    let mut free_bytes = 0;
    let mut fill = |mut page: Page, items: u64| {
        for item in 1..=items as u16 {
            let info = (TUPLE_SIZE as u16).to_le_bytes();
            page.add(TUPLE_SIZE, &[&tid_bytes((0, item)), &info, &random.u32(..).to_le_bytes()]);
        }
        free_bytes += page.free_bytes();
        page
    };
    let mut overflow_blocks = buckets + 2..;
    for (bucket, &size) in (0..).zip(&sizes) {
        let next = (size > PAGE_ITEMS).then(|| overflow_blocks.next()).flatten();
        let first = page(LH_BUCKET_PAGE, bucket, next.unwrap_or(NO_BLOCK));
        writer.push(fill(first, size.min(PAGE_ITEMS)));
    }
    writer.push(page(LH_BITMAP_PAGE, NO_BLOCK, NO_BLOCK));
    for bucket in overflowing() {
        let rest = sizes[bucket as usize] - PAGE_ITEMS;
        writer.push(fill(page(LH_OVERFLOW_PAGE, bucket, NO_BLOCK), rest));
    }
    writer.flush();

    let space = (buckets + overflow_pages) as usize * CAPACITY;
    json!({
        "bucket_pages": buckets,
        "overflow_pages": overflow_pages,
        "bitmap_pages": 1,
        "live_items": sizes.iter().sum::<u64>(),
        "free_percent": 100.0 * free_bytes as f64 / space as f64,
    })
}

fn page(role: u32, bucket: u32, next: u32) -> Page {
    let page_id = 0xFF80 << 16;
    Page::new(&words(&[NO_BLOCK, next, bucket, role | page_id]))
}
