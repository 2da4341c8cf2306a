//! One node's TC programs, loaded but attached to nothing, and run on a packet at a time.

mod connection;
mod conntrack;
mod network;
mod node;
mod outcome;
mod packet;
mod read;
mod ways;

pub use connection::*;
pub use conntrack::*;
pub use network::*;
pub use node::*;
pub use outcome::*;
pub use packet::*;
pub use read::*;
pub use ways::*;
