//! The flags of the load-balancer pool.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ipnet::IpNet;

use super::{parse, pool_file::PoolFile};
use crate::pool::{Options, Pool, Pools, Ranges};

#[derive(Args, Debug)]
#[command(next_help_heading = "LoadBalancer Services")]
pub struct PoolArgs {
    /// Give LoadBalancer Services addresses from these ranges, each a CIDR or FIRST-LAST, and announce them on the local
    /// network. `nodes` gives them the nodes' own addresses [default: none]
    #[arg(long, value_name = "RANGE,...")]
    load_balancer_pool: Vec<String>,
    /// A YAML file with named pools and BGP peers. With it, --load-balancer-pool gives one more pool, named `default`
    #[arg(long, value_name = "FILE")]
    load_balancer_config: Option<PathBuf>,
    /// The namespace of the pool's Leases; the same on all nodes
    #[arg(long, value_name = "NAME", value_parser = parse::namespace, default_value = "kube-system")]
    load_balancer_lease_namespace: String,
}

impl PoolArgs {
    pub(super) fn resolve(self, pod_ranges: &[IpNet], has_api_server: bool) -> Result<Option<Options>> {
        let file = self.load_balancer_config.as_deref().map(PoolFile::read).transpose()?;
        let PoolFile { mut pools, peers, classes } = file.unwrap_or_default();
        let items: Vec<_> = parse::items(&self.load_balancer_pool).collect();
        let pools = match items[..] {
            [] | ["none"] if pools.is_empty() => return Ok(None),
            [] | ["none"] => Pools::named(pools)?,
            ["nodes"] if pools.is_empty() => Pools::Nodes,
            _ => {
                ensure!(
                    !items.contains(&"nodes"),
                    "invalid --load-balancer-pool: `nodes` cannot be combined with ranges"
                );
                let ranges = Ranges::parse(items.into_iter()).context("invalid --load-balancer-pool")?;
                pools.insert(0, Pool::new(Pool::DEFAULT, ranges));
                Pools::named(pools)?
            }
        };
        ensure!(
            has_api_server,
            "a load-balancer pool writes to the Services' status, so it cannot work with --manifests"
        );
        pod_ranges.iter().try_for_each(|&net| pools.keep_clear_of(net, &format!("{net}, the pod range")))?;
        Ok(Some(Options { pools, peers, classes, lease_namespace: self.load_balancer_lease_namespace }))
    }
}
