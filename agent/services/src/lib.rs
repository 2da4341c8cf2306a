//! One node's view of Kubernetes Services, by kube-proxy's rules.
#![forbid(unsafe_code)]

mod model;

pub use model::*;
