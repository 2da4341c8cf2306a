//! Keeps the flag tables in docs/configuration.md equal to what the program takes.

use std::{env, fs};

use clap::{Arg, CommandFactory};
use shunt::cli::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md");
const MARK: &str = "<!-- The rest is written by: UPDATE_DOCS=1 cargo test --test configuration_doc -->\n";

fn row(arg: &Arg) -> String {
    let help = arg.get_help().expect("every flag has help").to_string();
    let (meaning, described) =
        help.strip_suffix(']').and_then(|help| help.split_once(" [default: ")).unwrap_or((&help, ""));
    let default = arg.get_default_values().first().map_or(described.into(), |value| format!("`{}`", value.display()));
    let choices: Vec<_> = arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
    let choices = if choices.is_empty() { String::new() } else { format!(". One of {}", choices.join(", ")) };
    let variable = arg.get_env().map(|name| format!(". Also `${}`", name.display())).unwrap_or_default();
    format!("| `{arg}` | {default} | {meaning}{choices}{variable} |\n")
}

fn tables() -> String {
    let mut shunt = Cli::command();
    shunt.build();
    let flags = shunt.find_subcommand("run").unwrap().get_arguments();
    let (mut text, mut section) = (String::new(), None);
    for arg in flags.filter(|arg| !arg.is_hide_set() && arg.get_id() != "help") {
        let heading = arg.get_help_heading().unwrap_or("General");
        if section.replace(heading) != Some(heading) {
            text += &format!("\n### {heading}\n\n| Flag | Default | Meaning |\n|---|---|---|\n");
        }
        text += &row(arg);
    }
    text
}

#[test]
fn the_page_lists_exactly_the_flags_of_run() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, listed) = page.split_once(MARK).expect("the page has lost its mark");
    if env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(PAGE, format!("{prose}{MARK}{}", tables())).unwrap();
    }
    let actual = tables();
    let difference = actual.lines().zip(listed.lines()).find(|(actual, listed)| actual != listed);
    assert!(actual == listed, "docs/configuration.md is out of date. {MARK}First difference: {difference:#?}");
}
