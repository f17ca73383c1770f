//! A benchmark's results: Markdown as they come, and a directory of files.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};

use crate::{Outcome, Plot, Table};

#[derive(Debug)]
pub(crate) struct Report {
    directory: PathBuf,
    /// Not in a check, whose times mean nothing.
    shows_figures: bool,
    /// Until it has, the results of the run before are kept.
    has_figures: Cell<bool>,
    paragraphs: RefCell<Vec<String>>,
    /// The rows of all trials.
    times: RefCell<Option<Table>>,
}

impl Report {
    pub fn new(directory: &Path, shows_figures: bool) -> Self {
        let (paragraphs, times, has_figures) = Default::default();
        Self { directory: directory.into(), shows_figures, paragraphs, times, has_figures }
    }

    pub fn text(&self, paragraph: &str) {
        println!("{paragraph}\n");
        self.keep(paragraph.into());
    }

    /// Like [`text`](Self::text), unless it has been said.
    pub fn once(&self, paragraph: &str) {
        if !self.paragraphs.borrow().iter().any(|said| said == paragraph) {
            self.text(paragraph);
        }
    }

    pub fn outcome(&self, outcome: &Outcome) {
        let table = outcome.table();
        self.figures(&table);
        let mut times = self.times.borrow_mut();
        let with_case = |case: &str, rest: &[String]| [&[case.to_owned()], rest].concat();
        let times = times.get_or_insert_with(|| Table::new("", with_case("case", &table.columns)));
        table.rows.iter().for_each(|row| times.row(with_case(&table.title, row)));
        times.write_csv(&self.directory.join("times.csv")).expect("cannot write the CSV");
    }

    pub fn table(&self, table: &Table) {
        if table.rows.is_empty() {
            return;
        }
        self.figures(table);
        let path = self.directory.join(file_name(&table.title, "csv"));
        table.write_csv(&path).expect("cannot write the CSV");
    }

    pub fn plot(&self, plot: &Plot) {
        if let Some(svg) = plot.svg() {
            self.replace_last_run();
            let name = file_name(&plot.title, "svg");
            fs::write(self.directory.join(&name), svg).expect("cannot write the plot");
            self.keep(format!("![{}]({name})", plot.title));
        }
    }

    pub fn finish(&self) {
        if !self.has_figures.get() {
            println!("No case was measured.\n");
        } else if self.shows_figures {
            println!("The report, with CSV and plots, is in {}\n", self.directory.display());
        }
    }

    fn replace_last_run(&self) {
        if !self.has_figures.replace(true) {
            fs::remove_dir_all(&self.directory).ok();
            fs::create_dir_all(&self.directory).expect("cannot make a directory for the results");
        }
    }

    fn figures(&self, table: &Table) {
        self.replace_last_run();
        if self.shows_figures {
            self.text(&table.markdown());
        } else {
            println!("checked: {}", table.title);
        }
    }

    /// The file is written each time, so that a run that is cut short leaves what it has measured.
    fn keep(&self, paragraph: String) {
        let mut paragraphs = self.paragraphs.borrow_mut();
        paragraphs.push(paragraph);
        if self.has_figures.get() {
            let text = paragraphs.join("\n\n") + "\n";
            fs::write(self.directory.join("report.md"), text).expect("cannot write the report");
        }
    }
}

fn file_name(title: &str, extension: &str) -> String {
    let words = title.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    format!("{}.{extension}", words.collect::<Vec<_>>().join("-").to_lowercase())
}
