//! Turns the node's view into BPF maps, and keeps the kernel programs attached.

pub mod attach;
pub mod bpf;
pub mod cleanup;
pub mod conntrack;
pub mod devices;
pub mod flows;
mod generation;
pub mod hazards;
pub mod host;
pub mod kernel_flows;
pub mod layout;
pub mod load;
pub mod maps;
pub mod mounts;
mod nftables;
mod options;
pub mod peers;
pub mod plan;
pub mod rival;
pub mod routing;
mod settings;
mod sizes;
mod stale_sockets;
mod state;
mod stats;
mod sweeper;
mod sync;

pub use load::Loaded;
pub use maps::Maps;
pub use options::*;
pub use sizes::Sizes;
pub use state::{Found, Lock, Report, State};
pub use stats::Stats;
pub use sync::{Datapath, Happening, Observer, Resolved};
