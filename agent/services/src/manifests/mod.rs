//! Files as a source.

mod check;
mod document;
mod files;
mod follow;
mod kind;
mod limits;
mod reader;
mod text;
mod tree;
mod yaml;

pub use follow::follow;
pub use text::parse;
