//! A cluster whose nodes are QEMU guests, each with a real kubelet, containerd and the CNI plugins.
//!
//! ```text
//! outside ── router ──┬── n1 (bridge) ── shunt, client, web, coredns
//!     (control plane) └── n2 (ptp) ───── shunt, client, web
//! ```
//!
//! The router is the test's own network namespace, and has no route out. `cargo xtask cluster-test` makes the guests.

mod client;
mod cluster;
mod control_plane;
pub mod docs;
mod harness;
pub mod migration;
mod network;
mod node;
mod pod;
pub mod protocol;
mod service;
mod wait;
mod workload;

pub use client::{Client, Connection, Transport};
pub use cluster::Cluster;
pub use control_plane::ControlPlane;
pub use harness::{Scenario, attempt, record_panics, run_on_new_clusters, run_scenarios, stay_up_if_asked};
pub use network::{POD_CIDR, ROUTER};
pub use node::Node;
pub use pod::{AGENTS, Pod, names};
pub use service::Service;
pub use wait::{eventually, under_traffic};
