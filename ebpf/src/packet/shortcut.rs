//! The fast path: does to a packet what the later stages did to the last one of its flow, with no more lookups.

use shunt_common::{
    checksum::Sum,
    conntrack::Entry,
    flow::{Action, FlowFlags, Rule, seal_of},
    netfilter::Directive,
    node::{Config, DeviceFlags},
    shortcut::{Exit, Shortcut},
    tcp::TcpFlags,
    wire::{DsrHeader, ip_header_len},
};

use super::{
    encapsulate,
    forward::{self, Forwarding},
    frame::{Done, Frame, FrameMut},
    headers::{Flags, Packet},
    hook::Hook,
    nat::{self, Header},
    skb::Skb,
    track::Flow,
    verdict::Verdict,
};
use crate::{
    kernel,
    maps::{self, DEVICES},
};

#[inline(always)]
fn is_ordinary(packet: &Packet) -> bool {
    packet.has(Flags::PLAIN) && !packet.has(Flags::NO_CHECKSUM)
}

/// Whether a shortcut that is current is right for this packet too.
#[inline(always)]
pub fn fits(frame: impl Frame, ifindex: u32, packet: &Packet, shortcut: &Shortcut) -> bool {
    is_ordinary(packet)
        && !packet.segment.has(TcpFlags::SYN)
        && shortcut.ifindex == ifindex
        && shortcut.dscp == packet.ip.tos >> 2
        && packet.ip.ttl > 1
        && forward::wire_length(frame, packet) <= shortcut.mtu.into()
}

/// The frame's IP header is at `l3`.
#[inline(always)]
pub fn rewrite<const V6: bool>(
    frame: impl FrameMut,
    l3: u32,
    packet: &Packet,
    config: &Config,
    (rule, shortcut): (&Rule, &Shortcut),
) -> Done {
    let hops = u32::from(packet.is_ingress());
    let header = Header { l3, is_v6: V6, ttl_word: packet.ip.ttl_word, hops };
    if packet.is_ingress() && rule.encapsulates() {
        let outer = encapsulate::outer_tuple(config, &packet.tuple, V6, rule);
        encapsulate::add_headers(frame, header, &packet.ip, &outer, rule)?;
    } else {
        let changes = [shortcut.address_change, shortcut.port_change];
        nat::translate_whole(frame, header, l3 + ip_header_len(V6), &rule.to, changes)?;
    }
    frame.write(0, &shortcut.macs)
}

#[inline(never)]
pub fn take(skb: Skb, packet: &Packet, config: &Config, rule: &Rule, shortcut: &Shortcut) -> Verdict {
    let (way, l3, exit, ifindex) = ((rule, shortcut), packet.link_len, shortcut.exit, shortcut.exit_ifindex);
    let rewritten = if packet.is_v6() {
        rewrite::<true>(skb, l3, packet, config, way)
    } else {
        rewrite::<false>(skb, l3, packet, config, way)
    };
    if rule.encapsulates() {
        skb.set_directive(Directive::ENCAPSULATED);
    }
    match exit {
        _ if rewritten.is_err() => Verdict::DROP,
        Exit::PEER => skb.send_to_peer(ifindex),
        _ => skb.send_out_of(ifindex),
    }
}

/// What the later stages made of a packet.
pub struct Delivery<'a> {
    pub packet: &'a Packet,
    pub hook: &'a Hook,
    pub flow: &'a Flow,
    pub forwarding: &'a Forwarding,
}

/// Follows a redirect. Gives the entry a shortcut, unless the next packet could need more than a rewrite and the same exit.
#[inline(always)]
pub fn remember(skb: Skb, delivery: &Delivery, entry: &mut Entry) {
    const MEETS_ANOTHER_HOOK: DeviceFlags = DeviceFlags::IPVLAN_PARENT.union(DeviceFlags::STACKED);
    let &Delivery { packet, hook, flow: Flow { rule, .. }, .. } = delivery;
    let depends_on_more = maps::routing().mark_mask != 0 || hook.is_at(MEETS_ANOTHER_HOOK);
    // Another CPU may have removed the flow, and given its memory to another.
    if depends_on_more || !is_ordinary(packet) || !entry.rule.points_to(&rule.to.reversed()) {
        return;
    }
    let shortcut = &mut entry.shortcut;
    shortcut.exit = Exit::NONE;
    kernel::barrier();
    let exit = redirection(skb, delivery, shortcut);
    (shortcut.made_at, shortcut.ifindex) = (hook.now, skb.ifindex());
    shortcut.address_change = nat::address_change(packet, &rule.to.src, &rule.to.dst);
    shortcut.port_change = Sum::ZERO.change(packet.tuple.ports(), rule.to.ports()).fold32();
    kernel::barrier();
    shortcut.generation = hook.generation ^ seal_of(&packet.tuple, &rule.to.reversed());
    kernel::barrier();
    shortcut.exit = exit;
}

/// Fills in the next hop.
#[inline(always)]
fn redirection(skb: Skb, delivery: &Delivery, shortcut: &mut Shortcut) -> Exit {
    let &Delivery { packet, hook, flow, forwarding: Forwarding { action, route, .. } } = delivery;
    let (ifindex, macs) = match *action {
        _ if packet.link_len == 0 => return Exit::NONE,
        Action::ROUTE | Action::ENCAPSULATE => (route.ifindex, route.macs()),
        Action::RETURN => (flow.rule.ifindex, Some(flow.macs)),
        _ => return Exit::NONE,
    };
    let (Some(macs), Some(device)) = (macs, maps::find(&DEVICES, &ifindex)) else { return Exit::NONE };
    let overhead = if *action == Action::ENCAPSULATE { DsrHeader::overhead(packet.is_v6()) } else { 0 };
    // If the lookup found no route, it has left the length of this packet there.
    shortcut.mtu = device.mtu.min(route.length.into()).saturating_sub(overhead) as u16;
    (shortcut.exit_ifindex, shortcut.macs, shortcut.dscp) = (ifindex, macs, packet.ip.tos >> 2);
    let is_for_pod = flow.rule.has(FlowFlags::DIRECT) && !flow.rule.is_reply();
    if device.flags.contains(DeviceFlags::L3) {
        Exit::NONE
    } else if is_for_pod && device.flags.contains(DeviceFlags::HAS_PEER) {
        Exit::PEER
    } else if ifindex == skb.ifindex() || (device.flags & hook.device.flags).contains(DeviceFlags::XDP_REDIRECT) {
        Exit::XDP_DEVICE
    } else {
        Exit::DEVICE
    }
}
