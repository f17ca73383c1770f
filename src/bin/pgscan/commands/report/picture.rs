//! A relation's block map and density histogram, as SVG that the page's styles colour.

use std::collections::BTreeMap;
use std::fmt::Write;

use btree_stats::{BlockKind, BlockMap, IndexStats, MapCell};
use maud::{Markup, html};
use pgscan::{Advice, IndexGain, Report, Row, TableGain};

use super::figures::{gain, rewrite};
use super::lister::label;
use super::overview::words;
use crate::output::count;
use crate::size::human;

const COLUMNS: usize = 64;
/// Classes of the style sheet, for densities from 0% up in steps of 10.
pub const DENSITIES: [&str; 10] = ["d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "d8", "d9"];
const BAR_HEIGHT: u64 = 100;

pub struct Picture {
    /// The position of its row in the report.
    pub row: usize,
    pub title: String,
    pub facts: String,
    pub blocks_per_cell: u32,
    /// The class of each cell.
    pub cells: Vec<&'static str>,
    /// The lowest and highest density of each bar, and its leaves.
    pub bars: Vec<(u8, u8, u64)>,
}

pub fn of_all(report: &Report<Advice>) -> Vec<Picture> {
    let picture = |(position, row): (usize, &Row<Advice>)| {
        let (map, facts): (&BlockMap, _) = match (gain(row), rewrite(row)) {
            (Some(index), _) => (index.map.as_ref()?, facts(row.size, index)),
            (_, table) => (table?.map.as_ref()?, facts_of_table(row.size, table?)),
        };
        Some(Picture {
            row: position,
            title: label(&row.subject),
            facts,
            blocks_per_cell: map.blocks_per_cell(),
            cells: map.cells().iter().map(class).collect(),
            bars: map.histogram().map(|(range, leaves)| (range.start, range.end, leaves)).collect(),
        })
    };
    report.rows.iter().enumerate().filter_map(picture).collect()
}

fn facts_of_table(size: u64, table: &TableGain) -> String {
    let about = if table.approximate { "about " } else { "" };
    format!("{} now, {about}{} rewritten", human(size), human(table.rewritten_size))
}

fn facts(size: u64, index: &IndexGain) -> String {
    let about = if index.approximate { "about " } else { "" };
    let mut facts = format!("{} now, {about}{} rebuilt", human(size), human(index.rebuilt_size));
    if let Some(cause) = index.cause {
        _ = write!(facts, " · {}", words(cause));
    }
    if let IndexStats::Btree(stats) = index.stats {
        let deleted = count(stats.deleted_pages, "deleted page");
        _ = write!(facts, " · leaves {:.0}% full · {deleted}", stats.avg_leaf_density);
    }
    facts
}

fn density_class(percent: u8) -> &'static str {
    DENSITIES[usize::from(percent / 10).min(DENSITIES.len() - 1)]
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
    /// Each class is one path, whose strokes are the runs of its cells in a line.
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
                @for &(from, to, leaves) in self.bars.iter().filter(|bar| bar.2 > 0) {
                    // One leaf among millions still gets a sliver.
                    @let height = (leaves * BAR_HEIGHT).div_ceil(tallest);
                    rect class=(density_class(from)) x=(from) y=(BAR_HEIGHT - height)
                        width=(f32::from(to - from) - 0.5) height=(height) {
                        title { (from) "–" (to) "% full: " (leaves) }
                    }
                }
            }
        }
    }
}
