//! Carries out a flow's rule: checks that the packet fits where it is going, translates it and sends it.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_UNSUPP_LWT,
};
use shunt_common::{
    flow::{Action, FlowFlags, Path, Side, Tuple},
    node::{Device, DeviceFlags, LOOPBACK_IFINDEX},
    report::Reason,
    routing::{DNAT_PRIORITY, MASQUERADE_MARK, RoutingFlags},
    tcp::TcpFlags,
    wire::{DsrHeader, ETHERNET_LEN, Proto},
};

use super::{
    Stage, Verdict, conntrack, dsr, ipsec, nat, sctp,
    skb::{Done, Skb, Tag},
    state::{Marks, Route, State},
    tables,
};
use crate::maps::{self, DEVICES};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// The kernel's `GSO_BY_FRAGS`.
const SCTP_AGGREGATE: u32 = 0xffff;

/// The stack's choice of such a device stands: a VPN encrypts, and only a macvlan or ipvlan reaches its siblings.
const IRREPLACEABLE: DeviceFlags = DeviceFlags::TUNNEL.union(DeviceFlags::STACKED);

#[inline(always)]
pub fn packet<const INGRESS: bool>(skb: Skb, s: &mut State) -> Verdict {
    if let Err(verdict) = screen(skb, s).and_then(|()| obey_ipsec(skb, s)).and_then(|()| find_way::<INGRESS>(skb, s)) {
        return verdict;
    }
    if rewrite::<INGRESS>(skb, s).is_err() {
        return s.drop(skb, Reason::KERNEL_REFUSED);
    }
    let is_request = !s.rule.flags.contains(FlowFlags::REPLY);
    if is_request && s.rule.flags.contains(FlowFlags::MASQUERADE) && maps::routing_has(RoutingFlags::NETFILTER_SNAT) {
        skb.set_mark(skb.mark() | MASQUERADE_MARK);
    }
    let tag = if is_request && s.rule.flags.contains(FlowFlags::PORT_FLIPPED) { Tag::DNAT } else { Tag::DONE };
    let (verdict, tag) = match s.rule.action {
        Action::PASS => return pass::<INGRESS>(skb, s, tag),
        Action::WRAP if s.has(Marks::ENCAPSULATES_FOR_STACK) => return Verdict::NEXT,
        Action::TURN => (turn_round(skb, s), tag),
        Action::REENTER => (send(skb, s), tag.with(Tag::TURN)),
        _ => return send(skb, s),
    };
    if verdict == Verdict::REDIRECT {
        skb.set_tag(tag);
    }
    verdict
}

/// Finishes with a packet that was translated at another hook.
#[inline(never)]
pub fn tagged(skb: Skb, s: &mut State, tag: Tag) -> Verdict {
    let dnat = if tag.has(Tag::DNAT) { Tag::DNAT } else { Tag::DONE };
    if tag.has(Tag::TURN) {
        let verdict = turn_round(skb, s);
        skb.set_tag(dnat);
        return verdict;
    }
    if tag.has(Tag::LOOPBACK) {
        return add_link_header(skb, s).map_or(Verdict::DROP, |()| skb.send_to_loopback(LOOPBACK_IFINDEX));
    }
    if dnat == Tag::DNAT {
        skb.set_priority(DNAT_PRIORITY);
    }
    Verdict::NEXT
}

/// Lets a translated packet go on its way.
#[inline(always)]
fn pass<const INGRESS: bool>(skb: Skb, s: &mut State, tag: Tag) -> Verdict {
    if INGRESS
        && s.is_at(DeviceFlags::IPVLAN_PARENT)
        && let Some(ipvlan) = ipvlan_towards_destination(skb, s)
    {
        // The parent would hand it straight to a pod, whose answers do cross the stack.
        let verdict = skb.send_into(ipvlan);
        skb.set_tag(tag);
        return verdict;
    }
    if tag == Tag::DNAT {
        skb.set_priority(DNAT_PRIORITY);
    }
    let meets_another_hook = if INGRESS {
        s.is_at(DeviceFlags::IPVLAN_PARENT) && maps::is_node_address(&s.rule.to.dst)
    } else {
        s.is_at(DeviceFlags::STACKED)
    };
    if meets_another_hook {
        skb.set_tag(Tag::DONE);
    }
    // A policy that runs after these programs admitted the request by addresses that its reply no longer has.
    let is_pods_reply = s.rule.flags.contains(FlowFlags::REPLY) && s.is_at(DeviceFlags::POD_SIDE);
    if is_pods_reply && (!INGRESS || s.is_at(DeviceFlags::FILTERED)) { Verdict::ACCEPT } else { Verdict::NEXT }
}

