//! Keeps a packet from leaving in clear against one of the node's IPsec policies.
//!
//! The stack encrypts before these programs translate at egress, and never sees a packet that they redirect.

use shunt_common::{flow::Tuple, node::DeviceFlags, routing::RoutingFlags, service::RangeKey};

use super::{skb::Skb, state::State};
use crate::maps::{self, IPSEC, Table};

/// Whether the node would encrypt or block a packet with this tuple.
#[inline(always)]
pub fn protects(skb: Skb, tuple: &Tuple) -> bool {
    maps::routing_has(RoutingFlags::IPSEC) && matches_a_policy(tuple, skb.mark())
}

/// The same, for a packet that leaves by the device that it is at.
#[inline(always)]
pub fn protects_here(skb: Skb, s: &State, tuple: &Tuple) -> bool {
    !s.is_at(DeviceFlags::POD_SIDE | DeviceFlags::LOOPBACK) && protects(skb, tuple)
}

#[inline(never)]
fn matches_a_policy(tuple: &Tuple, mark: u32) -> bool {
    IPSEC.find(&RangeKey::host(0, &tuple.dst)).is_some_and(|selectors| selectors.protect(tuple, mark))
}
