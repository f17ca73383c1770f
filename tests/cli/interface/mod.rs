//! Compares the command's flags, JSON fields and CSV columns with `names.txt`, which has one fact
//! per line.
//!
//! Scripts depend on these names, so a change must be deliberate. To accept one, run this test with
//! `PGSCAN_UPDATE_NAMES=1`, and review the changes of that file.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use testkit::fixtures;
use testkit::runner::Run;

use crate::cluster::Shop;
use crate::support::PGSCAN;

/// Together, these commands print every field. The data directory is inserted after the first word.
const CASES: &[&str] = &[
    "list shop.public.*",
    "index shop.public.*",
    "table shop.public.*",
    "table shop.public.* --sample 100",
    "report shop.public.* --min-size 1 --min-percent 1 --baseline baseline.json",
    "report shop.public.* --verify",
    "verify shop.public.*",
    "prewarm shop.public.*",
    "page shop.public.orders --block 0",
    "page public.orders_pkey --block 0",
    "page public.orders_pkey --block 1",
    "page orders_by_hash --block 0",
    "page orders_by_hash --block 1",
    "page customers_tags --block 0",
    "scan shop.public.orders",
    "scan shop.public.orders --index orders_pkey",
    "lookup public.orders_pkey --keys keys.csv --pool-size 1MB",
];

type Facts = BTreeSet<String>;

fn help(command: &[&str]) -> String {
    let run = Run::of(Command::new(PGSCAN).args(command).arg("-h"));
    assert_eq!(run.status, 0, "{run:?}");
    run.stdout
}

/// Returns the words of each option and argument in a help text. A description can span several
/// lines.
fn entries(help: &str) -> Vec<Vec<&str>> {
    let mut entries = Vec::<Vec<_>>::new();
    for line in help.lines().take_while(|line| *line != "Examples:") {
        let indent = line.len() - line.trim_start().len();
        if (2..=6).contains(&indent) {
            entries.push(Vec::new());
        }
        if let Some(entry) = entries.last_mut().filter(|_| indent > 0) {
            entry.extend(line.split_whitespace());
        }
    }
    entries
}

fn add_flags(command: &str, help: &str, facts: &mut Facts) {
    for (position, words) in entries(help).into_iter().enumerate() {
        let (short, rest) = match words[0].strip_suffix(',') {
            Some(short) => (Some(short), &words[1..]),
            None => (None, &words[..]),
        };
        let name = rest[0];
        let mut add = |fact: &str| facts.insert(format!("{command}: {name} {fact}"));
        match rest.get(1) {
            _ if name.starts_with(['<', '[']) => add(&format!("is argument {}", position + 1)),
            _ if !name.starts_with('-') => add("is a command"),
            Some(value) if value.starts_with('<') && value.ends_with("...") => add("takes values"),
            Some(value) if value.starts_with('<') => add("takes a value"),
            _ => add("takes no value"),
        };
        if let Some(short) = short {
            add(&format!("is also {short}"));
        }
        let text = rest.join(" ");
        let between = |start| Some(text.split_once(start)?.1.split_once(']')?.0);
        for value in between("[possible values: ").into_iter().flat_map(|it| it.split(", ")) {
            add(&format!("can be {value}"));
        }
        // A longer default is a description, which may be reworded.
        if let Some(default) = between("[default: ").filter(|it| !it.contains(' ')) {
            add(&format!("defaults to {default}"));
        }
    }
}

/// Adds the path of each field, with its type unless it is null.
fn add_fields(path: &str, value: &Value, facts: &mut Facts) {
    let kind = match value {
        Value::Object(fields) => {
            return fields
                .iter()
                .for_each(|(name, it)| add_fields(&format!("{path}.{name}"), it, facts));
        }
        Value::Array(items) => {
            items.iter().for_each(|item| add_fields(&format!("{path}[]"), item, facts));
            " is a list"
        }
        Value::Null => "",
        Value::Bool(_) => " is a boolean",
        Value::Number(_) => " is a number",
        Value::String(_) => " is a string",
    };
    facts.insert(format!("{path}{kind}"));
}

fn facts() -> Facts {
    let (mut facts, overview) = (Facts::new(), help(&[]));
    add_flags("pgscan", &overview, &mut facts);
    for command in entries(&overview).iter().map(|words| words[0]) {
        if !command.starts_with('-') && command != "help" {
            add_flags(command, &help(&[command]), &mut facts);
        }
    }

    let (shop, scratch) = (Shop::new(18), tempfile::tempdir().unwrap());
    // Damage makes the fields of a problem appear.
    shop.patch("ledger", 0, 5000, b"rot");
    fs::write(scratch.path().join("keys.csv"), "1\n2\n").unwrap();
    fs::copy(fixtures::path("baselines/0.1.0.json"), scratch.path().join("baseline.json")).unwrap();
    for case in CASES {
        let words: Vec<_> = case.split(' ').collect();
        let run = |format| {
            let mut command = Command::new(PGSCAN);
            command.arg(words[0]).arg(shop.root()).args(&words[1..]).args(["--format", format]);
            let run = Run::of(command.current_dir(&scratch));
            assert!(run.status < 2, "{case}: {run:?}");
            run
        };
        let mode = words.iter().find(|word| ["--sample", "--verify"].contains(word));
        let name = mode.map_or(words[0].to_owned(), |flag| format!("{} {flag}", words[0]));
        add_fields(&format!("{name}: JSON "), &run("json").json(), &mut facts);
        let csv = run("csv").stdout;
        for (column, number) in csv.lines().next().unwrap().split(',').zip(1..) {
            facts.insert(format!("{name}: CSV column {number:02} is {column}"));
        }
    }
    facts
}

#[test]
fn flags_fields_and_columns_are_those_of_the_list() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/interface/names.txt");
    let offered = facts();
    if env::var_os("PGSCAN_UPDATE_NAMES").is_some() {
        fs::write(&path, String::from_iter(offered.iter().map(|fact| format!("{fact}\n"))))
            .unwrap();
    }
    let listed: Facts = fs::read_to_string(path).unwrap().lines().map(String::from).collect();
    let [gone, new] =
        [listed.difference(&offered), offered.difference(&listed)].map(Vec::from_iter);
    assert!(gone.is_empty() && new.is_empty(), "gone: {gone:#?}\nnot in the list: {new:#?}");
}
