//! Results in rows and columns.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// A table with a title.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    pub(crate) title: String,
    pub(crate) columns: Vec<String>,
    pub(crate) rows: Vec<Vec<String>>,
}

impl Table {
    /// Returns an empty table.
    pub fn new(title: &str, columns: impl IntoIterator<Item: Into<String>>) -> Self {
        let columns = columns.into_iter().map(Into::into).collect();
        Self { title: title.into(), columns, rows: Vec::new() }
    }

    /// Adds a row, with a field for each column.
    pub fn row(&mut self, fields: impl IntoIterator<Item = String>) {
        let row: Vec<_> = fields.into_iter().collect();
        assert_eq!(row.len(), self.columns.len(), "{row:?} does not fit {:?}", self.columns);
        self.rows.push(row);
    }

    /// Adds the rows of an earlier table that this one lacks. The fields before the first number
    /// identify a row.
    pub(crate) fn keep_other_rows_of(&mut self, earlier: &Self) {
        let key = |row: &[String]| {
            row.iter().take_while(|it| it.parse::<f64>().is_err()).cloned().collect()
        };
        let own: Vec<Vec<String>> = self.rows.iter().map(|row| key(row)).collect();
        if self.columns == earlier.columns {
            self.rows
                .splice(..0, earlier.rows.iter().filter(|row| !own.contains(&key(row))).cloned());
        }
    }

    /// Formats the table. Empty columns are left out, and numbers are aligned to the right.
    pub(crate) fn markdown(&self) -> String {
        let fields = |column: usize| self.rows.iter().map(move |row| &row[column]);
        let shown: Vec<_> =
            (0..self.columns.len()).filter(|&it| fields(it).any(|it| !it.is_empty())).collect();
        let line = |row: &[String]| {
            shown.iter().map(|&column| format!("| {} ", row[column])).collect::<String>() + "|\n"
        };
        let rule = shown.iter().map(|&column| {
            let is_numeric = fields(column).all(|it| it.is_empty() || it.parse::<f64>().is_ok());
            if is_numeric { "|--:" } else { "|---" }
        });
        let (head, rule) = (line(&self.columns), rule.collect::<String>());
        let body: String = self.rows.iter().map(|row| line(row)).collect();
        format!("## {}\n\n{head}{rule}|\n{}", self.title, body.trim_end())
    }

    pub(crate) fn write_csv(&self, path: &Path) -> csv::Result<()> {
        let mut writer = csv::Writer::from_path(path)?;
        writer.write_record(&self.columns)?;
        self.rows.iter().try_for_each(|row| writer.write_record(row))?;
        Ok(writer.flush()?)
    }
}
