//! The flags of `shunt doctor`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::Args;

use crate::{config::parse, inspect::output::Format};

#[derive(Args, Debug)]
pub struct DoctorArgs {
    /// Count a warning as a failure
    #[arg(long)]
    pub(super) strict: bool,
    /// Where kube-proxy answers health checks
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:10256")]
    pub(super) kube_proxy_address: SocketAddr,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    pub(super) output: Format,
    /// Check the agent that was started with this --service-proxy-name [default: the unnamed one, or else the only one]
    #[arg(long, value_name = "NAME", value_parser = parse::proxy_name)]
    pub(super) service_proxy_name: Option<String>,
    #[command(flatten)]
    pub(super) cluster: ClusterArgs,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Cluster (by default, what the agent last ran with)")]
pub struct ClusterArgs {
    /// A kubeconfig to try
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,
    /// The API server's addresses, in place of the kubeconfig's
    #[arg(long, value_name = "URL,...")]
    pub(super) master: Vec<String>,
    /// The name of this Node
    #[arg(long, value_name = "NAME")]
    pub(super) hostname_override: Option<String>,
    /// How long to wait for the API server to give this Node
    #[arg(long, value_name = "DURATION", value_parser = parse::period, default_value = "10s")]
    pub(super) node_wait: Duration,
}
