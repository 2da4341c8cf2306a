//! Follows a TCP socket that a hook has given a backend, from its SYN to its close.

use core::{
    ffi::c_void,
    ptr::{from_ref, null_mut},
};

use aya_ebpf::{
    bindings::{
        BPF_SOCK_OPS_RTO_CB, BPF_SOCK_OPS_RTO_CB_FLAG, BPF_SOCK_OPS_STATE_CB, BPF_SOCK_OPS_STATE_CB_FLAG,
        BPF_SOCK_OPS_TCP_CONNECT_CB, BPF_TCP_CLOSE, BPF_TCP_ESTABLISHED, BPF_TCP_SYN_SENT, bpf_sock_ops,
    },
    helpers::generated as helpers,
};
use bytemuck::Zeroable;
use shunt_common::{
    Addr, Port,
    health::{Connection, Handshake, WatchFlags},
    netfilter::Directive,
    report::Event,
};

use super::{
    call,
    fields::{field, words},
    probe,
};
use crate::{
    health::{self, Attempt},
    maps::{self, CONNECTIONS},
    report,
};

/// The kernel calls this several times for every TCP connection, so other people's leave at once.
#[inline(always)]
pub fn follow(ops: *mut bpf_sock_ops) {
    let operation = field!(ops, op);
    if !matches!(operation, BPF_SOCK_OPS_TCP_CONNECT_CB | BPF_SOCK_OPS_RTO_CB | BPF_SOCK_OPS_STATE_CB) {
        return;
    }
    // For a change of state, `state` is still the old one.
    let (is_opening, next) = (field!(ops, state) == BPF_TCP_SYN_SENT, field!(ops, __bindgen_anon_1.args[1]));
    let closes = operation == BPF_SOCK_OPS_STATE_CB && next == BPF_TCP_CLOSE;
    let socket = field!(ops, __bindgen_anon_2.sk);
    if !(is_opening || closes) || socket.is_null() {
        return;
    }
    let Some(connection) = storage(socket.cast()) else { return };
    if operation == BPF_SOCK_OPS_TCP_CONNECT_CB {
        return begin(ops, connection);
    }
    if is_opening {
        let seen = match operation {
            BPF_SOCK_OPS_RTO_CB => Handshake::TIMEOUT,
            _ if next == BPF_TCP_ESTABLISHED => Handshake::CONNECTED,
            _ if !closes => return,
            // A reset or an ICMP error has come. Otherwise the application has closed the socket, or shut it down.
            _ if field!(ops, segs_in) != 0 || probe::has_error(socket) => Handshake::REFUSED,
            _ => Handshake::UNKNOWN,
        };
        conclude(ops, connection, seen);
        if operation == BPF_SOCK_OPS_STATE_CB && Directive(field!(socket, priority)).is_ours() {
            call::set_priority(ops.cast(), connection.watch.priority.into());
        }
    }
    if closes {
        health::deactivate(&connection.backend, &mut connection.watch);
    }
}

#[inline(always)]
fn storage(socket: *mut c_void) -> Option<&'static mut Connection> {
    let map = from_ref(&CONNECTIONS).cast_mut().cast();
    // SAFETY: the storage lives as long as the socket, and has the map's type.
    unsafe { helpers::bpf_sk_storage_get(map, socket, null_mut(), 0).cast::<Connection>().as_mut() }
}

#[inline(always)]
fn begin(ops: *mut bpf_sock_ops, connection: &mut Connection) {
    // Other programs may have asked for callbacks too.
    let flags = field!(ops, bpf_sock_ops_cb_flags) | BPF_SOCK_OPS_RTO_CB_FLAG | BPF_SOCK_OPS_STATE_CB_FLAG;
    // SAFETY: the helper takes the hook's context.
    unsafe { helpers::bpf_sock_ops_cb_flags_set(ops, flags.cast_signed()) };
    connection.opened_at = maps::now();
    if let Some(health) = health::count_new_flow(&connection.backend) {
        health::expect_answer(health, &connection.backend, connection.watch.flags);
        if connection.watch.flags.contains(WatchFlags::WATCHED) {
            health::activate(health, &mut connection.watch);
        }
    }
    tell_monitors(ops, connection, Handshake::UNKNOWN);
}

#[inline(always)]
fn conclude(ops: *mut bpf_sock_ops, connection: &mut Connection, seen: Handshake) {
    let attempt = Attempt { backend: &connection.backend, client: connection.client, opened_at: connection.opened_at };
    let news = attempt.conclude(&mut connection.watch, seen);
    if news != Handshake::UNKNOWN {
        tell_monitors(ops, connection, news);
    }
}

#[inline(always)]
fn tell_monitors(ops: *mut bpf_sock_ops, connection: &Connection, handshake: Handshake) {
    if report::is_monitored() {
        // SAFETY: the helper takes the hook's context.
        let socket = unsafe { helpers::bpf_get_socket_cookie(ops.cast()) };
        let mut event = Event { socket, is_sequel: 1, handshake, ..Event::zeroed() };
        let (v4, v6) = (field!(ops, local_ip4), words!(ops, local_ip6));
        event.tuple.src = if connection.backend.address.addr.is_v4() { Addr::v4(v4) } else { Addr::v6(v6) };
        event.tuple.src_port = Port::new(field!(ops, local_port) as u16);
        report::publish(&event);
    }
}
