//! The socket path: gives a socket a backend's address, and shows the application only the Service's.

mod call;
mod datagram;
mod namespace;

use aya_ebpf::{
    EbpfContext,
    helpers::generated::bpf_get_socket_cookie,
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use bytemuck::Zeroable;
use call::Call;
use shunt_common::{
    Addr, Peer, Port,
    flow::{Path, Side, Tuple},
    node::{AGENT_SOCKET_PRIORITY, ConfigFlags},
    report::{Event, Reason},
    routing::RoutingFlags,
    service::{FrontendFlags, FrontendKey, Translation},
    wire::Proto,
};

use crate::{
    maps::{self, Table, UDP_SOCKETS},
    report,
    select::Choice,
};

const PROCEED: i32 = 1;

macro_rules! hooks {
    ($($name:ident: $hook:ident => $handler:path, $v6:literal;)*) => {
        $(#[cgroup_sock_addr($hook)]
        fn $name(ctx: SockAddrContext) -> i32 {
            $handler(&Call::<$v6>::new(ctx))
        })*
    };
}

hooks! {
    shunt_connect4: connect4 => connect, false;
    shunt_connect6: connect6 => connect, true;
    shunt_sendmsg4: sendmsg4 => datagram::send, false;
    shunt_sendmsg6: sendmsg6 => datagram::send, true;
    shunt_recvmsg4: recvmsg4 => datagram::receive, false;
    shunt_recvmsg6: recvmsg6 => datagram::receive, true;
    shunt_peername4: getpeername4 => peer_name, false;
    shunt_peername6: getpeername6 => peer_name, true;
}

#[inline(always)]
fn connect<const V6: bool>(call: &Call<V6>) -> i32 {
    let proto = call.proto();
    if proto != Proto::TCP && proto != Proto::UDP {
        return PROCEED;
    }
    call.forget();
    // Left alone, a connected UDP socket takes the packet path, where it can follow a replaced backend.
    if proto == Proto::UDP {
        if translates_any_connected_udp() {
            UDP_SOCKETS.delete(&call.cookie());
        }
        if !translates_connected_udp(call) {
            return PROCEED;
        }
    }
    let mut choice = Choice::zeroed_for(call.peer(), proto);
    if !is_for_this_path(call, &mut choice) || !takes_new_flows(call, &choice) {
        return PROCEED;
    }
    if !pick(call, &mut choice) {
        return call.refuse();
    }
    // With no memory for the original address, the packet path keeps the translation invisible.
    if let Some(slot) = call.connection_or_new() {
        *slot = Translation { frontend: call.peer(), backend: choice.backend.peer() };
        call.set_peer(&slot.backend);
        if proto == Proto::UDP {
            // The agent finds stale sockets by this copy: the kernel shows it no UDP socket's storage.
            UDP_SOCKETS.put(&call.cookie(), slot);
        }
    }
    PROCEED
}

#[cgroup_sock(sock_release)]
fn shunt_release(ctx: SockContext) -> i32 {
    // SAFETY: the context is valid during the hook.
    let is_udp = unsafe { (*ctx.sock).protocol } == u32::from(Proto::UDP.0);
    if is_udp && translates_any_connected_udp() {
        // SAFETY: the helper takes the hook's context.
        UDP_SOCKETS.delete(&unsafe { bpf_get_socket_cookie(ctx.as_ptr()) });
    }
    PROCEED
}

#[inline(always)]
fn peer_name<const V6: bool>(call: &Call<V6>) -> i32 {
    if let Some(translation) = call.connection()
        && translation.backend == call.peer()
    {
        call.set_peer(&translation.frontend);
    }
    PROCEED
}

#[inline(always)]
fn translates_connected_udp<const V6: bool>(call: &Call<V6>) -> bool {
    maps::config().is_some_and(|config| {
        config.flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP)
            || maps::routing_has(RoutingFlags::HOST_UDP_AT_SOCKET) && call.netns() == config.host_netns
    })
}

#[inline(always)]
fn translates_any_connected_udp() -> bool {
    maps::config().is_some_and(|config| config.flags.contains(ConfigFlags::TRANSLATE_CONNECTED_UDP))
        || maps::routing_has(RoutingFlags::HOST_UDP_AT_SOCKET)
}

impl Choice {
    #[inline(always)]
    fn zeroed_for(peer: Peer, proto: Proto) -> Self {
        Self {
            key: FrontendKey::new(peer.addr, peer.port, proto),
            frontend: Zeroable::zeroed(),
            client: Addr::ZERO,
            client_port: Port(0),
            inside: true,
            backend: Zeroable::zeroed(),
        }
    }
}

/// Finds the frontend, and says whether a socket hook knows enough to serve it.
#[inline(always)]
fn is_for_this_path<const V6: bool>(call: &Call<V6>, choice: &mut Choice) -> bool {
    // Source ranges need the source address, which is chosen only after this hook.
    choice.find_frontend() && !choice.frontend.flags.contains(FrontendFlags::SOURCE_RANGES) && {
        let Some(config) = maps::config() else { return false };
        choice.client.head = call.netns();
        // A pod's own loopback is never a NodePort, and a socket bound to loopback can reach no backend.
        !(choice.client.head != config.host_netns && call.peer().addr.is_loopback()
            || call.source().addr.is_loopback()
            || call.priority() == AGENT_SOCKET_PRIORITY)
    }
}

#[inline(always)]
fn takes_new_flows<const V6: bool>(call: &Call<V6>, choice: &Choice) -> bool {
    maps::config().is_some_and(|config| {
        if choice.client.head == config.host_netns {
            return config.flags.contains(ConfigFlags::BALANCE_HOST_SOCKETS);
        }
        // A pod's own routes and rules must see the Service's address, as they do under kube-proxy.
        config.flags.contains(ConfigFlags::BALANCE_POD_SOCKETS)
            && !call.has_own_route()
            && !(config.flags.contains(ConfigFlags::SKIP_PODS_WITH_HOOKS) && call.meets_output_hooks())
    }) && !maps::is_draining()
}

/// Chooses a backend, and reports the outcome.
#[inline(always)]
fn pick<const V6: bool>(call: &Call<V6>, choice: &mut Choice) -> bool {
    let reason = choice.pick().err().unwrap_or(Reason(0));
    report_choice(call, choice, reason);
    reason == Reason(0)
}

#[inline(never)]
fn report_choice<const V6: bool>(call: &Call<V6>, choice: &Choice, reason: Reason) {
    report::event(&Event {
        tuple: Tuple::new(call.source(), call.peer(), choice.key.proto, Side::EGRESS),
        backend: choice.backend.peer(),
        id: choice.frontend.id,
        ifindex: 0,
        path: Path::SOCKET,
        reason,
        _pad: 0,
    });
}
