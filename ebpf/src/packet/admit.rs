//! Opens a flow for a packet that has none, by the policy in `shunt_common`.

use shunt_common::{
    Addr, AddrPort, Port,
    flow::{FLIPPED_PORT_BIT, FlowFlags, Path, Rule, Side, Tuple},
    health::Watch,
    node::{AGENT_SOCKET_PRIORITY, Config, ConfigFlags, DeviceFlags},
    policy::packet::{self as policy, Exit, Request, Routes, Way},
    report::Reason,
    routing::RoutingFlags,
    service::{BackendFlags, FrontendKey, FrontendKind, RangeKey},
    tcp::{Direction, TcpFlags},
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    handshake,
    headers::{Flags, Packet},
    hook::Hook,
    ipsec, link,
    review::Outcome,
    route::{self, Lookup},
    skb::{PACKET_HOST, Route, Skb},
    stop::{Staged, Stop},
    track::Flow,
};
use crate::{
    conntrack::{
        filter,
        open::{self, Claim, Draft, FirstPort, Opened},
        table,
    },
    maps::{self, DEVICES, FRONTENDS, INHERITED, Maps},
    select::{Choice, Purpose},
};

/// The values that this stage works out, in order.
#[repr(C)]
pub struct Admission {
    /// What became of the packet's last flow. The caller sets it.
    pub previous: Outcome,
    is_from_pod: bool,
    pub choice: Choice,
    way: Way,
    /// A tuple to ask conntrack or the kernel about.
    pub probe: Tuple,
    route: Route,
    draft: Draft,
}

/// The first test that lets other people's packets go. It needs no hash table.
#[inline(always)]
pub fn may_concern_us<const INGRESS: bool>(skb: Skb, packet: &Packet, config: &Config) -> bool {
    let tuple = &packet.tuple;
    may_be_for_frontend::<INGRESS>(packet, config)
        || may_be_claimed::<INGRESS>(packet)
        || !INGRESS && is_worth_noting(skb, tuple, config)
}

#[inline(always)]
fn may_be_for_frontend<const INGRESS: bool>(packet: &Packet, config: &Config) -> bool {
    (packet.has(Flags::OPENS) || INGRESS && config.flags.contains(ConfigFlags::ADOPTS_FLOWS))
        && config.may_serve(packet.tuple.dst_port, packet.tuple.proto)
}

/// It may be in a flow's second stage, or its replies may be another flow's.
#[inline(always)]
fn may_be_claimed<const INGRESS: bool>(packet: &Packet) -> bool {
    let (tuple, opens) = (&packet.tuple, packet.has(Flags::OPENS));
    let has_replies = |port, side| filter::may_have_replies(tuple, port, side);
    if INGRESS {
        return opens && has_replies(tuple.dst_port, Side::EGRESS);
    }
    let routing = maps::routing().flags;
    // A rerouted flow gets its SNAT stage in mid-stream.
    (opens || routing.contains(RoutingFlags::STACK) && !packet.has(Flags::RELATED))
        && (has_replies(tuple.dst_port, Side::EGRESS)
            || opens && has_replies(tuple.dst_port, Side::INGRESS)
            || routing.intersects(RoutingFlags::NETFILTER_DNAT | RoutingFlags::STACK)
                && has_replies(tuple.dst_port.xor(FLIPPED_PORT_BIT), Side::EGRESS))
}

/// SNAT can look for the node's own sockets, but not for the UDP flows that the kernel masquerades.
#[inline(always)]
fn is_worth_noting(skb: Skb, tuple: &Tuple, config: &Config) -> bool {
    tuple.proto == Proto::UDP && (skb.ingress_ifindex() != 0 || config.node_ports.contains(tuple.src_port))
}

