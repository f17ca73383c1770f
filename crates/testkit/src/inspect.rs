//! Decodes pages with `pageinspect`, in the same form as `pgscan page --format json`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Cluster;
use crate::census::differences;
use crate::cluster::quote;

/// One page, as the server decodes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inspected {
    /// The relation, as `database.schema.name`.
    pub relation: String,
    /// The block number.
    pub block: u32,
    /// The result of each `pageinspect` function, by the function's name.
    pub functions: Map<String, Value>,
    /// The columns of each item.
    pub items: Vec<Map<String, Value>>,
}

impl Cluster {
    /// Decodes a page of a table, B-tree or hash index in the schema `public`. Returns `None` for a
    /// new page, and for a hash page that is a bitmap page or unused.
    pub fn inspect(
        &self,
        database: &str,
        name: &str,
        method: &str,
        block: u32,
    ) -> Option<Inspected> {
        let (arguments, page) = (
            format!("{}, {block}", quote(name)),
            format!("get_raw_page({}, {block})", quote(name)),
        );
        let ask = |query: String| -> Value {
            let answer =
                self.sql_in(database, &format!("SET client_min_messages = error; {query}"));
            serde_json::from_str(&answer).unwrap_or(Value::Null)
        };
        let row = |call: &str, except: &str| {
            ask(format!("SELECT to_jsonb(r) - '{{{except}}}'::text[] FROM {call} r"))
        };
        let rows = |columns: &str, call: &str| {
            ask(format!("SELECT json_agg(r) FROM (SELECT {columns} FROM {call}) r"))
        };

        let header = row(&format!("page_header({page})"), "");
        if header["upper"] == 0 {
            return None;
        }
        let (function, columns, items) = match (method, block) {
            ("btree", 0) => {
                ("bt_metap", row(&format!("bt_metap({})", quote(name)), "oldest_xact"), Value::Null)
            }
            ("btree", _) => {
                let stats = row(&format!("bt_page_stats({arguments})"), "btpo");
                let has_items = stats["type"] != "d" && stats["type"] != "D";
                let call = format!("bt_page_items({arguments})");
                let items =
                    has_items.then(|| rows("itemoffset, ctid, itemlen, nulls, vars", &call));
                ("bt_page_stats", stats, items.unwrap_or_default())
            }
            ("hash", 0) => {
                let others = "bmsize,bmshift,highmask,lowmask,procid,spares,mapp";
                (
                    "hash_metapage_info",
                    row(&format!("hash_metapage_info({page})"), others),
                    Value::Null,
                )
            }
            ("hash", _)
                if ["bucket", "overflow"].contains(
                    &&*self.sql_in(database, &format!("SELECT hash_page_type({page})")),
                ) =>
            {
                (
                    "hash_page_stats",
                    row(&format!("hash_page_stats({page})"), ""),
                    rows("itemoffset, ctid", &format!("hash_page_items({page})")),
                )
            }
            ("hash", _) => return None,
            _ => {
                let columns = "lp, lp_off, lp_flags, lp_len, t_xmin, t_xmax, t_ctid, t_infomask2";
                ("page_header", header.clone(), rows(columns, &format!("heap_page_items({page})")))
            }
        };
        let mut functions =
            Map::from_iter([(function.to_owned(), columns), ("page_header".into(), header)]);
        // The server sets the checksum only when it writes the page to disk.
        functions["page_header"].as_object_mut()?.remove("checksum");
        let items = serde_json::from_value(items).unwrap_or_default();
        Some(Inspected { relation: format!("{database}.public.{name}"), block, functions, items })
    }
}

impl Inspected {
    /// Compares the page with `row`, an element of `relations` in pgscan's JSON. Returns a message
    /// for each difference.
    pub fn differences(&self, row: &Value) -> Vec<String> {
        // JSON has no type for a transaction id, so the server writes it as a string.
        let plain = |columns: &Map<String, Value>| -> Map<String, Value> {
            let number = |it: &Value| it.as_str()?.parse::<u32>().ok().map(Value::from);
            columns
                .iter()
                .map(|(name, it)| (name.clone(), number(it).unwrap_or(it.clone())))
                .collect()
        };
        let mut found = Vec::new();
        for (function, columns) in &self.functions {
            let mut columns = plain(columns.as_object().expect("a result is not an object"));
            // Up to PostgreSQL 13, the server returns placeholders for a deleted page.
            if columns.get("btpo_prev") == Some(&Value::from(-1)) {
                columns.retain(|name, _| !name.starts_with("btpo_") && name != "free_size");
            }
            // Since PostgreSQL 19, the server pads the lower half of an LSN with zeros.
            if let Some(Value::String(lsn)) = columns.get_mut("lsn")
                && let Some((high, low)) = lsn.split_once('/')
            {
                *lsn = format!("{high}/{:X}", u32::from_str_radix(low, 16).expect("not an LSN"));
            }
            found.extend(differences(&columns, &row[function]));
        }
        let items = row["items"].as_array().map_or(&[][..], |items| items);
        found.extend((items.len() != self.items.len()).then(|| format!("{} items", items.len())));
        found.extend(
            self.items
                .iter()
                .zip(items)
                .flat_map(|(theirs, ours)| differences(&plain(theirs), ours)),
        );
        found
    }
}
