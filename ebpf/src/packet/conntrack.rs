//! Finds a packet's flow, follows its state, and decides when it is established or over.

use aya_ebpf::bindings::BPF_NOEXIST;
use shunt_common::{
    Peer,
    flow::{Action, Flow, FlowFlags, Path, RESET_LIFETIME},
    node::DeviceFlags,
    report::Reason,
    routing::RoutingFlags,
    service::{BackendFlags, FrontendKey},
    tcp::{self, Half, TcpFlags},
    wire::Proto,
};

use super::{
    Stage, Verdict, expiry,
    skb::{PACKET_OTHERHOST, Skb},
    state::{Marks, State},
    tables,
};
use crate::{
    maps::{self, DEVICES, Table},
    report,
    select::Choice,
};

const EEXIST: i32 = 17;

/// Copies the packet's rule into the state, if it has a flow.
#[inline(always)]
pub fn find(skb: Skb, s: &mut State) -> bool {
    let Some(now) = tables::hinted_now(&s.key) else { return false };
    if s.is_ingress() && is_for_another_device(skb) {
        return false;
    }
    s.now = now;
    let Some(flow) = tables::established(&s.key) else { return follow_recent(skb, s) };
    follow_established(skb, s, flow);
    true
}

/// A macvlan's frames arrive at its parent first.
#[inline(always)]
pub fn is_for_another_device(skb: Skb) -> bool {
    skb.pkt_type() == PACKET_OTHERHOST
        && maps::find(&DEVICES, &skb.ifindex())
            .is_some_and(|device| !device.flags.contains(DeviceFlags::RECEIVES_FOR_OTHERS))
}

#[inline(always)]
fn follow_established(skb: Skb, s: &mut State, flow: &mut Flow) {
    take_rule(s, flow);
    if s.has(Marks::PASSENGER) {
        return;
    }
    let is_routine = s.key.proto != Proto::TCP || s.segment.is_plain() && flow.half.marks == tcp::Marks::SEEN;
    if is_routine && !has_moved(skb, s) && !(s.key.proto == Proto::SCTP && s.has(Marks::OPENS)) {
        if s.key.proto == Proto::TCP {
            flow.half.advance(&s.segment, s.now);
        }
        return note_activity(s, flow);
    }
    track_established(skb, s, flow);
}

#[inline(never)]
fn track_established(skb: Skb, s: &mut State, flow: &mut Flow) {
    s.other = flow.rule.to.reversed();
    let partner = if flow.has_partner() { tables::established(&s.other) } else { None };
    if track(skb, s, flow, partner) && flow.rule.flags.contains(FlowFlags::LONG_LIVED) {
        expiry::arm(if flow.is_reply() { &s.other } else { &s.key }, RESET_LIFETIME);
    }
}

#[inline(never)]
fn follow_recent(skb: Skb, s: &mut State) -> bool {
    s.mark(Marks::HINTED);
    let Some(flow) = tables::recent(&s.key) else { return false };
    s.other = flow.rule.to.reversed();
    let mut partner = if flow.has_partner() { tables::recent(&s.other) } else { None };
    let is_live = match &partner {
        Some(partner) if tables::points_back(partner, &s.key) => !flow.has_lapsed(&partner.half, s.now),
        _ if flow.rule.flags.contains(FlowFlags::CONTESTED) => return follow_contested(s, flow),
        _ => !flow.has_partner() && !flow.has_lapsed(&flow.half, s.now),
    };
    if !is_live {
        // A reply entry with no partner may be one that another CPU is just making.
        if !flow.is_reply() {
            tables::forget(&s.key);
        }
        return false;
    }
    take_rule(s, flow);
    if s.has(Marks::PASSENGER) {
        return true;
    }
    if let Some(client) = partner.as_deref_mut()
        && answers_another_connection(s, flow, client)
    {
        return yield_tuple(s, client);
    }
    if flow.half.seen_at != s.now {
        tables::set_hint(&s.key, s.now);
        tables::set_hint(&s.other, s.now);
    }
    let establishes = !flow.is_reply() && establishes(s, flow, partner.as_deref());
    track(skb, s, flow, partner.as_deref_mut());
    if establishes && !s.has(Marks::RESTARTS) {
        promote(s, flow, partner.as_deref());
    }
    true
}

#[inline(always)]
fn take_rule(s: &mut State, flow: &Flow) {
    s.rule = flow.rule;
    s.macs = flow.macs;
    s.mark(Marks::HAS_RULE);
}

/// The client's packets now come by another device, so replies must leave by that one.
#[inline(always)]
fn has_moved(skb: Skb, s: &State) -> bool {
    !s.rule.flags.contains(FlowFlags::REPLY) && s.rule.ifindex != skb.ifindex()
}

/// A device that has gone counts as a pod's: that pod's successor may have its address.
#[inline(never)]
fn is_pod_side(ifindex: u32) -> bool {
    maps::find(&DEVICES, &ifindex).is_none_or(|device| device.flags.contains(DeviceFlags::POD_SIDE))
}