/// The second test, for a packet that has no flow.
#[inline(never)]
pub fn concerns_us<const INGRESS: bool>(skb: Skb, packet: &Packet, config: &Config, probe: &mut Tuple) -> bool {
    let tuple = &packet.tuple;
    if !INGRESS && packet.has(Flags::OPENS) && is_worth_noting(skb, tuple, config) {
        note_if_from_node(tuple);
    }
    packet.has(Flags::ENCAPSULATED)
        || may_be_for_frontend::<INGRESS>(packet, config)
            && (config.node_ports.contains(tuple.dst_port) || is_frontend(tuple))
        || may_be_claimed::<INGRESS>(packet)
            && (first_stage(packet, probe).is_some()
                || !INGRESS && claimant(packet, Side::INGRESS, tuple.dst_port, probe).is_some())
}

#[inline(never)]
fn is_frontend(tuple: &Tuple) -> bool {
    maps::find(&FRONTENDS, &FrontendKey::new(tuple.dst, tuple.dst_port, tuple.proto)).is_some()
}

/// UDP has no handshake to show whose a reply is, so its tuple is kept from SNAT and from the NodePorts.
#[inline(never)]
fn note_if_from_node(tuple: &Tuple) {
    if maps::is_own_address(&tuple.src) {
        let mut reply_key = tuple.reversed();
        reply_key.side = Side::INGRESS;
        // Those are answers to clients that the kernel's NAT is serving.
        if maps::find(&INHERITED, &reply_key).is_none() {
            open::note_untranslated(&reply_key, maps::now());
        }
    }
}

/// Follows [`plan`], and leaves the new flow in `flow`. Returns whether to count it.
#[inline(always)]
pub fn open(skb: Skb, packet: &Packet, hook: &Hook, admission: &mut Admission, flow: &mut Flow) -> Staged<bool> {
    let Admission { way, choice, draft, .. } = admission;
    way.suit_firewall(&Maps::get().ok_or(Stop::PASS)?, &packet.tuple, &hook.device);
    way.rule.flags.set(FlowFlags::ADOPTED, !packet.has(Flags::OPENS));
    (flow.rule, flow.service) = (way.rule, choice.frontend.id);
    if packet.has(Flags::RELATED) {
        // An ICMP error follows the flow's hash, but is no reason to remember it.
        return if way.rule.is_one_way() { Ok(false) } else { Err(Stop::PASS) };
    }
    draft.first_port = match admission.previous {
        Outcome::Contested => FirstPort::Random,
        _ if way.moves_port => FirstPort::Next,
        _ => FirstPort::Kept,
    };
    (draft.original.service, draft.reply.service) = (flow.service, flow.service);
    fill_draft(skb, packet, hook.now, way, draft);
    draft.original.watch = Watch::default();
    if flow.service != 0 && !packet.has(Flags::ENCAPSULATED) {
        let moves = if admission.previous == Outcome::Unanswered { flow.moves + 1 } else { 0 };
        handshake::begin(packet, &mut draft.original, moves);
    }
    let opened = draft.store(skb.raw()).map_err(|reason| {
        draft.abandon();
        Stop::drop(reason)
    })?;
    flow.rule = draft.original.rule;
    Ok(matches!(opened, Opened::New) && flow.rule.path != Path::MASQUERADE)
}

#[inline(never)]
fn fill_draft(skb: Skb, packet: &Packet, now: Ticks, way: &Way, draft: &mut Draft) {
    let Draft { key, original, reply, .. } = draft;
    *key = packet.tuple;
    (original.rule, original.opened_at) = (way.rule, now);
    original.direction = Direction::starting_with(&packet.segment, now);
    reply.rule = Rule { to: packet.tuple.reversed(), action: way.reply_action, ..way.rule };
    (reply.direction, reply.opened_at) = (Direction::unseen(now), now);
    reply.macs = link::reply_macs(skb, packet.link_len);
}

