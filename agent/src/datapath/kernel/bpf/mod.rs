//! Maps and programs as the kernel holds them.

mod action;
mod map;
mod object;
mod programs;
mod table;

pub use map::{Map, Plain};
pub use object::{Constants, OLD_ESTABLISHED, OLD_NEW, SWITCH};
pub use programs::{Program, Programs, Role};
pub use table::{ResizableMap, outer_pin};

pub use crate::bpf_syscall as sys;
