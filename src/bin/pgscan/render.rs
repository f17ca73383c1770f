//! A report as a table, JSON or CSV.

use std::io::{self, Write};

use pgscan::Report;
use serde_json::{Value, json};

use crate::fields::{self, Fields};

/// One name and value a line, like psql's expanded display, so that it fits any terminal.
pub fn table(report: &Report, out: &mut impl Write) -> io::Result<()> {
    for relation in &report.relations {
        let mut about: Vec<_> =
            relation.access_method.iter().map(|it| format!("{it} index")).collect();
        about.extend(report.cluster.iter().map(|it| format!("PostgreSQL {}", it.control.version)));
        let about =
            if about.is_empty() { String::new() } else { format!(" ({})", about.join(", ")) };
        writeln!(out, "{}{about}", relation.path.display())?;
        match fields::status(relation) {
            (status, Some(reason)) => writeln!(out, "  {status}: {reason}")?,
            (_, None) => lines(&fields::statistics(relation), "NaN", out)?,
        }
    }
    Ok(())
}

pub fn io_stats(report: &Report, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "\nI/O")?;
    lines(&fields::io(report.io.as_ref()), "none", out)
}

fn lines(fields: &Fields, null: &str, out: &mut impl Write) -> io::Result<()> {
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    fields
        .iter()
        .try_for_each(|(name, value)| writeln!(out, "  {name:width$}  {}", text(value, null)))
}

pub fn json(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let relations = report.relations.iter().map(|relation| {
        Value::from_iter(fields::relation(relation).into_iter().chain(fields::statistics(relation)))
    });
    let document = json!({
        "pgscan_version": env!("CARGO_PKG_VERSION"),
        "cluster": report.cluster.as_ref().map(|cluster| Value::from_iter(fields::cluster(cluster))),
        "relations": relations.collect::<Value>(),
        "warnings": report.warnings,
        "io": Value::from_iter(fields::io(report.io.as_ref())),
    });
    writeln!(out, "{document:#}")
}

/// The columns are the same whatever the access method, so that outputs can be put together.
pub fn csv(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, relation) in report.relations.iter().enumerate() {
        let (mut row, statistics) = (fields::relation(relation), fields::statistics(relation));
        for &name in fields::STATISTIC_NAMES {
            if !row.iter().any(|(known, _)| *known == name) {
                let found = statistics.iter().find(|(known, _)| *known == name);
                row.push(found.cloned().unwrap_or((name, Value::Null)));
            }
        }
        if index == 0 {
            writer.write_record(row.iter().map(|(name, _)| name))?;
        }
        writer.write_record(row.iter().map(|(_, value)| text(value, "")))?;
    }
    out.write_all(&writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}

/// As psql prints it: no quotes, and no `.0` on a whole number.
fn text(value: &Value, null: &str) -> String {
    match value {
        Value::Null => null.to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => String::new(),
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        other => other.to_string(),
    }
}
