//! Files as a source.

mod document;
mod files;
mod follow;
mod text;

pub use follow::follow;
pub use text::parse;
