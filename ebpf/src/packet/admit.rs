//! Decides what a packet with no flow starts: which backend it gets, and by which way.

use shunt_common::{
    Addr, Peer,
    flow::{Action, FlowFlags, Path, Rule, Side},
    node::{AGENT_SOCKET_PRIORITY, Config, ConfigFlags, DeviceFlags},
    report::Reason,
    service::{BackendFlags, FrontendFlags, FrontendKey, FrontendKind, RangeKey},
    tcp::{Half, TcpFlags},
    time,
    wire::Proto,
};

use super::{
    Stage, Verdict, conntrack, deliver, dsr, open,
    skb::{PACKET_HOST, Skb},
    state::{Marks, State},
    tables,
};
use crate::{
    kernel,
    maps::{self, DEVICES, FRONTENDS, INHERITED, NODES},
};

/// The cheap test that lets other people's packets go.
#[inline(always)]
pub fn may_concern_us<const INGRESS: bool>(s: &mut State, config: &Config) -> bool {
    if !s.has(Marks::OPENS) {
        let may_be_adopted = config.flags.contains(ConfigFlags::ADOPTS_FLOWS) || s.has(Marks::WRAPPED);
        if !(INGRESS && may_be_adopted) {
            return false;
        }
    } else if !INGRESS && could_clash_with_snat(s, config) {
        // UDP has no handshake to reveal a clash, so SNAT is told to keep off this tuple.
        tables::note_foreign(&s.key);
    }
    s.has(Marks::WRAPPED)
        || s.has(Marks::HINTED) && s.has(Marks::OPENS)
        || config.node_ports.contains(s.key.dst_port)
        || config.may_serve(s.key.dst_port, s.key.proto) && {
            s.choice.key = FrontendKey::new(s.key.dst, s.key.dst_port, s.key.proto);
            maps::find(&FRONTENDS, &s.choice.key).is_some()
        }
}

/// A datagram that leaves from an address and port that SNAT could give to a flow.
#[inline(always)]
fn could_clash_with_snat(s: &State, config: &Config) -> bool {
    s.key.proto == Proto::UDP && config.is_snat_port(s.key.src_port) && maps::is_node_address(&s.key.src)
}

/// Leaves a rule in the state, and a flow in the tables.
#[inline(never)]
pub fn new_flow<const INGRESS: bool>(skb: Skb, s: &mut State) -> Stage {
    s.now = kernel::now();
    s.device = *maps::find(&DEVICES, &skb.ifindex()).ok_or(Verdict::NEXT)?;
    // Read before the backend is, so that a change meanwhile is noticed by the next packet.
    s.entry.flow.epoch = maps::config().ok_or(Verdict::NEXT)?.epoch;
    s.rule =
        Rule { to: s.key, ifindex: skb.ifindex(), action: Action::PASS, path: Path::REMAP, flags: FlowFlags::empty() };
    s.rule.to.side = if INGRESS { Side::EGRESS } else { Side::INGRESS };
    s.reply.rule.action = Action::PASS;
    s.choice.key = FrontendKey::new(s.key.dst, s.key.dst_port, s.key.proto);
    (s.choice.client, s.choice.client_port) = (s.key.src, s.key.src_port);

    if INGRESS && s.has(Marks::WRAPPED) {
        dsr::accept(skb, s)?;
        to_backend(s);
        (s.rule.path, s.reply.rule.action) = (Path::DSR_BACKEND, Action::PASS);
    } else if !INGRESS && is_second_stage(s)? {
        s.rule.path = Path::MASQUERADE;
        masquerade(s, s.device.source.of(s.is_v6()));
    } else if s.choice.find_frontend() && is_ours::<INGRESS>(skb, s) {
        choose_backend(skb, s)?;
        if INGRESS { plan_arrival(skb, s) } else { plan_departure(skb, s)? }
    } else {
        step_aside(s)?;
    }
    if s.has(Marks::PASSENGER) {
        // An ICMP error follows the flow's hash, but is no reason to remember it.
        return if s.rule.action == Action::WRAP { Ok(()) } else { Err(Verdict::NEXT) };
    }
    s.reply.macs = conntrack::reply_macs(skb, s);
    s.reply.half = Half::unseen(s.now);
    open::flow(skb, s)
}

