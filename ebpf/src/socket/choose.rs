//! Chooses a backend for the address that a call names.

use bytemuck::Zeroable;
use shunt_common::{
    Addr, Port,
    flow::{Path, Side, Tuple},
    node::AGENT_SOCKET_PRIORITY,
    policy::socket::{self as policy, Socket},
    report::{Event, Reason},
    service::FrontendKey,
};

use super::call::Call;
use crate::{maps::Maps, report, select::Choice};

#[inline(always)]
pub fn begin<const V6: bool>(call: &Call<V6>) -> Choice {
    let address = call.address();
    Choice {
        key: FrontendKey::new(address.addr, address.port, call.proto()),
        frontend: Zeroable::zeroed(),
        client: Addr::ZERO,
        client_port: Port(0),
        inside: true,
        backend: Zeroable::zeroed(),
    }
}

/// Finds the frontend, if the address is one for this socket.
#[inline(always)]
pub fn find_frontend<const V6: bool>(call: &Call<V6>, choice: &mut Choice) -> bool {
    choice.find_frontend() && {
        choice.client.head = call.netns();
        // A pod's own loopback is never a NodePort, and a socket bound to loopback can reach no backend.
        !(call.address().addr.is_loopback() && !call.is_on_host()
            || call.source().addr.is_loopback()
            || call.priority() == AGENT_SOCKET_PRIORITY)
    }
}

#[inline(always)]
pub fn is_for_this_path<const V6: bool>(call: &Call<V6>, choice: &Choice, connects: bool) -> bool {
    Maps::get().is_some_and(|maps| policy::exception(&maps, call, &choice.frontend, connects).is_none())
}

#[inline(always)]
pub fn translates_connected_udp<const V6: bool>(call: &Call<V6>) -> bool {
    Maps::get().is_some_and(|maps| policy::translates_connected_udp(&maps, call.is_on_host()))
}

#[inline(never)]
pub fn report<const V6: bool>(call: &Call<V6>, choice: &Choice, reason: Reason) {
    report::event(&Event {
        tuple: Tuple::new(call.source(), call.address(), choice.key.proto, Side::EGRESS),
        backend: choice.backend.address(),
        id: choice.frontend.id,
        ifindex: 0,
        path: Path::SOCKET,
        reason,
        _pad: 0,
    });
}
