//! Turns a packet that cannot be delivered into the answer that says so: a TCP reset or an ICMP error.
//!
//! The packet may have come with its checksum left for the NIC to finish, and no helper can withdraw that request.
//! So the transport header stays in place, and its bytes enter checksums only in ways that allow for it.

use aya_ebpf::bindings::{
    BPF_F_PSEUDO_HDR,
    bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET},
};
use shunt_common::{
    checksum::Sum,
    flow::Action,
    report::Reason,
    tcp::TcpFlags,
    time,
    wire::{ICMP_LEN, Proto, TCP_LEN, ip_header_len},
};

use super::{
    Verdict,
    deliver::{self, Lookup},
    icmp, ipsec, nat,
    skb::{Done, Refused, Skb},
    state::{Marks, State},
};
use crate::kernel;

/// For each CPU, as the kernel limits its own.
const ERRORS_PER_SECOND: u32 = 1000;
/// Enough of the transport header for any receiver to find its socket.
const QUOTED_L4: u32 = 32;
const TTL: u32 = 64;
pub const V6_MIN_MTU: u32 = 1280;

#[inline(never)]
pub fn packet(skb: Skb, s: &mut State) -> Verdict {
    s.report(skb, s.event.reason);
    let is_tcp = s.key.proto == Proto::TCP;
    if s.has(Marks::PASSENGER) || !s.key.src.is_unicast() || is_tcp && s.segment.has(TcpFlags::RST) {
        return Verdict::DROP;
    }
    s.spare = s.key.reversed();
    if s.is_ingress() && ipsec::protects_here(skb, s, &s.spare) {
        return Verdict::DROP;
    }
    let is_reset =
        is_tcp && !s.has(Marks::FRAGMENT) && matches!(s.event.reason, Reason::NO_ENDPOINTS | Reason::BACKEND_GONE);
    if (if is_reset { reset(skb, s) } else { error(skb, s) }).is_err() {
        return Verdict::DROP;
    }
    if !s.has(Marks::WRAPPED) {
        return deliver::turn_round(skb, s);
    }
    s.rule.action = Action::ROUTE;
    if deliver::look_up(skb, s, 1) == Lookup::Found { deliver::send(skb, s) } else { Verdict::DROP }
}

#[inline(never)]
fn reset(skb: Skb, s: &mut State) -> Done {
    skb.truncate(s.ip.l4 + TCP_LEN)?;
    let l4 = s.ip.l3 + ip_header_len(s.is_v6());
    if s.ip.l4 != l4 {
        skb.adjust_room(l4.wrapping_sub(s.ip.l4) as i32, BPF_ADJ_ROOM_NET, 0)?;
    }
    s.ip.tos = 0;
    write_ip_header(skb, s, TCP_LEN)?;
    let (seq, ack, flags) = if s.segment.has(TcpFlags::ACK) {
        (s.segment.ack, 0, TcpFlags::RST)
    } else {
        (0, s.segment.end(), TcpFlags::RST | TcpFlags::ACK)
    };
    let header = [s.spare.ports(), seq.to_be(), ack.to_be(), 0x50 | u32::from(flags.bits()) << 8, 0];
    skb.write(l4, &header)?;
    skb.patch_l4_checksum(l4 + 16, header.into_iter().fold(Sum::ZERO, Sum::plus).fold32(), 0)?;
    skb.patch_l4_checksum(l4 + 16, pseudo_header(s, TCP_LEN), BPF_F_PSEUDO_HDR)
}

