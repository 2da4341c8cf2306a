//! What policy needs to read.

use crate::{
    addr::Addr,
    node::{AddressFlags, Config, PortRange},
    routing::RoutingFlags,
    service::{Frontend, FrontendKey, NodeId},
};

/// The maps, as a program or a command reads them.
pub trait Tables {
    fn config(&self) -> &Config;
    fn routing(&self) -> RoutingFlags;
    /// New flows are left to kube-proxy.
    fn is_draining(&self) -> bool;
    /// [`crate::node::control::SOCKET_WAY_UNTIL`] is still to come.
    fn has_socket_lease(&self) -> bool;
    /// [`crate::node::control::HANDOVER_UNTIL`] is still to come.
    fn is_handing_over(&self) -> bool;
    /// `None` unless the address is this node's.
    fn address(&self, addr: &Addr) -> Option<AddressFlags>;
    /// Whether one of the lists in the `ranges` map covers the address.
    fn is_listed(&self, list: u64, addr: &Addr) -> bool;
    /// Another node's address in one family, or zero if it cannot be sent DSR packets.
    fn node_address(&self, node: NodeId, v6: bool) -> Addr;
    /// The range that has the key's port, or an empty one.
    fn port_range(&self, key: &FrontendKey) -> PortRange;
    /// Returns whether there is one.
    fn read_frontend(&self, key: &FrontendKey, into: &mut Frontend) -> bool;

    #[inline(always)]
    fn is_own_address(&self, addr: &Addr) -> bool {
        self.address(addr).is_some()
    }
}