/// Whether this hook should serve a packet to the frontend in `s.choice`.
#[inline(always)]
fn is_ours<const INGRESS: bool>(skb: Skb, s: &mut State) -> bool {
    let Some(config) = maps::config() else { return false };
    let is_pod_side = s.device.flags.contains(DeviceFlags::POD_SIDE);
    if s.device.flags.contains(DeviceFlags::DETECTED) && INGRESS || maps::in_ranges(RangeKey::PODS, &s.key.src) {
        s.mark(Marks::FROM_POD);
    }
    s.choice.inside = !INGRESS || s.has(Marks::FROM_POD);
    let is_cluster_ip = s.choice.frontend.kind == FrontendKind::CLUSTER_IP;
    let is_wanted = if INGRESS {
        let is_for_this_node =
            skb.pkt_type() == PACKET_HOST || s.device.flags.contains(DeviceFlags::RECEIVES_FOR_OTHERS);
        is_for_this_node
            && (is_pod_side || config.flags.contains(ConfigFlags::SERVE_OUTSIDE))
            && !s.key.dst.is_loopback()
            && (s.has(Marks::OPENS) || can_adopt(s))
    } else {
        let is_local_client = s.has(Marks::FROM_POD) || maps::is_node_address(&s.key.src) || s.key.src.is_loopback();
        is_cluster_ip || is_local_client && skb.priority() != AGENT_SOCKET_PRIORITY
    };
    is_wanted && s.key.src.is_unicast() && !maps::is_draining() && !(INGRESS && is_inherited(s))
}

#[inline(always)]
fn can_adopt(s: &State) -> bool {
    let is_mid_stream = s.has(Marks::ICMP_ERROR) || s.key.proto != Proto::TCP || !s.segment.has(TcpFlags::SYN);
    s.choice.frontend.adopts_flows() && is_mid_stream && !s.has(Marks::LATER_FRAGMENT) && dsr::suits_client(s)
}

/// The kernel's own NAT was carrying this flow before shunt came, and keeps it while its backend serves.
#[inline(never)]
fn is_inherited(s: &mut State) -> bool {
    let Some(flow) = maps::find(&INHERITED, &s.key) else { return false };
    if s.key.proto != Proto::UDP {
        return !s.has(Marks::OPENS);
    }
    let backend = Peer::new(flow.backend, flow.backend_port);
    let is_live =
        time::since(s.now, flow.expires_at) != 0 && s.choice.read_member(&backend).contains(BackendFlags::SERVING);
    flow.expires_at = s.now.wrapping_add(if is_live { time::seconds(120) } else { 0 });
    is_live
}

#[inline(always)]
fn choose_backend(skb: Skb, s: &mut State) -> Stage {
    s.mark(Marks::HAS_FRONTEND);
    if !s.choice.admits_client() {
        return Err(s.drop(skb, Reason::SOURCE_RANGE));
    }
    match s.choice.pick() {
        Ok(()) => {}
        Err(Reason::NO_ENDPOINTS) => return Err(s.refuse(Reason::NO_ENDPOINTS)),
        Err(reason) => return Err(s.drop(skb, reason)),
    }
    // Masqueraded, a client's datagram would pass for one that this node had wrapped.
    if dsr::is_tunnel_end(s) {
        return Err(s.drop(skb, Reason::DSR_STRANGER));
    }
    to_backend(s);
    Ok(())
}

#[inline(always)]
fn to_backend(s: &mut State) {
    (s.rule.to.dst, s.rule.to.dst_port) = (s.choice.backend.addr, s.choice.backend.port);
    s.rule.flags.set(FlowFlags::NODE_PORT, s.choice.frontend.kind == FrontendKind::NODE_PORT);
    s.rule.flags.set(FlowFlags::ADOPTED, !s.has(Marks::OPENS));
}

#[inline(always)]
fn masquerade(s: &mut State, source: Addr) {
    s.rule.to.src = source;
    s.mark(Marks::MOVE_PORT);
}

/// A client whose packet has just arrived at the node.
#[inline(never)]
fn plan_arrival(skb: Skb, s: &mut State) {
    let is_pod_side = s.device.flags.contains(DeviceFlags::POD_SIDE);
    let is_host = maps::is_node_address(&s.rule.to.dst);
    let is_local = is_host || s.choice.backend.flags.contains(BackendFlags::LOCAL);
    s.rule.path = Path::STACK;
    if !is_pod_side {
        s.reply.rule.action = Action::RETURN;
    }
    if s.rule.to.dst == s.key.src && (is_pod_side || is_local) {
        (s.rule.path, s.rule.action, s.reply.rule.action) = (Path::HAIRPIN, Action::TURN, Action::TURN);
        s.rule.to.side = Side::INGRESS;
        return masquerade(s, s.key.dst);
    }
    if s.choice.frontend.flags.contains(FrontendFlags::DSR) && dsr::suits_client(s) {
        if is_local {
            s.rule.path = Path::DSR_BACKEND;
            return;
        }
        let node = maps::find(&NODES, &s.choice.backend.node).map_or(Addr::ZERO, |node| node.of(s.is_v6()));
        if node != Addr::ZERO {
            (s.rule.path, s.rule.action, s.rule.to.src) = (Path::DSR_ENTRY, Action::WRAP, node);
            return;
        }
    }
    if is_host || !needs_masquerade(s) {
        return;
    }
    // A pod's traffic, in or out, goes through the stack so that NetworkPolicy sees it.
    if !is_local && !is_pod_side && masquerade_by_route(skb, s, can_need_fragments(s)) {
        (s.rule.path, s.rule.to.side, s.reply.rule.action) = (Path::SNAT, Side::INGRESS, Action::RETURN);
    } else {
        s.rule.flags |= FlowFlags::MASQUERADE;
        // Between the two stages the tuple must not be one that a direct connection would have.
        s.mark(Marks::MOVE_PORT);
    }
}

