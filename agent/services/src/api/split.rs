//! Cuts the API server's JSON into pieces as it arrives, with no more of it in memory than the piece at hand.
//!
//! The fuzz target includes this file, so it uses nothing else of the crate.

use bytes::{Buf, Bytes, BytesMut};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

/// Many times the largest object that etcd stores.
const LARGEST_PIECE: usize = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Json(#[from] serde_json::Error),
    #[error("the answer is no list: unexpected {:?}", char::from(*.0))]
    Unexpected(u8),
    #[error("the answer was cut short")]
    CutShort,
    #[error("an object is larger than the limit of {} MiB", LARGEST_PIECE >> 20)]
    TooLarge,
}

/// Splits a watch, which has an event on each line.
#[derive(Default)]
pub struct Lines {
    buffer: BytesMut,
    /// This much of the buffer has no line end.
    searched: usize,
}

impl Lines {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// The next whole line, or `None` if it takes more bytes.
    pub fn next(&mut self) -> Result<Option<Bytes>, Error> {
        if let Some(end) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            let length = std::mem::take(&mut self.searched) + end + 1;
            return Ok(Some(self.buffer.split_to(length).freeze()));
        }
        self.searched = self.buffer.len();
        if self.searched > LARGEST_PIECE { Err(Error::TooLarge) } else { Ok(None) }
    }
}

/// A part of a list whose items are of type `T`.
#[derive(Debug)]
pub enum Piece<T> {
    /// The list's resourceVersion.
    Version(Option<String>),
    ItemsBegin,
    Item(T),
    /// An item that is sound JSON, but no `T`.
    Misfit(Bytes, serde_json::Error),
    End,
}

/// Splits a list: one object, with its items in an array.
#[derive(Default)]
pub struct List {
    buffer: BytesMut,
    expected: Expected,
    /// Parsing is not tried again until the buffer is this long. Doubling it keeps the cost of a large value linear.
    wanted: usize,
    has_ended: bool,
}

/// What comes next, white space aside.
#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    Opening,
    FirstKey,
    Key,
    Colon(Field),
    Value(Field),
    AfterValue,
    FirstItem,
    Item,
    AfterItem,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    Metadata,
    Items,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    resource_version: Option<String>,
}

enum Step<T> {
    Found(Piece<T>),
    Moved,
    Starved,
}

impl List {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Says that no more bytes will come.
    pub fn finish(&mut self) {
        self.has_ended = true;
    }

    /// The next piece, or `None` if it takes more bytes. Nothing follows [`Piece::End`] or an error.
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Piece<T>>, Error> {
        if self.buffer.len() < self.wanted && !self.has_ended {
            return Ok(None);
        }
        self.wanted = 0;
        loop {
            match self.step()? {
                Step::Found(piece) => return Ok(Some(piece)),
                Step::Moved => {}
                Step::Starved if self.has_ended => return Err(Error::CutShort),
                Step::Starved if self.buffer.len() > LARGEST_PIECE => return Err(Error::TooLarge),
                Step::Starved => {
                    self.wanted = LARGEST_PIECE.min(2 * self.buffer.len());
                    return Ok(None);
                }
            }
        }
    }

    fn step<T: DeserializeOwned>(&mut self) -> Result<Step<T>, Error> {
        self.buffer.advance(self.buffer.iter().take_while(|byte| b" \t\r\n".contains(byte)).count());
        let Some(&first) = self.buffer.first() else { return Ok(Step::Starved) };
        let mark = |next, piece| Some((1, next, piece));
        let taken = match (self.expected, first) {
            (Expected::Opening, b'{') => mark(Expected::FirstKey, None),
            (Expected::FirstKey | Expected::AfterValue, b'}') => mark(Expected::Opening, Some(Piece::End)),
            (Expected::FirstKey | Expected::Key, b'"') => {
                parse(&self.buffer)?.map(|(field, length)| (length, Expected::Colon(field), None))
            }
            (Expected::Colon(field), b':') => mark(Expected::Value(field), None),
            (Expected::Value(Field::Metadata), _) => parse::<Metadata>(&self.buffer)?
                .map(|(all, length)| (length, Expected::AfterValue, Some(Piece::Version(all.resource_version)))),
            (Expected::Value(Field::Items), b'[') => mark(Expected::FirstItem, Some(Piece::ItemsBegin)),
            // Go writes `null` for an empty array.
            (Expected::Value(Field::Items), _) => {
                parse(&self.buffer)?.map(|((), length)| (length, Expected::AfterValue, Some(Piece::ItemsBegin)))
            }
            (Expected::Value(Field::Other), _) => {
                parse(&self.buffer)?.map(|(IgnoredAny, length)| (length, Expected::AfterValue, None))
            }
            (Expected::AfterValue, b',') => mark(Expected::Key, None),
            (Expected::FirstItem | Expected::AfterItem, b']') => mark(Expected::AfterValue, None),
            (Expected::FirstItem | Expected::Item, _) => {
                item(&self.buffer)?.map(|(piece, length)| (length, Expected::AfterItem, Some(piece)))
            }
            (Expected::AfterItem, b',') => mark(Expected::Item, None),
            _ => return Err(Error::Unexpected(first)),
        };
        let Some((length, next, piece)) = taken else { return Ok(Step::Starved) };
        self.buffer.advance(length);
        self.expected = next;
        Ok(piece.map_or(Step::Moved, Step::Found))
    }
}

