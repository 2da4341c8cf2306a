//! Direct server return, at the entry node: puts a client's packet in Geneve for the backend's node.

use aya_ebpf::bindings::{
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
    bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
};
use shunt_common::{
    AddrPort, Port,
    flow::{FLIPPED_PORT_BIT, Rule, Tuple},
    hash,
    routing::{DNAT_PRIORITY, RoutingFlags},
    wire::{DsrHeader, Proto, UDP_LEN, V6_MIN_MTU, ip_header_len},
};

use super::{
    frame::{Done, FrameMut, Refused},
    headers::Packet,
    nat,
    skb::{Skb, Tag},
};
use crate::maps::{self, CONFIG};

/// Its source port spreads flows over the network's paths and receive queues.
#[inline(never)]
pub fn outer_tuple(inner: &Tuple, rule: &Rule, outer: &mut Tuple) {
    let Some(config) = CONFIG.get(0) else { return };
    let entropy = Port::new(hash::endpoint(&inner.src, inner.src_port, 1) as u16 | 0xc000);
    let from = AddrPort::new(config.node.of(inner.is_v6()), entropy);
    *outer = Tuple::new(from, AddrPort::new(rule.to.src, config.dsr_port), Proto::UDP, inner.side);
}

/// Readies the outer tuple for the stack, which takes no packet from outside that has the node's own source.
#[inline(always)]
pub fn address_for_stack(skb: Skb, packet: &Packet, outer: &mut Tuple) {
    outer.src = packet.ip.src;
    skb.set_tag(Tag::ENCAPSULATED);
    if maps::routing().flags.contains(RoutingFlags::NETFILTER_DNAT) {
        outer.dst_port = outer.dst_port.xor(FLIPPED_PORT_BIT);
        skb.set_priority(DNAT_PRIORITY);
    }
}

/// Gives a packet that was encapsulated for the stack this node's source, as it leaves.
#[inline(never)]
pub fn set_outer_source(skb: Skb, packet: &Packet) -> Done {
    let source = CONFIG.get(0).ok_or(Refused)?.node.of(packet.is_v6());
    nat::write_addresses(skb, packet, [&source, &packet.ip.dst], 0, None).map(drop)
}

#[inline(never)]
pub fn add_headers(skb: Skb, packet: &Packet, outer: &Tuple, rule: &Rule) -> Done {
    let (ip, v6) = (&packet.ip, packet.is_v6());
    // Only the TTL changes.
    nat::write_addresses(skb, packet, [&ip.src, &ip.dst], 1, None)?;
    let family = if v6 { BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 } else { BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 };
    let flags = family | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;
    skb.adjust_room(DsrHeader::overhead(v6) as i32, BPF_ADJ_ROOM_MAC, flags)?;
    let udp_len = ip.total_len() + DsrHeader::overhead(v6) - ip_header_len(v6);
    // The ECN bits stay inside: a mark on the outer header would be lost with it.
    nat::write_ip_header(skb, ip.l3, outer, ip.tos & !3, udp_len)?;
    let udp = ip.l3 + ip_header_len(packet.is_v6());
    // No UDP checksum: the inner packet has its own (RFC 6935).
    skb.write_summed(udp, &[outer.ports(), (udp_len as u16).to_be().into()])?;
    skb.write_summed(udp + UDP_LEN, &DsrHeader::new(packet.is_v6(), rule.to.dst_port))?;
    let address = udp + UDP_LEN + size_of::<DsrHeader>() as u32;
    if packet.is_v6() {
        skb.write_summed(address, &rule.to.dst)
    } else {
        skb.write_summed(address, &rule.to.dst.last_word())
    }
}

/// The largest encapsulated packet that fits wherever a mark may route it.
#[inline(always)]
pub fn marked_mtu(v6: bool) -> u32 {
    match maps::routing().marked_mtu {
        0 => u32::MAX,
        // No IPv6 client can go below the minimum.
        mtu if v6 => mtu.max(V6_MIN_MTU + DsrHeader::overhead(true)),
        mtu => mtu,
    }
}
