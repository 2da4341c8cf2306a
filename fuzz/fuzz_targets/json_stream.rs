//! However the API server's answer is cut up on its way, the splitter finds what serde_json finds in the whole.
//!
//! The first two bytes of an input are the lengths of the chunks, in turn. The rest is the answer.

#![no_main]

#[path = "../../agent/services/src/api/split.rs"]
mod split;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};
use split::{Lines, List, Piece};

/// Any other value in the array is a misfit.
type Item = Map<String, Value>;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&lengths, answer)) = input.split_first_chunk::<2>() else { return };
    let chunks = cut(answer, lengths);
    check_lines(answer, &chunks);

    let found = read_list(&chunks);
    assert_eq!(found, read_list(&[answer]), "the chunks matter");
    if found.is_complete {
        let first = serde_json::Deserializer::from_slice(answer).into_iter::<IgnoredAny>().next();
        assert!(matches!(first, Some(Ok(_))), "broken JSON was accepted");
    }
    if let Ok(whole) = serde_json::from_slice::<WholeList>(answer)
        && answer.trim_ascii_start().starts_with(b"{")
    {
        let items = whole.items.into_iter().flatten().map(|item| item.as_object().cloned()).collect();
        assert_eq!(found, Found { version: whole.metadata.resource_version, items, is_complete: true });
    }
});

#[derive(Deserialize)]
struct WholeList {
    metadata: Metadata,
    items: Option<Vec<Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
struct Found {
    version: Option<String>,
    /// `None` for a misfit.
    items: Vec<Option<Item>>,
    is_complete: bool,
}

fn cut(mut answer: &[u8], lengths: [u8; 2]) -> Vec<&[u8]> {
    let lengths = lengths.into_iter().cycle().map(|length| usize::from(length) + 1);
    lengths.map_while(|length| answer.split_off(..length.min(answer.len().max(1)))).collect()
}

fn read_list(chunks: &[&[u8]]) -> Found {
    let (mut list, mut chunks, mut found) = (List::default(), chunks.iter(), Found::default());
    while let Ok(piece) = list.next() {
        match piece {
            None => match chunks.next() {
                Some(chunk) => list.push(chunk),
                None => list.finish(),
            },
            Some(Piece::Version(version)) => found.version = version,
            Some(Piece::ItemsBegin) => {}
            Some(Piece::Item(item)) => found.items.push(Some(item)),
            Some(Piece::Misfit(text, error)) => {
                assert!(serde_json::from_slice::<IgnoredAny>(&text).is_ok(), "a misfit is broken JSON: {error}");
                found.items.push(None);
            }
            Some(Piece::End) => return Found { is_complete: true, ..found },
        }
    }
    found
}

fn check_lines(answer: &[u8], chunks: &[&[u8]]) {
    let (mut lines, mut found) = (Lines::default(), Vec::new());
    for chunk in chunks {
        lines.push(chunk);
        found.extend(std::iter::from_fn(|| lines.next().unwrap()));
    }
    let whole = answer.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    assert_eq!(found, Vec::from_iter(whole));
}