#[inline(always)]
fn note_activity(s: &mut State, flow: &mut Flow) {
    if flow.half.seen_at != s.now {
        flow.half.seen_at = s.now;
    }
    if flow.is_reply() || !flow.rule.path.is_to_frontend() {
        return;
    }
    if s.key.proto == Proto::UDP {
        if let Some(config) = maps::config()
            && flow.epoch != config.epoch
        {
            flow.epoch = config.epoch;
            s.mark(Marks::NEEDS_SERVING);
        }
    } else if s.has(Marks::OPENS) {
        s.mark(Marks::NEEDS_SELECTED);
    } else if matches!(flow.rule.path, Path::DSR_ENTRY | Path::DSR_BACKEND) && flow.half.is_stalled(&s.segment, s.now) {
        s.mark(Marks::NEEDS_PRESENT);
    }
}

/// Records any packet in its flow. Returns whether the flow is closed or closing for good.
#[inline(never)]
fn track(skb: Skb, s: &mut State, flow: &mut Flow, partner: Option<&mut Flow>) -> bool {
    if has_moved(skb, s) && s.is_ingress() && is_pod_side(skb.ifindex()) && !is_pod_side(s.rule.ifindex) {
        s.mark(Marks::FORGED);
        return false;
    }
    let Some(partner) = partner else {
        s.no_half = Half::unseen(s.now);
        flow.rule.ifindex = skb.ifindex();
        if s.has(Marks::OPENS) && flow.half.is_closed(&flow.half) {
            s.mark(Marks::RESTARTS);
        } else if s.key.proto == Proto::TCP {
            flow.half.record(&mut s.no_half, &s.segment, s.now);
        }
        note_activity(s, flow);
        return flow.half.is_closed(&flow.half);
    };
    if has_moved(skb, s) {
        (flow.rule.ifindex, partner.rule.ifindex) = (skb.ifindex(), skb.ifindex());
        partner.macs = reply_macs(skb, s);
    }
    if s.has(Marks::OPENS) && !flow.is_reply() && flow.half.is_closed(&partner.half) {
        s.mark(Marks::RESTARTS);
    } else if s.key.proto == Proto::TCP {
        // A SYN-ACK sets the numbers of both directions, so only the backend's is believed.
        if flow.is_reply() || s.has(Marks::OPENS) || !s.segment.has(TcpFlags::SYN) {
            flow.half.record(&mut partner.half, &s.segment, s.now);
        }
    } else {
        flow.half.marks |= tcp::Marks::SEEN;
    }
    note_activity(s, flow);
    flow.half.is_closed(&partner.half)
}

/// The packet's MACs, swapped.
#[inline(always)]
pub fn reply_macs(skb: Skb, s: &State) -> [u16; 6] {
    match skb.read::<[u16; 6]>(0) {
        Some([d0, d1, d2, s0, s1, s2]) if s.link_len != 0 => [s0, s1, s2, d0, d1, d2],
        _ => [0; 6],
    }
}

/// This packet from the client shows that it hears the backend, which a forged source cannot.
#[inline(always)]
fn establishes(s: &State, flow: &Flow, partner: Option<&Flow>) -> bool {
    match (s.key.proto, partner) {
        (Proto::TCP, _) if !s.segment.is_plain() => false,
        (Proto::TCP, Some(backend)) => backend.half.is_acknowledged_by(&s.segment),
        (Proto::TCP, None) => s.segment.seq == flow.half.next_seq,
        (_, Some(backend)) => backend.half.marks.contains(tcp::Marks::SEEN),
        (_, None) => true,
    }
}

#[inline(never)]
fn promote(s: &mut State, flow: &Flow, partner: Option<&Flow>) {
    let (Some(table), Some(counters)) = (tables::established_table(&s.key), report::counters()) else { return };
    // The reply's entry goes first: the client's entry must never exist without it.
    let mut result = 0;
    if let Some(partner) = partner {
        s.entry.flow = *partner;
        result = table.write(&s.other, &s.entry, BPF_NOEXIST) as i32;
    }
    if result == 0 || result == -EEXIST {
        s.entry.flow = *flow;
        result = table.write(&s.key, &s.entry, BPF_NOEXIST) as i32;
    }
    if result == 0 {
        report::increment(&mut counters.established, tables::table_of(&s.key));
        // With no timer, nothing would keep its hints fresh or remove it.
        if !expiry::arm(&s.key, RESET_LIFETIME) {
            tables::demote(&s.key);
        }
    } else if result != -EEXIST {
        report::increment(&mut counters.table_full, tables::table_of(&s.key));
        if flow.has_partner() {
            table.delete(&s.other);
        }
    }
}

/// The answer to our SYN is no SYN-ACK: the backend already has a connection with the translated tuple. That may be
/// the node's own, one that the kernel masquerades, or one in TIME_WAIT.
#[inline(always)]
fn answers_another_connection(s: &State, flow: &Flow, client: &Flow) -> bool {
    flow.is_reply()
        && s.key.proto == Proto::TCP
        && !s.segment.has(TcpFlags::SYN | TcpFlags::RST)
        && !flow.half.marks.contains(tcp::Marks::SEEN)
        && !client.rule.flags.contains(FlowFlags::ADOPTED)
}

