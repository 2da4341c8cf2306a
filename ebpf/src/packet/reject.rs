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
    flow::Tuple,
    report::Reason,
    service::RangeKey,
    tcp::TcpFlags,
    time::{self, Ticks},
    wire::{ICMP_LEN, Proto, TCP_LEN, V6_MIN_MTU, icmp, ip_header_len},
};

use super::{
    frame::{Done, Frame, FrameMut, Refused},
    headers::{Flags, Packet},
    hook::Hook,
    link, nat,
    route::{self, Lookup},
    send,
    skb::{Route, Skb},
    stop::Stop,
    verdict::Verdict,
};
use crate::maps;

/// For each CPU, as the kernel limits its own.
const ERRORS_PER_SECOND: u32 = 1000;
/// Enough of the transport header for any receiver to find its socket.
const QUOTED_L4: u32 = 32;

/// The answer being made.
#[repr(C)]
pub struct Answer {
    tuple: Tuple,
    /// An ICMP error's type and code, then the word after its checksum.
    icmp: [u32; 2],
    route: Route,
    buffer: [u64; 20],
    /// These two outlast the packet.
    second: Ticks,
    errors_in_second: u32,
}

#[inline(never)]
pub fn packet(skb: Skb, packet: &Packet, hook: &Hook, stop: Stop, answer: &mut Answer) -> Verdict {
    let is_tcp = packet.tuple.proto == Proto::TCP;
    if packet.has(Flags::RELATED) || !packet.tuple.src.is_unicast() || is_tcp && packet.segment.has(TcpFlags::RST) {
        return Verdict::DROP;
    }
    answer.tuple = packet.tuple.reversed();
    // The answer skips the stack, and so would leave in clear.
    if maps::in_ranges(RangeKey::IPSEC, &answer.tuple.dst) {
        return Verdict::DROP;
    }
    let is_reset = is_tcp && !packet.has(Flags::FRAGMENT) && stop.reason() == Reason::BACKEND_GONE;
    let made = if is_reset {
        reset(skb, packet, &answer.tuple)
    } else {
        answer.icmp = error_header(stop, packet.is_v6());
        answer.count_error(hook.now).and_then(|()| error(skb, packet, answer))
    };
    if made.is_err() {
        Verdict::DROP
    } else if !packet.has(Flags::ENCAPSULATED) {
        send::reflect(skb, packet.link_len, packet.is_ingress())
    } else if route::look_up(skb, &answer.tuple, 0, 1, &mut answer.route) == Lookup::Found
        && link::ensure_header(skb, packet.link_len).is_ok()
    {
        send::by_route(skb, &answer.route)
    } else {
        Verdict::DROP
    }
}

impl Answer {
    /// Seconds are told apart, not subtracted, so no uptime can stop the count from starting again.
    #[inline(always)]
    fn count_error(&mut self, now: Ticks) -> Done {
        let second = now / time::seconds(1);
        if self.second != second {
            (self.second, self.errors_in_second) = (second, 0);
        }
        self.errors_in_second += 1;
        if self.errors_in_second <= ERRORS_PER_SECOND { Ok(()) } else { Err(Refused) }
    }
}

#[inline(never)]
fn reset(skb: Skb, packet: &Packet, tuple: &Tuple) -> Done {
    let (ip, segment) = (&packet.ip, &packet.segment);
    skb.resize(ip.l4 + TCP_LEN)?;
    let l4 = ip.l3 + ip_header_len(packet.is_v6());
    if ip.l4 != l4 {
        skb.adjust_room(l4.wrapping_sub(ip.l4) as i32, BPF_ADJ_ROOM_NET, 0)?;
    }
    nat::write_ip_header(skb, ip.l3, tuple, 0, TCP_LEN)?;
    let (seq, ack, flags) = if segment.has(TcpFlags::ACK) {
        (segment.ack, 0, TcpFlags::RST)
    } else {
        (0, segment.end(), TcpFlags::RST | TcpFlags::ACK)
    };
    let header = [tuple.ports(), seq.to_be(), ack.to_be(), 0x50 | u32::from(flags.bits()) << 8, 0];
    skb.write(l4, &header)?;
    skb.patch_l4_checksum(l4 + 16, header.into_iter().fold(Sum::ZERO, Sum::plus).fold32(), 0)?;
    skb.patch_l4_checksum(l4 + 16, pseudo_header(tuple, TCP_LEN), BPF_F_PSEUDO_HDR)
}

