//! What the egress program does with a packet that comes out of the stack, and has no flow in shunt's conntrack.

use shunt_common::{
    flow::{Action, Path, Side, Tuple},
    health::Handshake,
    netfilter::Directive,
    node::{Config, LOOPBACK_IFINDEX},
    recent::Recent,
    report::{Event, Reason},
    routing::RoutingFlags,
    tcp::TcpFlags,
    time::Ticks,
    wire::Proto,
};

use super::{
    choose, encapsulate,
    frame::{Frame, FrameMut},
    geneve, handshake,
    headers::{Flags, Packet},
    link,
    mss::Clamp,
    nat, remap,
    skb::{Skb, Tag},
    stop::{Staged, Stop},
    verdict::Verdict,
};
use crate::{
    conntrack::{filter, open, table},
    maps::{self, BpfMap, RECENT},
};

/// Whether any function here could have something to do. It needs no hash table.
#[inline(always)]
pub fn may_concern_us(skb: Skb, packet: &Packet, config: &Config) -> bool {
    is_answer(packet)
        || may_be_udp_answer(packet, config)
        || is_worth_noting(skb, packet, config)
        || remap::may_be_claimed_leaving(packet)
}

/// The packet as its flow's client would have sent it.
#[inline(always)]
fn request_for(packet: &Packet, into: &mut Tuple) {
    *into = packet.tuple.reversed();
    into.side = Side::INGRESS;
}

/// Netfilter has let a DSR packet through, and undone its NAT but for the destination address. The packet gets that
/// back too, goes in again where it came from, and is encapsulated there.
#[inline(always)]
pub fn take_back(skb: Skb, packet: &Packet, probe: &mut Tuple, recent: &mut Recent) -> Verdict {
    *probe = Recent::key_once_admitted(&packet.tuple, skb.directive());
    // Without a record, it may be another agent's.
    if !choose::read_recent(probe, recent) {
        return Verdict::NEXT;
    }
    let Recent { ifindex, macs, backend, .. } = recent;
    let restored = nat::set_destination(skb, packet, &backend.address.addr)
        .and_then(|()| link::ensure_header(skb, packet.link_len))
        .and_then(|()| skb.write(0, macs));
    if restored.is_err() {
        return Verdict::DROP;
    }
    let verdict = skb.send_into(*ifindex);
    skb.set_tag(Tag::ADMITTED);
    verdict
}

/// For a datagram to the DSR port. Only what this node has encapsulated may leave with its source and shunt's header:
/// masqueraded, anyone's datagram would pass for that.
#[inline(always)]
pub fn screen_tunnel(skb: Skb, packet: &Packet) -> Staged {
    if skb.directive() == Directive::TUNNEL && !packet.has(Flags::RELATED) {
        skb.set_directive(Directive::ENCAPSULATED);
        return Ok(encapsulate::set_outer_source(skb, packet)?);
    }
    let is_forwarded = skb.ingress_ifindex() > LOOPBACK_IFINDEX && skb.directive() != Directive::ENCAPSULATED;
    // Any segment of an aggregate could have the header.
    let may_pass_for_ours = geneve::header(skb, packet).is_some() || skb.gso_size() != 0;
    if is_forwarded && may_pass_for_ours && maps::is_own_address(&packet.tuple.src) {
        return Err(Stop::drop(Reason::DSR_NOT_FROM_NODE));
    }
    Ok(())
}

#[inline(always)]
fn is_answer(packet: &Packet) -> bool {
    let segment = &packet.segment;
    // A RST that refuses a SYN has no sequence number. Any other matters only to a flow that is being counted.
    segment.has(TcpFlags::RST) && (segment.seq == 0 || filter::may_have_any())
        || segment.has(TcpFlags::SYN) && segment.has(TcpFlags::ACK)
}

#[inline(always)]
fn may_be_udp_answer(packet: &Packet, config: &Config) -> bool {
    packet.tuple.proto == Proto::UDP && config.may_serve(packet.tuple.src_port, Proto::UDP)
}

/// Credits the backend of a flow that netfilter carries with its first datagram, SYN-ACK, RST or ICMP error, and makes
/// room for DSR in a SYN-ACK.
#[inline(always)]
pub fn hear_answer(skb: Skb, packet: &Packet, config: &Config, clamp: &mut Clamp, event: &mut Event) -> Staged {
    let is_unreachable = packet.has(Flags::ICMP_ERROR) && packet.has(Flags::UNREACHABLE);
    if may_be_udp_answer(packet, config) && (is_unreachable || !packet.has(Flags::RELATED)) {
        request_for(packet, &mut event.tuple);
        if let Some(recent) = RECENT.find(&event.tuple) {
            let seen = if is_unreachable { Handshake::REFUSED } else { Handshake::CONNECTED };
            handshake::conclude_recent(recent, seen, event);
        }
        return Ok(());
    }
    if !(is_unreachable || is_answer(packet) && !packet.has(Flags::RELATED)) || packet.tuple.proto != Proto::TCP {
        return Ok(());
    }
    let is_reset = !is_unreachable && packet.segment.has(TcpFlags::RST);
    request_for(packet, &mut event.tuple);
    if is_reset && filter::may_have(&event.tuple) {
        stop_counting(&event.tuple);
    }
    let Some(recent) = RECENT.find(&event.tuple) else { return Ok(()) };
    if !is_unreachable && packet.segment.ack.wrapping_sub(recent.seq) > u32::from(u16::MAX) {
        return Ok(());
    }
    let is_refused = is_reset || is_unreachable;
    handshake::conclude_recent(recent, if is_refused { Handshake::REFUSED } else { Handshake::CONNECTED }, event);
    if !is_refused && recent.path == Path::DSR_BACKEND {
        clamp.apply(skb, packet, recent.ifindex)?;
    }
    Ok(())
}

#[inline(never)]
fn stop_counting(key: &Tuple) {
    if table::find(key).is_some_and(|entry| entry.rule.action == Action::COUNT) {
        table::remove(key);
    }
}

#[inline(always)]
fn is_worth_noting(skb: Skb, packet: &Packet, config: &Config) -> bool {
    let Tuple { proto, src_port, .. } = packet.tuple;
    proto == Proto::UDP
        && (skb.ingress_ifindex() != 0 || config.may_serve(src_port, proto))
        && maps::routing().flags.contains(RoutingFlags::DIRECT)
}

/// With `--routing direct`, the kernel's UDP flows must be kept from shunt's SNAT, and from being taken for new ones.
/// UDP has no handshake to show whose a datagram is.
#[inline(always)]
pub fn note_kernels_flow(skb: Skb, packet: &Packet, config: &Config, now: Ticks, probe: &mut Tuple) {
    let Tuple { src, src_port, proto, .. } = &packet.tuple;
    if is_worth_noting(skb, packet, config) && (config.may_serve(*src_port, *proto) || maps::is_own_address(src)) {
        request_for(packet, probe);
        open::note_untranslated(probe, now);
    }
}
