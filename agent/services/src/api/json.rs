//! Feeds a response to the [splitters](super::split), and gives up on one that falls silent.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use kube::client::Body;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    failure::Failure,
    split::{Lines, List, Piece},
};

/// `S` is the splitter: [`Lines`] or [`List`].
pub struct JsonStream<S> {
    body: Body,
    silence: Duration,
    splitter: S,
}

impl<S: Default> JsonStream<S> {
    /// Reads fail with [`Failure::Silence`] if no byte comes for as long as `silence`.
    pub fn new(body: Body, silence: Duration) -> Self {
        Self { body, silence, splitter: S::default() }
    }

    /// `None` at the end.
    async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = timeout(self.silence, self.body.frame()).await.map_err(|_| Failure::Silence)?;
        let frame = frame.transpose().map_err(|error| Failure::other(&error))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

impl JsonStream<Lines> {
    /// The next whole line, or `None` at the end.
    pub async fn line(&mut self) -> Result<Option<Bytes>, Failure> {
        loop {
            if let Some(line) = self.splitter.next().map_err(|error| Failure::other(&error))? {
                return Ok(Some(line));
            }
            let Some(chunk) = self.chunk().await? else { return Ok(None) };
            self.splitter.push(&chunk);
        }
    }
}

impl JsonStream<List> {
    pub async fn piece<T: DeserializeOwned>(&mut self) -> Result<Piece<T>, Failure> {
        loop {
            if let Some(piece) = self.splitter.next().map_err(|error| Failure::other(&error))? {
                return Ok(piece);
            }
            match self.chunk().await? {
                Some(chunk) => self.splitter.push(&chunk),
                None => self.splitter.finish(),
            }
        }
    }
}
