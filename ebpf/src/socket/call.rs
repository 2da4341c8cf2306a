//! The system call that a socket hook interrupts, in terms that are the same for both families.

use core::{ffi::c_void, ptr::write_volatile};

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_ESTABLISHED, bpf_sock},
    helpers::generated as helpers,
    programs::SockAddrContext,
};
use shunt_common::{
    Addr, AddrPort, Port,
    health::Connection,
    node::{AGENT_SOCKET_PRIORITY, AddrPair},
    policy::socket::Socket,
    service::{Translation, Translations},
    wire::Proto,
};

use super::{
    fields::{field, words},
    probe,
};
use crate::maps::{CONFIG, CONNECTED, CONNECTIONS, DATAGRAMS};

/// What a hook returns to let the call go on.
pub const PROCEED: i32 = 1;
const ECONNREFUSED: i32 = 111;

/// `context` is that of a connect hook, or of the sockops program.
#[inline(always)]
pub fn set_priority(context: *mut c_void, mut priority: u32) {
    const SOL_SOCKET: i32 = 1;
    const SO_PRIORITY: i32 = 12;
    // SAFETY: the context is the hook's, and the value comes with its size.
    unsafe { helpers::bpf_setsockopt(context, SOL_SOCKET, SO_PRIORITY, (&raw mut priority).cast(), 4) };
}

pub struct Call<const V6: bool>(SockAddrContext);

impl<const V6: bool> Call<V6> {
    #[inline(always)]
    pub fn new(ctx: SockAddrContext) -> Self {
        Self(ctx)
    }

    #[inline(always)]
    fn socket(&self) -> *mut bpf_sock {
        field!(self.0.sock_addr, __bindgen_anon_1.sk)
    }

    /// The address that the call names.
    #[inline(always)]
    pub fn address(&self) -> AddrPort {
        let ctx = self.0.sock_addr;
        let addr = if V6 { Addr::v6(words!(ctx, user_ip6)) } else { Addr::v4(field!(ctx, user_ip4)) };
        AddrPort::new(addr, Port(field!(ctx, user_port) as u16))
    }

    #[inline(always)]
    pub fn set_address(&self, address: &AddrPort) {
        let (ctx, [a, b, c, d]) = (self.0.sock_addr, address.addr.words());
        // SAFETY: the context is valid during the hook, and these fields are writable in hooks of this family.
        unsafe {
            if V6 {
                write_volatile(&raw mut (*ctx).user_ip6[0], a);
                write_volatile(&raw mut (*ctx).user_ip6[1], b);
                write_volatile(&raw mut (*ctx).user_ip6[2], c);
                write_volatile(&raw mut (*ctx).user_ip6[3], d);
            } else {
                write_volatile(&raw mut (*ctx).user_ip4, d);
            }
            write_volatile(&raw mut (*ctx).user_port, address.port.0.into());
        }
    }

    /// What the socket is bound to so far.
    #[inline(always)]
    pub fn source(&self) -> AddrPort {
        let socket = self.socket();
        let addr = if V6 { Addr::v6(words!(socket, src_ip6)) } else { Addr::v4(field!(socket, src_ip4)) };
        AddrPort::new(addr, Port::new(field!(socket, src_port) as u16))
    }

    /// The kernel still chooses the port, and also the address if it refuses this one.
    #[inline(never)]
    pub fn bind(&self, addresses: &AddrPair) {
        const AF_INET: u32 = 2;
        const AF_INET6: u32 = 10;
        let [a, b, c, d] = addresses.of(!self.address().addr.is_v4()).words();
        let (mut name, len) = if V6 { ([AF_INET6, 0, a, b, c, d, 0], 28) } else { ([AF_INET, d, 0, 0, 0, 0, 0], 16) };
        // SAFETY: the context is a connect hook's, and `name` is a `sockaddr` of at least this length.
        unsafe { helpers::bpf_bind(self.0.sock_addr, name.as_mut_ptr().cast(), len) };
    }

    #[inline(always)]
    pub fn is_connected(&self) -> bool {
        field!(self.socket(), state) == BPF_TCP_ESTABLISHED
    }

    #[inline(always)]
    pub fn priority(&self) -> u32 {
        field!(self.socket(), priority)
    }

    #[inline(always)]
    pub fn set_priority(&self, priority: u32) {
        set_priority(self.0.as_ptr(), priority);
    }