/// Works out `admission.way`. `old` is the previous flow, if that is rerouted or unanswered.
#[inline(always)]
pub fn plan<const INGRESS: bool>(
    skb: Skb,
    packet: &Packet,
    hook: &Hook,
    admission: &mut Admission,
    old: &Flow,
) -> Staged {
    // Read before the backend is, so that a change meanwhile is noticed by the next packet.
    admission.draft.original.epoch = Maps::get().ok_or(Stop::PASS)?.0.epoch;
    admission.way = Way::new(&packet.tuple, skb.ifindex());
    admission.choice.begin(&packet.tuple);
    let is_rerouted = admission.previous == Outcome::Rerouted;
    if INGRESS && packet.has(Flags::ENCAPSULATED) {
        return accept_encapsulated(skb, packet, hook, admission);
    }
    if !INGRESS
        && !is_rerouted
        && admission.previous != Outcome::Unanswered
        && is_second_stage(packet, hook, admission)?
    {
        return Ok(());
    }
    if !(admission.choice.find_frontend() && (is_ours::<INGRESS>(skb, packet, hook, admission) || is_rerouted)) {
        return if keep_unanswered(admission) { Ok(()) } else { remap(packet, hook.now, admission) };
    }
    if admission.previous == Outcome::Rerouted {
        // It stays, whether or not it is still an endpoint.
        let (choice, backend) = (&mut admission.choice, old.rule.backend());
        choice.backend.flags = choice.read_member(&backend);
        (choice.backend.addr, choice.backend.port) = (backend.addr, backend.port);
    } else {
        admission.choice.purpose = purpose(packet, admission);
        if let Err(stop) = choose_backend(&mut admission.choice) {
            return if keep_unanswered(admission) { Ok(()) } else { Err(stop) };
        }
        if admission.choice.backend.address() == old.rule.backend() && keep_unanswered(admission) {
            return Ok(());
        }
        if admission.previous == Outcome::Unanswered {
            table::remove(&packet.tuple);
        }
    }
    find_way::<INGRESS>(skb, packet, hook, admission)?;
    if admission.previous == Outcome::Rerouted {
        let way = &mut admission.way;
        (way.rule.to.src_port, way.moves_port) = (old.rule.to.src_port, false);
        way.rule.flags |= FlowFlags::REROUTED;
    }
    Ok(())
}

#[inline(always)]
fn purpose(packet: &Packet, admission: &Admission) -> Purpose {
    match admission.previous {
        Outcome::Unanswered => Purpose::Retry,
        _ if packet.has(Flags::OPENS) => Purpose::NewFlow,
        _ => Purpose::Adoption,
    }
}

/// Returns whether the packet has a flow that was looking for a better backend. If so, that goes on.
#[inline(always)]
fn keep_unanswered(admission: &mut Admission) -> bool {
    admission.previous == Outcome::Unanswered && {
        admission.previous = Outcome::Kept;
        true
    }
}

/// Admits an encapsulated packet's flow, only to a backend that the same client could have reached from here.
#[inline(never)]
fn accept_encapsulated(skb: Skb, packet: &Packet, hook: &Hook, admission: &mut Admission) -> Staged {
    let Admission { choice, way, probe, route, .. } = admission;
    // Another node's NodePort may be at an address that its Node object does not list.
    let is_frontend = choice.find_frontend() || choice.find_node_port();
    if !is_frontend
        || choice.frontend.kind == FrontendKind::CLUSTER_IP
        || !choice.read_member(&packet.named_backend).contains(BackendFlags::LOCAL)
    {
        return Err(Stop::ignore(Reason::DSR_NO_SUCH_BACKEND));
    }
    way.aim_at(&choice.frontend, &choice.backend);
    let (tuple, device, frontend) = (&packet.tuple, &hook.device, &choice.frontend);
    let request = Request { tuple, device, frontend, is_from_pod: false, is_rerouted: false };
    way.plan_decapsulation(&Maps::get().ok_or(Stop::PASS)?, &mut KernelRoutes { skb, packet, probe, route }, &request);
    if choice.admits_client() { Ok(()) } else { Err(Stop::drop(Reason::SOURCE_RANGE)) }
}

