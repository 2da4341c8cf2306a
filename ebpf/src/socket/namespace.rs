//! Tells a pod that has netfilter rules for its own packets, as one with a sidecar or a cluster inside it does.
//!
//! Those rules expect the Service's address, so such a pod's sockets are left alone.

use core::ptr::read_volatile;

use aya_ebpf::{bindings::bpf_sock, helpers::bpf_probe_read_kernel};
use shunt_common::routing::HookOffsets;

/// The agent fills this in from the kernel's BTF. While it is zero, the verifier removes the reads.
#[unsafe(no_mangle)]
static HOOK_OFFSETS: HookOffsets =
    HookOffsets { net: 0, v4_output_hooks: 0, v6_output_hooks: 0, only_ops: 0, priority: 0 };

/// The priority of the hook that SELinux or Smack puts in every namespace.
const NF_IP_PRI_SELINUX_FIRST: i32 = -225;

#[inline(never)]
pub fn has_output_hooks(socket: *mut bpf_sock, v4: bool) -> bool {
    count_hooks(socket, v4).is_some_and(|count| count > 0)
}

#[inline(always)]
fn count_hooks(socket: *mut bpf_sock, v4: bool) -> Option<u16> {
    // SAFETY: a static is valid to read. Volatile keeps the compiler from assuming the zeros.
    let offsets = unsafe { read_volatile(&raw const HOOK_OFFSETS) };
    if offsets.net == 0 {
        return None;
    }
    // The verifier allows no arithmetic on a socket's pointer, but does on a copy that a helper made.
    let socket: u64 = read(&raw const socket as u64, 0)?;
    let net = read(socket, offsets.net)?;
    let hooks = read(net, if v4 { offsets.v4_output_hooks } else { offsets.v6_output_hooks }).filter(|&at| at != 0)?;
    match read(hooks, 0)? {
        1 if read::<i32>(read(hooks, offsets.only_ops)?, offsets.priority)? == NF_IP_PRI_SELINUX_FIRST => None,
        count => Some(count),
    }
}

#[inline(always)]
fn read<T: bytemuck::Pod>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper fails on a bad address, and any bytes are a valid `Pod`.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T).ok() }
}
