//! Rewrites addresses and ports, and keeps every checksum right.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use shunt_common::{
    Addr,
    checksum::Sum,
    flow::{Rule, Tuple},
    wire::Proto,
};

use super::{
    frame::{Done, FrameMut},
    headers::{Flags, Packet},
    sctp,
};

#[inline(always)]
pub fn checksum_offset(proto: Proto) -> u32 {
    if proto == Proto::TCP { 16 } else { 6 }
}

#[inline(always)]
pub fn set_seq(frame: impl FrameMut, Packet { ip, segment, .. }: &Packet, seq: u32) -> Done {
    frame.write(ip.l4 + 4, &seq.to_be())?;
    frame.patch_l4_checksum(ip.l4 + 16, Sum::ZERO.change(segment.seq.to_be(), seq.to_be()).fold32(), 0)
}

/// Gives the packet the rule's tuple, and lowers its TTL by `hops`.
#[inline(always)]
pub fn translate(frame: impl FrameMut, packet: &Packet, rule: &Rule, hops: u32, sctp: &mut sctp::Checksum) -> Done {
    let (to, old_ports, ip) = (&rule.to, packet.tuple.ports(), &packet.ip);
    if packet.has(Flags::ICMP_ERROR) {
        return translate_error(frame, packet, to, hops);
    }
    let is_routine = !packet.has(Flags::LATER_FRAGMENT.or(Flags::NO_CHECKSUM)) && to.proto != Proto::SCTP;
    let header = Header::of(packet, hops);
    if is_routine {
        let changes = [address_change(packet, &to.src, &to.dst), Sum::ZERO.change(old_ports, to.ports()).fold32()];
        translate_whole(frame, header, ip.l4, to, changes)?;
    } else {
        header.write_addresses(frame, [&to.src, &to.dst], address_change(packet, &to.src, &to.dst), None)?;
        translate_odd_ports(frame, packet, to, sctp)?;
    }
    if packet.has(Flags::FRAGMENT) && !rule.is_reply() && to.src != ip.src {
        replace_ip_id(frame, packet)
    } else {
        Ok(())
    }
}

/// For a packet that has its ports, and an Internet checksum over them. `changes` are those of its addresses and ports.
#[inline(always)]
pub fn translate_whole(
    frame: impl FrameMut,
    header: Header,
    l4: u32,
    to: &Tuple,
    [addresses, ports]: [u32; 2],
) -> Done {
    // Each write to an skb is a call into the kernel, so ports that follow the addresses go with them.
    let joins_ports = l4 == header.l3 + 20;
    header.write_addresses(frame, [&to.src, &to.dst], addresses, joins_ports.then_some(to.ports()))?;
    let field = l4 + checksum_offset(to.proto);
    // A UDP checksum must not become zero, which means none.
    let flags = if to.proto == Proto::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    frame.patch_l4_checksum(field, addresses, flags | BPF_F_PSEUDO_HDR)?;
    if !joins_ports {
        frame.write(l4, &to.ports())?;
    }
    // Both are zero in ones' complement.
    if ports == 0 || ports == !0 { Ok(()) } else { frame.patch_l4_checksum(field, ports, flags) }
}

#[inline(never)]
pub fn set_destination(frame: impl FrameMut, packet: &Packet, dst: &Addr) -> Done {
    let (src, proto) = (&packet.ip.src, packet.tuple.proto);
    let change = address_change(packet, src, dst);
    Header::of(packet, 0).write_addresses(frame, [src, dst], change, None)?;
    if packet.has(Flags::LATER_FRAGMENT.or(Flags::NO_CHECKSUM)) || proto == Proto::SCTP {
        return Ok(());
    }
    let flags = if proto == Proto::UDP { BPF_F_MARK_MANGLED_0 } else { 0 };
    frame.patch_l4_checksum(packet.ip.l4 + checksum_offset(proto), change, flags | BPF_F_PSEUDO_HDR)
}

