//! Attaches programs so that they outlive the agent, and swaps them with no gap.

pub mod cgroup;
pub mod clsact;
pub mod link;
pub mod tc;