#[inline(never)]
fn error(skb: Skb, s: &mut State) -> Done {
    let now = kernel::now();
    if time::since(s.errors_since, now) >= time::seconds(1) {
        (s.errors_since, s.errors_sent) = (now, 0);
    }
    s.errors_sent += 1;
    if s.errors_sent > ERRORS_PER_SECOND || s.ip.l4.wrapping_sub(s.ip.l3) > size_of_val(&s.buffer) as u32 {
        return Err(Refused);
    }
    s.ip.end = s.ip.end.min(s.ip.l4 + QUOTED_L4);
    skb.truncate(s.ip.end)?;
    let quoted_ip = skb.sum(s.ip.l3, s.ip.l4.wrapping_sub(s.ip.l3), &mut s.buffer);
    let quoted_l4 = skb.sum(s.ip.l4, s.ip.end.wrapping_sub(s.ip.l4), &mut s.buffer);
    // If the NIC has yet to finish the quoted checksum, it will make those bytes sum to minus what that field holds.
    let seed = u32::from(skb.read::<u16>(s.ip.l4 + nat::checksum_offset(s.key.proto)).ok_or(Refused)?);
    skb.adjust_room((ip_header_len(s.is_v6()) + ICMP_LEN) as i32, BPF_ADJ_ROOM_MAC, 0)?;

    let len = ICMP_LEN + s.ip.end.wrapping_sub(s.ip.l3);
    s.spare.proto = if s.is_v6() { Proto::ICMP6 } else { Proto::ICMP };
    s.ip.tos = 0;
    write_ip_header(skb, s, len)?;
    let (kind, rest) = error_header(s);
    let pseudo = if s.is_v6() { pseudo_header(s, len) } else { 0 };
    let checksum = Sum::ZERO.plus(kind).plus(rest).plus(quoted_ip).plus(!seed).plus(pseudo).field();
    let l4 = s.ip.l3 + ip_header_len(s.is_v6());
    skb.write(l4, &[kind | u32::from(checksum) << 16, rest])?;
    // The kernel skips this in that very case.
    skb.patch_l4_checksum(l4 + 2, Sum::ZERO.plus(quoted_l4).plus(seed).fold32(), 0)
}

/// The type and code, then the word after the checksum.
#[inline(always)]
fn error_header(s: &State) -> (u32, u32) {
    const PORT: u8 = 3;
    const NEEDS_FRAGMENTS: u8 = 4;
    const V6_PORT: u8 = 4;
    let (kind, code, rest) = match (s.event.reason, s.is_v6()) {
        (Reason::TOO_BIG, false) => (icmp::UNREACHABLE, NEEDS_FRAGMENTS, s.mtu),
        (Reason::TOO_BIG, true) => (icmp::V6_TOO_BIG, 0, s.mtu.max(V6_MIN_MTU)),
        (Reason::TTL_EXPIRED, false) => (icmp::TIME_EXCEEDED, 0, 0),
        (Reason::TTL_EXPIRED, true) => (icmp::V6_TIME_EXCEEDED, 0, 0),
        (_, false) => (icmp::UNREACHABLE, PORT, 0),
        (_, true) => (icmp::V6_UNREACHABLE, V6_PORT, 0),
    };
    (u16::from_le_bytes([kind, code]).into(), rest.to_be())
}

#[inline(never)]
fn pseudo_header(s: &State, len: u32) -> u32 {
    let proto = u32::from(s.spare.proto.0);
    Sum::ZERO.plus_addr(&s.spare.src).plus_addr(&s.spare.dst).plus(len.to_be()).plus(proto.to_be()).fold32()
}

/// Writes a new IP header at `s.ip.l3` for the tuple in `s.spare`.
#[inline(never)]
pub fn write_ip_header(skb: Skb, s: &State, payload_len: u32) -> Done {
    const DONT_FRAGMENT: u32 = 0x4000;
    let (tos, proto) = (u32::from(s.ip.tos), u32::from(s.spare.proto.0));
    if s.is_v6() {
        skb.write_summed(s.ip.l3, &[6 << 28 | tos << 20, payload_len << 16 | proto << 8 | TTL].map(u32::to_be))?;
        skb.write_summed(s.ip.l3 + 8, &s.spare.src)?;
        return skb.write_summed(s.ip.l3 + 24, &s.spare.dst);
    }
    let first = (0x45 << 24 | tos << 16 | (20 + payload_len) & 0xffff).to_be();
    let (second, third) = (DONT_FRAGMENT.to_be(), (TTL << 24 | proto << 16).to_be());
    let (src, dst) = (s.spare.src.last_word(), s.spare.dst.last_word());
    let checksum = Sum::ZERO.plus(first).plus(second).plus(third).plus(src).plus(dst).field();
    skb.write_summed(s.ip.l3, &[first, second, third | u32::from(checksum) << 16, src, dst])
}
