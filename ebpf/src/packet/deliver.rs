//! Carries out a flow's rule: checks that the packet fits where it is going, translates it and sends it.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS};
use shunt_common::{
    flow::{Action, FlowFlags, Path, Tuple},
    node::{Device, DeviceFlags, LOOPBACK_IFINDEX},
    report::Reason,
    tcp::TcpFlags,
    wire::{DsrHeader, ETHERNET_LEN, Proto, ether_type},
};

use super::{
    Stage, Verdict, conntrack, dsr, nat,
    skb::{Done, Skb},
    state::{Marks, Route, State},
};
use crate::maps::{self, DEVICES};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// The kernel's `GSO_BY_FRAGS`.
const SCTP_AGGREGATE: u32 = 0xffff;

#[inline(always)]
pub fn packet<const INGRESS: bool>(skb: Skb, s: &mut State) -> Verdict {
    if let Err(verdict) = screen(skb, s).and_then(|()| find_way::<INGRESS>(skb, s)) {
        return verdict;
    }
    if rewrite::<INGRESS>(skb, s).is_err() {
        return s.drop(skb, Reason::KERNEL_REFUSED);
    }
    match s.rule.action {
        Action::PASS => Verdict::NEXT,
        Action::TURN => turn_round(skb, s),
        _ => send(skb, s),
    }
}

#[inline(always)]
fn screen(skb: Skb, s: &mut State) -> Stage {
    let reason = if s.has(Marks::ICMP_REDIRECT) {
        Reason::ICMP_REDIRECT
    } else if s.rule.flags.contains(FlowFlags::CONTESTED) {
        // The client's RST would end the connection that owns the tuple.
        Reason::PORT_CONTESTED
    } else if s.key.proto == Proto::SCTP
        && s.has(Marks::FIRST_FRAGMENT)
        && s.rule.action != Action::WRAP
        && s.key.ports() != s.rule.to.ports()
    {
        Reason::SCTP_FRAGMENT
    } else {
        return Ok(());
    };
    Err(s.drop(skb, reason))
}

/// Settles the action and its route while the packet can still be quoted in an error.
#[inline(always)]
fn find_way<const INGRESS: bool>(skb: Skb, s: &mut State) -> Stage {
    if !INGRESS && s.rule.action == Action::RETURN && s.rule.ifindex == skb.ifindex() {
        s.rule.action = Action::PASS;
    }
    if matches!(s.rule.action, Action::ROUTE | Action::RETURN | Action::WRAP) {
        route::<INGRESS>(skb, s)
    } else {
        Ok(())
    }
}

#[inline(never)]
fn route<const INGRESS: bool>(skb: Skb, s: &mut State) -> Stage {
    if INGRESS && s.ip.ttl <= 1 {
        return Err(s.refuse(Reason::TTL_EXPIRED));
    }
    let overhead = if s.rule.action == Action::WRAP { DsrHeader::overhead(s.is_v6()) } else { 0 };
    s.spare = s.rule.to;
    match s.rule.action {
        Action::WRAP => dsr::outer_tuple(s),
        // `ip rule` sees a packet before it is masqueraded.
        Action::ROUTE => s.spare.src = s.key.src,
        _ => {}
    }
    let length = wire_length(skb, s) + overhead;
    let outcome = look_up(skb, s, length);
    if s.rule.action == Action::RETURN {
        let Some(entry) = maps::find(&DEVICES, &s.rule.ifindex) else { return by_route(skb, s, outcome, overhead) };
        let is_routed_there = outcome == Lookup::Found && s.route.ifindex == entry.routed_as;
        let is_too_big_there = outcome == Lookup::TooBig && u32::from(s.route.length) < entry.mtu;
        if !is_routed_there && !is_too_big_there && !entry.flags.contains(DeviceFlags::RECEIVE_ONLY) {
            s.mtu = entry.mtu;
            return if length > s.mtu { Err(s.refuse(Reason::TOO_BIG)) } else { Ok(()) };
        }
    }
    by_route(skb, s, outcome, overhead)
}

#[inline(always)]
fn by_route(skb: Skb, s: &mut State, outcome: Lookup, overhead: u32) -> Stage {
    if s.rule.action == Action::RETURN {
        s.rule.action = Action::ROUTE;
    }
    match outcome {
        Lookup::Found => Ok(()),
        Lookup::TooBig => {
            s.mtu = u32::from(s.route.length).saturating_sub(overhead);
            Err(s.refuse(Reason::TOO_BIG))
        }
        Lookup::Failed => Err(s.drop(skb, Reason::NO_ROUTE)),
    }
}

