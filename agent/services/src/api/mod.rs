//! The API server as a source.

mod client;
mod config;
mod connect;
mod events;
mod follow;
mod json;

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
    fn other(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Other(with_causes(error))
    }
}

/// The API's `Status` object, which explains a failure.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    message: String,
}

/// Some errors repeat their cause in their message, and some leave it out.
fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