#[inline(always)]
fn needs_masquerade(s: &State) -> bool {
    if s.choice.frontend.kind != FrontendKind::CLUSTER_IP {
        return !s.choice.frontend.flags.contains(FrontendFlags::LOCAL_POLICY);
    }
    let detects = if s.is_v6() { ConfigFlags::DETECTS_V6_PODS } else { ConfigFlags::DETECTS_V4_PODS };
    maps::config().is_some_and(|config| {
        config.flags.contains(ConfigFlags::MASQUERADE_ALL) || config.flags.contains(detects) && !s.has(Marks::FROM_POD)
    })
}

/// IPv4 datagrams may count on a router to cut them up, which the stack does and a redirect does not.
#[inline(always)]
fn can_need_fragments(s: &State) -> bool {
    s.key.proto == Proto::UDP && !s.is_v6()
}

/// Sends the flow straight to the device that leads to the backend, if its replies will be seen there.
#[inline(always)]
fn masquerade_by_route(skb: Skb, s: &mut State, needs_same_mtu: bool) -> bool {
    let exit = deliver::device_towards_backend(skb, s).filter(|exit| !needs_same_mtu || exit.mtu == s.device.mtu);
    let source = exit.map_or(Addr::ZERO, |exit| exit.source.of(s.is_v6()));
    if source != Addr::ZERO {
        s.rule.action = Action::ROUTE;
        masquerade(s, source);
    }
    source != Addr::ZERO
}

/// A client on the node, or behind a device with no programs, whose packet is about to leave.
#[inline(never)]
fn plan_departure(skb: Skb, s: &mut State) -> Stage {
    (s.rule.path, s.reply.rule.action) = (Path::NODE, Action::INJECT);
    let is_host = maps::is_node_address(&s.rule.to.dst);
    if !is_host && masquerade_by_route(skb, s, false) {
        return Ok(());
    }
    let is_loopback = s.device.flags.contains(DeviceFlags::LOOPBACK);
    if !is_host && (is_loopback || !s.choice.backend.flags.contains(BackendFlags::LOCAL)) {
        return Err(s.drop(skb, Reason::NO_ROUTE));
    }
    // With the frontend as its source, the packet can arrive here, and the reply is routed back out this way.
    (s.rule.action, s.rule.to.side) = (Action::TURN, Side::EGRESS);
    masquerade(s, s.key.dst);
    Ok(())
}

/// The reply entry of a live flow that would take this packet's replies. Removes one that is over.
#[inline(always)]
fn claimant(s: &mut State, side: Side) -> Option<FlowFlags> {
    s.other = s.key.reversed();
    s.other.side = side;
    let flags = if s.has(Marks::HINTED) { open::occupant(s) } else { FlowFlags::empty() };
    flags.contains(FlowFlags::REPLY).then_some(flags)
}

/// Whether the packet was translated as it arrived, and is yet to be masqueraded.
#[inline(always)]
fn is_second_stage(s: &mut State) -> Result<bool, Verdict> {
    match claimant(s, Side::EGRESS) {
        None => Ok(false),
        Some(flags) if flags.contains(FlowFlags::MASQUERADE) && s.device.source.of(s.is_v6()) != Addr::ZERO => Ok(true),
        Some(_) => Err(Verdict::NEXT),
    }
}

/// Someone else's new flow gets another port if a translated flow would take its replies.
#[inline(always)]
fn step_aside(s: &mut State) -> Stage {
    if !s.has(Marks::OPENS) || claimant(s, s.rule.to.side).is_none() {
        return Err(Verdict::NEXT);
    }
    s.mark(Marks::MOVE_PORT);
    Ok(())
}
