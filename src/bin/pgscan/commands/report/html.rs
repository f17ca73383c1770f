//! The overview as one page that needs nothing else.
//!
//! It must stay under 5 MB for any cluster, so everything on it has a limit.

use std::collections::HashSet;
use std::path::Path;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use pagefile::Cluster;

use super::listing::{Cell, Listing};
use super::overview::{Limits, Overview};
use super::picture::{DENSITIES, Picture};
use crate::output::{count, printable};

pub const LIMITS: Limits = Limits { ranked_rows: 1000, other_rows: 100, is_page: true };
pub const MOST_MAPS: usize = 100;
const MOST_WARNINGS: usize = 20;
/// Enough for three names of 63 characters.
const LONGEST_TEXT: usize = 200;

/// For the SQL and the partitions of all rows together.
const MOST_DETAIL_BYTES: usize = 400_000;

const CAUSES: [(&str, &str); 5] = [
    (
        "deleted pages",
        "VACUUM has emptied whole pages. The index reuses them as it grows, but its file never shrinks.",
    ),
    (
        "sparse leaves",
        "Pages have more free space than a build leaves, after deletes or page splits. In a GIN index, the pending list counts too.",
    ),
    (
        "dead entries",
        "Entries lead to rows that were deleted or updated, and VACUUM has not removed them yet.",
    ),
    ("duplicates", "Equal keys are stored once for each row. A rebuild stores each key once."),
    (
        "tables",
        "VACUUM makes the space of dead rows free for new rows, but only a rewrite returns it to the disk. VACUUM FULL blocks reads and writes while it runs, and needs room for the new copy. pg_repack does it online, and so does REPACK (CONCURRENTLY) from PostgreSQL 19.",
    ),
];

/// Whatever got into the page, it could fetch nothing.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

/// Names what was read. `backup` is the label that chose it from a repository.
pub fn origin(path: &Path, backup: Option<&str>, cluster: Option<&Cluster>) -> String {
    let mut origin = path.canonicalize().as_deref().unwrap_or(path).display().to_string();
    origin.extend(backup.map(|label| format!(", backup {label}")));
    origin.extend(cluster.map(|it| format!(", cluster {}", it.control.system_identifier)));
    origin
}

pub fn page(
    origin: &str,
    overview: &Overview,
    pictures: &[Picture],
    warnings: &[String],
) -> String {
    let mut detail_bytes = MOST_DETAIL_BYTES;
    let pictured = pictures.iter().map(|picture| picture.row).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "pgscan report: " (text(origin)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (summary(origin, overview, warnings))
                input #filter type="search" placeholder="Filter by name" aria-label="Filter by name";
                @for listing in &overview.listings { (table(listing, &pictured, &mut detail_bytes)) }
                section {
                    h2 { "What the causes mean" }
                    dl { @for (cause, meaning) in CAUSES { dt { (cause) } dd { (meaning) } } }
                }
                @if !pictures.is_empty() { (gallery(pictures)) }
                footer { "pgscan " (env!("CARGO_PKG_VERSION")) }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    page.into_string() + "\n"
}

fn text(text: &str) -> String {
    let text = printable(text);
    match text.char_indices().nth(LONGEST_TEXT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into_owned(),
    }
}

fn summary(origin: &str, overview: &Overview, warnings: &[String]) -> Markup {
    html! {
        header {
            p.origin { (text(origin)) }
            p.quiet { (overview.copy) }
            @if let Some((answer, others)) = overview.verdict.split_first() {
                h1 { (text(answer)) }
                @for line in others { p { (text(line)) } }
            }
            @for warning in warnings.iter().take(MOST_WARNINGS) { p.warning { (text(warning)) } }
            @if let Some(more @ 1..) = warnings.len().checked_sub(MOST_WARNINGS) {
                p.warning { (count(more as u64, "more warning")) }
            }
        }
    }
}

/// SQL is never cut, so it is left out once `bytes_left` is used up.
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
                            th.number[content.is_number()].wide[content.is_optional()] { button { (title) } }
                        }
                    } }
                    tbody { @for row in &listing.rows { tr {
                        @for (cell, (_, content)) in row.iter().zip(listing.columns) {
                            td data-value=[cell.value] class=[content.is_optional().then_some("wide")] {
                                @match cell.row.filter(|row| pictured.contains(row)) {
                                    Some(row) => a href={ "#map" (row) } { (text(&cell.text)) },
                                    None => (text(&cell.text)),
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
                span { "Pages: empty " @for class in DENSITIES { i class=(class) {} } " full" }
                span { i.unused {} " deleted or unused" }
                span { i.internal {} " internal" }
            }
            @for picture in pictures {
                article id={ "map" (picture.row) } {
                    h3 { (text(&picture.title)) }
                    p.quiet { (picture.facts) }
                    figure {
                        (picture.map())
                        figcaption {
                            "The file from its start, "
                            (count(picture.blocks_per_cell.into(), "block")) " a cell"
                        }
                    }
                    figure {
                        (picture.histogram())
                        figcaption.axis { span { "0%" } span { "Pages by density" } span { "100%" } }
                    }
                }
            }
            @if pictures.len() == MOST_MAPS {
                p.quiet { "These are the " (MOST_MAPS) " largest relations." }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::listing::Content;
    use super::*;

    #[test]
    fn the_fullest_page_is_under_five_megabytes() {
        // No character grows more when it is escaped.
        let name = || "\"".repeat(10_000);
        let number = || Cell { value: Some(u64::MAX.into()), ..Cell::text("~1023.9 bytes") };
        let listing = |rows: usize, names: usize| Listing {
            title: "Tables by dead and free space".into(),
            columns: &[("rebuilt", Content::Detail); 8],
            rows: Vec::from_iter((0..rows).map(|row| {
                let details = || vec![("SQL", vec!["\"".repeat(300); 2])];
                let name = |_| Cell { row: Some(row), details: details(), ..Cell::text(name()) };
                (0..names).map(name).chain((0..6).map(|_| number())).collect()
            })),
            notes: vec![name(); 3],
        };
        let mut listings = vec![listing(LIMITS.ranked_rows, 1), listing(LIMITS.other_rows, 2)];
        listings.extend((0..6).map(|_| listing(LIMITS.other_rows, 1)));
        listings.push(listing(LIMITS.other_rows, 2));
        let picture = |row| Picture {
            row,
            title: name(),
            facts: "f".repeat(150),
            blocks_per_cell: u32::MAX,
            cells: DENSITIES.into_iter().cycle().take(1024).collect(),
            bars: vec![(95, 100, u32::MAX.into()); 20],
        };
        let overview = Overview { copy: "c".repeat(100), verdict: vec![name(); 8], listings };
        let pictures: Vec<_> = (0..MOST_MAPS).map(picture).collect();
        let bytes = page(&name(), &overview, &pictures, &vec![name(); 1000]).len();
        assert!(bytes < 5_000_000, "{bytes}");
    }
}
