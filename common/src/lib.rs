//! What the agent and the kernel programs agree on: map layouts, wire formats, policy and pure arithmetic.
//!
//! Every map key and value derives `Pod`, which refuses padding at compile time: uninitialised padding in a key
//! makes lookups miss silently. Ports and addresses are in network byte order throughout.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

mod addr;
pub mod checksum;
pub mod conntrack;
pub mod failover;
pub mod flow;
pub mod fragment;
pub mod hash;
pub mod health;
pub mod layout;
pub mod layout1;
mod macros;
pub mod neighbour;
pub mod netfilter;
pub mod node;
pub mod offsets;
pub mod policy;
pub mod progress;
pub mod recent;
pub mod report;
pub mod routing;
pub mod service;
pub mod shortcut;
pub mod snat;
pub mod tcp;
pub mod time;
pub mod wire;

pub use addr::{Addr, AddrPort, Port};

const _: () = assert!(cfg!(target_endian = "little"), "the bytecode is little-endian");