fn item<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<Option<(Piece<T>, usize)>> {
    match parse(text) {
        Ok(parsed) => Ok(parsed.map(|(item, length)| (Piece::Item(item), length))),
        Err(error) => Ok(parse(text)?
            .map(|(IgnoredAny, length)| (Piece::Misfit(Bytes::copy_from_slice(&text[..length]), error), length))),
    }
}

/// The value at the start of `text` and its length, or `None` if it may be incomplete. In a list something follows
/// every value, and without that a number could be the start of a longer one.
fn parse<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<Option<(T, usize)>> {
    // To serde_json, a number that it skips and that breaks off at `-`, `.` or `e+` is invalid and not incomplete.
    let dangling = text.iter().rev().take(2).take_while(|byte| b"-+.eE".contains(byte)).count();
    let text = &text[..text.len() - dangling];
    let mut values = serde_json::Deserializer::from_slice(text).into_iter();
    match values.next() {
        Some(Ok(value)) if values.byte_offset() < text.len() => Ok(Some((value, values.byte_offset()))),
        Some(Err(error)) if !error.is_eof() => Err(error),
        _ => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Deserialize)]
    struct Named {
        name: String,
    }

    fn read(chunks: &[&[u8]]) -> Result<Vec<String>, Error> {
        let (mut list, mut chunks, mut found) = (List::default(), chunks.iter(), Vec::new());
        loop {
            match list.next()? {
                None => match chunks.next() {
                    Some(chunk) => list.push(chunk),
                    None => list.finish(),
                },
                Some(Piece::Version(version)) => found.extend(version),
                Some(Piece::ItemsBegin) => {}
                Some(Piece::Item(Named { name })) => found.push(name),
                Some(Piece::Misfit(text, _)) => found.push(String::from_utf8(text.into()).unwrap()),
                Some(Piece::End) => return Ok(found),
            }
        }
    }

    #[test]
    fn a_list_may_be_cut_anywhere_even_inside_a_number() {
        let text = br#"{"a":-1.5e+3,"metadata":{"resourceVersion":"7"},
            "items":[{"skipped":[-0.25E-2,true],"name":"\ud83d\ude00"},-1.5,{"name":"]}"}]}"#;
        for at in 0..text.len() {
            assert_eq!(read(&[&text[..at], &text[at..]]).unwrap(), ["7", "\u{1f600}", "-1.5", "]}"], "cut at {at}");
            assert!(matches!(read(&[&text[..at]]), Err(Error::CutShort)), "ended at {at}");
        }
    }

    #[test]
    fn what_is_no_list_is_refused() {
        for text in ["<html>", r#"{"items":[{} {}]}"#, r#"{"items":[{},]}"#, r#"{"items":7}"#, r#"{"a":-x}"#] {
            assert!(matches!(read(&[text.as_bytes()]), Err(Error::Json(_) | Error::Unexpected(_))), "{text}");
        }
    }

    #[test]
    fn an_endless_piece_is_refused_at_the_limit() {
        let filler = vec![b'x'; LARGEST_PIECE + 1];
        assert!(matches!(read(&[br#"{"items":[""#, &filler]), Err(Error::TooLarge)));
        let mut lines = Lines::default();
        lines.push(&filler);
        assert!(matches!(lines.next(), Err(Error::TooLarge)));
    }
}
