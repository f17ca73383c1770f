//! The `backups` command, which lists the backups of a repository without opening them.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;
use datadir::BackupInfo;
use pgscan::json::{self, BACKUP_COLUMNS, backup_values};
use pgscan::printable;
use serde_json::Value;

use crate::output::{self, Format, Grid, text};
use crate::process::{Exit, Outcome};
use crate::size;

#[derive(Args)]
pub struct BackupsArgs {
    /// A pgBackRest, WAL-G or Barman repository, or a folder of base backups, on disk or at
    /// s3://BUCKET/PREFIX, az://CONTAINER/PREFIX or gs://BUCKET/PREFIX
    path: PathBuf,

    /// How to print the results
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
}

impl BackupsArgs {
    pub fn run(&self) -> Outcome {
        let backups = datadir::list_backups(&self.path).map_err(pgscan::Error::from)?;
        output::to_stdout(|out| match self.format {
            Format::Table => table(&backups, out),
            Format::Json => json::write_backups(&backups, out),
            Format::Csv => csv(&backups, out),
        })?;
        Ok(Exit::Success)
    }
}

/// Prints one table for each stanza or server.
fn table(backups: &[BackupInfo], out: &mut dyn Write) -> io::Result<()> {
    if backups.is_empty() {
        return writeln!(out, "There are no backups.");
    }
    for (number, group) in backups.chunk_by(|a, b| a.path.parent() == b.path.parent()).enumerate() {
        let folder = group[0].path.parent().unwrap_or(&group[0].path).to_string_lossy();
        let gap = if number > 0 { "\n" } else { "" };
        writeln!(out, "{gap}{} backups in {}", group[0].tool, printable(&folder))?;
        let columns = ["label", "kind", "start", "end", "size", "stored_size", "parent"];
        let mut grid = Grid::new(
            columns.map(|name| (name.to_owned(), name.ends_with("size"), name == "parent")),
        );
        for backup in group {
            let [label, kind, start, end, _, parent, ..] =
                backup_values(backup).map(|it| text(&it, "").into_owned());
            let end = if backup.is_finished { end } else { "not finished".to_owned() };
            let [size, stored_size] =
                [backup.size, backup.stored_size].map(|it| it.map(size::human).unwrap_or_default());
            grid.push([label, kind, start, end, size, stored_size, parent]);
        }
        grid.write(out)?;
    }
    Ok(())
}

fn csv(backups: &[BackupInfo], out: &mut dyn Write) -> io::Result<()> {
    // A folder can have any name, and a spreadsheet would run some names as formulas.
    let cell = |value: Value| match printable(&text(&value, "")) {
        cell if cell.starts_with(['=', '+', '-', '@']) => format!("'{cell}"),
        cell => cell.into_owned(),
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(BACKUP_COLUMNS)?;
    backups.iter().try_for_each(|backup| writer.write_record(backup_values(backup).map(cell)))?;
    out.write_all(&writer.into_inner().map_err(io::Error::other)?)
}
