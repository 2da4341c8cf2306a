//! What the programs know of the node's routing rules, IPsec policies and firewall.

use bytemuck::{Pod, Zeroable};

use crate::{addr::Addr, flow::Tuple, macros::flags, wire::Proto};

/// The `skb->priority` that has shunt's nftables rule flip a packet's port back. Its low bits mean best effort.
pub const DNAT_PRIORITY: u32 = 0x5348_0010;
/// The packet mark that has shunt's nftables rule masquerade a flow. CNIs leave this bit to kube-proxy.
pub const MASQUERADE_MARK: u32 = 0x4000;

flags! {
    RoutingFlags: u32 {
        /// No packet is redirected past the node's network stack.
        const STACK = 1;
        /// The node has IPsec policies, which the `ipsec` map mirrors.
        const IPSEC = 1 << 1;
        /// netfilter masquerades packets that have [`MASQUERADE_MARK`], and so applies IPsec to their final source.
        const NETFILTER_SNAT = 1 << 2;
        /// The firewall admits Service traffic by `ct status dnat`, and the rule that sets it is in place.
        const NETFILTER_DNAT = 1 << 3;
        /// The node's own connected UDP is translated at the socket, so that output rules see the backend's address.
        const HOST_UDP_AT_SOCKET = 1 << 4;
        /// Outside clients' packets skip the stack on their way to this node's pods too.
        const DIRECT = 1 << 5;
    }
}

/// Written by the agent alone. Each field makes sense by itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Routing {
    pub flags: RoutingFlags,
    /// The bits of a packet's mark that some routing rule tests.
    pub mark_mask: u32,
    /// The smallest MTU that a mark could lead to, which a route lookup does not show. Zero without such rules.
    pub marked_mtu: u32,
}

/// The part of an outgoing IPsec policy that is left to match once the destination has.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Selector {
    pub src: Addr,
    pub src_mask: Addr,
    /// As [`Tuple::ports`] has them.
    pub ports: u32,
    pub ports_mask: u32,
    pub mark: u32,
    pub mark_mask: u32,
    /// Zero for any.
    pub proto: Proto,
    /// Zero for a policy that lets packets out in clear.
    pub protects: u8,
    pub _pad: [u8; 6],
}

impl Selector {
    #[inline(always)]
    pub const fn matches(&self, tuple: &Tuple, mark: u32) -> bool {
        let source = (tuple.src.head ^ self.src.head) & self.src_mask.head
            | (tuple.src.tail ^ self.src.tail) & self.src_mask.tail;
        let rest = (tuple.ports() ^ self.ports) & self.ports_mask | (mark ^ self.mark) & self.mark_mask;
        source | rest as u64 == 0 && (self.proto.0 == 0 || self.proto.0 == tuple.proto.0)
    }
}

/// The policies that cover one destination range, in the kernel's order. Unused places match all, and protect nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Selectors(pub [Selector; Selectors::LEN]);

impl Selectors {
    pub const LEN: usize = 8;

    /// Whether the node would encrypt or block this packet.
    #[inline(always)]
    pub fn protect(&self, tuple: &Tuple, mark: u32) -> bool {
        self.0.iter().find(|selector| selector.matches(tuple, mark)).is_some_and(|selector| selector.protects != 0)
    }
}
