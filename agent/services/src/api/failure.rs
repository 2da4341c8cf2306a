//! Why a request came to nothing.

use std::{io, time::Duration};

use serde::Deserialize;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("status {}: {}", .0.code, .0.message)]
    Status(Status),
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
    pub fn other(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Other(match root.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::UnexpectedEof) => "the connection was cut".to_owned(),
            _ => root.to_string(),
        })
    }

    pub fn code(&self) -> Option<u16> {
        if let Self::Status(status) = self { Some(status.code) } else { None }
    }

    /// How long the server asked to be left alone.
    pub fn retry_after(&self) -> Duration {
        let Self::Status(status) = self else { return Duration::ZERO };
        Duration::from_secs(status.details.as_ref().map_or(0, |details| details.retry_after_seconds))
    }

    /// The resourceVersion that was asked for is too old for the server, or too new, as after a restore from backup.
    /// Any other 504 is a timeout, which says nothing of the version.
    pub fn is_about_the_version(&self) -> bool {
        let Self::Status(status) = self else { return false };
        let mut causes = status.details.iter().flat_map(|details| &details.causes);
        status.code == 410
            || causes.any(|cause| cause.reason == "ResourceVersionTooLarge")
            || (status.code == 504 && status.message.contains("Too large resource version"))
    }
}

/// The API's `Status` object, which explains a failure.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Status {
    pub code: u16,
    pub message: String,
    pub details: Option<Details>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    pub retry_after_seconds: u64,
    causes: Vec<Cause>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Cause {
    reason: String,
}
