//! Direct server return: the entry node wraps a client's packets for the backend's node, which replies directly.

use aya_ebpf::bindings::{
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO,
    bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
};
use shunt_common::{
    Addr, Peer, Port,
    checksum::Sum,
    flow::Tuple,
    hash,
    node::{ConfigFlags, DeviceFlags, control},
    report::Reason,
    routing::{DNAT_PRIORITY, FLIPPED_PORT_BIT, RoutingFlags},
    service::{BackendFlags, FrontendKey, FrontendKind, RangeKey},
    time,
    wire::{DsrHeader, Proto, TCP_LEN, UDP_LEN, ip_header_len},
};

use super::{
    Stage, Verdict, conntrack, ipsec, nat, parse, refuse,
    skb::{Done, Refused, Skb, Tag},
    state::{Marks, State},
};
use crate::{
    kernel,
    maps::{self, CONTROL, DEVICES, Table, WAKEUPS},
};

const HEADER_LEN: u32 = size_of::<DsrHeader>() as u32;

/// Clients inside the cluster get SNAT: their own node's NAT must see the replies come from where it sent to.
#[inline(never)]
pub fn suits_client(s: &State) -> bool {
    !(s.has(Marks::FROM_POD)
        || s.device.flags.contains(DeviceFlags::POD_SIDE)
        || maps::in_ranges(RangeKey::NODES, &s.key.src)
        || maps::in_ranges(RangeKey::CLUSTER_PODS, &s.key.src))
}

/// The chosen backend is a node's port for wrapped packets.
#[inline(always)]
pub fn is_tunnel_end(s: &State) -> bool {
    s.key.proto == Proto::UDP
        && maps::config().is_some_and(|config| config.dsr_port == s.choice.backend.port)
        && maps::in_ranges(RangeKey::NODES, &s.choice.backend.addr)
}

/// Puts the wrapper's tuple in `s.spare`. Its source port spreads flows over the network's paths and receive queues.
#[inline(always)]
pub fn outer_tuple(s: &mut State) {
    let Some(config) = maps::config() else { return };
    let entropy = Port::new(hash::endpoint(&s.key.src, s.key.src_port, 1) as u16 | 0xc000);
    let (from, to) = (Peer::new(config.node.of(s.is_v6()), entropy), Peer::new(s.rule.to.src, config.dsr_port));
    s.spare = Tuple::new(from, to, Proto::UDP, s.key.side);
}

/// Whether the node would encrypt the encapsulated packet, or what it sends to that backend. Overwrites `s.spare`.
///
/// The other node could not decapsulate the first, and the second would cross the network in clear.
#[inline(never)]
pub fn meets_ipsec(skb: Skb, s: &mut State) -> bool {
    outer_tuple(s);
    ipsec::protects(skb, &s.spare) || {
        s.spare = Tuple::new(s.spare.source(), s.rule.backend(), s.key.proto, s.key.side);
        ipsec::protects(skb, &s.spare)
    }
}

/// Readies the outer tuple for the stack, which takes no packet from outside that has the node's own source.
#[inline(always)]
fn address_for_stack(skb: Skb, s: &mut State) {
    s.spare.src = s.ip.src;
    skb.set_tag(Tag::ENCAPSULATED);
    if maps::routing_has(RoutingFlags::NETFILTER_DNAT) {
        s.spare.dst_port = s.spare.dst_port.xor(FLIPPED_PORT_BIT);
        skb.set_priority(DNAT_PRIORITY);
    }
}

/// Gives a packet that was encapsulated for the stack this node's source, as it leaves.
#[inline(never)]
pub fn set_outer_source(skb: Skb, s: &mut State) -> Stage {
    let Some(config) = maps::config().filter(|_| s.has(Marks::ENCAPSULATED_HERE) && !s.has(Marks::PASSENGER)) else {
        return Ok(());
    };
    s.spare.src = config.node.of(s.is_v6());
    Err(nat::write_addresses(skb, s, &s.spare.src, &s.ip.dst, None).map_or(Verdict::DROP, |_| Verdict::NEXT))
}

