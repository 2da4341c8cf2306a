//! The flags of the load-balancer pool.

use anyhow::{Context, Result, ensure};
use clap::Args;
use ipnet::IpNet;

use super::parse;
use crate::pool::{Options, Pool};

#[derive(Args, Debug)]
#[command(next_help_heading = "LoadBalancer Services")]
pub struct PoolArgs {
    /// Give LoadBalancer Services addresses from these ranges, each a CIDR or FIRST-LAST, and announce them on the local
    /// network. `nodes` gives them the nodes' own addresses [default: none]
    #[arg(long, value_name = "RANGE,...")]
    load_balancer_pool: Vec<String>,
    /// The namespace of the pool's Leases; the same on all nodes
    #[arg(long, value_name = "NAME", value_parser = parse::namespace, default_value = "kube-system")]
    load_balancer_lease_namespace: String,
}

impl PoolArgs {
    pub(super) fn resolve(self, pod_ranges: &[IpNet], has_api_server: bool) -> Result<Option<Options>> {
        let pool = Pool::parse(parse::items(&self.load_balancer_pool)).context("invalid --load-balancer-pool")?;
        let Some(pool) = pool else { return Ok(None) };
        ensure!(
            has_api_server,
            "--load-balancer-pool writes to the Services' status, so it cannot work with --manifests"
        );
        pod_ranges.iter().try_for_each(|&net| pool.keep_clear_of(net, &format!("{net}, the pod range")))?;
        Ok(Some(Options { pool, lease_namespace: self.load_balancer_lease_namespace }))
    }
}
