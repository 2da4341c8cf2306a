//! What the connect hook does with a socket that names a frontend.
//!
//! It translates only where the result is what kube-proxy's would be. All other sockets take the stack.

use super::tables::Tables;
use crate::{
    node::ConfigFlags,
    service::{Frontend, FrontendFlags, FrontendKey, FrontendKind},
    wire::Proto,
};

/// A socket that is about to connect.
pub trait Socket {
    fn proto(&self) -> Proto;
    /// It is in the node's network namespace, not a pod's.
    fn is_on_host(&self) -> bool;
    /// To an address or a port.
    fn is_bound(&self) -> bool;
    /// The application has chosen its way out, by an address, a device or a mark.
    fn has_own_route(&self) -> bool;
    /// Its namespace has netfilter output hooks, as for a sidecar.
    fn meets_output_hooks(&self) -> bool;
    /// The hooks see only the subflow, so they could not hide the backend from the application.
    fn is_mptcp(&self) -> bool;
    /// It must reach the API server on a node with no route to its ClusterIP, and before there is any lease.
    fn is_agents(&self) -> bool;
}

/// Why the hook does nothing for a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exception {
    /// By `--socket-lb`.
    Disabled,
    /// SCTP; and UDP, unless `--connected-udp socket` is given.
    Protocol,
    /// They need the source address, which is chosen after the hook.
    SourceRanges,
    /// Its backends have no port of their own.
    PortRange,
    /// Affinity must hold across connected and unconnected sockets, so they take the same way.
    UdpAffinity,
    /// A pod's own routes and rules must see the Service's address, as they do under kube-proxy.
    OwnRouting,
    /// NodeLocal DNSCache takes over a ClusterIP by giving it to the node, and keeping netfilter away from it.
    OwnAddress,
    Draining,
}

#[inline(always)]
pub fn exception(
    tables: &impl Tables,
    socket: &impl Socket,
    (key, frontend): (&FrontendKey, &Frontend),
) -> Option<Exception> {
    let (flags, is_on_host, is_udp) = (tables.config().flags, socket.is_on_host(), socket.proto() == Proto::UDP);
    let balanced = if is_on_host { ConfigFlags::BALANCE_HOST_SOCKETS } else { ConfigFlags::BALANCE_POD_SOCKETS };
    Some(if !flags.contains(balanced) {
        Exception::Disabled
    } else if socket.proto() != Proto::TCP && !(is_udp && flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP)) {
        Exception::Protocol
    } else if frontend.has(FrontendFlags::SOURCE_RANGES) {
        Exception::SourceRanges
    } else if frontend.has(FrontendFlags::PORT_RANGE) {
        Exception::PortRange
    } else if is_udp && frontend.affinity != 0 {
        Exception::UdpAffinity
    } else if !is_on_host
        && (socket.has_own_route() || flags.contains(ConfigFlags::SKIP_PODS_WITH_HOOKS) && socket.meets_output_hooks())
    {
        Exception::OwnRouting
    } else if frontend.kind == FrontendKind::CLUSTER_IP && tables.is_own_address(&key.addr) {
        Exception::OwnAddress
    } else if tables.is_draining() {
        Exception::Draining
    } else {
        return None;
    })
}

/// Whether the hook only chooses a TCP socket's backend, and netfilter translates.
///
/// A bound socket's source may not suit the backend, or may be in use with it already. The node's own sockets need no
/// masquerade otherwise: they get the very address that it would give them.
#[inline(always)]
pub fn needs_netfilter(tables: &impl Tables, socket: &impl Socket, frontend: &Frontend) -> bool {
    let is_masqueraded = frontend.kind != FrontendKind::CLUSTER_IP && !frontend.has(FrontendFlags::LOCAL_POLICY);
    socket.is_bound()
        || is_masqueraded && !socket.is_on_host()
        || socket.is_mptcp()
        || may_collide_in_ipvs(tables, frontend)
        || must_show_nat(tables) && !socket.is_agents()
}

/// IPVS knows the node's call to a node port by the node's address, which a direct connection has too. The node calls
/// any other frontend from that frontend's own address. Once IPVS is back, any of its calls may be to a node port.
#[inline(always)]
pub fn may_collide_in_ipvs(tables: &impl Tables, frontend: &Frontend) -> bool {
    tables.config().flags.contains(ConfigFlags::BESIDE_IPVS)
        && (frontend.kind == FrontendKind::NODE_PORT || tables.is_handing_over())
}

/// For a socket of the node that netfilter translates. The kernel would give it the frontend's address from IPVS's
/// device, and so it would hang once that device is removed.
#[inline(always)]
pub fn needs_nodes_address(tables: &impl Tables, socket: &impl Socket, frontend: &Frontend) -> bool {
    tables.config().flags.contains(ConfigFlags::BESIDE_IPVS)
        && !may_collide_in_ipvs(tables, frontend)
        && !socket.is_bound()
}

/// Some firewall rule may name a Service's address, or ask whether a flow was translated.
#[inline(always)]
pub fn must_show_nat(tables: &impl Tables) -> bool {
    tables.config().flags.contains(ConfigFlags::SOCKET_WAY_IS_LEASED) && !tables.has_socket_lease()
}
