//! Reads what no helper tells of a socket, at offsets that the agent finds in the kernel's BTF.

use core::ptr::read_volatile;

use aya_ebpf::{
    bindings::bpf_sock,
    helpers::{bpf_probe_read_kernel, generated as helpers},
};
use shunt_common::offsets::{HookOffsets, KernelOffsets};

/// The agent fills this in. While a part of it is zero, the verifier removes the code that needs that part.
#[unsafe(no_mangle)]
static KERNEL_OFFSETS: KernelOffsets = KernelOffsets {
    hooks: HookOffsets { net: 0, v4_output_hooks: 0, v6_output_hooks: 0, only_ops: 0, priority: 0 },
    has_mptcp: 0,
    socket_error: 0,
};

macro_rules! offsets {
    ($($path:tt)+) => {
        // SAFETY: a static is valid to read. Volatile keeps the compiler from assuming the zeros.
        unsafe { read_volatile(&raw const KERNEL_OFFSETS.$($path)+) }
    };
}

/// The priority of the hook that SELinux or Smack puts in every namespace.
const NF_IP_PRI_SELINUX_FIRST: i32 = -225;

/// The socket's pod has netfilter rules for its own packets, as one with a sidecar or a cluster inside it does.
#[inline(never)]
pub fn has_output_hooks(socket: *mut bpf_sock, v4: bool) -> bool {
    count_hooks(socket, v4).is_some_and(|count| count > 0)
}

#[inline(always)]
fn count_hooks(socket: *mut bpf_sock, v4: bool) -> Option<u16> {
    let offsets = offsets!(hooks);
    if offsets.net == 0 {
        return None;
    }
    let net = read(address_of(socket)?, offsets.net)?;
    let hooks = read(net, if v4 { offsets.v4_output_hooks } else { offsets.v6_output_hooks }).filter(|&at| at != 0)?;
    match read(hooks, 0)? {
        1 if read::<i32>(read(hooks, offsets.only_ops)?, offsets.priority)? == NF_IP_PRI_SELINUX_FIRST => None,
        count => Some(count),
    }
}

/// The hooks see only the subflow, and the application asks its parent for the peer's address.
#[inline(always)]
pub fn is_mptcp_subflow(socket: *mut bpf_sock) -> bool {
    // SAFETY: the socket is the hook's own.
    offsets!(has_mptcp) != 0 && !unsafe { helpers::bpf_skc_to_mptcp_sock(socket.cast()) }.is_null()
}

/// The socket has an error that its application is yet to read. Without BTF, none is seen.
#[inline(always)]
pub fn has_error(socket: *mut bpf_sock) -> bool {
    let offset = offsets!(socket_error);
    offset != 0 && address_of(socket).and_then(|at| read::<i32>(at, offset)).is_some_and(|error| error != 0)
}

/// The verifier allows no arithmetic on a socket's pointer, but does on a copy that a helper made.
#[inline(always)]
fn address_of(socket: *mut bpf_sock) -> Option<u64> {
    read(&raw const socket as u64, 0)
}

#[inline(always)]
fn read<T: bytemuck::Pod>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper fails on a bad address, and any bytes are a valid `Pod`.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T).ok() }
}
