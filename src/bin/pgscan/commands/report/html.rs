//! Writes the overview as a single HTML page that loads no other file.
//!
//! The page must stay under 5 MB for any cluster, so every part of it has a size limit.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::path::Path;

use btree_stats::{BlockKind, BlockMap, IndexStats, MapCell};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use pgscan::{Advice, IndexGain, Report, Row, TableGain, printable};

use super::listing::{
    Cell, Listing, ShownRows, about, index_estimate, label, table_estimate, words,
};
use super::overview::Overview;
use crate::output::count;
use crate::size::human;

pub const LIMITS: ShownRows = ShownRows { ranked_rows: 1000, other_rows: 80, is_page: true };
pub const MAX_MAPS: usize = 100;
const MAX_WARNINGS: usize = 20;
const MAX_MESSAGE_CHARS: usize = 600;
/// This is enough for a database, a schema and a relation with names of 63 characters each.
const MAX_NAME_CHARS: usize = 200;

/// The limit for the SQL and the partitions of all rows together.
const MAX_DETAIL_BYTES: usize = 250_000;

/// The terms that the page explains, with their explanations.
const GLOSSARY: [(&str, &str); 6] = [
    (
        "bloat",
        "The part of a relation's size that is reclaimable: REINDEX or VACUUM FULL would return it \
         to the file system.",
    ),
    (
        "deleted pages",
        "VACUUM has emptied whole pages. The index reuses them as it grows, but its file never \
         shrinks.",
    ),
    (
        "sparse leaves",
        "Deletes or page splits have left more free space in the leaf pages than a rebuild would. \
         The pending list of a GIN index is counted here too.",
    ),
    (
        "dead entries",
        "The index has entries for rows that were deleted or updated, and VACUUM has not removed \
         them yet.",
    ),
    ("duplicates", "Equal keys are stored once for each row. A rebuild stores each key only once."),
    (
        "rewrite",
        "VACUUM lets a table reuse the space of dead rows, but only a rewrite returns all of it to \
         the file system. VACUUM FULL blocks reads and writes while it runs, and needs disk space \
         for the new table. To keep a table in use, run pg_repack, or REPACK (CONCURRENTLY) in \
         PostgreSQL 19 and later. That command is not MVCC-safe: a transaction with an older \
         snapshot then sees an empty table.",
    ),
];

/// Even if markup from the input got into the page, this policy would keep it from loading
/// anything.
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

/// Returns the page for the input at `path`. `verdict` is the result of `--verify`.
pub fn of_report(
    path: &Path,
    report: &Report<Advice>,
    overview: &Overview,
    verdict: Option<&str>,
) -> String {
    let mut origin = path.canonicalize().as_deref().unwrap_or(path).display().to_string();
    origin.extend(report.backup.as_ref().map(|label| format!(", backup {label}")));
    origin.extend(
        report.cluster.as_ref().map(|it| format!(", cluster {}", it.control.system_identifier)),
    );
    // The reasons why the result is not verified come first, so that the limit never hides them.
    let others = report.warnings.iter().filter(|it| !it.lacks_evidence).map(ToString::to_string);
    let reasons = report.not_verified().map(|it| format!("Not verified: {it}"));
    let warnings: Vec<_> = reasons.chain(others).collect();
    page(&origin, overview, verdict, &pictures_of_largest(report), &warnings)
}

