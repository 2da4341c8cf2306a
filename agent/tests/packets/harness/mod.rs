//! One node's TC programs, loaded but attached to nothing, and run on a packet at a time.

mod connection;
mod conntrack;
mod netfilter;
mod network;
mod node;
mod outcome;
mod packet;
mod read;
mod released;
mod run;
mod ways;

pub use connection::*;
pub use conntrack::*;
pub use network::*;
pub use node::*;
pub use outcome::*;
pub use packet::*;
pub use read::*;
pub use released::*;
pub use run::*;
pub use ways::*;