/// Whether this hook should serve a packet to the frontend that was found.
#[inline(never)]
fn is_ours<const INGRESS: bool>(skb: Skb, packet: &Packet, hook: &Hook, admission: &mut Admission) -> bool {
    let Some(maps) = Maps::get() else { return false };
    admission.is_from_pod = policy::is_from_pod(&maps, &packet.tuple, &hook.device);
    let (choice, is_from_pod) = (&mut admission.choice, admission.is_from_pod);
    let request = Request {
        tuple: &packet.tuple,
        device: &hook.device,
        frontend: &choice.frontend,
        is_from_pod,
        is_rerouted: false,
    };
    let is_wanted = if INGRESS {
        (skb.pkt_type() == PACKET_HOST || hook.is_at(DeviceFlags::RECEIVES_FOR_OTHERS))
            && (packet.has(Flags::OPENS) || can_adopt(packet, &request) && request.suits_dsr(&maps))
    } else {
        let is_agents = skb.priority() == AGENT_SOCKET_PRIORITY && choice.frontend.kind != FrontendKind::CLUSTER_IP;
        packet.has(Flags::OPENS) && !is_agents
    };
    let is_wanted = is_wanted && request.is_for_this_hook(&maps);
    choice.inside = request.is_inside();
    is_wanted && !(INGRESS && is_left_to_kernel(packet, hook.now, choice))
}

#[inline(always)]
fn can_adopt(packet: &Packet, request: &Request) -> bool {
    let is_syn =
        !packet.has(Flags::ICMP_ERROR) && packet.tuple.proto == Proto::TCP && packet.segment.has(TcpFlags::SYN);
    request.frontend.adopts_flows() && !is_syn && !packet.has(Flags::LATER_FRAGMENT)
}

/// The kernel's own NAT was carrying this flow before shunt came, and keeps it while its backend serves. Or the packet
/// answers a datagram that left the node from a NodePort's number.
#[inline(never)]
fn is_left_to_kernel(packet: &Packet, now: Ticks, choice: &mut Choice) -> bool {
    let is_udp = packet.tuple.proto == Proto::UDP;
    let Some(flow) = maps::find(&INHERITED, &packet.tuple) else {
        return is_udp && open::is_untranslated_reply(&packet.tuple, now);
    };
    if !is_udp {
        // If shunt took a repeated SYN, two backends would answer, and the client might accept the wrong one.
        return !packet.has(Flags::OPENS) || flow.is_opening != 0 && flow.is_current(now);
    }
    let backend = AddrPort::new(flow.backend, flow.backend_port);
    let is_live = flow.is_current(now) && choice.read_member(&backend).contains(BackendFlags::SERVING);
    flow.expires_at = if is_live { now.wrapping_add(time::seconds(120)) } else { 0 };
    is_live
}

#[inline(never)]
fn choose_backend(choice: &mut Choice) -> Staged {
    if !choice.admits_client() {
        return Err(Stop::drop(Reason::SOURCE_RANGE));
    }
    match choice.pick() {
        Ok(()) => {}
        Err(Reason::NO_ENDPOINTS) => return Err(Stop::reject(Reason::NO_ENDPOINTS)),
        Err(reason) => return Err(Stop::drop(reason)),
    }
    // Masqueraded, a client's datagram would pass for one that this node had encapsulated.
    let is_dsr_port = choice.key.proto == Proto::UDP
        && Maps::get().is_some_and(|maps| maps.0.dsr_port == choice.backend.port)
        && maps::in_ranges(RangeKey::NODES, &choice.backend.addr);
    if is_dsr_port { Err(Stop::drop(Reason::DSR_NOT_FROM_NODE)) } else { Ok(()) }
}

struct KernelRoutes<'a> {
    skb: Skb,
    packet: &'a Packet,
    probe: &'a mut Tuple,
    route: &'a mut Route,
}

