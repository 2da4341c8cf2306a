//! Decides where a packet of a flow goes, and whether it may, while it can still be quoted in an error.

use shunt_common::{
    flow::{Action, FlowFlags, Rule, Tuple},
    node::DeviceFlags,
    report::Reason,
    routing::RoutingFlags,
    service::RangeKey,
    tcp::TcpFlags,
    wire::{DsrHeader, Proto},
};

use super::{
    encapsulate,
    frame::Frame,
    headers::{Flags, Packet},
    hook::{self, Hook},
    route::{self, Lookup},
    sctp,
    skb::{Route, Skb},
    stop::{Staged, Stop},
};
use crate::{
    conntrack::table,
    maps::{self, DEVICES, UNANSWERED},
};

/// The kernel's `GSO_BY_FRAGS`.
const SCTP_AGGREGATE: u32 = 0xffff;

/// The stack's choice of such a device stands: a VPN encrypts, and only a macvlan or ipvlan reaches its siblings.
const IRREPLACEABLE: DeviceFlags = DeviceFlags::TUNNEL.union(DeviceFlags::STACKED);

/// How this packet leaves.
#[repr(C)]
pub struct Forwarding {
    /// The rule's, or what the routes make of that.
    pub action: Action,
    /// Once encapsulated, it crosses the stack.
    pub crosses_stack: bool,
    /// The tuple that it is routed by: for an encapsulated packet, the outer one.
    pub routed: Tuple,
    /// For the actions that go by a route.
    pub route: Route,
    pub sctp: sctp::Checksum,
}

#[inline(always)]
pub fn plan<const INGRESS: bool>(skb: Skb, packet: &Packet, hook: &Hook, rule: &Rule, out: &mut Forwarding) -> Staged {
    (out.action, out.crosses_stack) = (rule.action, false);
    screen(skb, packet, rule, out)?;
    if !INGRESS && out.action == Action::RETURN {
        let is_routed_by_mark = skb.mark() & maps::routing().mark_mask != 0;
        if rule.ifindex == skb.ifindex() || hook.is_at(IRREPLACEABLE) || is_routed_by_mark {
            out.action = Action::PASS;
        }
    }
    if matches!(out.action, Action::ROUTE | Action::RETURN | Action::ENCAPSULATE) {
        find_route::<INGRESS>(skb, packet, rule, out)
    } else {
        Ok(())
    }
}

#[inline(always)]
fn screen(skb: Skb, packet: &Packet, rule: &Rule, out: &mut Forwarding) -> Staged {
    let (proto, is_translated) = (packet.tuple.proto, !rule.is_one_way() && !packet.has(Flags::RELATED));
    let reason = if packet.has(Flags::ICMP_REDIRECT) {
        Reason::ICMP_REDIRECT
    } else if rule.has(FlowFlags::CONTESTED) && !packet.segment.has(TcpFlags::RST) {
        Reason::PORT_CONTESTED
    } else if proto == Proto::SCTP
        && is_translated
        && packet.tuple.ports() != rule.to.ports()
        && !out.sctp.measure(skb, packet)
    {
        Reason::SCTP_FRAGMENT
    } else {
        return Ok(());
    };
    Err(Stop::drop(reason))
}

/// Ends a flow that is older than an IPsec policy for its destination. The next one crosses the stack, and is encrypted.
#[inline(never)]
fn escapes_ipsec(packet: &Packet, rule: &Rule, routed: &Tuple) -> bool {
    let is_covered = |addr| maps::in_ranges(RangeKey::IPSEC, addr);
    (is_covered(&routed.dst) || rule.encapsulates() && is_covered(&rule.to.dst)) && {
        if rule.encapsulates() && packet.tuple.proto == Proto::UDP {
            // The kernel's entry from when it judged the flow would carry it on without SNAT.
            let _ = UNANSWERED.output(packet.tuple, 0);
        }
        table::remove(&packet.tuple);
        true
    }
}

#[inline(never)]
fn find_route<const INGRESS: bool>(skb: Skb, packet: &Packet, rule: &Rule, out: &mut Forwarding) -> Staged {
    if INGRESS && packet.ip.ttl <= 1 {
        return Err(Stop::reject(Reason::TTL_EXPIRED));
    }
    let encapsulates = INGRESS && out.action == Action::ENCAPSULATE;
    let overhead = if encapsulates { DsrHeader::overhead(packet.is_v6()) } else { 0 };
    out.routed = rule.to;
    if encapsulates {
        encapsulate::write_outer_tuple(&packet.tuple, rule, &mut out.routed);
    } else if out.action == Action::ROUTE {
        // `ip rule` sees a packet before it is masqueraded.
        out.routed.src = packet.tuple.src;
    }
    if escapes_ipsec(packet, rule, &out.routed) {
        return Err(Stop::drop(Reason::IPSEC_POLICY));
    }
    let length = wire_length(skb, packet) + overhead;
    let outcome = route::look_up(skb, &out.routed, packet.ip.tos, length, &mut out.route);
    let route_mtu = if outcome == Lookup::TooBig { out.route.length.into() } else { u32::MAX };
    let fits = |mtu: u32| if length > mtu { Err(Stop::too_big(mtu.saturating_sub(overhead))) } else { Ok(()) };
    if encapsulates && (outcome == Lookup::NeedsStack || maps::routing().flags.contains(RoutingFlags::STACK)) {
        out.crosses_stack = true;
        // The stack's own ICMP error would quote the outer packet, which means nothing to the client.
        return fits(encapsulate::marked_mtu(packet.is_v6()).min(route_mtu));
    }
    if out.action == Action::RETURN {
        if let Some(entry) = maps::find(&DEVICES, &rule.ifindex) {
            let exit = out.route.ifindex;
            let is_routed_there =
                outcome == Lookup::Found && (exit == entry.routed_as || hook::device_has(exit, IRREPLACEABLE));
            if !is_routed_there && route_mtu >= entry.mtu && !entry.flags.contains(DeviceFlags::RECEIVE_ONLY) {
                return fits(entry.mtu);
            }
        }
        out.action = Action::ROUTE;
    }
    match outcome {
        Lookup::Found => Ok(()),
        Lookup::TooBig => Err(Stop::too_big(route_mtu.saturating_sub(overhead))),
        Lookup::NeedsStack | Lookup::Failed => Err(Stop::drop(Reason::NO_ROUTE)),
    }
}

/// The length of the IP packet, or of the longest that an aggregate will be cut into.
#[inline(always)]
pub fn wire_length(frame: impl Frame, packet: &Packet) -> u32 {
    match frame.gso_size() {
        0 => packet.ip.total_len(),
        // Its sender cut it to the path's MTU, into pieces whose sizes do not show here.
        SCTP_AGGREGATE => packet.ip.header_len(),
        segment => packet.ip.total_len().min(packet.ip.header_len() + packet.l4_len + segment),
    }
}
