//! Which sockets the socket hooks translate. The rest take the packet path.

use super::tables::Tables;
use crate::{
    node::ConfigFlags,
    routing::RoutingFlags,
    service::{Frontend, FrontendFlags},
    wire::Proto,
};

/// A socket that names a frontend.
pub trait Socket {
    fn proto(&self) -> Proto;
    /// It is in the node's network namespace, not a pod's.
    fn is_on_host(&self) -> bool;
    /// The application has chosen its way out, by an address, a device or a mark.
    fn has_own_route(&self) -> bool;
    /// Its namespace has netfilter output hooks, as for a sidecar.
    fn meets_output_hooks(&self) -> bool;
    /// It is an MPTCP subflow, or has `IP_RECVERR`: no hook could hide the backend from its application.
    fn would_show_backend(&self) -> bool;
}

/// Why a socket is left to the packet path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exception {
    Protocol,
    /// By `--socket-lb`.
    Disabled,
    /// They need the source address, which is chosen after the hook.
    SourceRanges,
    /// On the packet path it can follow a replaced backend.
    ConnectedUdp,
    /// Affinity must hold across connected and unconnected sockets, so they take the same path.
    UdpAffinity,
    /// A pod's own routes and rules must see the Service's address, as they do under kube-proxy.
    OwnRouting,
    ShowsBackend,
    Draining,
}

#[inline(always)]
pub fn translates_connected_udp(tables: &impl Tables, is_on_host: bool) -> bool {
    tables.config().flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP)
        || is_on_host && tables.routing().contains(RoutingFlags::HOST_UDP_AT_SOCKET)
}

/// What keeps a socket hook from giving this socket a backend, if anything does.
#[inline(always)]
pub fn exception(tables: &impl Tables, socket: &impl Socket, frontend: &Frontend, connects: bool) -> Option<Exception> {
    let (flags, is_on_host, is_udp) = (tables.config().flags, socket.is_on_host(), socket.proto() == Proto::UDP);
    let needs_packets = is_udp && !translates_connected_udp(tables, is_on_host);
    let balanced = if is_on_host { ConfigFlags::BALANCE_HOST_SOCKETS } else { ConfigFlags::BALANCE_POD_SOCKETS };
    Some(if !flags.contains(balanced) {
        Exception::Disabled
    } else if !is_udp && socket.proto() != Proto::TCP {
        Exception::Protocol
    } else if frontend.has(FrontendFlags::SOURCE_RANGES) {
        Exception::SourceRanges
    } else if needs_packets && frontend.affinity != 0 {
        Exception::UdpAffinity
    } else if needs_packets && connects {
        Exception::ConnectedUdp
    } else if !is_on_host
        && (socket.has_own_route() || flags.contains(ConfigFlags::SKIP_PODS_WITH_HOOKS) && socket.meets_output_hooks())
    {
        Exception::OwnRouting
    } else if (!is_udp || needs_packets) && socket.would_show_backend() {
        // Where connected UDP is translated here, the packet path is no choice for any UDP.
        Exception::ShowsBackend
    } else if tables.is_draining() {
        Exception::Draining
    } else {
        return None;
    })
}
