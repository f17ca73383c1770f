//! The help, the manual pages, the shell completions and colors.

use std::fs;
use std::process::Command;

use testkit::process::succeeds;
use testkit::runner::Run;
use testkit::{cluster_fixtures, fixtures};

use super::files_in;
use crate::cluster::Shop;
use crate::support::PGSCAN;

fn stdout(arguments: &[&str]) -> String {
    let run = Run::of(Command::new(PGSCAN).args(arguments));
    assert_eq!((run.status, &*run.stderr), (0, ""), "{arguments:?}");
    run.stdout
}

/// Returns the first line of each entry under a heading of the help.
fn section(help: &str, title: &str) -> Vec<String> {
    let (_, rest) = help.split_once(&format!("\n{title}:\n")).unwrap_or_else(|| panic!("{help}"));
    let lines = rest.lines().take_while(|line| !line.is_empty());
    lines.filter(|line| !line.starts_with("   ")).map(|line| line.trim().to_owned()).collect()
}

fn commands() -> Vec<String> {
    let lines = section(&stdout(&["--help"]), "Commands");
    let names = lines.iter().flat_map(|line| line.split(' ').next()).filter(|&it| it != "help");
    let names: Vec<_> = names.map(str::to_owned).collect();
    assert!(names.len() >= 11, "{names:?}");
    names
}

/// Returns the name of each manual page, with the corresponding help text.
fn helps() -> Vec<(String, String)> {
    let of_command = |name: String| (format!("pgscan-{name}"), stdout(&[&name, "--help"]));
    let own = ("pgscan".to_owned(), stdout(&["--help"]));
    commands().into_iter().map(of_command).chain([own]).collect()
}

fn options(help: &str) -> impl Iterator<Item = &str> {
    let lines = help.lines().filter(|line| line.trim_start().starts_with('-'));
    lines.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")))
}

#[test]
fn every_example_runs() {
    let shop = Shop::new(18);
    let prepare =
        "mkdir -p .zfunc .config/fish/completions .local/share/bash-completion/completions
         seq 100 >ids.csv; cp \"$1\" 16402";
    let shell = |script: &str| {
        let script = format!("pgscan() {{ \"$0\" \"$@\"; }}; {script}");
        let mut sh = Command::new("sh");
        sh.args(["-ec", &script, PGSCAN]).arg(shop.file("orders_pkey"));
        Run::of(sh.current_dir(shop.home()).env("HOME", shop.home()))
    };
    assert_eq!(shell(prepare).status, 0);
    fs::copy(cluster_fixtures::archive(18), shop.home().join("base.tar.zst")).unwrap();
    fixtures::unpack(&fixtures::path("repositories/pgbackrest-zst.tar.zst"), shop.home());
    for (page, help) in helps() {
        for example in section(&help, "Examples") {
            assert!(example.starts_with(&page.replace('-', " ")), "{page}: {example}");
            let here = example
                .replace("/backup/pgdata/base/16384/16402", "\"$1\"")
                .replace("/var/lib/postgresql/18/main", "data")
                .replace("/var/lib/pgbackrest", "repository")
                .replace("/backup/pgdata", "data")
                .replace("/backup/", "")
                // Two schemas of the test cluster have a table with this name.
                .replace(" orders ", " public.orders ")
                .replace(" orders_pkey --keys", " public.orders_pkey --keys");
            let is_outside = here.contains(" /") || here.contains("://");
            assert!(!is_outside, "{example} would reach outside the test's directory");
            let run = shell(&here);
            assert_eq!(run.status, 0, "{example}: {}", run.stderr);
        }
    }
}

#[test]
fn the_overview_says_bloat() {
    for option in ["-h", "--help"] {
        assert!(stdout(&[option]).lines().next().unwrap().contains("bloat"), "{option}");
    }
}

#[test]
fn the_docs_name_every_command_and_option() {
    let docs = concat!(
        include_str!("../../../docs/commands.md"),
        include_str!("../../../docs/report.md"),
        include_str!("../../../docs/scans.md"),
    );
    for command in commands() {
        assert!(docs.contains(&format!("| `{command} ")), "{command}");
    }
    for (page, help) in helps() {
        options(&help).for_each(|option| assert!(docs.contains(option), "{page}: {option}"));
    }
}

