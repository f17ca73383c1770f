//! Times that are saved under a name, and compared with those of a later run.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Table;
use crate::settings::Arguments;

/// Milliseconds, by case and then by cell.
type Times = BTreeMap<String, BTreeMap<String, f64>>;

#[derive(Debug)]
pub(crate) struct Baselines {
    /// The file to save to, and its earlier contents. A filtered run replaces only its own cases.
    saving: Option<(PathBuf, RefCell<Times>)>,
    comparing: Option<(Times, RefCell<Table>)>,
}

impl Baselines {
    /// Each `size` has its own baselines, because it has different data.
    pub fn open(output: &Path, size: &str, arguments: &Arguments) -> Result<Self, String> {
        let path = |name: &str| output.join("baselines").join(format!("{name}.{size}.json"));
        let saving = arguments
            .save_baseline
            .as_ref()
            .map(|name| (path(name), load(&path(name)).unwrap_or_default().into()));
        let mut comparing = None;
        if let Some(name) = &arguments.baseline {
            let times = match load(&path(name)) {
                Ok(times) => times,
                Err(_) if arguments.is_lenient => Times::new(),
                Err(why) => {
                    return Err(format!(
                        "cannot read the baseline `{name}`; save it with --save-baseline: {why}"
                    ));
                }
            };
            let columns = ["case", "cell", "ms then", "ms now", "speed-up"];
            comparing =
                Some((times, Table::new(&format!("Against the baseline {name}"), columns).into()));
        }
        Ok(Self { saving, comparing })
    }

    pub fn record(&self, case: &str, cell: &str, milliseconds: f64) {
        if let Some((path, times)) = &self.saving {
            let mut times = times.borrow_mut();
            times.entry(case.into()).or_default().insert(cell.into(), milliseconds);
            let text = serde_json::to_string_pretty(&*times).expect("a map of numbers");
            let saved = path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(path, text));
            saved.expect("cannot save the baseline");
        }
        if let Some((times, table)) = &self.comparing {
            let then = times.get(case).and_then(|cells| cells.get(cell));
            let figures = [then.copied(), Some(milliseconds), then.map(|then| then / milliseconds)];
            let figures = figures.map(|it| it.map(|it| format!("{it:.3}")).unwrap_or_default());
            table.borrow_mut().row([case, cell].map(String::from).into_iter().chain(figures));
        }
    }

    pub fn comparison(&self) -> Option<Table> {
        self.comparing.as_ref().map(|(_, table)| table.borrow().clone())
    }
}

fn load(path: &Path) -> Result<Times, String> {
    let explain = |why: &dyn std::fmt::Display| format!("{}: {why}", path.display());
    serde_json::from_slice(&fs::read(path).map_err(|why| explain(&why))?)
        .map_err(|why| explain(&why))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_baseline_gathers_the_cases_of_several_runs_and_must_exist() {
        let output = tempfile::tempdir().unwrap();
        let open = |option: &str| {
            let arguments = Arguments::parse(&[option.into(), "before".into()]).unwrap();
            Baselines::open(output.path(), "quick", &arguments)
        };
        assert!(open("--baseline").unwrap_err().contains("--save-baseline"));
        open("--save-baseline").unwrap().record("cold", "stream", 30.0);
        open("--save-baseline").unwrap().record("cached", "stream", 2.0);

        let now = open("--baseline").unwrap();
        now.record("cold", "stream", 20.0);
        now.record("direct", "stream", 5.0);
        let rows = now.comparison().unwrap().rows;
        assert_eq!(rows[0], ["cold", "stream", "30.000", "20.000", "1.500"]);
        assert_eq!(rows[1], ["direct", "stream", "", "5.000", ""]);
    }
}
