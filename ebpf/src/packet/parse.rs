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
pub fn packet(skb: Skb, s: &mut State, link_len: u32) -> Stage {
    match skb.protocol() as u16 {
        ETHER_TYPE_V4 => {
            if let Some([ip @ .., a, b, c, d]) = skb.peek::<9>(link_len)
                && ip4(ip, &mut s.ip).is_ok()
                && is_plain(skb, s, link_len + 20, [a, b, c, d])
            {
                return Ok(());
            }
        }
        ETHER_TYPE_V6 => {
            s.mark(Marks::V6);
            if let Some([ip @ .., a, b, c, d]) = skb.peek::<14>(link_len)
                && ip6(ip, &mut s.ip).is_ok()
                && is_plain(skb, s, link_len + 40, [a, b, c, d])
            {
                return Ok(());
            }
        }
        _ => return Err(Verdict::NEXT),
    }
    headers(skb, s)
}

/// Finishes reading whole TCP or UDP straight after a bare IP header, which is nearly every packet, with no helper.
#[inline(always)]
fn is_plain(skb: Skb, s: &mut State, l4: u32, header: [&u32; 4]) -> bool {
    (s.key.src, s.key.dst, s.key.proto) = (s.ip.src, s.ip.dst, s.ip.proto);
    matches!(s.ip.proto, Proto::TCP | Proto::UDP)
        && s.ip.l4 == l4
        && s.ip.fragment.0 == 0
        && s.ip.end <= skb.len()
        && s.ip.end > l4
        && transport(s, header).is_ok()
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
        Proto::TCP | Proto::UDP | Proto::SCTP => read_transport(skb, s),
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
fn read_transport(skb: Skb, s: &mut State) -> Result<(), Malformed> {
    let (l4, words) = (s.ip.l4, &mut s.words);
    let read =
        if s.ip.proto == Proto::TCP { skb.read_into::<16, _>(l4, words) } else { skb.read_into::<8, _>(l4, words) };
    read.map_err(|_| Malformed)?;
    let [a, b, c, d, ..] = s.words;
    transport(s, [&a, &b, &c, &d])
}

#[inline(always)]
fn transport(s: &mut State, [&ports, &second, ack, control]: [&u32; 4]) -> Result<(), Malformed> {
    let mut marks = Marks(0);
    if s.ip.proto == Proto::TCP {
        s.l4_len = (control & 0xf0) >> 2;
        s.segment = Segment {
            seq: u32::from_be(second),
            ack: u32::from_be(*ack),
            payload: s.ip.end.wrapping_sub(s.ip.l4 + s.l4_len),
            flags: TcpFlags::from_bits_retain((control >> 8) as u8),
        };
        if s.l4_len < TCP_LEN {
            return Err(Malformed);
        }
        if s.segment.opens() {
            marks = Marks::OPENS;
        }
    } else {
        s.segment = Segment::default();
        s.l4_len = if s.ip.proto == Proto::UDP { UDP_LEN } else { SCTP_LEN };
        // Only an SCTP INIT has no verification tag.
        if s.ip.proto == Proto::UDP || second == 0 {
            marks = Marks::OPENS;
        }
        if s.ip.proto == Proto::UDP && second >> 16 == 0 {
            marks = marks.or(Marks::NO_CHECKSUM);
        }
    }
    s.mark(marks);
    s.set_ports(ports);
    if s.ip.l4 + s.l4_len <= s.ip.end { Ok(()) } else { Err(Malformed) }
}

/// Reads the IP header at `ip.l3`, with its options or extension headers.
#[inline(always)]
pub fn ip(skb: Skb, v6: bool, ip: &mut Layers, words: &mut [u32; 10]) -> Result<(), Malformed> {
    if v6 {
        skb.read_into::<40, _>(ip.l3, words).map_err(|_| Malformed)?;
        ip6(words, ip)?;
        if is_extension(ip.proto) {
            skip_extensions(skb, ip)?;
        }
    } else {
        skb.read_into::<20, _>(ip.l3, words).map_err(|_| Malformed)?;
        let [header @ .., _, _, _, _, _] = &*words;
        ip4(header, ip)?;
    }
    // An aggregate of more than 64 KiB has no length in its header.
    if ip.end == ip.l3 + if v6 { 40 } else { 0 } && skb.gso_size() != 0 {
        ip.end = skb.len();
    }
    Ok(())
}

#[inline(always)]
fn ip4(&[first, fragment, third, src, dst]: &[u32; 5], ip: &mut Layers) -> Result<(), Malformed> {
    if !(0x45..=0x4f).contains(&(first as u8)) {
        return Err(Malformed);
    }
    (ip.src, ip.dst) = (Addr::v4(src), Addr::v4(dst));
    (ip.tos, ip.ttl, ip.proto, ip.ttl_word) = ((first >> 8) as u8, third as u8, Proto((third >> 8) as u8), third);
    (ip.l4, ip.end) = (ip.l3 + (first & 0xf) * 4, ip.l3 + (u32::from_be(first) & 0xffff));
    ip.fragment = Marks(0);
    let fragment = u32::from_be(fragment);
    if fragment & 0x3fff != 0 {
        ip.fragment = if fragment & 0x1fff == 0 { Marks::FIRST_FRAGMENT } else { Marks::LATER_FRAGMENT };
        ip.fragment_id = fragment >> 16;
    }
    Ok(())
}

#[inline(always)]
fn ip6(&[first, second, s0, s1, s2, s3, d0, d1, d2, d3]: &[u32; 10], ip: &mut Layers) -> Result<(), Malformed> {
    (ip.src, ip.dst) = (Addr::v6([s0, s1, s2, s3]), Addr::v6([d0, d1, d2, d3]));
    // In the maps, a v4-mapped address means an IPv4 packet's.
    if first & 0xf0 != 0x60 || ip.src.is_v4() || ip.dst.is_v4() {
        return Err(Malformed);
    }
    (ip.tos, ip.ttl, ip.proto) = ((u32::from_be(first) >> 20) as u8, (second >> 24) as u8, Proto((second >> 16) as u8));
    (ip.l4, ip.end) = (ip.l3 + 40, ip.l3 + 40 + u32::from(u16::from_be(second as u16)));
    (ip.fragment, ip.ttl_word) = (Marks(0), second);
    Ok(())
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
