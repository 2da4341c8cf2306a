//! What the programs know of the node's routing.

use bytemuck::{Pod, Zeroable};

use crate::macros::flags;

flags! {
    RoutingFlags: u32 {
        /// Only the stack can find the way to another node, so no packet is redirected there.
        const STACK = 1;
        /// Outside clients skip the stack, and so its firewall.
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
