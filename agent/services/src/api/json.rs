//! Reading a response piece by piece, with no more of it in memory than the piece at hand.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::timeout;

use super::Failure;

/// Many times the largest object that etcd stores.
const LARGEST_PIECE: usize = 64 << 20;

pub struct JsonStream {
    body: Body,
    buffer: BytesMut,
    silence: Duration,
}

/// Sound JSON of the wrong shape.
pub struct Misfit {
    pub text: Bytes,
    pub error: serde_json::Error,
}

impl JsonStream {
    /// Reads fail with [`Failure::Silence`] if no byte comes for as long as `silence`.
    pub fn new(body: Body, silence: Duration) -> Self {
        Self { body, buffer: BytesMut::new(), silence }
    }

    /// The next whole line, or `None` at the end.
    pub async fn line(&mut self) -> Result<Option<Bytes>, Failure> {
        let mut searched = 0;
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.buffer[searched..]) {
                return Ok(Some(self.buffer.split_to(searched + end + 1).freeze()));
            }
            searched = self.buffer.len();
            if !self.fill().await? {
                return Ok(None);
            }
        }
    }

    /// Consumes `mark` if it comes next, white space aside.
    pub async fn skip(&mut self, mark: u8) -> Result<bool, Failure> {
        loop {
            match self.buffer.first() {
                Some(byte) if byte.is_ascii_whitespace() => self.buffer.advance(1),
                Some(&byte) => {
                    self.buffer.advance(usize::from(byte == mark));
                    return Ok(byte == mark);
                }
                None => self.fill_to(1).await?,
            }
        }
    }

    pub async fn expect(&mut self, mark: u8) -> Result<(), Failure> {
        let found = self.skip(mark).await?;
        found.then_some(()).ok_or_else(|| Failure::Other(format!("the answer is no list: expected `{}`", mark as char)))
    }

    /// The next value, which must fit `T`.
    pub async fn value<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        self.item().await?.map_err(|misfit| Failure::other(&misfit.error))
    }

    /// The next value. If it does not fit `T`, the stream goes on after it.
    pub async fn item<T: DeserializeOwned>(&mut self) -> Result<Result<T, Misfit>, Failure> {
        loop {
            match parse::<T>(&self.buffer) {
                Ok(Some((value, length))) => {
                    self.buffer.advance(length);
                    return Ok(Ok(value));
                }
                Ok(None) => {}
                Err(error) => {
                    if let Some((IgnoredAny, length)) = parse(&self.buffer).map_err(|error| Failure::other(&error))? {
                        return Ok(Err(Misfit { text: self.buffer.split_to(length).freeze(), error }));
                    }
                }
            }
            // Doubling keeps the repeated parsing of a large value linear.
            self.fill_to(2 * self.buffer.len()).await?;
        }
    }

    /// Reads something, and then on to `length` bytes or the end.
    async fn fill_to(&mut self, length: usize) -> Result<(), Failure> {
        if !self.fill().await? {
            return Err(Failure::Other("the answer was cut short".to_owned()));
        }
        while self.buffer.len() < length && self.fill().await? {}
        Ok(())
    }

    /// False at the end.
    async fn fill(&mut self) -> Result<bool, Failure> {
        if self.buffer.len() > LARGEST_PIECE {
            return Err(Failure::Other(format!("an object is larger than {LARGEST_PIECE} bytes")));
        }
        let Some(frame) = timeout(self.silence, self.body.frame()).await.map_err(|_| Failure::Silence)? else {
            return Ok(false);
        };
        if let Ok(data) = frame.map_err(|error| Failure::other(&error))?.into_data() {
            self.buffer.extend_from_slice(&data);
        }
        Ok(true)
    }
}

/// The value at the start of `text` and its length, or `None` if it may be incomplete. In a list something follows
/// every value, and without that a number could be the start of a longer one.
fn parse<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<Option<(T, usize)>> {
    let mut values = serde_json::Deserializer::from_slice(text).into_iter();
    match values.next() {
        Some(Ok(value)) if values.byte_offset() < text.len() => Ok(Some((value, values.byte_offset()))),
        Some(Err(error)) if !error.is_eof() => Err(error),
        _ => Ok(None),
    }
}
