//! The overview as one page that needs nothing else.
//!
//! It must stay under 5 MB for any cluster, so everything on it has a limit.

use std::collections::HashSet;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::listing::{Cell, Content, Listing};
use super::overview::{Limits, Overview};
use super::picture::{DENSITIES, Picture};
use crate::output::{count, printable};

pub const LIMITS: Limits = Limits { ranked_rows: 1000, other_rows: 100, ranks_all: true };
pub const MOST_MAPS: usize = 120;
const MOST_WARNINGS: usize = 20;
/// Enough for three names of 63 characters.
const LONGEST_TEXT: usize = 240;

/// Whatever got into the page, it could fetch nothing.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

pub fn page(overview: &Overview, pictures: &[Picture], warnings: &[String]) -> String {
    let pictured = pictures.iter().map(|picture| picture.row).collect();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "pgscan report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                (summary(overview, warnings))
                @for listing in &overview.listings { (table(listing, &pictured)) }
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

fn summary(overview: &Overview, warnings: &[String]) -> Markup {
    html! {
        header {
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

fn table(listing: &Listing, pictured: &HashSet<usize>) -> Markup {
    let cell = |cell: &Cell| {
        html! {
            td data-value=[cell.value] {
                @match cell.row.filter(|row| pictured.contains(row)) {
                    Some(row) => a href={ "#map" (row) } { (text(&cell.text)) },
                    None => (text(&cell.text)),
                }
            }
        }
    };
    html! {
        section {
            h2 { (listing.title) }
            @if !listing.rows.is_empty() {
                .scroll { table {
                    thead { tr {
                        @for &(title, content) in listing.columns {
                            th.number[content != Content::Text] { button { (title) } }
                        }
                    } }
                    tbody { @for row in &listing.rows { tr { @for it in row { (cell(it)) } } } }
                } }
            }
            @for note in &listing.notes { p.quiet { (text(note)) } }
        }
    }
}

fn gallery(pictures: &[Picture]) -> Markup {
    html! {
        section {
            h2 { "Where the waste lies" }
            p.legend {
                span { "Leaves: empty " @for class in DENSITIES { i class=(class) {} } " full" }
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
                        figcaption.axis { span { "0%" } span { "Leaves by density" } span { "100%" } }
                    }
                }
            }
            @if pictures.len() == MOST_MAPS {
                p.quiet { "These are the " (MOST_MAPS) " largest indexes." }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fullest_page_is_under_five_megabytes() {
        // No character grows more when it is escaped.
        let name = || "\"".repeat(10_000);
        let number = || Cell { value: Some(u64::MAX.into()), ..Cell::text("~1023.9 bytes") };
        let listing = |rows: usize, names: usize| Listing {
            title: "Tables by dead and free space".into(),
            columns: &[("rebuilt", Content::Number); 7],
            rows: Vec::from_iter((0..rows).map(|row| {
                let name = |_| Cell { row: Some(row), ..Cell::text(name()) };
                (0..names).map(name).chain((0..6).map(|_| number())).collect()
            })),
            notes: vec![name(); 3],
        };
        let mut listings = vec![listing(LIMITS.ranked_rows, 1), listing(LIMITS.other_rows, 2)];
        listings.extend((0..4).map(|_| listing(LIMITS.other_rows, 1)));
        let picture = |row| Picture {
            row,
            title: name(),
            facts: "f".repeat(150),
            blocks_per_cell: u32::MAX,
            cells: DENSITIES.into_iter().cycle().take(1024).collect(),
            bars: vec![(95, 100, u32::MAX.into()); 20],
        };
        let overview = Overview { copy: "c".repeat(100), verdict: vec![name(); 5], listings };
        let pictures: Vec<_> = (0..MOST_MAPS).map(picture).collect();
        let bytes = page(&overview, &pictures, &vec![name(); 1000]).len();
        assert!(bytes < 5_000_000, "{bytes}");
    }
}
