//! Decides what a packet with no flow starts: which backend it gets, and by which way.

use shunt_common::{
    Addr, Peer, Port,
    flow::{Action, FlowFlags, Path, Rule, Side},
    node::{AGENT_SOCKET_PRIORITY, Config, ConfigFlags, Device, DeviceFlags},
    report::Reason,
    routing::{FLIPPED_PORT_BIT, RoutingFlags},
    service::{BackendFlags, FrontendFlags, FrontendKey, FrontendKind, RangeKey},
    tcp::{Half, TcpFlags},
    time,
    wire::Proto,
};

use super::{
    Stage, Verdict, conntrack,
    deliver::{self, Exit},
    dsr, open,
    skb::{PACKET_HOST, Skb},
    state::{Marks, State},
    tables,
};
use crate::{
    kernel,
    maps::{self, FRONTENDS, INHERITED, NODES},
};

/// The cheap test that lets other people's packets go.
#[inline(always)]
pub fn may_concern_us<const INGRESS: bool>(s: &mut State, config: &Config) -> bool {
    if !s.has(Marks::OPENS) {
        if !INGRESS {
            // A rerouted flow gets its SNAT stage in mid-stream.
            return s.has(Marks::HINTED) && !s.has(Marks::PASSENGER) && maps::routing_has(RoutingFlags::STACK);
        }
        if !(config.flags.contains(ConfigFlags::ADOPTS_FLOWS) || s.has(Marks::WRAPPED)) {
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
    } else if !INGRESS && !s.has(Marks::REROUTES) && is_second_stage(s)? {
        (s.rule.path, s.rule.to.src) = (Path::MASQUERADE, s.device.source.of(s.is_v6()));
    } else if s.choice.find_frontend() && (is_ours::<INGRESS>(skb, s) || s.has(Marks::REROUTES)) {
        choose_backend(skb, s)?;
        if INGRESS {
            plan_arrival(skb, s)
        } else {
            plan_departure(skb, s)?
        }
        if s.has(Marks::REROUTES) {
            s.rule.to.src_port = s.kept_port;
            s.rule.flags |= FlowFlags::REROUTED;
            s.unmark(Marks::MOVE_PORT);
        }
    } else {
        step_aside(s)?;
    }
    if maps::routing_has(RoutingFlags::NETFILTER_DNAT) && meets_firewall::<INGRESS>(s) {
        s.rule.to.dst_port = s.rule.to.dst_port.xor(FLIPPED_PORT_BIT);
        s.rule.flags |= FlowFlags::PORT_FLIPPED;
    }
    if s.has(Marks::PASSENGER) {
        // An ICMP error follows the flow's hash, but is no reason to remember it.
        return if s.rule.action == Action::WRAP { Ok(()) } else { Err(Verdict::NEXT) };
    }
    s.reply.macs = conntrack::reply_macs(skb, s);
    s.reply.half = Half::unseen(s.now);
    open::flow(skb, s)
}

/// The translated packet enters the stack as if from another machine.
#[inline(always)]
fn meets_firewall<const INGRESS: bool>(s: &State) -> bool {
    s.rule.path.is_to_frontend()
        && match s.rule.action {
            Action::PASS => INGRESS && !s.is_at(DeviceFlags::POD_SIDE),
            Action::TURN => !INGRESS && !s.is_at(DeviceFlags::LOOPBACK),
            action => action == Action::REENTER,
        }
}

/// Whether this hook should serve a packet to the frontend in `s.choice`.
#[inline(always)]
fn is_ours<const INGRESS: bool>(skb: Skb, s: &mut State) -> bool {
    let Some(config) = maps::config() else { return false };
    let is_pod_side = s.is_at(DeviceFlags::POD_SIDE);
    if s.is_at(DeviceFlags::DETECTED) && INGRESS || maps::in_ranges(RangeKey::PODS, &s.key.src) {
        s.mark(Marks::FROM_POD);
    }
    s.choice.inside = !INGRESS || s.has(Marks::FROM_POD);
    let is_cluster_ip = s.choice.frontend.kind == FrontendKind::CLUSTER_IP;
    let is_wanted = if INGRESS {
        let is_for_this_node = skb.pkt_type() == PACKET_HOST || s.is_at(DeviceFlags::RECEIVES_FOR_OTHERS);
        is_for_this_node
            && (is_pod_side || config.flags.contains(ConfigFlags::SERVE_OUTSIDE))
            && !s.key.dst.is_loopback()
            && (s.has(Marks::OPENS) || can_adopt(s))
    } else {
        let is_local_client = s.has(Marks::FROM_POD) || maps::is_node_address(&s.key.src) || s.key.src.is_loopback();
        s.has(Marks::OPENS) && (is_cluster_ip || is_local_client && skb.priority() != AGENT_SOCKET_PRIORITY)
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
    if s.has(Marks::REROUTES) {
        // It stays, whether or not it is still an endpoint.
        let named = s.named;
        s.choice.backend.flags = s.choice.read_member(&named);
        (s.choice.backend.addr, s.choice.backend.port) = (named.addr, named.port);
        to_backend(s);
        return Ok(());
    }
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
    let is_pod_side = s.is_at(DeviceFlags::POD_SIDE);
    let is_host = maps::is_node_address(&s.rule.to.dst);
    let is_local = is_host || s.choice.backend.flags.contains(BackendFlags::LOCAL);
    s.rule.path = Path::STACK;
    if !is_pod_side {
        s.reply.rule.action = Action::RETURN;
    }
    let is_hairpin = s.rule.to.dst == s.key.src && (is_pod_side || is_local);
    // An ipvlan's parent cannot send a packet back to the pod that it came from.
    if is_hairpin && !s.is_at(DeviceFlags::IPVLAN_PARENT) {
        (s.rule.path, s.rule.action, s.reply.rule.action) = (Path::HAIRPIN, Action::TURN, Action::TURN);
        s.rule.to.side = Side::INGRESS;
        return masquerade(s, s.key.dst);
    }
    if s.choice.frontend.flags.contains(FrontendFlags::DSR) && !s.has(Marks::REROUTES) && dsr::suits_client(s) {
        if is_local {
            s.rule.path = Path::DSR_BACKEND;
            return;
        }
        s.rule.to.src = maps::find(&NODES, &s.choice.backend.node).map_or(Addr::ZERO, |node| node.of(s.is_v6()));
        if s.rule.to.src != Addr::ZERO && !dsr::meets_ipsec(skb, s) {
            (s.rule.path, s.rule.action) = (Path::DSR_ENTRY, Action::WRAP);
            return;
        }
        s.rule.to.src = s.key.src;
    }
    if is_host || !(needs_masquerade(s) || is_hairpin || s.has(Marks::REROUTES)) {
        return;
    }
    // A pod's traffic, in or out, goes through the stack so that NetworkPolicy sees it. So does an overlay's, whose
    // replies may need a route's `encap`.
    let is_from_overlay = s.is_at(DeviceFlags::TUNNEL) && !s.is_at(DeviceFlags::L3);
    if !(is_local || is_pod_side || is_from_overlay)
        && let Exit::Watched(exit) = deliver::exit_towards_backend(skb, s)
        && (!can_need_fragments(s) || exit.mtu == s.device.mtu)
        && masquerade_by_route(s, exit)
    {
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

/// IPv4 datagrams and SCTP may count on a router to cut them up, which the stack does and a redirect does not.
#[inline(always)]
fn can_need_fragments(s: &State) -> bool {
    s.key.proto != Proto::TCP && !s.is_v6()
}

/// Sends the flow straight to the device that leads to the backend, if that has an address.
#[inline(always)]
fn masquerade_by_route(s: &mut State, exit: &Device) -> bool {
    let source = exit.source.of(s.is_v6());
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
    if !is_host {
        s.rule.flags.set(FlowFlags::STAYS_ON_NODE, s.choice.backend.flags.contains(BackendFlags::LOCAL));
        match deliver::exit_towards_backend(skb, s) {
            Exit::Watched(exit) if masquerade_by_route(s, exit) => return Ok(()),
            Exit::Stack => {}
            _ if s.rule.flags.contains(FlowFlags::STAYS_ON_NODE) => {}
            _ => return Err(s.drop(skb, Reason::NO_ROUTE)),
        }
        s.rule.flags |= FlowFlags::MASQUERADE;
    }
    // The packet enters the stack again, from a source whose replies are routed out to these programs. The frontend is
    // such a source, unless it is the node's own address.
    let needs_other_source = !is_host && s.is_at(DeviceFlags::LOOPBACK);
    s.rule.action = if needs_other_source { Action::REENTER } else { Action::TURN };
    s.rule.to.side = Side::EGRESS;
    masquerade(s, if needs_other_source { Addr::dummy(s.is_v6()) } else { s.key.dst });
    Ok(())
}

/// The reply entry of a live flow that would take this packet's replies, if they came from `port`. Removes one that
/// is over.
#[inline(always)]
fn claimant(s: &mut State, side: Side, port: Port) -> Option<FlowFlags> {
    s.other = s.key.reversed();
    (s.other.side, s.other.src_port) = (side, port);
    let flags = if s.has(Marks::HINTED) { open::occupant(s) } else { FlowFlags::empty() };
    flags.contains(FlowFlags::REPLY).then_some(flags)
}

/// Whether the packet was translated as it arrived, and is yet to be masqueraded.
#[inline(never)]
fn is_second_stage(s: &mut State) -> Result<bool, Verdict> {
    let first_stage = claimant(s, Side::EGRESS, s.key.dst_port).or_else(|| {
        let flags = claimant(s, Side::EGRESS, s.key.dst_port.xor(FLIPPED_PORT_BIT))?;
        flags.contains(FlowFlags::PORT_FLIPPED).then_some(flags)
    });
    let Some(flags) = first_stage else { return Ok(false) };
    let is_rerouted = flags.contains(FlowFlags::REROUTED);
    let is_due = flags.contains(FlowFlags::MASQUERADE) && (is_rerouted || s.has(Marks::OPENS));
    if !is_due || s.device.source.of(s.is_v6()) == Addr::ZERO {
        return Err(Verdict::NEXT);
    }
    s.rule.flags.set(FlowFlags::ADOPTED, !s.has(Marks::OPENS));
    if !is_rerouted {
        s.mark(Marks::MOVE_PORT);
    }
    Ok(true)
}

/// Someone else's new flow gets another port if a translated flow would take its replies.
#[inline(always)]
fn step_aside(s: &mut State) -> Stage {
    if !s.has(Marks::OPENS) || claimant(s, s.rule.to.side, s.key.dst_port).is_none() {
        return Err(Verdict::NEXT);
    }
    s.mark(Marks::MOVE_PORT);
    Ok(())
}