/// What new addresses add to the pseudo-header.
#[inline(always)]
pub fn address_change(packet: &Packet, src: &Addr, dst: &Addr) -> u32 {
    let ip = &packet.ip;
    if packet.is_v6() {
        Sum::ZERO.change_addr(&ip.src, src).change_addr(&ip.dst, dst).fold32()
    } else {
        Sum::ZERO.change(ip.src.last_word(), src.last_word()).change(ip.dst.last_word(), dst.last_word()).fold32()
    }
}

/// An IP header that is about to be rewritten.
#[derive(Clone, Copy)]
pub struct Header {
    pub l3: u32,
    pub is_v6: bool,
    pub ttl_word: u32,
    /// How much to lower its TTL by.
    pub hops: u32,
}

impl Header {
    #[inline(always)]
    pub fn of(packet: &Packet, hops: u32) -> Self {
        Self { l3: packet.ip.l3, is_v6: packet.is_v6(), ttl_word: packet.ip.ttl_word, hops }
    }

    /// The word that has the TTL, and in IPv4 the checksum, after addresses with this `change`.
    #[inline(always)]
    fn new_ttl_word(self, change: u32) -> u32 {
        let old = self.ttl_word;
        if self.is_v6 {
            return old.wrapping_sub(self.hops << 24);
        }
        let ttl_and_proto = old.wrapping_sub(self.hops) & 0xffff;
        let checksum = Sum::ZERO.plus(change).change(old & 0xffff, ttl_and_proto).patch((old >> 16) as u16);
        ttl_and_proto | u32::from(checksum) << 16
    }

    #[inline(always)]
    pub fn write_ttl(self, frame: impl FrameMut) -> Done {
        let word = self.new_ttl_word(0);
        if self.is_v6 { frame.write_summed(self.l3 + 4, &word) } else { frame.write(self.l3 + 8, &word) }
    }

    /// Writes the TTL too.
    #[inline(always)]
    pub fn write_addresses(
        self,
        frame: impl FrameMut,
        [src, dst]: [&Addr; 2],
        change: u32,
        v4_ports: Option<u32>,
    ) -> Done {
        let word = self.new_ttl_word(change);
        if self.is_v6 {
            let ([a, b, c, d], [e, f, g, h]) = (src.words(), dst.words());
            // IPv6 has no header checksum to make up for the change.
            return frame.write_summed(self.l3 + 4, &[word, a, b, c, d, e, f, g, h]);
        }
        match v4_ports {
            Some(ports) => frame.write(self.l3 + 8, &[word, src.last_word(), dst.last_word(), ports]),
            None => frame.write(self.l3 + 8, &[word, src.last_word(), dst.last_word()]),
        }
    }
}

/// Behind one source address, two clients' datagrams with one id would be reassembled as one.
#[inline(never)]
fn replace_ip_id(frame: impl FrameMut, packet: &Packet) -> Done {
    let ip = &packet.ip;
    if packet.is_v6() {
        return frame.write_summed(ip.l3 + ip.fragment_id_at, &packet.snat_id);
    }
    let (old, new) = ((ip.fragment_id as u16).to_be(), packet.snat_id as u16);
    frame.write(ip.l3 + 4, &new)?;
    frame.patch_ip_checksum(ip.l3, Sum::ZERO.change(old.into(), new.into()).fold32())
}

/// For a packet with no ports, or with no Internet checksum over them.
#[inline(never)]
fn translate_odd_ports(frame: impl FrameMut, packet: &Packet, to: &Tuple, sctp: &mut sctp::Checksum) -> Done {
    if packet.has(Flags::LATER_FRAGMENT) || packet.tuple.ports() == to.ports() {
        return Ok(());
    }
    if to.proto == Proto::SCTP {
        sctp.patch(frame, packet, to.ports())?;
    }
    frame.write_summed(packet.ip.l4, &to.ports())
}

