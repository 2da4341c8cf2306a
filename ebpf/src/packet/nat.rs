//! Rewrites addresses and ports, and keeps every checksum right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use shunt_common::{Addr, checksum::Sum, wire::Proto};

use super::{
    icmp, sctp,
    skb::{Done, Refused, Skb},
    state::{Marks, State},
};

#[inline(always)]
pub fn checksum_offset(proto: Proto) -> u32 {
    if proto == Proto::TCP { 16 } else { 6 }
}

/// Turns the packet's tuple into `s.rule.to`.
#[inline(always)]
pub fn translate(skb: Skb, s: &mut State) -> Done {
    if s.has(Marks::ICMP_ERROR) {
        return icmp::translate(skb, s);
    }
    let (to, old_ports) = (&s.rule.to, s.key.ports());
    let is_routine = !s.has(Marks::LATER_FRAGMENT.or(Marks::NO_CHECKSUM)) && s.key.proto != Proto::SCTP;
    // Each write is a call into the kernel, so ports that follow the addresses go with them.
    let joins_ports = is_routine && s.ip.l4 == s.ip.l3 + 20;
    let addresses = write_addresses(skb, s, &to.src, &to.dst, joins_ports.then_some(to.ports()))?;
    if !is_routine {
        return translate_odd_ports(skb, s);
    }
    let field = s.ip.l4 + checksum_offset(s.key.proto);
    // A UDP checksum must not become zero, which means none.
    let flags = if s.key.proto == Proto::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    skb.patch_l4_checksum(field, addresses, flags | BPF_F_PSEUDO_HDR)?;
    if old_ports == to.ports() {
        return Ok(());
    }
    if !joins_ports {
        skb.write(s.ip.l4, &to.ports())?;
    }
    skb.patch_l4_checksum(field, Sum::ZERO.change(old_ports, to.ports()).fold32(), flags)
}

/// Writes the IP header's addresses, and its TTL after a [`Marks::HOP`]. Returns the change to the pseudo-header.
#[inline(always)]
pub fn write_addresses(skb: Skb, s: &State, src: &Addr, dst: &Addr, v4_ports: Option<u32>) -> Result<u32, Refused> {
    let (old, hops) = (s.ip.ttl_word, u32::from(s.has(Marks::HOP)));
    if s.is_v6() {
        let ([a, b, c, d], [e, f, g, h]) = (src.words(), dst.words());
        // IPv6 has no header checksum to make up for the change.
        skb.write_summed(s.ip.l3 + 4, &[old.wrapping_sub(hops << 24), a, b, c, d, e, f, g, h])?;
        return Ok(Sum::ZERO.change_addr(&s.ip.src, src).change_addr(&s.ip.dst, dst).fold32());
    }
    let (src, dst) = (src.last_word(), dst.last_word());
    let change = Sum::ZERO.change(s.ip.src.last_word(), src).change(s.ip.dst.last_word(), dst);
    let ttl_and_proto = old.wrapping_sub(hops) & 0xffff;
    let third = ttl_and_proto | u32::from(change.change(old & 0xffff, ttl_and_proto).patch((old >> 16) as u16)) << 16;
    match v4_ports {
        Some(ports) => skb.write(s.ip.l3 + 8, &[third, src, dst, ports])?,
        None => skb.write(s.ip.l3 + 8, &[third, src, dst])?,
    }
    Ok(change.fold32())
}

/// For a packet with no ports, or with no Internet checksum over them.
#[inline(never)]
fn translate_odd_ports(skb: Skb, s: &mut State) -> Done {
    if s.has(Marks::LATER_FRAGMENT) || s.key.ports() == s.rule.to.ports() {
        return Ok(());
    }
    if s.key.proto == Proto::SCTP {
        sctp::patch_crc(skb, s)?;
    }
    skb.write_summed(s.ip.l4, &s.rule.to.ports())
}
