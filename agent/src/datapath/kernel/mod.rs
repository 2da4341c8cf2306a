//! shunt's own objects in the kernel: maps, programs and links, and where they are pinned.

pub mod affinity;
pub mod announced;
pub mod attach;
pub mod bpf;
pub mod layout;
pub mod maps;
pub mod mounts;
pub mod port_name;
pub mod rival;
pub mod state;
