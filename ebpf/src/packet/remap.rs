//! Gives someone else's new flow another source, where a flow in shunt's conntrack would take its replies.

use shunt_common::{
    Addr, Port,
    flow::{FLIPPED_PORT_BIT, FlowFlags, Path, Side, Tuple},
    time::Ticks,
};

use super::{
    admit,
    headers::{Flags, Packet},
    hook::Hook,
    skb::Skb,
    stop::{Staged, Stop},
};
use crate::conntrack::{
    filter,
    open::{self, Claim, Draft, FirstPort},
    table,
};

/// Its replies may be another flow's; or it may be in the middle of a flow of layout 1 or 2.
#[inline(always)]
pub fn may_be_claimed_leaving(packet: &Packet) -> bool {
    let (tuple, port) = (&packet.tuple, packet.tuple.dst_port);
    packet.has(Flags::OPENS)
        && filter::may_have_any()
        && (filter::may_have_replies(tuple, port, Side::INGRESS)
            || filter::may_have_replies(tuple, port, Side::EGRESS)
            || filter::may_have_replies(tuple, port.xor(FLIPPED_PORT_BIT), Side::EGRESS))
}

#[inline(always)]
pub fn may_be_claimed_arriving(packet: &Packet) -> bool {
    packet.has(Flags::OPENS)
        && filter::may_have_any()
        && filter::may_have_replies(&packet.tuple, packet.tuple.dst_port, Side::EGRESS)
}

/// The flags of the reply entry that would take this packet's replies, if they came from `port` and met `side`.
#[inline(never)]
fn claimant(packet: &Packet, side: Side, port: Port, probe: &mut Tuple) -> FlowFlags {
    *probe = packet.tuple.reversed();
    (probe.side, probe.src_port) = (side, port);
    table::find(probe).map_or(FlowFlags::empty(), |entry| entry.rule.flags)
}

/// Drafts a flow that gives the packet another source, if it needs one.
///
/// The kernel picks a masqueraded flow's port without knowing those of shunt's own SNAT, so a flow that has hit one
/// gets another. And while an upgrade replaces the programs, the old ingress program leaves the SNAT of its new flows
/// to the egress program.
#[inline(always)]
pub fn draft_leaving(skb: Skb, packet: &Packet, hook: &Hook, probe: &mut Tuple, draft: &mut Draft) -> Staged {
    if !may_be_claimed_leaving(packet) {
        return Err(Stop::PASS);
    }
    admit::begin(skb, packet, draft);
    draft.first_port = FirstPort::Next;
    let (port, source) = (packet.tuple.dst_port, hook.device.source.of(packet.is_v6()));
    let first_stage =
        claimant(packet, Side::EGRESS, port, probe) | claimant(packet, Side::EGRESS, port.xor(FLIPPED_PORT_BIT), probe);
    if first_stage.contains(FlowFlags::REPLY | FlowFlags::MASQUERADE) && source != Addr::ZERO {
        (draft.original.rule.to.src, draft.original.rule.path) = (source, Path::MASQUERADE);
        return Ok(());
    }
    require_holder(packet, Side::INGRESS, hook.now, probe)
}

/// Drafts a flow that gives the packet another source port, if a flow of layout 1 or 2 would take its replies. That
/// happens when a client reaches a backend directly, from a port that it has used for the backend's Service.
#[inline(always)]
pub fn draft_arriving(skb: Skb, packet: &Packet, hook: &Hook, probe: &mut Tuple, draft: &mut Draft) -> Staged {
    if !may_be_claimed_arriving(packet) || packet.has(Flags::ENCAPSULATED.or(Flags::RELATED)) {
        return Err(Stop::PASS);
    }
    admit::begin(skb, packet, draft);
    (draft.original.rule.to.side, draft.first_port) = (Side::EGRESS, FirstPort::Next);
    require_holder(packet, Side::EGRESS, hook.now, probe)
}

/// Stops unless a flow holds the tuple of the packet's replies, at that side. One that has lapsed is removed.
#[inline(always)]
fn require_holder(packet: &Packet, side: Side, now: Ticks, probe: &mut Tuple) -> Staged {
    if !claimant(packet, side, packet.tuple.dst_port, probe).contains(FlowFlags::REPLY) {
        return Err(Stop::PASS);
    }
    if open::claim_on(probe, now) == Claim::Lapsed {
        table::remove(probe);
        return Err(Stop::PASS);
    }
    Ok(())
}