#[inline(never)]
pub fn wrap(skb: Skb, s: &mut State) -> Done {
    if s.has(Marks::ENCAPSULATES_FOR_STACK) {
        address_for_stack(skb, s);
    }
    // Only the TTL changes.
    nat::write_addresses(skb, s, &s.ip.src, &s.ip.dst, None)?;
    let v6 = s.is_v6();
    let family = if v6 { BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 } else { BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 };
    let flags = family | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;
    skb.adjust_room(DsrHeader::overhead(v6) as i32, BPF_ADJ_ROOM_MAC, flags)?;
    let udp_len = s.ip.end.wrapping_sub(s.ip.l3) + DsrHeader::overhead(v6) - ip_header_len(v6);
    // The ECN bits stay inside: a mark on the wrapper would be lost with it.
    s.ip.tos &= !3;
    refuse::write_ip_header(skb, s, udp_len)?;
    let udp = s.ip.l3 + ip_header_len(s.is_v6());
    // No UDP checksum: the inner packet has its own (RFC 6935).
    skb.write_summed(udp, &[s.spare.ports(), (udp_len as u16).to_be().into()])?;
    skb.write_summed(udp + UDP_LEN, &DsrHeader::new(s.is_v6(), s.rule.to.dst_port))?;
    let address = udp + UDP_LEN + HEADER_LEN;
    if s.is_v6() {
        skb.write_summed(address, &s.rule.to.dst)
    } else {
        skb.write_summed(address, &s.rule.to.dst.last_word())
    }
}

/// If the packet is a wrapped one from another node, makes the state describe the packet inside.
///
/// The wrapper comes off only once that packet is accepted. A refused one goes on still wrapped, to another named
/// agent or to a closed port.
#[inline(never)]
pub fn inspect(skb: Skb, s: &mut State) -> Stage {
    let header = match skb.read::<DsrHeader>(s.ip.l4 + UDP_LEN) {
        Some(header) if header.is_ours() && !s.has(Marks::PASSENGER) => header,
        _ => return Ok(()),
    };
    if conntrack::is_for_another_device(skb) {
        return Err(Verdict::NEXT);
    }
    // Masqueraded on its way out, a pod's packet would pass for this node's.
    if maps::find(&DEVICES, &skb.ifindex()).is_none_or(|device| device.flags.contains(DeviceFlags::POD_SIDE)) {
        return Err(s.drop(skb, Reason::DSR_STRANGER));
    }
    if !maps::is_node_address(&s.key.dst) {
        return Ok(());
    }
    wake_agent();
    if header.is_hello() {
        return Err(Verdict::NEXT);
    }
    if !maps::in_ranges(RangeKey::NODES, &s.key.src) {
        return Err(s.ignore(skb, Reason::DSR_STRANGER));
    }
    let address = s.ip.l4 + UDP_LEN + HEADER_LEN;
    let inner = address + DsrHeader::address_len(s.is_v6());
    let is_plain = !s.has(Marks::FRAGMENT) && inner.wrapping_sub(s.ip.l3) == DsrHeader::overhead(s.is_v6());
    if !is_plain || !header.is_readable(s.is_v6()) || skb.read_into::<16, _>(address, &mut s.words).is_err() {
        return Err(s.ignore(skb, Reason::DSR_UNREADABLE));
    }
    let [a, b, c, d, ..] = s.words;
    s.named = Peer::new(if s.is_v6() { Addr::v6([a, b, c, d]) } else { Addr::v4(a) }, header.backend_port);
    let end = s.ip.end;
    s.ip.l3 = inner;
    s.unmark(Marks::OPENS.or(Marks::NO_CHECKSUM));
    s.mark(Marks::WRAPPED);
    parse::headers(skb, s)?;
    if s.ip.end <= end { Ok(()) } else { Err(s.ignore(skb, Reason::MALFORMED)) }
}

