//! The `page` command. Its fields are grouped under the names of pageinspect's functions, because
//! some of those functions have columns with the same name.

use std::io::{self, Write};

use btree_stats::{IndexItem, IndexPage, PageItems};
use clap::Args;
use pagefile::BlockNumber;
use pgscan::{DecodedPage, HeapItem, PageBody, Pattern, Report};
use serde_json::{Value, json};

use crate::args::CommonArgs;
use crate::exit::Outcome;
use crate::output::{Fields, Figures, Grid, fields_of, table, text};
use crate::run::Run;

#[derive(Args)]
pub struct PageArgs {
    #[command(flatten)]
    common: CommonArgs,

    /// The table or index, as [[database.]schema.]name. Leave it out if PATH is a relation's file
    name: Option<Pattern>,

    /// The block number, counted from 0 across all segment files of the relation
    #[arg(long, value_name = "N")]
    block: BlockNumber,
}

impl PageArgs {
    pub fn run(&self) -> Outcome {
        let run = Run::new(&self.common, self.name.as_slice()).random_access();
        run.show(|job| job.page(self.block))
    }
}

impl Figures for DecodedPage {
    const NAMES: &[&str] = &[
        "block",
        "page_header",
        "bt_metap",
        "bt_page_stats",
        "hash_metapage_info",
        "hash_page_stats",
        "pgstatginindex",
        "items",
    ];

    fn fields(&self) -> Fields {
        let header = &self.header;
        // The server shows the checksum as a smallint.
        let mut columns = vec![
            ("lsn", json!(header.lsn.to_string())),
            ("checksum", json!(header.checksum as i16)),
        ];
        columns.extend(
            fields_of!(header => flags, lower, upper, special, pagesize, version, prune_xid),
        );
        let mut fields =
            vec![("block", json!(self.block)), ("page_header", Value::from_iter(columns))];
        match &self.body {
            Some(PageBody::Heap(items)) => {
                fields.push(("items", items.iter().map(heap_item).collect()))
            }
            Some(PageBody::Index(page)) => fields.extend(index_page(self.block, page)),
            _ => {}
        }
        fields
    }

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        for row in &report.rows {
            table::heading(report, row, out)?;
            for (name, value) in row.figures.iter().flat_map(Self::fields) {
                match value {
                    Value::Object(columns) => {
                        writeln!(out, "\n{name}")?;
                        table::lines(columns.iter().map(|(name, value)| (&**name, value)), out)?;
                    }
                    Value::Array(items) if !items.is_empty() => items_grid(&items).write(out)?,
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn items_grid(items: &[Value]) -> Grid {
    let items = || items.iter().filter_map(Value::as_object);
    let names = items().next().into_iter().flat_map(|first| first.keys());
    let mut grid =
        Grid::new(names.map(|name| (name.clone(), name != "data", false))).after_blank_line();
    items().for_each(|item| grid.push(item.values().map(|value| text(value, "").into_owned())));
    grid
}

fn heap_item(item: &HeapItem) -> Value {
    let mut fields = fields_of!(item => lp, lp_off);
    fields.push(("lp_flags", json!(item.lp_flags as u8)));
    fields.extend(fields_of!(item => lp_len, t_xmin, t_xmax));
    fields.push(("t_ctid", json!(item.t_ctid.map(|tid| tid.to_string()))));
    fields.extend(fields_of!(item => t_infomask2, t_infomask, visible));
    Value::from_iter(fields)
}

fn index_item(item: &IndexItem) -> Value {
    let data: Vec<_> = item.data.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut fields =
        vec![("itemoffset", json!(item.itemoffset)), ("ctid", json!(item.ctid.to_string()))];
    fields.extend(fields_of!(item => itemlen, nulls, vars, dead));
    fields.push(("data", json!(data.join(" "))));
    Value::from_iter(fields)
}

fn index_page(block: BlockNumber, page: &IndexPage) -> Fields {
    let with_items = |function, columns: Fields, items: &PageItems| {
        vec![
            (function, Value::from_iter(columns)),
            ("items", items.items.iter().map(index_item).collect()),
        ]
    };
    let (function, columns) = match page {
        IndexPage::Btree { links, items, .. } => {
            let mut columns = vec![("blkno", json!(block)), ("type", json!(links.r#type))];
            columns.extend(
                fields_of!(items => live_items, dead_items, avg_item_size, page_size, free_size),
            );
            columns.extend(fields_of!(links => btpo_prev, btpo_next, btpo_level, btpo_flags));
            return with_items("bt_page_stats", columns, items);
        }
        IndexPage::Hash { links, items, .. } => {
            let mut columns = fields_of!(items => live_items, dead_items, page_size, free_size);
            columns.extend(fields_of!(links =>
                hasho_prevblkno, hasho_nextblkno, hasho_bucket, hasho_flag, hasho_page_id
            ));
            return with_items("hash_page_stats", columns, items);
        }
        IndexPage::BtreeMeta(meta) => (
            "bt_metap",
            fields_of!(meta =>
                magic, version, root, level, fastroot, fastlevel, last_cleanup_num_delpages,
                last_cleanup_num_tuples, allequalimage
            ),
        ),
        IndexPage::HashMeta(meta) => (
            "hash_metapage_info",
            fields_of!(meta =>
                magic, version, ntuples, ffactor, bsize, maxbucket, ovflpoint, firstfree, nmaps
            ),
        ),
        IndexPage::GinMeta(meta) => {
            ("pgstatginindex", fields_of!(meta => version, pending_pages, pending_tuples))
        }
        _ => return Fields::new(),
    };
    vec![(function, Value::from_iter(columns))]
}
