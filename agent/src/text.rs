//! Words for people: counts, lists, and text from the cluster made safe to show on a terminal.

use std::{borrow::Cow, fmt::Display};

/// Whether a terminal would act on this character, or reorder the line for it, rather than show it.
fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, with each control character spelled as an escape.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape(text, is_unprintable, |c| c.escape_default().to_string())
}

/// The same JSON value, with the control characters that JSON allows in strings spelled as escapes too.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    escape(json, |c| c > '~' && is_unprintable(c), |c| format!("\\u{:04x}", u32::from(c)))
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

fn escape(text: &str, unsafe_char: fn(char) -> bool, spell: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(unsafe_char) {
        return text.into();
    }
    text.chars().map(|c| if unsafe_char(c) { spell(c) } else { c.to_string() }).collect::<String>().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        assert_eq!(printable("café/東京"), "café/東京");
        assert_eq!(printable("a\x1b[2J\r\nb\u{9b}\u{202e}"), r"a\u{1b}[2J\r\nb\u{9b}\u{202e}");
    }
}