/// The length of the IP packet, or of the longest that an aggregate will be cut into.
#[inline(always)]
fn wire_length(skb: Skb, s: &State) -> u32 {
    let whole = s.ip.end.wrapping_sub(s.ip.l3);
    match skb.gso_size() {
        0 => whole,
        // Its sender cut it to the path's MTU, into pieces whose sizes do not show here.
        SCTP_AGGREGATE => s.ip.l4.wrapping_sub(s.ip.l3),
        segment => whole.min(s.ip.l4.wrapping_sub(s.ip.l3) + s.l4_len + segment),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Found,
    TooBig,
    Failed,
}

/// Fills `s.route` for a packet with the tuple in `s.spare`.
#[inline(never)]
pub fn look_up(skb: Skb, s: &mut State, length: u32) -> Lookup {
    let Tuple { src, dst, src_port, dst_port, proto, .. } = s.spare;
    s.route = Route { proto, src_port, dst_port, length: length.min(0xffff) as u16, ..Route::default() };
    s.route.ifindex = skb.ifindex();
    if s.is_v6() {
        (s.route.family, s.route.src, s.route.dst) = (AF_INET6, src.words(), dst.words());
    } else {
        (s.route.family, s.route.src, s.route.dst) = (AF_INET, [src.last_word(), 0, 0, 0], [dst.last_word(), 0, 0, 0]);
    }
    match skb.look_up(&mut s.route) {
        BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Found,
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig,
        _ => Lookup::Failed,
    }
}

/// The device that leads to a new flow's backend, if replies would be seen there.
#[inline(always)]
pub fn device_towards_backend(skb: Skb, s: &mut State) -> Option<&'static mut Device> {
    s.spare = s.rule.to;
    if look_up(skb, s, 1) != Lookup::Found {
        return None;
    }
    maps::find(&DEVICES, &s.route.ifindex).filter(|device| device.flags.contains(DeviceFlags::WATCHED))
}

#[inline(always)]
fn rewrite<const INGRESS: bool>(skb: Skb, s: &mut State) -> Done {
    if INGRESS && matches!(s.rule.action, Action::ROUTE | Action::RETURN | Action::WRAP) {
        s.mark(Marks::HOP);
    }
    if INGRESS && s.rule.action == Action::WRAP {
        return dsr::wrap(skb, s);
    }
    let is_syn = s.key.proto == Proto::TCP && s.segment.has(TcpFlags::SYN) && !s.has(Marks::PASSENGER);
    if !INGRESS && is_syn && s.rule.path == Path::DSR_BACKEND {
        dsr::lower_mss(skb, s)?;
    }
    nat::translate(skb, s)
}

/// Sends the packet back the way it came.
#[inline(never)]
pub fn turn_round(skb: Skb, s: &mut State) -> Verdict {
    if skb.ifindex() == LOOPBACK_IFINDEX {
        return Verdict::NEXT;
    }
    if s.link_len != 0 && skb.write(0, &conntrack::reply_macs(skb, s)).is_err() {
        return Verdict::DROP;
    }
    if s.is_ingress() { skb.send_out_of(skb.ifindex()) } else { skb.send_into(skb.ifindex()) }
}

/// Redirects the packet to another device.
#[inline(never)]
pub fn send(skb: Skb, s: &mut State) -> Verdict {
    // Redirects start from an Ethernet header, which the kernel removes again for a device that has none.
    if s.link_len == 0 && skb.push_head(ETHERNET_LEN).and_then(|()| skb.write(12, &ether_type(s.is_v6()))).is_err() {
        return s.drop(skb, Reason::KERNEL_REFUSED);
    }
    match s.rule.action {
        Action::ROUTE | Action::WRAP => skb.send_by(&s.route),
        _ if skb.write(0, &s.macs).is_err() => Verdict::DROP,
        Action::RETURN => skb.send_out_of(s.rule.ifindex),
        _ if s.rule.ifindex != LOOPBACK_IFINDEX => skb.send_into(s.rule.ifindex),
        _ if skb.ifindex() == LOOPBACK_IFINDEX => Verdict::NEXT,
        _ => skb.send_to_loopback(LOOPBACK_IFINDEX),
    }
}
