//! Where the kernel keeps what no helper tells, in bytes from the start of each struct. The agent finds these in BTF.

use bytemuck::{Pod, Zeroable};

/// All zero without BTF, and then the verifier removes the code that needs it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct KernelOffsets {
    pub hooks: HookOffsets,
    /// Non-zero if the kernel can tell the subflow of an MPTCP socket.
    pub has_mptcp: u32,
    /// Of the pending error, in `struct sock`.
    pub socket_error: u32,
}

/// The way to a network namespace's netfilter output hooks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct HookOffsets {
    /// In `struct sock`. Zero if the offsets are unknown.
    pub net: u32,
    /// In `struct net`.
    pub v4_output_hooks: u32,
    pub v6_output_hooks: u32,
    /// In a `struct nf_hook_entries` that has one hook.
    pub only_ops: u32,
    /// In `struct nf_hook_ops`.
    pub priority: u32,
}