/// Gives the tuple back to its owner. A bare ACK still goes to our client, which makes it repeat its SYN at once.
#[inline(always)]
fn yield_tuple(s: &mut State, client: &mut Flow) -> bool {
    client.rule.flags |= FlowFlags::CONTESTED;
    if let Some(table) = tables::recent_table() {
        table.delete(&s.key);
    }
    if s.segment.payload != 0 {
        s.unmark(Marks::HAS_RULE);
    }
    s.has(Marks::HAS_RULE)
}

#[inline(always)]
fn follow_contested(s: &mut State, flow: &Flow) -> bool {
    if flow.has_lapsed(&flow.half, s.now) {
        tables::forget(&s.key);
        return false;
    }
    take_rule(s, flow);
    if s.has(Marks::OPENS) {
        s.mark(Marks::RESTARTS.or(Marks::MOVE_PORT));
    }
    true
}

/// Ends the packet's flow if its backend is no longer fit for it.
#[inline(always)]
pub fn review(skb: Skb, s: &mut State) -> Stage {
    const NEEDS: Marks = Marks::NEEDS_SERVING.or(Marks::NEEDS_SELECTED).or(Marks::NEEDS_PRESENT);
    const DOUBTS: Marks = NEEDS.or(Marks::RESTARTS).or(Marks::WRAPPED).or(Marks::FORGED);
    if s.has(Marks::HAS_RULE) && s.has(DOUBTS) {
        settle_doubts(skb, s)?;
    }
    let skips_stack = s.has(Marks::HAS_RULE) && s.rule.action == Action::ROUTE && !s.has(Marks::PASSENGER);
    if skips_stack && !s.rule.flags.contains(FlowFlags::STAYS_ON_NODE) && maps::routing_has(RoutingFlags::STACK) {
        reroute(s);
    }
    Ok(())
}

/// Has a flow that was opened to skip the stack opened again, with the backend and source port that it has.
#[inline(never)]
fn reroute(s: &mut State) {
    (s.named, s.kept_port) = (s.rule.backend(), s.rule.to.src_port);
    if maps::routing_has(RoutingFlags::NETFILTER_SNAT) {
        tables::forget(&s.key);
    } else {
        // The reply's entry serves until the new SNAT stage takes its place. If that never happens, a timer removes it.
        tables::forget_entry(&s.key);
        s.other = s.rule.to.reversed();
        expiry::arm(&s.other, RESET_LIFETIME);
    }
    s.unmark(Marks::HAS_RULE);
    s.mark(Marks::HINTED.or(Marks::REROUTES));
}

#[inline(never)]
fn settle_doubts(skb: Skb, s: &mut State) -> Stage {
    if s.has(Marks::FORGED) {
        return Err(s.drop(skb, Reason::FORGED_SOURCE));
    }
    let is_stalled = s.has(Marks::NEEDS_PRESENT);
    if s.has(Marks::WRAPPED) {
        // A wrapped packet is only ever a client's, and is never sent on to a third node.
        if s.rule.flags.contains(FlowFlags::REPLY) || !s.rule.path.is_to_frontend() {
            return Err(Verdict::NEXT);
        }
        let is_local = s.rule.action == Action::PASS;
        if !is_local || s.rule.backend() != s.named && !s.has(Marks::PASSENGER) {
            // In mid-stream, this node's memory beats the entry node's guess.
            s.mark(if is_local && !s.has(Marks::OPENS) { Marks::NEEDS_PRESENT } else { Marks::RESTARTS });
        }
    }
    if !s.has(Marks::RESTARTS) && is_backend_fit(s) {
        return Ok(());
    }
    tables::forget(&s.key);
    s.unmark(Marks::HAS_RULE);
    s.mark(Marks::HINTED);
    if is_stalled { Err(s.refuse(Reason::BACKEND_GONE)) } else { Ok(()) }
}

#[inline(never)]
fn is_backend_fit(s: &mut State) -> bool {
    let wanted = if s.has(Marks::NEEDS_SERVING) {
        BackendFlags::SERVING
    } else if s.has(Marks::NEEDS_SELECTED) {
        BackendFlags::IN_CLUSTER_SET | BackendFlags::IN_LOCAL_SET
    } else if s.has(Marks::NEEDS_PRESENT) {
        Choice::PRESENT
    } else {
        return true;
    };
    s.choice.key = FrontendKey::new(s.key.dst, s.key.dst_port, s.key.proto);
    let is_node_port = s.rule.flags.contains(FlowFlags::NODE_PORT);
    let backend: Peer = s.rule.backend();
    (if is_node_port { s.choice.find_node_port() } else { s.choice.find_frontend() })
        && s.choice.read_member(&backend).intersects(wanted)
}
