//! The flow table and its upkeep. Nothing here knows about packets.

pub mod expiry;
pub mod filter;
pub mod import;
pub mod open;
mod queue;
pub mod table;