#[test]
fn each_manual_page_has_its_options_and_examples() {
    let directory = tempfile::tempdir().unwrap();
    let man1 = directory.path().join("man/man1");
    stdout(&["man", "--output-dir", man1.to_str().unwrap()]);
    let (helps, has_groff) = (helps(), succeeds(Command::new("groff").arg("--version")));
    assert_eq!(files_in(&man1).len(), helps.len());
    if !has_groff {
        testkit::skip("typesetting the manual pages", "there is no groff");
    }
    for (name, help) in helps {
        let path = man1.join(format!("{name}.1"));
        let page = fs::read_to_string(&path).unwrap();
        assert_eq!(page, stdout(&name.replace("pgscan", "man").split('-').collect::<Vec<_>>()));
        let text = page.replace("\\-", "-").replace("\\*(Aq", "'");
        let (_, examples) = text.split_once(".SH EXAMPLES\n").unwrap();
        for example in section(&help, "Examples") {
            assert!(examples.lines().any(|line| line == example), "{example}: {page}");
        }
        options(&help).for_each(|option| assert!(text.contains(option), "{name}: {option}"));
        if has_groff {
            let run =
                Run::of(Command::new("groff").args(["-man", "-ww", "-z", "-Tutf8"]).arg(path));
            assert_eq!((run.status, &*run.stderr), (0, ""), "{name}");
        }
    }
    Run::of(Command::new(PGSCAN).args(["man", "reprot"])).assert_could_not_run("report");
}

#[test]
fn bash_completes_commands_options_and_values() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        assert!(stdout(&["completions", shell]).contains("fail-above"), "{shell}");
    }
    if !succeeds(Command::new("bash").args(["-c", "type compgen"])) {
        return testkit::skip("running the completions for bash", "there is no bash that has them");
    }
    let script = r#"source <("$0" completions bash)
        COMP_WORDS=(pgscan "$@") COMP_CWORD=$#
        _pgscan pgscan "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[*]}""#;
    for (typed, offered) in [
        ("rep", "report\n"),
        ("report --min-", "--min-size --min-percent\n"),
        ("index --io-method io", "io_uring\n"),
    ] {
        let run = Run::of(Command::new("bash").args(["-c", script, PGSCAN]).args(typed.split(' ')));
        assert_eq!(run.stdout, offered, "{run:?}");
    }
}

#[test]
fn no_color_is_obeyed_on_a_terminal() {
    let shop = Shop::new(18);
    let on_terminal = |arguments: &str, no_color: &str| {
        let mut script = Command::new("script");
        script.args(["-qc", &format!("\"$PGSCAN\" {arguments}"), "/dev/null"]);
        script.env("PGSCAN", PGSCAN).env("TERM", "xterm").env("NO_COLOR", no_color);
        script.env_remove("CLICOLOR").env_remove("CLICOLOR_FORCE").current_dir(shop.home());
        script
    };
    if !succeeds(&mut on_terminal("--version", "")) {
        return testkit::skip(
            "a test on a terminal",
            "util-linux's script is missing or cannot open a terminal",
        );
    }
    // Only sequences that end in `m` set a style. The progress bar uses others, to move the cursor.
    let has_style = |text: &str| {
        let mut sequences = text.split("\x1b[").skip(1);
        sequences.any(|it| it.chars().find(char::is_ascii_alphabetic) == Some('m'))
    };
    for (arguments, is_styled, words) in [
        ("--help", true, "Examples"),
        ("list --no-such-option", true, "unexpected"),
        ("list data no_such_table", false, "no relation matches"),
        ("report data shop.public.orders --max-rate=2MB", false, "would shrink"),
    ] {
        for no_color in ["", "1"] {
            let shown = Run::of(&mut on_terminal(arguments, no_color)).stdout;
            assert!(shown.contains(words), "{shown}");
            assert_eq!(has_style(&shown), is_styled && no_color.is_empty(), "{shown}");
        }
    }
}