#[inline(never)]
fn ipvlan_towards_destination(skb: Skb, s: &mut State) -> Option<u32> {
    s.spare = s.rule.to;
    (look_up(skb, s, 1) == Lookup::Found && routed_device_has(s, DeviceFlags::STACKED)).then_some(s.route.ifindex)
}

#[inline(always)]
fn routed_device_has(s: &State, flags: DeviceFlags) -> bool {
    maps::find(&DEVICES, &s.route.ifindex).is_some_and(|device| device.flags.intersects(flags))
}

/// Drops a packet that is about to leave in clear, with addresses that the node would have encrypted.
#[inline(always)]
fn obey_ipsec(skb: Skb, s: &mut State) -> Stage {
    if maps::routing_has(RoutingFlags::IPSEC) && escapes_ipsec(skb, s) {
        return Err(s.drop(skb, Reason::IPSEC_POLICY));
    }
    Ok(())
}

#[inline(never)]
fn escapes_ipsec(skb: Skb, s: &mut State) -> bool {
    let escapes = match s.rule.action {
        _ if s.rule.flags.contains(FlowFlags::STAYS_ON_NODE) => false,
        Action::WRAP => dsr::meets_ipsec(skb, s),
        Action::ROUTE | Action::RETURN => ipsec::protects(skb, &s.rule.to),
        Action::PASS => !s.is_ingress() && ipsec::protects_here(skb, s, &s.rule.to),
        Action::TURN => s.is_ingress() && ipsec::protects_here(skb, s, &s.rule.to),
        _ => false,
    };
    if !escapes || s.rule.flags.contains(FlowFlags::REPLY) || s.has(Marks::PASSENGER) {
        return escapes;
    }
    // The flow is older than the policy. Opened again, it is masqueraded by netfilter, and encrypted.
    s.other = s.key;
    if s.rule.path == Path::MASQUERADE {
        s.other = s.key.reversed();
        s.other.side = Side::EGRESS;
    }
    tables::forget(&s.other);
    true
}

#[inline(always)]
fn screen(skb: Skb, s: &mut State) -> Stage {
    let reason = if s.has(Marks::ICMP_REDIRECT) {
        Reason::ICMP_REDIRECT
    } else if s.rule.flags.contains(FlowFlags::CONTESTED) {
        // The client's RST would end the connection that owns the tuple.
        Reason::PORT_CONTESTED
    } else if s.key.proto == Proto::SCTP
        && !s.has(Marks::PASSENGER)
        && s.rule.action != Action::WRAP
        && s.key.ports() != s.rule.to.ports()
        && !sctp::measure(skb, s)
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
    if !INGRESS && s.rule.action == Action::RETURN {
        let is_routed_by_mark = skb.mark() & maps::routing().mark_mask != 0;
        if s.rule.ifindex == skb.ifindex() || s.is_at(IRREPLACEABLE) || is_routed_by_mark {
            s.rule.action = Action::PASS;
        }
    }
    if !INGRESS && s.rule.action == Action::REENTER && !find_way_back_in(skb, s) {
        return Err(s.drop(skb, Reason::NO_ROUTE));
    }
    if matches!(s.rule.action, Action::ROUTE | Action::RETURN | Action::WRAP) {
        route::<INGRESS>(skb, s)
    } else {
        Ok(())
    }
}

