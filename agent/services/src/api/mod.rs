//! The API server as a source.

mod client;
mod config;
mod connect;
mod events;
mod follow;
mod json;
mod split;

use std::io;

pub use client::Client;
pub use events::post_events;
pub use follow::follow;

/// Why a request came to nothing.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("status {code}: {message}")]
    Status { code: u16, message: String },
    #[error("{0}")]
    Other(String),
    #[error("no data came for a long time")]
    Silence,
    /// The watcher was dropped.
    #[error("nobody listens")]
    Unwanted,
}

impl Failure {
    /// Keeps the root cause. The layers above it say only that a connection failed.
    fn other(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Other(match root.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::UnexpectedEof) => "the connection was cut".to_owned(),
            _ => root.to_string(),
        })
    }
}

/// The API's `Status` object, which explains a failure.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    message: String,
}
