//! Reads a packet's headers into the state. What it cannot read is left to the stack, untouched.

use shunt_common::{
    Addr, Port,
    report::Reason,
    tcp::{Segment, TcpFlags},
    wire::{ETHER_TYPE_V4, ETHER_TYPE_V6, Proto, TCP_LEN, UDP_LEN},
};

use super::{
    Stage, Verdict, fragments, icmp,
    skb::Skb,
    state::{Layers, Marks, State},
};

const SCTP_LEN: u32 = 12;
const MAX_EXTENSION_HEADERS: u32 = 6;

pub struct Malformed;

#[inline(always)]
pub fn packet(skb: Skb, s: &mut State) -> Stage {
    match skb.protocol() as u16 {
        ETHER_TYPE_V4 => {}
        ETHER_TYPE_V6 => s.mark(Marks::V6),
        _ => return Err(Verdict::NEXT),
    }
    headers(skb, s)
}

/// Reads the packet that starts at `s.ip.l3`.
#[inline(never)]
pub fn headers(skb: Skb, s: &mut State) -> Stage {
    let is_whole = ip(skb, s.is_v6(), &mut s.ip, &mut s.words).is_ok() && s.ip.l4 <= s.ip.end && s.ip.end <= skb.len();
    (s.key.src, s.key.dst, s.key.proto) = (s.ip.src, s.ip.dst, s.ip.proto);
    s.mark(s.ip.fragment);
    let outcome = match s.ip.proto {
        _ if !is_whole => Err(Malformed),
        Proto::TCP | Proto::UDP | Proto::SCTP if s.has(Marks::LATER_FRAGMENT) => return fragments::recall_ports(s),
        Proto::TCP | Proto::UDP | Proto::SCTP => transport(skb, s),
        Proto::ICMP | Proto::ICMP6 if !s.has(Marks::FRAGMENT) => return icmp::parse_error(skb, s),
        _ => return Err(Verdict::NEXT),
    };
    if outcome.is_err() {
        s.set_ports(0);
        return Err(s.ignore(skb, Reason::MALFORMED));
    }
    if s.has(Marks::FIRST_FRAGMENT) {
        fragments::remember_ports(s);
    }
    Ok(())
}

impl State {
    #[inline(always)]
    pub fn set_ports(&mut self, ports: u32) {
        (self.key.src_port, self.key.dst_port) = (Port(ports as u16), Port((ports >> 16) as u16));
    }
}

#[inline(always)]
fn transport(skb: Skb, s: &mut State) -> Result<(), Malformed> {
    let l4 = s.ip.l4;
    if s.ip.proto == Proto::TCP {
        skb.read_into::<16, _>(l4, &mut s.words).map_err(|_| Malformed)?;
        let [_, seq, ack, control, ..] = s.words;
        s.l4_len = (control & 0xf0) >> 2;
        s.segment = Segment {
            seq: u32::from_be(seq),
            ack: u32::from_be(ack),
            payload: s.ip.end.wrapping_sub(l4 + s.l4_len),
            flags: TcpFlags::from_bits_retain((control >> 8) as u8),
        };
        if s.l4_len < TCP_LEN {
            return Err(Malformed);
        }
        if s.segment.opens() {
            s.mark(Marks::OPENS);
        }
    } else {
        skb.read_into::<8, _>(l4, &mut s.words).map_err(|_| Malformed)?;
        let [_, second, ..] = s.words;
        s.segment = Segment::default();
        s.l4_len = if s.ip.proto == Proto::UDP { UDP_LEN } else { SCTP_LEN };
        // Only an SCTP INIT has no verification tag.
        if s.ip.proto == Proto::UDP || second == 0 {
            s.mark(Marks::OPENS);
        }
        if s.ip.proto == Proto::UDP && second >> 16 == 0 {
            s.mark(Marks::NO_CHECKSUM);
        }
    }
    let [ports, ..] = s.words;
    s.set_ports(ports);
    if l4 + s.l4_len <= s.ip.end { Ok(()) } else { Err(Malformed) }
}