    /// Something in the socket's own network namespace listens at this address.
    #[inline(never)]
    pub fn has_listener_at(&self, address: &AddrPort) -> bool {
        let ([a, b, c, d], ports) = (address.addr.words(), u32::from(address.port.0) << 16);
        let mut tuple = [0, 0, 0, 0, a, b, c, d, ports];
        let (netns, at) = (i64::from(BPF_F_CURRENT_NETNS).cast_unsigned(), tuple.as_mut_ptr());
        // SAFETY: the context is the hook's, each tuple comes with its size, and the socket is released.
        unsafe {
            let socket = if address.addr.is_v4() {
                helpers::bpf_sk_lookup_tcp(self.0.as_ptr(), [0, d, ports].as_mut_ptr().cast(), 12, netns, 0)
            } else {
                helpers::bpf_sk_lookup_tcp(self.0.as_ptr(), at.cast(), 36, netns, 0)
            };
            !socket.is_null() && {
                helpers::bpf_sk_release(socket.cast());
                true
            }
        }
    }

    #[inline(always)]
    pub fn netns(&self) -> u64 {
        // SAFETY: the helper takes the hook's context.
        unsafe { helpers::bpf_get_netns_cookie(self.0.as_ptr()) }
    }

    #[inline(always)]
    pub fn cookie(&self) -> u64 {
        // SAFETY: the helper takes the hook's context.
        unsafe { helpers::bpf_get_socket_cookie(self.0.as_ptr()) }
    }

    /// Fails the call as a closed port would. The default, EPERM, makes kernel NFS clients spin.
    #[inline(always)]
    pub fn reject(&self) -> i32 {
        // SAFETY: the helper takes a plain number.
        unsafe { helpers::bpf_set_retval(-ECONNREFUSED) };
        0
    }

    #[inline(always)]
    pub fn connection(&self) -> Option<&'static mut Translation> {
        // SAFETY: the storage lives as long as the socket, and the verifier holds the program to its bounds.
        unsafe { CONNECTED.get_ptr_mut(&self.0).as_mut() }
    }

    #[inline(always)]
    pub fn connection_or_new(&self) -> Option<&'static mut Translation> {
        // SAFETY: as in `connection`; new storage is zeroed.
        unsafe { CONNECTED.get_or_insert_ptr_mut(&self.0, None).as_mut() }
    }

    #[inline(always)]
    pub fn tcp(&self) -> Option<&'static mut Connection> {
        // SAFETY: as in `connection`.
        unsafe { CONNECTIONS.get_ptr_mut(&self.0).as_mut() }
    }

    #[inline(always)]
    pub fn tcp_or_new(&self) -> Option<&'static mut Connection> {
        // SAFETY: as in `connection`; new storage is zeroed.
        unsafe { CONNECTIONS.get_or_insert_ptr_mut(&self.0, None).as_mut() }
    }

    #[inline(always)]
    pub fn datagrams(&self) -> Option<&'static mut Translations> {
        // SAFETY: as in `connection`.
        unsafe { DATAGRAMS.get_ptr_mut(&self.0).as_mut() }
    }

    /// Drops what is known of the socket's earlier peers.
    #[inline(always)]
    pub fn forget(&self) {
        // SAFETY: the socket is the hook's own, and no reference into its storage is held.
        unsafe {
            let _ = CONNECTED.delete(self.socket());
            if self.proto() == Proto::UDP {
                let _ = DATAGRAMS.delete(self.socket());
            } else {
                let _ = CONNECTIONS.delete(self.socket());
            }
        }
    }
}

impl<const V6: bool> Socket for Call<V6> {
    #[inline(always)]
    fn proto(&self) -> Proto {
        // MPTCP's number does not fit; its subflows come here as TCP.
        Proto(u8::try_from(field!(self.0.sock_addr, protocol)).unwrap_or(0))
    }

    #[inline(always)]
    fn is_on_host(&self) -> bool {
        CONFIG.get(0).is_some_and(|config| config.host_netns == self.netns())
    }

    #[inline(always)]
    fn is_bound(&self) -> bool {
        let source = self.source();
        source.port != Port(0) || !source.addr.is_unspecified()
    }

    #[inline(always)]
    fn has_own_route(&self) -> bool {
        !self.source().addr.is_unspecified() || field!(self.socket(), bound_dev_if) | field!(self.socket(), mark) != 0
    }

    #[inline(always)]
    fn meets_output_hooks(&self) -> bool {
        probe::has_output_hooks(self.socket(), self.address().addr.is_v4())
    }

    #[inline(always)]
    fn is_mptcp(&self) -> bool {
        probe::is_mptcp_subflow(self.socket())
    }

    #[inline(always)]
    fn is_agents(&self) -> bool {
        self.priority() == AGENT_SOCKET_PRIORITY && self.is_on_host()
    }
}