/// Translates an ICMP error's quoted packet back to what its sender sent, and the error's own addresses to match.
#[inline(never)]
fn translate_error(frame: impl FrameMut, packet: &Packet, to: &Tuple, hops: u32) -> Done {
    let (from, ip, quoted) = (&packet.tuple, &packet.ip, &packet.quoted);
    let addresses = Sum::ZERO.change_addr(&from.src, &to.src).change_addr(&from.dst, &to.dst).fold32();
    let ports = Sum::ZERO.change(from.ports(), to.ports()).fold32();
    frame.write(quoted.l4, &to.ports().rotate_left(16))?;
    // In IPv4 the quoted header's own checksum makes up for its addresses.
    let mut payload = Sum::ZERO.plus(ports);
    if packet.is_v6() {
        frame.write(quoted.l3 + 8, &to.dst)?;
        frame.write(quoted.l3 + 24, &to.src)?;
        payload = payload.plus(addresses);
    } else {
        frame.write(quoted.l3 + 12, &[to.dst.last_word(), to.src.last_word()])?;
        frame.patch_ip_checksum(quoted.l3, addresses)?;
    }
    payload = payload.plus(patch_quoted_checksum(frame, packet, Sum::ZERO.plus(addresses).plus(ports).fold32()));
    frame.patch_l4_checksum(ip.l4 + 2, payload.fold32(), 0)?;

    // A router's address stays, unless the flow's source is hidden from the receiver too.
    let source = if from.src == to.src { &ip.src } else { &to.src };
    let outer = address_change(packet, source, &to.dst);
    Header::of(packet, hops).write_addresses(frame, [source, &to.dst], outer, None)?;
    if packet.is_v6() { frame.patch_l4_checksum(ip.l4 + 2, outer, BPF_F_PSEUDO_HDR) } else { Ok(()) }
}

/// Repairs the quoted transport checksum, if the quote is long enough to have it. Returns the change to that field.
#[inline(never)]
fn patch_quoted_checksum(frame: impl FrameMut, packet: &Packet, change: u32) -> u32 {
    let proto = packet.tuple.proto;
    let offset = packet.quoted.l4 + checksum_offset(proto);
    match frame.read::<u16>(offset) {
        Some(old) if old != 0 && proto != Proto::SCTP && offset + 2 <= packet.ip.end => {
            let new = Sum::ZERO.plus(change).patch(old);
            let new = if new == 0 && proto == Proto::UDP { !0 } else { new };
            frame.write(offset, &new).map_or(0, |()| Sum::ZERO.change(old.into(), new.into()).fold32())
        }
        _ => 0,
    }
}

/// Writes a new IP header at `l3`.
#[inline(never)]
pub fn write_ip_header(frame: impl FrameMut, l3: u32, tuple: &Tuple, tos: u8, payload_len: u32) -> Done {
    if tuple.is_v6() {
        frame.write_summed(l3, &v6_header(tuple, tos, payload_len))
    } else {
        frame.write_summed(l3, &v4_header(tuple, tos, payload_len))
    }
}

const TTL: u32 = 64;

#[inline(always)]
pub fn v4_header(tuple: &Tuple, tos: u8, payload_len: u32) -> [u32; 5] {
    const DONT_FRAGMENT: u32 = 0x4000;
    let first = (0x45 << 24 | u32::from(tos) << 16 | (20 + payload_len) & 0xffff).to_be();
    let (second, third) = (DONT_FRAGMENT.to_be(), (TTL << 24 | u32::from(tuple.proto.0) << 16).to_be());
    let (src, dst) = (tuple.src.last_word(), tuple.dst.last_word());
    let checksum = Sum::ZERO.plus(first).plus(second).plus(third).plus(src).plus(dst).field();
    [first, second, third | u32::from(checksum) << 16, src, dst]
}

#[inline(always)]
pub fn v6_header(tuple: &Tuple, tos: u8, payload_len: u32) -> [u32; 10] {
    let ([a, b, c, d], [e, f, g, h]) = (tuple.src.words(), tuple.dst.words());
    let second = payload_len << 16 | u32::from(tuple.proto.0) << 8 | TTL;
    [(6 << 28 | u32::from(tos) << 20).to_be(), second.to_be(), a, b, c, d, e, f, g, h]
}
