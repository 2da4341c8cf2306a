//! Sends on the packets of the flows that layouts 1 and 2 opened, until those end.
//!
//! Those releases translated a packet before netfilter saw it, and the kernel's conntrack knows each such flow by its
//! translated tuple. That entry cannot be exchanged for one with the NAT in it without a moment in which the flow has
//! neither, and a packet in that moment draws a reset. So these flows stay in shunt's conntrack.

use shunt_common::{
    flow::{Action, Rule},
    node::{DeviceFlags, LOOPBACK_IFINDEX},
    report::Reason,
};

use super::{
    forward::Forwarding,
    frame::FrameMut,
    headers::Packet,
    hook::{self, Hook},
    link,
    route::{self, Lookup},
    send,
    skb::{Route, Skb, Tag},
    stop::{Staged, Stop},
    track::Flow,
    verdict::Verdict,
};
use crate::maps;

/// For the actions that go by no route. A remapped flow's `PASS` is one too.
#[inline(always)]
pub fn send<const INGRESS: bool>(
    skb: Skb,
    packet: &Packet,
    hook: &Hook,
    flow: &Flow,
    Forwarding { action, routed, route, .. }: &mut Forwarding,
) -> Staged<Verdict> {
    match *action {
        Action::REFLECT => Ok(send::reflect(skb, packet.link_len, INGRESS)),
        Action::INJECT => {
            link::ensure_header(skb, packet.link_len)?;
            Ok(inject(skb, flow, INGRESS))
        }
        Action::REENTER if !INGRESS => {
            // The device that leads to the packet's new source reflects it, and sees the replies.
            *routed = flow.rule.to.reversed();
            if route::look_up(skb, routed, packet.ip.tos, 1, route) != Lookup::Found {
                return Err(Stop::drop(Reason::NO_ROUTE));
            }
            link::ensure_header(skb, packet.link_len)?;
            let verdict = skb.send_by(route);
            skb.set_tag(Tag::REFLECT);
            Ok(verdict)
        }
        _ => Ok(pass::<INGRESS>(skb, packet, hook, &flow.rule, route)),
    }
}

/// Finishes with a packet that was translated at another hook.
#[inline(never)]
pub fn tagged(skb: Skb, tag: Tag, link_len: u32, is_ingress: bool) -> Verdict {
    if tag.has(Tag::REFLECT) {
        send::reflect(skb, link_len, is_ingress)
    } else if tag.has(Tag::LOOPBACK) {
        link::ensure_header(skb, link_len).map_or(Verdict::DROP, |()| skb.send_to_loopback(LOOPBACK_IFINDEX))
    } else {
        Verdict::NEXT
    }
}

#[inline(always)]
fn pass<const INGRESS: bool>(skb: Skb, packet: &Packet, hook: &Hook, rule: &Rule, route: &mut Route) -> Verdict {
    let is_at_ipvlan_parent = INGRESS && hook.is_at(DeviceFlags::IPVLAN_PARENT);
    if is_at_ipvlan_parent
        && route::look_up(skb, &rule.to, packet.ip.tos, 1, route) == Lookup::Found
        && hook::device_has(route.ifindex, DeviceFlags::STACKED)
    {
        // The parent would hand it straight to a pod, whose answers do cross the stack.
        return skb.send_into(route.ifindex);
    }
    if is_at_ipvlan_parent && maps::is_own_address(&rule.to.dst) || !INGRESS && hook.is_at(DeviceFlags::STACKED) {
        // It is about to meet another of shunt's hooks.
        skb.set_tag(Tag::DONE);
    }
    // A policy that runs after these programs admitted the request by addresses that its reply no longer has.
    if !INGRESS && rule.is_reply() && hook.is_at(DeviceFlags::POD_SIDE) { Verdict::ACCEPT } else { Verdict::NEXT }
}

/// Makes a reply arrive at the device by which the node's own request was leaving.
#[inline(never)]
fn inject(skb: Skb, flow: &Flow, is_ingress: bool) -> Verdict {
    if skb.write(0, &flow.macs).is_err() {
        Verdict::DROP
    } else if flow.rule.ifindex != LOOPBACK_IFINDEX {
        skb.send_into(flow.rule.ifindex)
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
