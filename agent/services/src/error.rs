//! What can stop a watcher. Anything that may pass, such as an API outage, is retried and logged instead.

use std::{io, path::PathBuf, time::Duration};

/// Why no view can be had. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kubeconfig, the credentials or a server's address is unusable.
    #[error("{0}")]
    Config(String),
    /// A manifest file or folder cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A manifest is broken.
    #[error("{}:{line}: {message}", path.display())]
    Manifest {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong there.
        message: String,
    },
    /// The Node could not be had within [`Options::node_wait`](crate::Options::node_wait).
    #[error("gave up on Node {name:?} after {waited:?}: {reason}")]
    NodeUnavailable {
        /// The name that was asked for.
        name: String,
        /// The time that passed.
        waited: Duration,
        /// What was missing, or the last failure.
        reason: String,
    },
    /// The sources are gone, as when the runtime shuts down.
    #[error("the sources of Services have stopped")]
    Stopped,
}
