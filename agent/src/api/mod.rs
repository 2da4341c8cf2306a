//! The local gRPC API, which streams the node's view to other programs.

mod client;
mod convert;
mod hub;
mod serve;
mod server;
#[cfg(test)]
mod tests;

/// Generated from `proto/shunt/v1/view.proto`.
pub mod proto {
    include!("../../proto/shunt.v1.rs");
}

use std::path::PathBuf;

pub use self::{
    client::{Snapshot, connect, fetch},
    serve::ServeArgs,
    server::Server,
};
use crate::datapath::Places;

/// Where the agent with this proxy name serves the API.
pub fn socket_path(places: &Places, proxy_name: Option<&str>) -> PathBuf {
    places.run_dir_of(proxy_name).join("api.sock")
}
