//! Which hook serves a client, which backends it may use, and which way its flow takes.
//!
//! These are pure functions of what the maps hold. The programs and `shunt explain` call the same ones.

pub mod frontend;
pub mod packet;
pub mod socket;
mod tables;

pub use tables::Tables;
