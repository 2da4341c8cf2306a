//! What an operator can choose about the pool.

use anyhow::Result;
use shunt_services::Node;

use super::{ranges::Pool, uplinks};

#[derive(Clone, Debug)]
pub struct Options {
    pub pool: Pool,
    pub lease_namespace: String,
}

impl Options {
    /// Refuses a pool that holds an address of one of this node's devices.
    pub fn check_devices(&self) -> Result<()> {
        uplinks::own_addresses()?.into_iter().try_for_each(|(address, device)| {
            self.pool.keep_clear_of(address, &format!("{}, this node's address on {device}", address.addr()))
        })
    }

    /// The same for the addresses and the pod ranges in its Node.
    pub fn check_node(&self, node: &Node) -> Result<()> {
        node.ips
            .iter()
            .try_for_each(|&ip| self.pool.keep_clear_of(ip.into(), &format!("{ip}, this node's address")))?;
        node.pod_cidrs
            .iter()
            .try_for_each(|&net| self.pool.keep_clear_of(net, &format!("{net}, this node's pod range")))
    }
}
