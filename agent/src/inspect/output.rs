//! Tables, colour and JSON. All text passes through here, and so through [`text::printable`].

use std::{
    env,
    fmt::Display,
    io::{self, IsTerminal, Write},
    sync::LazyLock,
};

use anyhow::Result;
use clap::{
    ValueEnum,
    builder::styling::{AnsiColor, Style},
};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::text;
pub use crate::text::{plural, some_of};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const STRONG: Style = Style::new().bold();

static USES_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    io::stdout().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb")
});

pub struct Cell {
    text: String,
    style: Style,
}

pub fn cell(text: impl Display) -> Cell {
    styled(text, Style::new())
}

pub fn styled(text: impl Display, style: Style) -> Cell {
    Cell { text: text::printable(&text.to_string()).into_owned(), style }
}

/// A dash stands for nothing, so that every row has the same number of words.
pub fn optional(text: Option<impl Display>) -> Cell {
    text.map(cell).filter(|cell| !cell.text.is_empty()).unwrap_or_else(|| cell("-"))
}

/// How JSON spells a variant, so that tables use the same word.
pub fn word(variant: impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

#[derive(Default)]
pub struct Table(Vec<Vec<Cell>>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![headings.iter().map(|heading| styled(heading, STRONG)).collect()])
    }

    pub fn row(&mut self, cells: impl Into<Vec<Cell>>) {
        self.0.push(cells.into());
    }

    /// A row of a list of facts, which has a label in place of headings.
    pub fn fact(&mut self, label: &str, value: Cell) {
        self.row([styled(label, STRONG), value]);
    }

    pub fn render(&self) -> String {
        let mut widths = vec![0; self.0.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &self.0 {
            widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.text.width().max(*width));
        }
        self.0.iter().map(|row| line(row, &widths)).collect()
    }
}

/// One row, with each cell but the last padded to its width.
pub fn line(cells: &[Cell], widths: &[usize]) -> String {
    let mut line = String::new();
    for (index, Cell { text, style }) in cells.iter().enumerate() {
        let style = if *USES_COLOUR { *style } else { Style::new() };
        let padding = widths.get(index).map_or(0, |width| width.saturating_sub(text.width()));
        line += &format!("{style}{text}{style:#}{}", " ".repeat(padding + 2));
    }
    line.truncate(line.trim_end().len());
    line + "\n"
}

/// Unlike `print!`, this does not panic on a closed pipe.
pub fn print(text: &str) -> Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn print_json_line(value: &impl Serialize) -> Result<()> {
    print(&format!("{}\n", text::printable_json(&serde_json::to_string(value)?)))
}

impl Format {
    pub fn print<T: Serialize>(self, value: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        match self {
            Self::Table => print(&render(value)),
            Self::Json => print(&format!("{}\n", text::printable_json(&serde_json::to_string_pretty(value)?))),
        }
    }
}

/// A remark for the reader, kept out of what a program would parse.
pub fn note(remark: &str) {
    let _ = writeln!(io::stderr(), "note: {}", text::printable(remark));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_what_a_terminal_shows() {
        let mut table = Table::default();
        table.row([cell("東京"), cell("a")]);
        table.row([cell("\t"), optional(Some(""))]);
        assert_eq!(table.render(), "東京  a\n\\t    -\n");
    }

    #[test]
    fn a_long_list_is_cut_short() {
        assert_eq!([some_of(1..3, 2), some_of(1..6, 2)], ["1, 2", "1, 2 and 3 more"]);
    }
}
