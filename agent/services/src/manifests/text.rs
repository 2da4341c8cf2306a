//! From a file's bytes to its documents, and from a parser's complaint to a line of the file.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::de::{DeserializeSeed, IgnoredAny};
use serde_saphyr::{
    DuplicateKeyPolicy, MessageFormatter, NonFiniteFloatPolicy, UserMessageFormatter,
    budget::BudgetBreach,
    granit_parser::{self, ErrorKind, Event, Parser, ScanError},
};

use super::{
    document::Collector,
    limits::{self, DEEPEST, LARGEST_FILE, MOST_ANCHORED_VALUES, MOST_VALUES},
    tree::Position,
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

/// A line of the text, and what is wrong there.
type Complaint = (usize, String);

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

/// The text is JSON if the JSON parser says so. YAML's is many times slower, and cannot take values one after
/// another, as `jq` prints them.
fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Complaint> {
    let not_json = match count_json_values(text) {
        Ok(count) => return read_json(text, count, collector).map_err(|error| json_complaint(&error)),
        Err(error) => error,
    };
    // If it is neither, the parser that got further has understood it better.
    let documents = yaml_documents(text).map_err(|not_yaml| {
        let (json, yaml) = (json_complaint(&not_json), yaml_complaint(&not_yaml));
        if json.0 > yaml.0 { json } else { yaml }
    })?;
    documents.into_iter().try_for_each(|document| {
        read_yaml(document, collector).map_err(|error| {
            let first_line = Position::at(document).line_in(text).unwrap_or(1);
            let line = error.location().map_or(0, |location| location.line().saturating_sub(1) as usize);
            (first_line + line, yaml_message(&error))
        })
    })
}

fn count_json_values(text: &str) -> serde_json::Result<usize> {
    serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>().map(|value| value.map(|_| 1)).sum()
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

/// serde-saphyr lends out its deserializer for one document only, so its parser finds them first.
fn yaml_documents(text: &str) -> Result<Vec<&str>, ScanError> {
    let (mut documents, mut start) = (Vec::new(), 0);
    for event in Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false }) {
        if let (Event::DocumentEnd { .. }, span) = event? {
            let end = span.end.byte_offset().unwrap_or(text.len());
            documents.extend(text.get(start..end));
            start = end;
        }
    }
    Ok(documents)
}

fn yaml_complaint(error: &ScanError) -> Complaint {
    let is_too_deep = matches!(error.kind(), ErrorKind::RecursionLimitExceeded);
    (error.marker().line(), if is_too_deep { limits::too_deep() } else { error.info() })
}

fn yaml_message(error: &serde_saphyr::Error) -> String {
    match error.original_error() {
        serde_saphyr::Error::AliasReplayLimitExceeded { .. } => limits::too_many_aliased_values(),
        serde_saphyr::Error::Budget {
            breach: BudgetBreach::Anchors { .. } | BudgetBreach::RecordedAnchorEvents { .. },
            ..
        } => limits::too_many_anchored_values(),
        serde_saphyr::Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => limits::too_deep(),
        _ => UserMessageFormatter.format_message(error).into_owned(),
    }
}

fn read_yaml(document: &str, collector: &mut Collector<'_>) -> Result<(), serde_saphyr::Error> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        // So that `name: no`, `name: 007` and `commit: 12e345` stay text.
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // One list may hold a whole cluster. The collector has limits that allow for that, and names them.
        budget: serde_saphyr::budget! {
            max_depth: 2 * DEEPEST,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_aliases: usize::MAX,
            max_merge_keys: usize::MAX,
            max_anchors: MOST_ANCHORED_VALUES,
            max_recorded_anchor_events: MOST_ANCHORED_VALUES,
            max_total_scalar_bytes: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_VALUES },
    };
    serde_saphyr::with_deserializer_from_str_with_options(document, options, |yaml| {
        collector.document().deserialize(yaml).map(drop)
    })
}
