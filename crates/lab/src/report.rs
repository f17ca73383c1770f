//! Prints a benchmark's results as Markdown while it runs, and writes them to a directory.
//!
//! The files are rewritten after each result, so an interrupted run keeps what it has measured.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Plot;

/// This file stores the report's sections, so that a filtered run can keep the other ones.
const STORE: &str = "results.json";

#[derive(Debug)]
pub(crate) struct Results {
    directory: PathBuf,
    /// Is false under `cargo test`, where the times mean nothing.
    shows_figures: bool,
    /// The files of the previous run are kept until this run has a result.
    has_figures: Cell<bool>,
    paragraphs: RefCell<Vec<String>>,
    sections: RefCell<Vec<Section>>,
    /// The settings and the time of this run.
    run: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Section {
    /// The run that measured this section.
    run: String,
    content: Content,
}

#[derive(Debug, Serialize, Deserialize)]
enum Content {
    Times(Table),
    Table(Table),
    /// Its title.
    Plot(String),
}

impl Content {
    fn file_name(&self) -> String {
        let (title, extension) = match self {
            Self::Times(table) => (&table.title, "times"),
            Self::Table(table) => (&table.title, "csv"),
            Self::Plot(title) => (title, "svg"),
        };
        let words = title.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        format!("{}.{extension}", words.collect::<Vec<_>>().join("-").to_lowercase())
    }
}

impl Results {
    /// With `keeps_earlier`, only the sections that this run measures are replaced.
    pub fn new(directory: &Path, run: String, shows_figures: bool, keeps_earlier: bool) -> Self {
        let stored = fs::read(directory.join(STORE)).ok().filter(|_| keeps_earlier);
        let sections =
            stored.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        let (paragraphs, has_figures) = Default::default();
        Self { directory: directory.into(), shows_figures, paragraphs, sections, has_figures, run }
    }

    pub fn text(&self, paragraph: &str) {
        println!("{paragraph}\n");
        self.paragraphs.borrow_mut().push(paragraph.into());
    }

    /// Like [`text`](Self::text), but does not repeat a text.
    pub fn once(&self, paragraph: &str) {
        if !self.paragraphs.borrow().iter().any(|said| said == paragraph) {
            self.text(paragraph);
        }
    }

    pub fn times(&self, table: Table) {
        self.show(&table);
        self.add(Content::Times(table));
    }

    pub fn table(&self, table: &Table) {
        if !table.rows.is_empty() {
            self.show(table);
            self.add(Content::Table(table.clone()));
        }
    }

    pub fn plot(&self, plot: &Plot) {
        if let Some(svg) = plot.svg() {
            let content = Content::Plot(plot.title.clone());
            let path = self.directory.join(content.file_name());
            self.add(content);
            fs::write(path, svg).expect("cannot write the plot");
        }
    }

    pub fn finish(&self) {
        if !self.has_figures.get() {
            return println!("No case was measured.\n");
        }
        self.write().expect("cannot write the report");
        if self.shows_figures {
            println!("The report, with CSV and plots, is in {}\n", self.directory.display());
        }
    }

    fn show(&self, table: &Table) {
        if self.shows_figures {
            println!("{}\n", table.markdown());
        } else {
            println!("checked: {}", table.title);
        }
    }

    fn add(&self, mut content: Content) {
        let mut sections = self.sections.borrow_mut();
        if !self.has_figures.replace(true) && sections.is_empty() {
            // The folders hold the baselines, so they are kept.
            let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
            entries.for_each(|entry| _ = fs::remove_file(entry.path()));
        }
        let name = content.file_name();
        let earlier =
            sections.iter().position(|it| it.run != self.run && it.content.file_name() == name);
        if let (Content::Table(new), Some(Content::Table(old))) =
            (&mut content, earlier.map(|at| &sections[at].content))
        {
            new.keep_other_rows_of(old);
        }
        let section = Section { run: self.run.clone(), content };
        match earlier {
            Some(at) => sections[at] = section,
            None => sections.push(section),
        }
        drop(sections);
        self.write().expect("cannot write the report");
    }

    fn write(&self) -> Result<(), Box<dyn std::error::Error>> {
        fs::create_dir_all(&self.directory)?;
        let (sections, mut paragraphs) = (self.sections.borrow(), self.paragraphs.borrow().clone());
        let mut all_times = None;
        for Section { run, content } in &*sections {
            paragraphs.push(match content {
                Content::Times(table) | Content::Table(table) => table.markdown(),
                Content::Plot(title) => format!("![{title}]({})", content.file_name()),
            });
            if *run != self.run {
                paragraphs.push(format!("This is from an earlier run: {run}."));
            }
            let with_case = |case: &str, rest: &[String]| [&[case.to_owned()], rest].concat();
            match content {
                Content::Times(table) => {
                    let all = all_times
                        .get_or_insert_with(|| Table::new("", with_case("case", &table.columns)));
                    table.rows.iter().for_each(|row| all.row(with_case(&table.title, row)));
                }
                Content::Table(table) => {
                    table.write_csv(&self.directory.join(content.file_name()))?
                }
                Content::Plot(_) => {}
            }
        }
        all_times.map_or(Ok(()), |all| all.write_csv(&self.directory.join("times.csv")))?;
        fs::write(self.directory.join(STORE), serde_json::to_vec(&*sections)?)?;
        Ok(fs::write(self.directory.join("report.md"), paragraphs.join("\n\n") + "\n")?)
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_filtered_run_keeps_earlier_results() {
        let output = tempfile::tempdir().unwrap();
        let run = |name: &str, is_filtered, cases: &[&str], figure: &str| {
            let report = Results::new(output.path(), name.into(), false, is_filtered);
            let mut other = Table::new("other", ["cell", "ms"]);
            for &case in cases {
                let mut times = Table::new(case, ["cell", "ms"]);
                times.row(["stream".into(), figure.into()]);
                report.times(times);
                other.row([case.into(), figure.into()]);
            }
            report.table(&other);
            ["times.csv", "other.csv"]
                .map(|file| fs::read_to_string(output.path().join(file)).unwrap())
        };
        run("first", false, &["cold", "cached"], "1");
        assert_eq!(
            run("second", true, &["cached"], "2"),
            ["case,cell,ms\ncold,stream,1\ncached,stream,2\n", "cell,ms\ncold,1\ncached,2\n"]
        );
        assert_eq!(
            run("third", false, &["cold"], "3"),
            ["case,cell,ms\ncold,stream,3\n", "cell,ms\ncold,3\n"]
        );
    }
}
