//! Turns the node's view into BPF maps and nftables sets, and keeps the kernel programs attached.
//!
//! Each layer imports only those above it in this table.
//!
//! | Layer | May touch |
//! |---|---|
//! | `options`, `sizes`, `hash` | Nothing in the kernel |
//! | `kernel` | shunt's maps, programs and links, and where they are pinned |
//! | `services` | What the maps and shunt's nftables table say of Services |
//! | `flows` | Open flows, in shunt's conntrack and the kernel's |
//! | `failover` | Probes, and the backends that they eject |
//! | `host` | The node's devices, routing and firewall |
//! | `report`, `load`, `sync`, `cleanup` | All of those, in the right order |

pub mod cleanup;
pub mod failover;
pub mod flows;
pub(crate) mod hash;
pub mod host;
pub mod kernel;
pub mod load;
mod options;
mod report;
pub mod services;
mod sizes;
mod sync;

pub use kernel::{
    maps::Maps,
    port_name::PortName,
    state::{Found, Lock, State},
};
pub use load::Loaded;
pub use options::*;
pub use report::Report;
pub use services::stats::Stats;
pub use sizes::Sizes;
pub use sync::{Datapath, Happening, Observer, Resolved};
