//! Open flows, in shunt's own conntrack and in the kernel's.

pub mod conntrack;
pub mod kernel_flows;
mod liberal;
mod namespaces;
pub mod permits;
pub mod sessions;
pub mod sockets;
mod stale_sockets;
pub mod sweeper;
pub mod tracked;
