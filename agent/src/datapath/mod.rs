//! Turns the node's view into BPF maps, and keeps the kernel programs attached.

mod options;

pub use options::*;
