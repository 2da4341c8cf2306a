//! The shunt agent. This library exists for the binary and its tests; the supported one is `shunt-services`.

pub mod api;
pub mod bpf_syscall;
pub mod cli;
pub mod config;
mod cpu;
pub mod datapath;
pub mod doctor;
pub mod health;
pub mod inspect;
pub mod kube_proxy;
mod kubectl;
mod kubernetes;
pub mod logging;
pub mod netlink;
mod nfnetlink;
pub mod node;
mod pool;
pub mod run;
pub mod text;
