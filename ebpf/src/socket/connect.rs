//! Sockets that have one peer.

use shunt_common::{
    health::client_id,
    policy::socket::{self as policy, Socket},
    report::Reason,
    service::Translation,
    wire::Proto,
};

use super::{
    call::{Call, PROCEED},
    choose,
};
use crate::{
    health,
    maps::{Maps, Table, UDP_SOCKETS},
};

#[inline(always)]
pub fn connect<const V6: bool>(call: &Call<V6>) -> i32 {
    let proto = call.proto();
    if proto != Proto::TCP && proto != Proto::UDP {
        return PROCEED;
    }
    call.forget();
    if proto == Proto::UDP {
        if lists_udp_sockets() {
            UDP_SOCKETS.delete(&call.cookie());
        }
        // Policy would say so too, after a lookup.
        if !choose::translates_connected_udp(call) {
            return PROCEED;
        }
    }
    let mut choice = choose::begin(call);
    if !choose::find_frontend(call, &mut choice) || !choose::is_for_this_path(call, &choice, true) {
        return PROCEED;
    }
    let reason = choose::pick(&mut choice);
    choose::report(call, &choice, reason.unwrap_or(Reason(0)));
    if reason.is_some() {
        return call.reject();
    }
    // With no memory for the original address, the packet path keeps the translation invisible.
    let frontend = call.address();
    if proto == Proto::TCP {
        if let Some(connection) = call.tcp_or_new() {
            (connection.backend, connection.client) = (*choice.member_key(), client_id(&choice.client));
            connection.translation = Translation { frontend, backend: connection.backend.address };
            call.set_address(&connection.backend.address);
        }
    } else if let Some(slot) = call.connection_or_new() {
        *slot = Translation { frontend, backend: choice.backend.address() };
        call.set_address(&slot.backend);
        // The agent finds stale sockets by this copy: the kernel shows it no UDP socket's storage.
        UDP_SOCKETS.put(&call.cookie(), slot);
        health::count_new_flow(choice.member_key());
    }
    PROCEED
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
pub fn lists_udp_sockets() -> bool {
    Maps::get().is_some_and(|maps| policy::translates_connected_udp(&maps, true))
}
