//! Draws a relation's block map and density histogram as SVG. The colours come from `page.css`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

use btree_stats::{BlockKind, BlockMap, IndexStats, MapCell};
use maud::{Markup, html};
use pgscan::{Advice, IndexGain, Report, Row, TableGain};

use super::figures::{index_estimate, table_estimate};
use super::lister::label;
use super::overview::{about, words};
use crate::output::count;
use crate::size::human;

/// The number of cells in each line of a map.
const COLUMNS: usize = 64;
/// The CSS classes for page densities from 0% upwards, in steps of 10%.
pub const DENSITY_CLASSES: [&str; 10] =
    ["d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "d8", "d9"];
const BAR_HEIGHT: u64 = 100;

pub struct Picture {
    /// The position of the relation's row in the report.
    pub row: usize,
    pub title: String,
    pub description: String,
    pub blocks_per_cell: u32,
    /// The CSS class of each cell of the map.
    pub cells: Vec<&'static str>,
    /// The minimum and maximum density of each bar of the histogram, and its number of pages.
    pub bars: Vec<(u8, u8, u64)>,
}

/// Returns the pictures of the `max_count` largest relations that have a map, in report order.
pub fn of_largest(report: &Report<Advice>, max_count: usize) -> Vec<Picture> {
    let picture = |(position, row): (usize, &Row<Advice>)| {
        let (map, description): (&BlockMap, _) = match (index_estimate(row), table_estimate(row)) {
            (Some(index), _) => (index.map.as_ref()?, describe_index(row.size, index)),
            (_, table) => (table?.map.as_ref()?, describe_table(row.size, table?)),
        };
        Some(Picture {
            row: position,
            title: label(&row.subject),
            description,
            blocks_per_cell: map.blocks_per_cell(),
            cells: map.cells().iter().map(class).collect(),
            bars: map.histogram().map(|(range, pages)| (range.start, range.end, pages)).collect(),
        })
    };
    let mut pictures: Vec<_> = report.rows.iter().enumerate().filter_map(picture).collect();
    pictures.sort_by_key(|picture| Reverse(report.rows[picture.row].size));
    pictures.truncate(max_count);
    pictures.sort_by_key(|picture| picture.row);
    pictures
}

fn describe_table(size: u64, table: &TableGain) -> String {
    let about = about(table.approximate);
    format!("{} now, {about}{} after a rewrite", human(size), human(table.rewritten_size))
}

fn describe_index(size: u64, index: &IndexGain) -> String {
    let about = about(index.approximate);
    let mut description =
        format!("{} now, {about}{} after a rebuild", human(size), human(index.rebuilt_size));
    if let Some(cause) = index.cause {
        _ = write!(description, " · cause: {}", words(cause));
    }
    if let IndexStats::Btree(stats) = index.stats {
        let deleted = count(stats.deleted_pages, "deleted page");
        _ = write!(description, " · leaves {:.0}% full · {deleted}", stats.avg_leaf_density);
    }
    description
}

fn density_class(percent: u8) -> &'static str {
    DENSITY_CLASSES[usize::from(percent / 10).min(DENSITY_CLASSES.len() - 1)]
}

fn class(cell: &MapCell) -> &'static str {
    match cell.kind() {
        Some(BlockKind::Leaf) => density_class(cell.density()),
        Some(BlockKind::Internal) => "internal",
        Some(BlockKind::Unused) => "unused",
        _ => "unread",
    }
}

impl Picture {
    /// To keep the page small, all cells of one class form a single path, with one stroke for each
    /// run of adjacent cells.
    pub fn map(&self) -> Markup {
        let mut paths = BTreeMap::<_, String>::new();
        for (y, line) in self.cells.chunks(COLUMNS).enumerate() {
            let mut x = 0;
            for run in line.chunk_by(|a, b| a == b) {
                _ = write!(paths.entry(run[0]).or_default(), "M{x} {y}h{}", run.len());
                x += run.len();
            }
        }
        let frame = format!("0 -.5 {COLUMNS} {}", self.cells.len().div_ceil(COLUMNS));
        html! {
            svg.map viewBox=(frame) role="img" aria-label="Map of the blocks" {
                @for (class, path) in &paths { path class=(class) d=(path) {} }
            }
        }
    }

    pub fn histogram(&self) -> Markup {
        let tallest = self.bars.iter().map(|bar| bar.2).max().unwrap_or(0).max(1);
        html! {
            svg.histogram viewBox={ "0 0 100 " (BAR_HEIGHT) } preserveAspectRatio="none"
                role="img" aria-label="Histogram of the pages' density" {
                @for &(from, to, pages) in self.bars.iter().filter(|bar| bar.2 > 0) {
                    // Round up, so that even one page among millions is visible.
                    @let height = (pages * BAR_HEIGHT).div_ceil(tallest);
                    rect class=(density_class(from)) x=(from) y=(BAR_HEIGHT - height)
                        width=(f32::from(to - from) - 0.5) height=(height) {
                        title { (from) "–" (to) "% full: " (count(pages, "page")) }
                    }
                }
            }
        }
    }
}