#[inline(never)]
fn error(skb: Skb, packet: &Packet, answer: &mut Answer) -> Done {
    let ip = &packet.ip;
    if ip.header_len() > size_of_val(&answer.buffer) as u32 {
        return Err(Refused);
    }
    let quoted_len = ip.end.wrapping_sub(ip.l4).min(QUOTED_L4);
    skb.resize(ip.l4 + quoted_len)?;
    let quoted_ip = skb.sum(ip.l3, ip.header_len(), &mut answer.buffer);
    let quoted_l4 = skb.sum(ip.l4, quoted_len, &mut answer.buffer);
    // If the NIC has yet to finish the quoted checksum, it will make those bytes sum to minus what that field holds.
    let seed = u32::from(skb.read::<u16>(ip.l4 + nat::checksum_offset(packet.tuple.proto)).ok_or(Refused)?);
    skb.adjust_room((ip_header_len(packet.is_v6()) + ICMP_LEN) as i32, BPF_ADJ_ROOM_MAC, 0)?;

    let len = ICMP_LEN + ip.header_len() + quoted_len;
    answer.tuple.proto = if packet.is_v6() { Proto::ICMP6 } else { Proto::ICMP };
    nat::write_ip_header(skb, ip.l3, &answer.tuple, 0, len)?;
    let pseudo = if packet.is_v6() { pseudo_header(&answer.tuple, len) } else { 0 };
    let [kind, rest] = answer.icmp;
    let checksum = Sum::ZERO.plus(kind).plus(rest).plus(quoted_ip).plus(!seed).plus(pseudo).field();
    let l4 = ip.l3 + ip_header_len(packet.is_v6());
    skb.write(l4, &[kind | u32::from(checksum) << 16, rest])?;
    // The kernel skips this in that very case.
    skb.patch_l4_checksum(l4 + 2, Sum::ZERO.plus(quoted_l4).plus(seed).fold32(), 0)
}

#[inline(always)]
fn error_header(stop: Stop, v6: bool) -> [u32; 2] {
    const PORT: u8 = 3;
    const NEEDS_FRAGMENTS: u8 = 4;
    const V6_PORT: u8 = 4;
    let (kind, code, rest) = match (stop.reason(), v6) {
        (Reason::TOO_BIG, false) => (icmp::UNREACHABLE, NEEDS_FRAGMENTS, stop.mtu()),
        (Reason::TOO_BIG, true) => (icmp::V6_TOO_BIG, 0, stop.mtu().max(V6_MIN_MTU)),
        (Reason::TTL_EXPIRED, false) => (icmp::TIME_EXCEEDED, 0, 0),
        (Reason::TTL_EXPIRED, true) => (icmp::V6_TIME_EXCEEDED, 0, 0),
        (_, false) => (icmp::UNREACHABLE, PORT, 0),
        (_, true) => (icmp::V6_UNREACHABLE, V6_PORT, 0),
    };
    [u16::from_le_bytes([kind, code]).into(), rest.to_be()]
}

#[inline(never)]
fn pseudo_header(tuple: &Tuple, len: u32) -> u32 {
    let proto = u32::from(tuple.proto.0);
    Sum::ZERO.plus_addr(&tuple.src).plus_addr(&tuple.dst).plus(len.to_be()).plus(proto.to_be()).fold32()
}