/// Finds the device that leads to the packet's new source. Its programs turn the packet round, and see the replies.
#[inline(never)]
fn find_way_back_in(skb: Skb, s: &mut State) -> bool {
    s.spare = s.rule.to.reversed();
    look_up(skb, s, 1) == Lookup::Found && routed_device_has(s, DeviceFlags::WATCHED)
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
    if s.rule.action == Action::WRAP && (outcome == Lookup::NeedsStack || maps::routing_has(RoutingFlags::STACK)) {
        // The stack's own ICMP error would quote the outer packet, which means nothing to the client.
        let mtu = dsr::marked_mtu(s).min(if outcome == Lookup::TooBig { s.route.length.into() } else { u32::MAX });
        s.mtu = mtu.saturating_sub(overhead);
        s.mark(Marks::ENCAPSULATES_FOR_STACK);
        return if length > mtu { Err(s.refuse(Reason::TOO_BIG)) } else { Ok(()) };
    }
    if s.rule.action == Action::RETURN {
        let Some(entry) = maps::find(&DEVICES, &s.rule.ifindex) else { return by_route(skb, s, outcome, overhead) };
        let is_routed_there =
            outcome == Lookup::Found && (s.route.ifindex == entry.routed_as || routed_device_has(s, IRREPLACEABLE));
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
        Lookup::NeedsStack | Lookup::Failed => Err(s.drop(skb, Reason::NO_ROUTE)),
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
    /// The route has an `encap`, which only the stack applies.
    NeedsStack,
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
        s.route.tos = (u32::from(s.ip.tos) << 20).to_be();
    } else {
        (s.route.family, s.route.src, s.route.dst) = (AF_INET, [src.last_word(), 0, 0, 0], [dst.last_word(), 0, 0, 0]);
        s.route.tos = s.ip.tos.into();
    }
    match skb.look_up(&mut s.route) {
        BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH => Lookup::Found,
        BPF_FIB_LKUP_RET_FRAG_NEEDED => Lookup::TooBig,
        BPF_FIB_LKUP_RET_UNSUPP_LWT => Lookup::NeedsStack,
        _ => Lookup::Failed,
    }
}

/// How the routes lead to a new flow's backend.
pub enum Exit {
    /// By this device, where replies would be seen.
    Watched(&'static Device),
    /// By a device with no programs, or not at all.
    Unseen,
    /// By a way that only the stack can take.
    Stack,
}

#[inline(always)]
pub fn exit_towards_backend(skb: Skb, s: &mut State) -> Exit {
    if maps::routing_has(RoutingFlags::STACK) && !s.rule.flags.contains(FlowFlags::STAYS_ON_NODE) {
        return Exit::Stack;
    }
    s.spare = s.rule.to;
    match look_up(skb, s, 1) {
        Lookup::Found => maps::find(&DEVICES, &s.route.ifindex)
            .filter(|device| device.flags.contains(DeviceFlags::WATCHED))
            .map_or(Exit::Unseen, |device| Exit::Watched(device)),
        Lookup::NeedsStack => Exit::Stack,
        Lookup::TooBig | Lookup::Failed => Exit::Unseen,
    }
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

/// Redirects start from an Ethernet header, which the kernel removes again for a device that has none.
#[inline(always)]
fn add_link_header(skb: Skb, s: &State) -> Done {
    if s.link_len != 0 {
        return Ok(());
    }
    skb.push_head(ETHERNET_LEN).and_then(|()| skb.write(12, &(skb.protocol() as u16)))
}

/// Redirects the packet to another device.
#[inline(never)]
pub fn send(skb: Skb, s: &mut State) -> Verdict {
    if add_link_header(skb, s).is_err() {
        return s.drop(skb, Reason::KERNEL_REFUSED);
    }
    match s.rule.action {
        Action::ROUTE | Action::WRAP if routed_device_has(s, DeviceFlags::RECEIVE_ONLY) => {
            skb.send_routed(s.route.ifindex)
        }
        Action::ROUTE | Action::WRAP | Action::REENTER => skb.send_by(&s.route),
        _ if skb.write(0, &s.macs).is_err() => Verdict::DROP,
        Action::RETURN => skb.send_out_of(s.rule.ifindex),
        _ if s.rule.ifindex != LOOPBACK_IFINDEX => skb.send_into(s.rule.ifindex),
        _ if skb.ifindex() == LOOPBACK_IFINDEX => Verdict::NEXT,
        _ if s.is_ingress() => skb.send_to_loopback(LOOPBACK_IFINDEX),
        _ => {
            // Loopback would keep netfilter's entry on the packet, and apply its NAT again. Arriving drops the entry.
            let verdict = skb.send_into(skb.ifindex());
            skb.set_tag(Tag::LOOPBACK);
            verdict
        }
    }
}
