//! Tells whether a packet would leave in clear against one of the node's IPsec policies.
//!
//! The stack encrypts before these programs translate at egress, and never sees a packet that they redirect.

use shunt_common::{
    flow::{Rule, Tuple},
    node::DeviceFlags,
    routing::RoutingFlags,
    service::RangeKey,
};

use super::{encapsulate, hook::Hook, skb::Skb};
use crate::maps::{self, IPSEC, Table};

#[inline(always)]
pub fn has_policies() -> bool {
    maps::routing().flags.contains(RoutingFlags::IPSEC)
}

/// Whether the node would encrypt or block a packet with this tuple.
#[inline(always)]
pub fn protects(skb: Skb, tuple: &Tuple) -> bool {
    has_policies() && matches_a_policy(tuple, skb.mark())
}

/// The same, for a packet that leaves by the device that it is at.
#[inline(always)]
pub fn protects_here(skb: Skb, hook: &Hook, tuple: &Tuple) -> bool {
    !hook.is_at(DeviceFlags::POD_SIDE | DeviceFlags::LOOPBACK) && protects(skb, tuple)
}

/// Whether the node would encrypt the encapsulated packet, or what it sends to that backend.
///
/// The other node could not decapsulate the first, and the second would cross the network in clear.
#[inline(always)]
pub fn forbids_dsr(skb: Skb, inner: &Tuple, rule: &Rule, probe: &mut Tuple) -> bool {
    has_policies() && {
        encapsulate::write_outer_tuple(inner, rule, probe);
        matches_a_policy(probe, skb.mark()) || {
            *probe = Tuple::new(probe.source(), rule.backend(), inner.proto, inner.side);
            matches_a_policy(probe, skb.mark())
        }
    }
}

#[inline(never)]
fn matches_a_policy(tuple: &Tuple, mark: u32) -> bool {
    IPSEC.find(&RangeKey::host(0, &tuple.dst)).is_some_and(|selectors| selectors.protect(tuple, mark))
}