/// An agent that uses no DSR itself learns here that it needs the list of nodes.
#[inline(always)]
fn wake_agent() {
    let now = kernel::now();
    if let (Some(heard_at), Some(config)) = (CONTROL.find(&control::DSR_HEARD_AT), maps::config())
        && (*heard_at == 0 || time::since(*heard_at, now) > time::seconds(1))
    {
        *heard_at = now;
        if !config.flags.contains(ConfigFlags::WATCHING_PEERS) {
            // A full ring has wake-ups enough in it.
            let _ = WAKEUPS.output(0, 0);
        }
    }
}

/// Admits a wrapped packet's new flow, only to a backend that the same client could have reached from here.
#[inline(never)]
pub fn accept(skb: Skb, s: &mut State) -> Stage {
    let is_frontend = s.choice.find_frontend() || {
        s.choice.key = FrontendKey::new(s.key.dst, s.key.dst_port, s.key.proto);
        // Another node's NodePort, at an address that its Node object need not list.
        s.choice.find_node_port()
    };
    let named = s.named;
    if !is_frontend
        || s.choice.frontend.kind == FrontendKind::CLUSTER_IP
        || !s.choice.read_member(&named).contains(BackendFlags::LOCAL)
    {
        return Err(s.ignore(skb, Reason::DSR_NO_SUCH_BACKEND));
    }
    s.mark(Marks::HAS_FRONTEND);
    if s.choice.admits_client() { Ok(()) } else { Err(s.drop(skb, Reason::SOURCE_RANGE)) }
}

#[inline(never)]
pub fn unwrap(skb: Skb, s: &mut State) -> Done {
    let overhead = DsrHeader::overhead(s.is_v6());
    skb.adjust_room(-(overhead as i32), BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO)?;
    for offset in [&mut s.ip.l3, &mut s.ip.l4, &mut s.ip.end, &mut s.quoted.l3, &mut s.quoted.l4] {
        *offset = offset.wrapping_sub(overhead);
    }
    Ok(())
}

/// The largest encapsulated packet that fits wherever a mark may route it.
#[inline(always)]
pub fn marked_mtu(s: &State) -> u32 {
    match maps::routing().marked_mtu {
        0 => u32::MAX,
        // No IPv6 client can go below the minimum.
        mtu if s.is_v6() => mtu.max(refuse::V6_MIN_MTU + DsrHeader::overhead(true)),
        mtu => mtu,
    }
}

/// Lowers the MSS in a SYN-ACK, so that the client's full-size segments still fit once they are wrapped.
#[inline(never)]
pub fn lower_mss(skb: Skb, s: &mut State) -> Done {
    const END: u8 = 0;
    const NO_OP: u8 = 1;
    const MSS: u8 = 2;
    const MAX_OPTIONS: u32 = 10;

    let mtu = maps::find(&DEVICES, &s.rule.ifindex).ok_or(Refused)?.mtu.min(marked_mtu(s));
    s.mtu = mtu.saturating_sub(DsrHeader::overhead(s.is_v6()) + ip_header_len(s.is_v6()) + TCP_LEN).min(0xffff);
    // The offset lives in the state, where the verifier does not follow each value that it can take.
    s.option_at = TCP_LEN;
    for _ in 0..MAX_OPTIONS {
        let Some([kind, len, high, low]) = skb.read::<[u8; 4]>(s.ip.l4 + s.option_at) else { break };
        if s.option_at + 4 > s.l4_len || kind == END {
            break;
        }
        if kind == MSS {
            return replace_mss(skb, s, u16::from_be_bytes([high, low]));
        }
        s.option_at += if kind == NO_OP { 1 } else { len.into() };
    }
    Ok(())
}

#[inline(never)]
fn replace_mss(skb: Skb, s: &State, old: u16) -> Done {
    let new = old.min(s.mtu as u16);
    skb.write(s.ip.l4 + s.option_at + 2, &new.to_be())?;
    // At an odd offset, the bytes count towards the other halves of the sum.
    let summed = |mss: u16| u32::from(if s.option_at & 1 == 0 { mss.to_be() } else { mss });
    skb.patch_l4_checksum(s.ip.l4 + 16, Sum::ZERO.change(summed(old), summed(new)).fold32(), 0)
}
