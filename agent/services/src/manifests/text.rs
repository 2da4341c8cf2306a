//! From a file's bytes to its documents, and from a parser's complaint to a line of the file.

use std::path::Path;

use serde::de::DeserializeSeed;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use super::document::Collector;
use crate::{Error, decode::Decoder, record::Update};

const BOM: char = '\u{feff}';

/// UTF-8, or the UTF-16 that Windows PowerShell's `>` writes. Stray bytes, as in a Latin-1 comment, do no harm.
pub fn decode_text(bytes: Vec<u8>) -> String {
    let unit: fn([u8; 2]) -> u16 = match bytes.as_slice() {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()),
    };
    let units = bytes.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

/// The Services, EndpointSlices and Nodes in `text`, in order. `path` is for messages.
pub fn parse(path: &Path, text: &str, decoder: &mut Decoder) -> Result<Vec<Update>, Error> {
    let mut collector = Collector { path, decoder, updates: Vec::new() };
    for (lines_before, document) in documents(text) {
        read(document.trim_start_matches(BOM), &mut collector).map_err(|(line, message)| Error::Manifest {
            path: path.to_owned(),
            line: lines_before + line.max(1),
            message,
        })?;
    }
    Ok(collector.updates)
}

/// Splits at `---` and `...`, which YAML allows at the start of a line for nothing else. Each document can then be
/// JSON, which parses many times faster, or YAML. It comes with the number of lines before it.
fn documents(text: &str) -> Vec<(usize, &str)> {
    let mut documents = Vec::new();
    let (mut start, mut lines_before, mut offset) = (0, 0, 0);
    for (number, line) in text.split_inclusive('\n').enumerate() {
        let end = offset + line.len();
        let bare = line.trim_start_matches(BOM);
        let after_marker = bare.strip_prefix("---").or_else(|| bare.strip_prefix("..."));
        let rest = after_marker.filter(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if let Some(rest) = rest.or_else(|| bare.starts_with("%YAML").then_some("")) {
            documents.push((lines_before, &text[start..offset]));
            (start, lines_before) = (end - rest.len(), if rest.is_empty() { number + 1 } else { number });
        }
        offset = end;
    }
    documents.push((lines_before, &text[start..]));
    documents
}

/// A line of the document, and what is wrong there.
type Complaint = (usize, String);

fn read(document: &str, collector: &mut Collector<'_>) -> Result<(), Complaint> {
    let is_blank = |line: &str| line.trim_start().chars().next().is_none_or(|first| first == '#');
    if document.split(['\n', '\r']).all(is_blank) {
        return Ok(());
    }
    let opened = document.trim_start().strip_prefix(['{', '[']);
    if !opened.is_some_and(|rest| rest.trim_start_matches(|c: char| c == '{' || c.is_whitespace()).starts_with('"')) {
        return read_yaml(document, collector);
    }
    let before = collector.updates.len();
    let Err(error) = read_json(document, collector) else { return Ok(()) };
    // JSON with comments or trailing commas is still YAML.
    collector.updates.truncate(before);
    if error.is_syntax() && read_yaml(document, collector).is_ok() {
        return Ok(());
    }
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    Err((error.line(), message.strip_suffix(&position).unwrap_or(&message).to_owned()))
}

/// Takes values one after another, as `jq` prints them.
fn read_json(document: &str, collector: &mut Collector<'_>) -> serde_json::Result<()> {
    let mut json = serde_json::Deserializer::from_str(document);
    while json.end().is_err() {
        collector.document().deserialize(&mut json)?;
    }
    Ok(())
}

fn read_yaml(document: &str, collector: &mut Collector<'_>) -> Result<(), Complaint> {
    // One list may hold a whole cluster. The limits on depth and on aliases stay.
    let options = serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::with_deserializer_from_str_with_options(document, options, |yaml| {
        collector.document().deserialize(yaml).map(drop)
    })
    .map_err(|error| {
        let first_line = document.lines().position(|line| !line.trim().is_empty()).unwrap_or_default() + 1;
        let line = error.location().map_or(first_line, |location| location.line() as usize);
        (line, UserMessageFormatter.format_message(&error).into_owned())
    })
}
