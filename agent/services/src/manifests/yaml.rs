//! Passes YAML documents to the collector, and keeps the parser within the limits.

use serde::de::DeserializeSeed;
use serde_saphyr::{
    DuplicateKeyPolicy, MessageFormatter, NonFiniteFloatPolicy, UserMessageFormatter,
    budget::BudgetBreach,
    granit_parser::{self, ErrorKind, Event, Parser, ScanError},
};

use super::{
    document::{Collector, Complaint},
    limits::{self, DEEPEST, MOST_ANCHORED_VALUES, MOST_VALUES},
};

/// serde-saphyr lends out its deserializer for one document only, so its parser finds them first.
pub fn documents(text: &str) -> Result<Vec<&str>, Complaint> {
    let (mut documents, mut start, mut buffered) = (Vec::new(), 0, Buffered::default());
    for event in Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false }) {
        let (event, span) = event.map_err(|error| scan_complaint(&error))?;
        buffered.count(&event);
        if buffered.values > MOST_VALUES {
            return Err((span.start.line(), limits::too_many_values()));
        }
        if let Event::DocumentEnd { .. } = event {
            let end = span.end.byte_offset().unwrap_or(text.len());
            documents.extend(text.get(start..end));
            (start, buffered) = (end, Buffered::default());
        }
    }
    Ok(documents)
}

pub fn read(document: &str, collector: &mut Collector<'_>) -> Result<(), Complaint> {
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
    .map_err(|error| complaint(&error))
}

fn scan_complaint(error: &ScanError) -> Complaint {
    let is_too_deep = matches!(error.kind(), ErrorKind::RecursionLimitExceeded);
    (error.marker().line(), if is_too_deep { limits::too_deep() } else { error.info() })
}

fn complaint(error: &serde_saphyr::Error) -> Complaint {
    let message = match error.original_error() {
        serde_saphyr::Error::AliasReplayLimitExceeded { .. } => limits::too_many_aliased_values(),
        serde_saphyr::Error::Budget {
            breach: BudgetBreach::Anchors { .. } | BudgetBreach::RecordedAnchorEvents { .. },
            ..
        } => limits::too_many_anchored_values(),
        serde_saphyr::Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => limits::too_deep(),
        _ => UserMessageFormatter.format_message(error).into_owned(),
    };
    (error.location().map_or(1, |location| location.line() as usize), message)
}

/// Counts the values within keys and under `<<`. serde-saphyr reads those whole, before the collector can refuse them.
#[derive(Default)]
struct Buffered {
    values: usize,
    /// What comes next in each open list or map.
    open: Vec<Next>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Item,
    Key,
    Value,
    Merged,
    Buffered,
}

impl Buffered {
    fn count(&mut self, event: &Event<'_>) {
        let (first_inside, is_merge) = match event {
            Event::SequenceStart { .. } => (Some(Next::Item), false),
            Event::MappingStart { .. } => (Some(Next::Key), false),
            Event::Scalar { value, .. } => (None, value == "<<"),
            Event::Alias { .. } => (None, false),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                self.open.pop();
                return;
            }
            _ => return,
        };
        let role = self.open.last().copied().unwrap_or(Next::Item);
        if let Some(next) = self.open.last_mut() {
            *next = match role {
                Next::Key if is_merge => Next::Merged,
                Next::Key => Next::Value,
                Next::Value | Next::Merged => Next::Key,
                Next::Item | Next::Buffered => role,
            };
        }
        self.values += usize::from(role == Next::Buffered);
        let is_streamed = matches!(role, Next::Item | Next::Value);
        self.open.extend(first_inside.map(|first| if is_streamed { first } else { Next::Buffered }));
    }
}
