//! What the maps and shunt's nftables table say of Services and of other nodes.

pub mod ejections;
pub mod netfilter;
pub mod peers;
pub mod plan;
pub mod stats;