impl Routes<'static> for KernelRoutes<'_> {
    #[inline(always)]
    fn exit(&mut self, rule: &Rule) -> Exit<'static> {
        match route::look_up(self.skb, &rule.to, self.packet.ip.tos, 1, self.route) {
            Lookup::Found => maps::find(&DEVICES, &self.route.ifindex)
                .filter(|device| device.flags.contains(DeviceFlags::WATCHED))
                .map_or(Exit::Unseen, |device| Exit::Watched(device)),
            Lookup::NeedsStack => Exit::Stack,
            Lookup::TooBig | Lookup::Failed => Exit::Unseen,
        }
    }

    #[inline(always)]
    fn meets_ipsec(&mut self, rule: &Rule) -> bool {
        ipsec::forbids_dsr(self.skb, &self.packet.tuple, rule, self.probe)
    }
}

#[inline(never)]
fn find_way<const INGRESS: bool>(skb: Skb, packet: &Packet, hook: &Hook, admission: &mut Admission) -> Staged {
    let maps = Maps::get().ok_or(Stop::PASS)?;
    let Admission { choice: Choice { frontend, backend, .. }, way, probe, route, .. } = admission;
    let (is_from_pod, is_rerouted) = (admission.is_from_pod, admission.previous == Outcome::Rerouted);
    let request = Request { tuple: &packet.tuple, device: &hook.device, frontend, is_from_pod, is_rerouted };
    let mut routes = KernelRoutes { skb, packet, probe, route };
    way.aim_at(frontend, backend);
    if INGRESS {
        way.plan_arrival(&maps, &mut routes, &request, backend);
        return Ok(());
    }
    way.plan_departure(&maps, &mut routes, &request, backend).map_err(|_| Stop::drop(Reason::NO_ROUTE))
}

/// The flags of the reply entry that would take this packet's replies, if they came from `port` and met `side`.
#[inline(never)]
fn claimant(packet: &Packet, side: Side, port: Port, probe: &mut Tuple) -> Option<FlowFlags> {
    if !filter::may_have_replies(&packet.tuple, port, side) {
        return None;
    }
    *probe = packet.tuple.reversed();
    (probe.side, probe.src_port) = (side, port);
    table::find(probe).map(|entry| entry.rule.flags).filter(|flags| flags.contains(FlowFlags::REPLY))
}

/// The flags of the flow that could have made this packet as it arrived at the node.
#[inline(always)]
fn first_stage(packet: &Packet, probe: &mut Tuple) -> Option<FlowFlags> {
    let port = packet.tuple.dst_port;
    claimant(packet, Side::EGRESS, port, probe).or_else(|| {
        let flags = claimant(packet, Side::EGRESS, port.xor(FLIPPED_PORT_BIT), probe)?;
        flags.contains(FlowFlags::PORT_FLIPPED).then_some(flags)
    })
}

/// Whether the packet was translated as it arrived, and is yet to be masqueraded. If so, plans that.
#[inline(never)]
fn is_second_stage(packet: &Packet, hook: &Hook, Admission { way, probe, .. }: &mut Admission) -> Staged<bool> {
    let Some(flags) = first_stage(packet, probe) else { return Ok(false) };
    let (is_rerouted, source) = (flags.contains(FlowFlags::REROUTED), hook.device.source.of(packet.is_v6()));
    if !flags.contains(FlowFlags::MASQUERADE) || !(is_rerouted || packet.has(Flags::OPENS)) || source == Addr::ZERO {
        return Err(Stop::PASS);
    }
    way.masquerade(source);
    (way.rule.path, way.moves_port) = (Path::MASQUERADE, !is_rerouted);
    Ok(true)
}

/// Someone else's new flow gets another port if a translated flow would take its replies, or its backend's memory.
#[inline(never)]
fn remap(packet: &Packet, now: Ticks, Admission { choice, way, probe, .. }: &mut Admission) -> Staged {
    choice.frontend.id = 0;
    if !packet.has(Flags::OPENS) || claimant(packet, way.rule.to.side, packet.tuple.dst_port, probe).is_none() {
        return Err(Stop::PASS);
    }
    if open::claim_on(probe, now) == Claim::Lapsed {
        table::remove(probe);
        return Err(Stop::PASS);
    }
    way.moves_port = true;
    Ok(())
}
