//! The agent: starts everything, then applies each change as it comes.

mod memory;
mod peer_watch;
mod reconciler;
mod start;

pub use start::run;
