//! Sends a rewritten packet on its way.

use shunt_common::{
    flow::{Action, FlowFlags},
    node::{DeviceFlags, LOOPBACK_IFINDEX},
    routing::{DNAT_PRIORITY, MASQUERADE_MARK, RoutingFlags},
};

use super::{
    forward::Forwarding,
    frame::FrameMut,
    headers::Packet,
    hook::{self, Hook},
    link,
    route::{self, Lookup},
    skb::{Route, Skb, Tag},
    stop::Staged,
    track::Flow,
    verdict::Verdict,
};
use crate::maps;

#[inline(always)]
pub fn packet<const INGRESS: bool>(
    skb: Skb,
    packet: &Packet,
    hook: &Hook,
    flow: &Flow,
    forwarding: &mut Forwarding,
) -> Staged<Verdict> {
    let is_request_with = |flag| !flow.rule.is_reply() && flow.rule.has(flag);
    if is_request_with(FlowFlags::MASQUERADE) && maps::routing().flags.contains(RoutingFlags::NETFILTER_SNAT) {
        skb.set_mark(skb.mark() | MASQUERADE_MARK);
    }
    let tag = if is_request_with(FlowFlags::PORT_FLIPPED) { Tag::DNAT } else { Tag::DONE };
    let (verdict, tag) = match forwarding.action {
        Action::PASS => return Ok(pass::<INGRESS>(skb, packet, hook, flow, (tag, &mut forwarding.route))),
        Action::ENCAPSULATE if forwarding.crosses_stack => return Ok(Verdict::NEXT),
        Action::REFLECT => (reflect(skb, packet.link_len, INGRESS), tag),
        action => {
            link::ensure_header(skb, packet.link_len)?;
            match action {
                Action::REENTER => (skb.send_by(&forwarding.route), tag.with(Tag::REFLECT)),
                Action::ROUTE if INGRESS && is_request_with(FlowFlags::DIRECT) => {
                    return Ok(to_pod(skb, &forwarding.route));
                }
                Action::ROUTE | Action::ENCAPSULATE => return Ok(by_route(skb, &forwarding.route)),
                _ => return Ok(to_client(skb, flow, action, INGRESS)),
            }
        }
    };
    if verdict == Verdict::REDIRECT {
        skb.set_tag(tag);
    }
    Ok(verdict)
}

/// Finishes with a packet that was translated at another hook.
#[inline(never)]
pub fn tagged(skb: Skb, tag: Tag, link_len: u32, is_ingress: bool) -> Verdict {
    let dnat = if tag.has(Tag::DNAT) { Tag::DNAT } else { Tag::DONE };
    if tag.has(Tag::REFLECT) {
        let verdict = reflect(skb, link_len, is_ingress);
        skb.set_tag(dnat);
        return verdict;
    }
    if tag.has(Tag::LOOPBACK) {
        return link::ensure_header(skb, link_len).map_or(Verdict::DROP, |()| skb.send_to_loopback(LOOPBACK_IFINDEX));
    }
    if dnat == Tag::DNAT {
        skb.set_priority(DNAT_PRIORITY);
    }
    Verdict::NEXT
}

/// Lets a translated packet go on its way.
#[inline(always)]
fn pass<const INGRESS: bool>(
    skb: Skb,
    packet: &Packet,
    hook: &Hook,
    Flow { rule, .. }: &Flow,
    (tag, route): (Tag, &mut Route),
) -> Verdict {
    if INGRESS
        && hook.is_at(DeviceFlags::IPVLAN_PARENT)
        && route::look_up(skb, &rule.to, packet.ip.tos, 1, route) == Lookup::Found
        && hook::device_has(route.ifindex, DeviceFlags::STACKED)
    {
        // The parent would hand it straight to a pod, whose answers do cross the stack.
        let verdict = skb.send_into(route.ifindex);
        skb.set_tag(tag);
        return verdict;
    }
    if tag == Tag::DNAT {
        skb.set_priority(DNAT_PRIORITY);
    }
    let meets_another_hook = if INGRESS {
        hook.is_at(DeviceFlags::IPVLAN_PARENT) && maps::is_own_address(&rule.to.dst)
    } else {
        hook.is_at(DeviceFlags::STACKED)
    };
    if meets_another_hook {
        skb.set_tag(Tag::DONE);
    }
    // A policy that runs after these programs admitted the request by addresses that its reply no longer has.
    let is_pods_reply = rule.is_reply() && hook.is_at(DeviceFlags::POD_SIDE);
    if is_pods_reply && (!INGRESS || hook.is_at(DeviceFlags::FILTERED)) { Verdict::ACCEPT } else { Verdict::NEXT }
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

/// Sends a reply out of, or into, the device at which the client's packets are seen.
#[inline(never)]
fn to_client(skb: Skb, flow: &Flow, action: Action, is_ingress: bool) -> Verdict {
    let ifindex = flow.rule.ifindex;
    if skb.write(0, &flow.macs).is_err() {
        Verdict::DROP
    } else if action == Action::RETURN {
        skb.send_out_of(ifindex)
    } else if ifindex != LOOPBACK_IFINDEX {
        skb.send_into(ifindex)
    } else if skb.ifindex() == LOOPBACK_IFINDEX {
        Verdict::NEXT
    } else if is_ingress {
        skb.send_to_loopback(LOOPBACK_IFINDEX)
    } else {
        // Loopback would keep netfilter's entry on the packet, and apply its NAT again. Arriving drops the entry.
        let verdict = skb.send_into(skb.ifindex());
        skb.set_tag(Tag::LOOPBACK);
        verdict
    }
}
