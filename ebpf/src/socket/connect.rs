//! Sockets that have one peer.

use shunt_common::{
    flow::Path,
    health::{WatchFlags, client_id},
    netfilter::Directive,
    node::ConfigFlags,
    policy::socket::{self as policy, Socket},
    report::Reason,
    service::{Algorithm, BackendFlags, FrontendFlags, FrontendKind, Translation},
    wire::Proto,
};

use super::{
    call::{Call, PROCEED},
    choose,
};
use crate::{
    health,
    maps::{self, BpfMap, Maps, UDP_SOCKETS},
    select::Choice,
};

#[inline(always)]
pub fn connect<const V6: bool>(call: &Call<V6>) -> i32 {
    let (proto, Some(maps)) = (call.proto(), Maps::get()) else { return PROCEED };
    if proto != Proto::TCP && proto != Proto::UDP {
        return PROCEED;
    }
    call.forget();
    if proto == Proto::UDP {
        // Policy would say so too, after a lookup.
        if !translates_udp() {
            return PROCEED;
        }
        UDP_SOCKETS.delete(&call.cookie());
    }
    let mut choice = choose::begin(call);
    if !choose::find_frontend(call, &mut choice)
        || policy::exception(&maps, call, (&choice.key, &choice.frontend)).is_some()
    {
        return PROCEED;
    }
    let needs_netfilter = proto == Proto::TCP && policy::needs_netfilter(&maps, call, &choice.frontend);
    // The node's socket can tell netfilter its backend only by its priority. If its own cannot be kept meanwhile,
    // netfilter chooses.
    if call.is_on_host() && if needs_netfilter { call.priority() > 0xffff } else { call.source().addr.is_loopback() } {
        return PROCEED;
    }
    if let Some(reason) = choose::pick(&mut choice) {
        choose::report(call, &choice, Path::SOCKET, reason);
        return call.reject();
    }
    if proto == Proto::TCP {
        connect_tcp(call, &mut choice, needs_netfilter);
        if needs_netfilter && call.is_on_host() && policy::needs_nodes_address(&maps, call, &choice.frontend) {
            call.bind(&maps.0.node);
        }
    } else if let Some(slot) = call.connection_or_new() {
        choose::report(call, &choice, Path::SOCKET, Reason(0));
        *slot = Translation { frontend: call.address(), backend: choice.backend.address() };
        call.set_address(&slot.backend);
        // The agent finds stale sockets by this copy: the kernel shows it no UDP socket's storage.
        UDP_SOCKETS.put(&call.cookie(), slot);
        health::count_new_flow(choice.member_key());
    }
    PROCEED
}

/// Where netfilter translates, the ingress program reads the backend from the socket of a pod's SYN. With no memory
/// for the socket's storage, that program chooses.
#[inline(always)]
fn connect_tcp<const V6: bool>(call: &Call<V6>, choice: &mut Choice, needs_netfilter: bool) {
    let Some(connection) = call.tcp_or_new() else { return };
    (connection.backend, connection.client) = (*choice.member_key(), client_id(&choice.client));
    let (backend, is_on_host) = (&connection.backend.address, call.is_on_host());
    // No helper tells a pod's address. A sibling that listens on the same port takes the stack needlessly.
    let may_be_itself =
        !is_on_host && choice.backend.flags.contains(BackendFlags::LOCAL) && call.has_listener_at(backend);
    let path = match needs_netfilter || may_be_itself {
        false => Path::SOCKET,
        true if is_on_host => Path::NODE,
        true => Path::STACK,
    };
    choose::report(call, choice, path, Reason(0));
    connection.translation = Translation { frontend: call.address(), backend: call.address() };
    connection.watch.flags.set(WatchFlags::FAILOVER, choice.frontend.has(FrontendFlags::FAILOVER));
    connection.watch.flags.set(WatchFlags::FROM_NODE, is_on_host);
    // The kernel's conntrack has the other open connections, but the programs cannot count them there.
    if path == Path::SOCKET || choice.frontend.algorithm == Algorithm::LEAST_CONNECTIONS {
        connection.watch.flags |= WatchFlags::WATCHED;
    }
    if path == Path::SOCKET {
        connection.watch.flags.set(WatchFlags::TO_CLUSTER_IP, choice.frontend.kind == FrontendKind::CLUSTER_IP);
        connection.translation.backend = *backend;
        call.set_address(backend);
    } else if is_on_host && let Some(id) = maps::backend_id(backend) {
        connection.watch.priority = call.priority() as u16;
        call.set_priority(Directive::of(id).with(Directive::MASQUERADE, true).0);
    }
}

#[inline(always)]
pub fn peer_name<const V6: bool>(call: &Call<V6>) -> i32 {
    // Layout 1's programs kept a TCP socket's translation where a UDP socket's is.
    if let Some(translation) = call.tcp().map(|tcp| &mut tcp.translation).or_else(|| call.connection())
        && translation.backend == call.address()
    {
        call.set_address(&translation.frontend);
    }
    PROCEED
}

#[inline(always)]
pub fn translates_udp() -> bool {
    Maps::get().is_some_and(|maps| maps.0.flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP))
}
