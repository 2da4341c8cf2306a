//! Sends a rewritten packet on its way.

use shunt_common::{
    flow::{Action, FlowFlags},
    node::{DeviceFlags, LOOPBACK_IFINDEX},
};

use super::{
    forward::Forwarding,
    frame::FrameMut,
    headers::Packet,
    hook, link,
    skb::{Route, Skb},
    stop::Staged,
    track::Flow,
    verdict::Verdict,
};

/// For the actions that go by a route.
#[inline(always)]
pub fn packet<const INGRESS: bool>(skb: Skb, packet: &Packet, flow: &Flow, forwarding: &Forwarding) -> Staged<Verdict> {
    if forwarding.crosses_stack {
        return Ok(Verdict::NEXT);
    }
    link::ensure_header(skb, packet.link_len)?;
    Ok(if forwarding.action == Action::RETURN {
        skb.write(0, &flow.macs).map_or(Verdict::DROP, |()| skb.send_out_of(flow.rule.ifindex))
    } else if INGRESS && flow.rule.has(FlowFlags::DIRECT) && !flow.rule.is_reply() {
        to_pod(skb, &forwarding.route)
    } else {
        by_route(skb, &forwarding.route)
    })
}

/// Sends the packet back the way it came.
#[inline(never)]
pub fn reflect(skb: Skb, link_len: u32, is_ingress: bool) -> Verdict {
    if skb.ifindex() == LOOPBACK_IFINDEX {
        return Verdict::NEXT;
    }
    if link_len != 0 && skb.write(0, &link::reply_macs(skb, link_len)).is_err() {
        return Verdict::DROP;
    }
    if is_ingress { skb.send_out_of(skb.ifindex()) } else { skb.send_into(skb.ifindex()) }
}

#[inline(never)]
pub fn by_route(skb: Skb, route: &Route) -> Verdict {
    if hook::device_has(route.ifindex, DeviceFlags::RECEIVE_ONLY) {
        skb.send_routed(route.ifindex)
    } else {
        skb.send_by(route)
    }
}

#[inline(never)]
fn to_pod(skb: Skb, route: &Route) -> Verdict {
    match route.macs().filter(|_| hook::device_has(route.ifindex, DeviceFlags::HAS_PEER)) {
        Some(macs) => skb.write(0, &macs).map_or(Verdict::DROP, |()| skb.send_to_peer(route.ifindex)),
        None => skb.send_by(route),
    }
}
