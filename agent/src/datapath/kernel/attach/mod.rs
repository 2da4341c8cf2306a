//! Attaches programs so that they outlive the agent, and swaps them with no gap.

pub mod cgroup;
pub mod clsact;
mod ingress_qdisc;
pub mod link;
mod slots;
pub mod tc;
pub mod xdp;