fn page(
    origin: &str,
    overview: &Overview,
    verdict: Option<&str>,
    pictures: &[Picture],
    warnings: &[String],
) -> String {
    let mut detail_bytes = MAX_DETAIL_BYTES;
    let pictured = pictures.iter().map(|picture| picture.row).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "pgscan report: " (text(origin)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (summary(origin, overview, verdict, warnings))
                input #filter type="search" placeholder="Filter by name" aria-label="Filter by name";
                @for listing in &overview.listings { (table(listing, &pictured, &mut detail_bytes)) }
                section {
                    h2 { "Causes and terms" }
                    dl { @for (term, meaning) in GLOSSARY { dt { (term) } dd { (meaning) } } }
                }
                @if !pictures.is_empty() { (gallery(pictures)) }
                footer { "pgscan " (env!("CARGO_PKG_VERSION")) }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    page.into_string() + "\n"
}

/// Makes a text from the input safe to show, and limits its length.
fn text(text: &str) -> String {
    truncate(text, MAX_NAME_CHARS)
}

/// Like [`text`], and lets a narrow screen break a name after a dot or an underscore.
fn breakable(name: &str) -> Markup {
    let name = text(name);
    html! {
        @for (number, part) in name.split_inclusive(['.', '_']).enumerate() {
            @if number > 0 { wbr; }
            (part)
        }
    }
}

fn truncate(text: &str, max_chars: usize) -> String {
    let text = printable(text);
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

fn summary(
    origin: &str,
    overview: &Overview,
    verdict: Option<&str>,
    warnings: &[String],
) -> Markup {
    html! {
        header {
            h1 { "PostgreSQL bloat report" }
            p.quiet { (truncate(origin, MAX_MESSAGE_CHARS)) }
            p.quiet { (overview.copy) }
            .headline { @for line in &overview.headline { p { (text(line)) } } }
            @for line in &overview.remarks { p { (text(line)) } }
            @if let Some(verdict) = verdict {
                p { "Verification: " (truncate(verdict, MAX_MESSAGE_CHARS)) }
            }
            @for warning in warnings.iter().take(MAX_WARNINGS) {
                p.warning { "Warning: " (truncate(warning, MAX_MESSAGE_CHARS)) }
            }
            @if let Some(more @ 1..) = warnings.len().checked_sub(MAX_WARNINGS) {
                p.warning { (count(more as u64, "more warning")) }
            }
        }
    }
}

/// Truncated SQL would be dangerous, so details that do not fit in `bytes_left` are left out
/// entirely.
fn details(cell: &Cell, bytes_left: &mut usize) -> Markup {
    let markup = html! {
        @for (title, lines) in &cell.details {
            details {
                summary { (title) }
                pre { @for line in lines { (printable(line)) "\n" } }
            }
        }
    };
    let Some(left) = bytes_left.checked_sub(markup.0.len()) else { return html! {} };
    *bytes_left = left;
    markup
}

fn table(listing: &Listing, pictured: &HashSet<usize>, detail_bytes: &mut usize) -> Markup {
    html! {
        section {
            h2 { (listing.title) }
            @if !listing.rows.is_empty() {
                .scroll { table {
                    thead { tr {
                        @for &(title, content) in listing.columns {
                            th.number[content.is_number()].wide[content.needs_wide_page()] { button { (title) } }
                        }
                    } }
                    tbody { @for row in &listing.rows { tr {
                        @for (cell, (_, content)) in row.iter().zip(listing.columns) {
                            td data-value=[cell.value] class=[content.needs_wide_page().then_some("wide")] {
                                @match cell.row.filter(|row| pictured.contains(row)) {
                                    None if cell.value.is_some() => (cell.text),
                                    Some(row) => a href={ "#map" (row) } { (breakable(&cell.text)) },
                                    None => span { (breakable(&cell.text)) },
                                }
                                (details(cell, detail_bytes))
                            }
                        }
                    } } }
                } }
            }
            @for note in &listing.notes { p.quiet { (text(note)) } }
        }
    }
}

fn gallery(pictures: &[Picture]) -> Markup {
    html! {
        section {
            h2 { "Where the bloat is" }
            p.legend {
                span { "Live data in a page: 0% " @for class in DENSITY_CLASSES { i class=(class) {} } " 100%" }
                span { i.unused {} " deleted or unused page" }
                span { i.internal {} " internal page" }
            }
            @for picture in pictures {
                article id={ "map" (picture.row) } {
                    h3 { (breakable(&picture.title)) }
                    p.quiet { (picture.description) }
                    figure {
                        (picture.map())
                        figcaption {
                            "The file from its start, line by line. Each cell is "
                            (count(picture.blocks_per_cell.into(), "block")) "."
                        }
                    }
                    figure {
                        (picture.histogram())
                        figcaption.axis { span { "0%" } span { "Pages by density" } span { "100%" } }
                    }
                }
            }
            @if pictures.len() == MAX_MAPS {
                p.quiet { "Only the " (MAX_MAPS) " largest relations have a map." }
            }
        }
    }
}

/// The number of cells in each line of a map.
const MAP_COLUMNS: usize = 64;
/// The CSS classes for page densities from 0% upwards, in steps of 10%.
const DENSITY_CLASSES: [&str; 10] = ["d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "d8", "d9"];
const BAR_HEIGHT: u64 = 100;

/// A relation's block map and density histogram. The colours of their SVG come from `page.css`.
struct Picture {
    /// The position of the relation's row in the report.
    row: usize,
    title: String,
    description: String,
    blocks_per_cell: u32,
    /// The CSS class of each cell of the map.
    cells: Vec<&'static str>,
    /// The minimum and maximum density of each bar of the histogram, and its number of pages.
    bars: Vec<(u8, u8, u64)>,
}

/// Returns the pictures of the largest relations that have a map, in report order.
fn pictures_of_largest(report: &Report<Advice>) -> Vec<Picture> {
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
    pictures.truncate(MAX_MAPS);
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
    fn map(&self) -> Markup {
        let mut paths = BTreeMap::<_, String>::new();
        for (y, line) in self.cells.chunks(MAP_COLUMNS).enumerate() {
            let mut x = 0;
            for run in line.chunk_by(|a, b| a == b) {
                _ = write!(paths.entry(run[0]).or_default(), "M{x} {y}h{}", run.len());
                x += run.len();
            }
        }
        let frame = format!("0 -.5 {MAP_COLUMNS} {}", self.cells.len().div_ceil(MAP_COLUMNS));
        html! {
            svg.map viewBox=(frame) role="img" aria-label="Map of the blocks" {
                @for (class, path) in &paths { path class=(class) d=(path) {} }
            }
        }
    }

    fn histogram(&self) -> Markup {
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

#[cfg(test)]
mod tests {
    use super::super::listing::Content;
    use super::*;

    #[test]
    fn the_largest_possible_page_is_under_five_megabytes() {
        // A quotation mark is the character that grows the most when it is escaped.
        let name = || "\"".repeat(10_000);
        let number = || Cell { value: Some(u64::MAX.into()), ..Cell::text("~1023.9 bytes") };
        let listing = |rows: usize, names: usize| Listing {
            title: "Indexes that may have hidden bloat".into(),
            columns: &[("rebuilt", Content::OptionalNumber); 8],
            rows: Vec::from_iter((0..rows).map(|row| {
                let details = || vec![("SQL", vec!["\"".repeat(300); 2])];
                let name = |_| Cell { row: Some(row), details: details(), ..Cell::text(name()) };
                (0..names).map(name).chain((0..6).map(|_| number())).collect()
            })),
            notes: vec![name(); 3],
        };
        let mut listings = vec![listing(LIMITS.ranked_rows, 1), listing(LIMITS.other_rows, 2)];
        listings.extend((0..7).map(|_| listing(LIMITS.other_rows, 1)));
        listings.extend((0..2).map(|_| listing(LIMITS.other_rows, 2)));
        let picture = |row| Picture {
            row,
            title: name(),
            description: "f".repeat(150),
            blocks_per_cell: u32::MAX,
            cells: DENSITY_CLASSES.into_iter().cycle().take(1024).collect(),
            bars: vec![(95, 100, u32::MAX.into()); 20],
        };
        let overview = Overview {
            copy: "c".repeat(100),
            headline: vec![name(); 3],
            remarks: vec![name(); 6],
            listings,
        };
        let pictures: Vec<_> = (0..MAX_MAPS).map(picture).collect();
        let bytes = page(&name(), &overview, Some(&name()), &pictures, &vec![name(); 1000]).len();
        assert!(bytes < 5_000_000, "{bytes}");
    }
}