/// Reads the IP header at `ip.l3`, with its options or extension headers.
#[inline(always)]
pub fn ip(skb: Skb, v6: bool, ip: &mut Layers, words: &mut [u32; 10]) -> Result<(), Malformed> {
    ip.fragment = Marks(0);
    let length = if v6 { ip6(skb, ip, words)? } else { ip4(skb, ip, words)? };
    // An aggregate of more than 64 KiB has no length in its header.
    ip.end = if length == 0 && skb.gso_size() != 0 { skb.len() } else { ip.l3 + length + if v6 { 40 } else { 0 } };
    Ok(())
}

#[inline(always)]
fn ip4(skb: Skb, ip: &mut Layers, words: &mut [u32; 10]) -> Result<u32, Malformed> {
    skb.read_into::<20, _>(ip.l3, words).map_err(|_| Malformed)?;
    let [first, fragment, third, src, dst, ..] = *words;
    if !(0x45..=0x4f).contains(&(first as u8)) {
        return Err(Malformed);
    }
    (ip.src, ip.dst) = (Addr::v4(src), Addr::v4(dst));
    (ip.tos, ip.ttl, ip.proto) = ((first >> 8) as u8, third as u8, Proto((third >> 8) as u8));
    ip.l4 = ip.l3 + (first & 0xf) * 4;
    let fragment = u32::from_be(fragment);
    if fragment & 0x3fff != 0 {
        ip.fragment = if fragment & 0x1fff == 0 { Marks::FIRST_FRAGMENT } else { Marks::LATER_FRAGMENT };
        ip.fragment_id = fragment >> 16;
    }
    Ok(u32::from_be(first) & 0xffff)
}

#[inline(always)]
fn ip6(skb: Skb, ip: &mut Layers, words: &mut [u32; 10]) -> Result<u32, Malformed> {
    skb.read_into::<40, _>(ip.l3, words).map_err(|_| Malformed)?;
    let [first, second, s0, s1, s2, s3, d0, d1, d2, d3] = *words;
    (ip.src, ip.dst) = (Addr::v6([s0, s1, s2, s3]), Addr::v6([d0, d1, d2, d3]));
    // In the maps, a v4-mapped address means an IPv4 packet's.
    if first & 0xf0 != 0x60 || ip.src.is_v4() || ip.dst.is_v4() {
        return Err(Malformed);
    }
    (ip.tos, ip.ttl, ip.proto) = ((u32::from_be(first) >> 20) as u8, (second >> 24) as u8, Proto((second >> 16) as u8));
    ip.l4 = ip.l3 + 40;
    if is_extension(ip.proto) {
        skip_extensions(skb, ip)?;
    }
    Ok(u16::from_be(second as u16).into())
}

const HOP_BY_HOP: Proto = Proto(0);
const ROUTING: Proto = Proto(43);
const FRAGMENT: Proto = Proto(44);
const DESTINATION_OPTIONS: Proto = Proto(60);
const NO_NEXT_HEADER: Proto = Proto(59);

#[inline(always)]
fn is_extension(proto: Proto) -> bool {
    matches!(proto, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
}

#[inline(never)]
fn skip_extensions(skb: Skb, ip: &mut Layers) -> Result<(), Malformed> {
    for _ in 0..MAX_EXTENSION_HEADERS {
        let [first, id]: [u32; 2] = skb.read(ip.l4).ok_or(Malformed)?;
        let kind = core::mem::replace(&mut ip.proto, Proto(first as u8));
        ip.l4 += if kind == FRAGMENT { 8 } else { ((first >> 8 & 0xff) + 1) * 8 };
        // With segments left, the destination is only a waypoint.
        if kind == ROUTING && first >> 24 != 0 {
            ip.proto = NO_NEXT_HEADER;
        }
        if kind == FRAGMENT {
            ip.fragment_id = id;
            ip.fragment = Marks::FIRST_FRAGMENT;
            if u32::from_be(first) & 0xfff8 != 0 {
                ip.fragment = Marks::LATER_FRAGMENT;
                // The protocol may be hidden behind more headers in the first fragment, whose record has it.
                if is_extension(ip.proto) {
                    ip.proto = Proto::UDP;
                }
            }
        }
        if !is_extension(ip.proto) {
            return Ok(());
        }
    }
    Err(Malformed)
}
