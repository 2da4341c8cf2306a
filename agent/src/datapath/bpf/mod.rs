//! Maps and programs as the kernel holds them.

mod bytecode;
mod map;
pub mod sys;
mod table;

pub use bytecode::{Bytecode, Program, Programs, Role};
pub use map::Map;
pub use table::Table;
