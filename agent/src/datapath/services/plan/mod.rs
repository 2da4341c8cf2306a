//! The planner: turns changed Services into ordered map writes. It makes no system call.
//!
//! It remembers what it has planned, so that the writes are proportional to the change. If a write fails, that memory
//! is wrong: throw the planner away and [`Planner::adopt`] the maps again.

mod adopt;
mod audit;
mod balancing;
mod desired;
mod ids;
mod lookup_table;
mod planner;
mod port;
mod programmed;
mod sets;
mod summary;
mod tables;
#[cfg(test)]
mod tests;
mod writes;

pub use balancing::Balancing;
pub use desired::Desired;
pub use ids::{node_id, port_id, proto};
pub use planner::{Job, Planner};
pub use programmed::Usage;
pub use summary::Summary;
pub use writes::{Plan, ServiceStore, Store};
