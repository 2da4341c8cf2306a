//! From a file's bytes to its documents, and from a parser's complaint to a line of the file.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeSeed, IgnoredAny};

use super::{
    document::{Collector, Complaint},
    limits::{self, LARGEST_FILE},
    tree::Position,
    yaml,
};
use crate::{Error, decode::Decoder, record::Update};

/// UTF-8, or what a byte-order mark names. Stray bytes, as in a Latin-1 comment, are replaced.
pub fn read_text(path: &Path) -> io::Result<String> {
    let within_limit = |size| if size <= LARGEST_FILE { Ok(size) } else { Err(io::Error::other(limits::too_large())) };
    let file = File::open(path)?;
    let mut text = String::new();
    text.try_reserve(within_limit(file.metadata()?.len())? as usize)?;
    let reader = DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(file);
    let outcome = reader.take(LARGEST_FILE + 1).read_to_string(&mut text);
    within_limit(text.len() as u64).and(outcome).map(|_| text)
}

/// The objects of our kinds in `text`, in order. `path` is for messages.
pub fn parse(path: &Path, text: &str, decoder: &mut Decoder) -> Result<Vec<Update>, Error> {
    let text = &*without_marks(text);
    let mut collector = Collector::new(path, text, decoder);
    let Err((line, message)) = read(text, &mut collector) else { return Ok(collector.into_updates()) };
    let line = collector.fault.and_then(|position| position.line_in(text)).unwrap_or(line).max(1);
    // A message may quote a value of any length.
    Err(Error::Manifest { path: path.to_owned(), line, message: message[..message.floor_char_boundary(1000)].into() })
}

/// Files that were joined with `cat` each bring their byte-order mark, which neither parser takes.
fn without_marks(text: &str) -> Cow<'_, str> {
    let text = text.trim_start_matches('\u{feff}');
    if text.contains("\n\u{feff}") { text.replace("\n\u{feff}", "\n").into() } else { text.into() }
}

/// As in kubectl, the text is JSON for as long as it parses, and YAML from there. YAML's parser is many times slower,
/// and cannot take values one after another, as `jq` prints them.
fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Complaint> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut count = 0;
    let not_json = values.find_map(|value| value.inspect(|_| count += 1).err());
    let rest = text.get(values.byte_offset()..).unwrap_or_default();
    // Only a new document can follow JSON. Otherwise it was the start of YAML, as in `"key": value`.
    let (count, rest) = if not_json.is_none() || rest.starts_with("---") { (count, rest) } else { (0, text) };
    read_json(text, count, collector).map_err(|error| json_complaint(&error))?;

    let in_text = |part, (line, message): Complaint| {
        (Position::at(part).line_in(text).unwrap_or(1) + line.saturating_sub(1), message)
    };
    let documents = yaml::documents(rest).map_err(|not_yaml| {
        let yaml = in_text(rest, not_yaml);
        // If it is neither, the parser that got further has understood it better.
        not_json.as_ref().map(json_complaint).filter(|json| json.0 > yaml.0).unwrap_or(yaml)
    })?;
    documents
        .into_iter()
        .try_for_each(|document| yaml::read(document, collector).map_err(|complaint| in_text(document, complaint)))
}

/// Takes a count, because asking the parser whether it has ended makes it count the lines from the start.
fn read_json(text: &str, count: usize, collector: &mut Collector<'_>) -> serde_json::Result<()> {
    let mut json = serde_json::Deserializer::from_str(text);
    (0..count).try_for_each(|_| collector.document().deserialize(&mut json).map(drop))
}

fn json_complaint(error: &serde_json::Error) -> Complaint {
    let message = error.to_string();
    let position = format!(" at line {} column {}", error.line(), error.column());
    (error.line(), message.strip_suffix(&position).unwrap_or(&message).to_owned())
}
