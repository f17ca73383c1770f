//! The flags, JSON fields and CSV columns of each release must stay.
//!
//! Each `.txt` file here lists what one release's binary offered, with one fact per line. Never
//! edit these files. To add the list of a new release, run this test with `PGSCAN_RELEASE` set to
//! the path of its binary.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::Value;
use testkit::fixtures;

use crate::cluster::Shop;
use crate::support::{PGSCAN, Run};

/// Together, these commands print every field. The data directory is inserted after the first word.
const CASES: &[&str] = &[
    "list shop.public.*",
    "index shop.public.*",
    "table shop.public.*",
    "table shop.public.* --sample 100",
    "report shop.public.* --min-size 1 --min-percent 1 --baseline baseline.json",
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

fn help(program: &Path, command: &[&str]) -> String {
    let run = Run::of(Command::new(program).args(command).arg("-h"));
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

fn facts_of(program: &Path) -> Facts {
    let (mut facts, overview) = (Facts::new(), help(program, &[]));
    add_flags("pgscan", &overview, &mut facts);
    for command in entries(&overview).iter().map(|words| words[0]) {
        if !command.starts_with('-') && command != "help" {
            add_flags(command, &help(program, &[command]), &mut facts);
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
            let mut command = Command::new(program);
            command.arg(words[0]).arg(shop.root()).args(&words[1..]).args(["--format", format]);
            let run = Run::of(command.current_dir(&scratch));
            assert!(run.status < 2, "{case}: {run:?}");
            run
        };
        let name = if case.contains("--sample") { "table --sample" } else { words[0] };
        add_fields(&format!("{name}: JSON "), &run("json").json(), &mut facts);
        let csv = run("csv").stdout;
        for (column, number) in csv.lines().next().unwrap().split(',').zip(1..) {
            facts.insert(format!("{name}: CSV column {number:02} is {column}"));
        }
    }
    facts
}

#[test]
fn released_flags_fields_and_columns_stay() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/released");
    if let Some(release) = env::var_os("PGSCAN_RELEASE").map(PathBuf::from) {
        let version = Run::of(Command::new(&release).arg("--version")).stdout;
        let file = format!("{}.txt", version.split_whitespace().last().unwrap());
        let lines: String = facts_of(&release).into_iter().map(|fact| fact + "\n").collect();
        fs::write(directory.join(file), lines).unwrap();
    }

    let now = facts_of(Path::new(PGSCAN));
    // A field that was always null may have a value now.
    let holds = |fact: &&str| {
        now.contains(*fact) || now.iter().any(|it| it.starts_with(&format!("{fact} is ")))
    };
    let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let lists: Vec<_> = files.filter(|it| it.extension() == Some("txt".as_ref())).collect();
    assert!(!lists.is_empty());
    for list in lists {
        let released = fs::read_to_string(&list).unwrap();
        let lost: Vec<_> = released.lines().filter(|fact| !holds(fact)).collect();
        assert!(lost.is_empty(), "{} has these, which are gone: {lost:#?}", list.display());
    }
}
