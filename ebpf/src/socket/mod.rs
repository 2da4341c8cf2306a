//! The socket way: gives a socket a backend's address, and shows the application only the Service's.

mod call;
mod choose;
mod connect;
mod datagram;
mod fields;
mod probe;
mod tcp;

use aya_ebpf::{
    EbpfContext,
    helpers::generated::bpf_get_socket_cookie,
    macros::{cgroup_sock, cgroup_sock_addr, sock_ops},
    programs::{SockAddrContext, SockContext, SockOpsContext},
};
use call::{Call, PROCEED};
use shunt_common::wire::Proto;

use crate::maps::{BpfMap, UDP_SOCKETS};

macro_rules! hooks {
    ($($name:ident: $hook:ident => $handler:path, $v6:literal;)*) => {
        $(#[cgroup_sock_addr($hook)]
        fn $name(ctx: SockAddrContext) -> i32 {
            $handler(&Call::<$v6>::new(ctx))
        })*
    };
}

hooks! {
    shunt_connect4: connect4 => connect::connect, false;
    shunt_connect6: connect6 => connect::connect, true;
    shunt_sendmsg4: sendmsg4 => datagram::send, false;
    shunt_sendmsg6: sendmsg6 => datagram::send, true;
    shunt_recvmsg4: recvmsg4 => datagram::receive, false;
    shunt_recvmsg6: recvmsg6 => datagram::receive, true;
    shunt_peername4: getpeername4 => connect::peer_name, false;
    shunt_peername6: getpeername6 => connect::peer_name, true;
}

#[sock_ops]
fn shunt_tcp(ctx: SockOpsContext) -> u32 {
    tcp::follow(ctx.ops);
    PROCEED.cast_unsigned()
}

#[cgroup_sock(sock_release)]
fn shunt_release(ctx: SockContext) -> i32 {
    // SAFETY: the context is valid during the hook.
    let is_udp = unsafe { (*ctx.sock).protocol } == u32::from(Proto::UDP.0);
    if is_udp && connect::translates_udp() {
        // SAFETY: the helper takes the hook's context.
        UDP_SOCKETS.delete(&unsafe { bpf_get_socket_cookie(ctx.as_ptr()) });
    }
    PROCEED
}
