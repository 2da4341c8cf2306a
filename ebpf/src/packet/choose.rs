//! Finds the frontend, the backend and the way for an arriving packet that has no flow in shunt's conntrack.

use shunt_common::{
    AddrPort,
    flow::{Path, Tuple},
    health::{Handshake, WatchFlags},
    netfilter::Directive,
    node::{Config, ConfigFlags, DeviceFlags},
    policy::packet::{self as policy, Exit, Request, Way},
    recent::Recent,
    report::{Event, Reason},
    routing::RoutingFlags,
    service::{BackendFlags, FrontendFlags, FrontendKey, FrontendKind},
    tcp::TcpFlags,
    time::Ticks,
    wire::Proto,
};

use super::{
    handshake,
    headers::{Flags, Packet},
    hook::Hook,
    route::{self, Lookup},
    skb::{PACKET_HOST, Route, Skb},
    stop::{Staged, Stop},
    track::Flow,
};
use crate::{
    conntrack::open,
    maps::{self, DEVICES, FRONTENDS, Maps, RECENT, Table},
    select::{Choice, Purpose},
};

/// The values that this stage works out, in order.
#[repr(C)]
pub struct Selection {
    /// Read before the backend is, so that a change meanwhile is noticed by the next packet.
    pub epoch: u32,
    is_from_pod: bool,
    /// Of an earlier packet of the flow, if the choice is [`Chosen::Before`] or [`Chosen::Instead`].
    pub recent: Recent,
    pub choice: Choice,
    pub way: Way,
    probe: Tuple,
    route: Route,
}

/// How the packet came by its backend.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Chosen {
    /// It opens a flow, which counts for that backend.
    Now,
    /// The connect hook or another node has chosen and counted, or the flow is under way.
    Elsewhere,
    /// An earlier packet of the flow had it.
    Before,
    /// The backend of an earlier SYN has not answered.
    Instead,
}

impl Chosen {
    #[inline(always)]
    pub fn from_word(word: u8) -> Self {
        [Self::Now, Self::Elsewhere, Self::Before].into_iter().find(|one| *one as u8 == word).unwrap_or(Self::Instead)
    }
}

/// The first test that lets other people's packets go. It needs no hash table.
#[inline(always)]
pub fn may_be_for_frontend(packet: &Packet, config: &Config) -> bool {
    let Tuple { dst_port, proto, .. } = packet.tuple;
    if packet.has(Flags::OPENS) {
        config.may_serve(dst_port, proto)
    } else {
        config.flags.contains(ConfigFlags::SEES_MID_STREAM) && config.watched_ports.may_contain(dst_port)
    }
}

/// The second test.
#[inline(never)]
pub fn is_for_frontend(tuple: &Tuple, config: &Config) -> bool {
    config.node_ports.contains(tuple.dst_port)
        || maps::find(&FRONTENDS, &FrontendKey::new(tuple.dst, tuple.dst_port, tuple.proto)).is_some()
}

/// Fills in `selection.choice`.
#[inline(always)]
pub fn backend(skb: Skb, packet: &Packet, hook: &Hook, selection: &mut Selection, event: &mut Event) -> Staged<Chosen> {
    selection.epoch = Maps::get().ok_or(Stop::PASS)?.0.epoch;
    selection.choice.begin(&packet.tuple);
    if packet.has(Flags::ENCAPSULATED) {
        selection.is_from_pod = false;
        return named_backend(packet, &mut selection.choice).map(|()| Chosen::Elsewhere);
    }
    if !(selection.choice.find_frontend() && is_ours(skb, packet, hook, selection)) {
        return Err(Stop::PASS);
    }
    let Selection { choice, recent, .. } = selection;
    if !choice.admits_client() {
        return Err(refuse(skb, packet, Reason::SOURCE_RANGE));
    }
    if recall(packet, hook.now, recent, choice) {
        let may_move =
            has_waited_too_long(packet, hook.now, recent, event) && choice.frontend.has(FrontendFlags::FAILOVER);
        return Ok(if may_move && pick_another(choice, &recent.backend.address) {
            Chosen::Instead
        } else {
            Chosen::Before
        });
    }
    if is_chosen_at_the_socket(skb, packet, choice) {
        return Ok(Chosen::Elsewhere);
    }
    let opens = packet.has(Flags::OPENS);
    choice.purpose = if opens { Purpose::NewFlow } else { Purpose::Adoption };
    choice.pick().map_err(|reason| refuse(skb, packet, reason))?;
    Ok(if opens { Chosen::Now } else { Chosen::Elsewhere })
}

/// For the repeated SYN of a flow in shunt's conntrack, whose backend has not answered. Fails if none is better.
#[inline(always)]
pub fn better_backend(skb: Skb, packet: &Packet, hook: &Hook, selection: &mut Selection, old: &Flow) -> bool {
    selection.choice.begin(&packet.tuple);
    selection.choice.find_frontend()
        && is_ours(skb, packet, hook, selection)
        && selection.choice.admits_client()
        && pick_another(&mut selection.choice, &old.rule.backend())
}

/// The programs cannot tell whether the packet starts a flow, or belongs to one of the kernel's. Netfilter can, and
/// has the firewall see it first.
#[inline(always)]
fn refuse(skb: Skb, packet: &Packet, reason: Reason) -> Stop {
    skb.set_directive(if reason == Reason::NO_ENDPOINTS { Directive::REJECT } else { Directive::DROP });
    if packet.has(Flags::OPENS) { Stop::ignore(reason) } else { Stop::PASS }
}

/// An encapsulated packet may go only to a backend that the same client could have reached from here.
#[inline(never)]
fn named_backend(packet: &Packet, choice: &mut Choice) -> Staged {
    // Another node's NodePort may be at an address that its Node object does not list.
    let is_frontend = choice.find_frontend() || choice.find_node_port();
    if !is_frontend
        || choice.frontend.kind == FrontendKind::CLUSTER_IP
        || !choice.read_member(&packet.named_backend).contains(BackendFlags::LOCAL)
    {
        return Err(Stop::ignore(Reason::DSR_NO_SUCH_BACKEND));
    }
    if choice.admits_client() { Ok(()) } else { Err(Stop::drop(Reason::SOURCE_RANGE)) }
}

/// Whether this hook should serve a packet to the frontend that was found.
#[inline(never)]
fn is_ours(skb: Skb, packet: &Packet, hook: &Hook, selection: &mut Selection) -> bool {
    let Some(maps) = Maps::get() else { return false };
    let (tuple, device, choice) = (&packet.tuple, &hook.device, &mut selection.choice);
    let is_from_pod = policy::is_from_pod(&maps, tuple, device);
    (selection.is_from_pod, choice.inside) = (is_from_pod, is_from_pod);
    let is_syn_ack = !packet.has(Flags::ICMP_ERROR) && packet.segment.has(TcpFlags::SYN);
    (skb.pkt_type() == PACKET_HOST || hook.is_at(DeviceFlags::RECEIVES_FOR_OTHERS))
        && (packet.has(Flags::OPENS)
            || choice.frontend.sees_mid_stream() && !is_syn_ack && !packet.has(Flags::LATER_FRAGMENT))
        && Request { tuple, device, frontend: &choice.frontend, is_from_pod, may_be_kernels: true }.is_served(&maps)
}

/// Copies the flow's record, if it has one.
#[inline(never)]
pub fn read_recent(tuple: &Tuple, into: &mut Recent) -> bool {
    RECENT.find(tuple).is_some_and(|found| {
        *into = *found;
        maps::tag_after_copy(&found.tag) == tuple.digest()
    })
}

/// Takes the backend of the flow's earlier packets, while that is still fit for it.
#[inline(never)]
fn recall(packet: &Packet, now: Ticks, recent: &mut Recent, choice: &mut Choice) -> bool {
    let is_syn = packet.tuple.proto == Proto::TCP && packet.has(Flags::OPENS);
    let wanted = if is_syn { BackendFlags::IN_CLUSTER_SET | BackendFlags::IN_LOCAL_SET } else { BackendFlags::SERVING };
    read_recent(&packet.tuple, recent)
        && recent.backend.id == choice.frontend.id
        && recent.is_alive(now)
        && (!is_syn || recent.seq == packet.segment.seq)
        && choice.read_member(&recent.backend.address).intersects(wanted)
}

#[inline(never)]
fn is_chosen_at_the_socket(skb: Skb, packet: &Packet, choice: &mut Choice) -> bool {
    packet.tuple.proto == Proto::TCP
        && skb.connection().is_some_and(|connection| {
            connection.backend.id == choice.frontend.id && !choice.read_member(&connection.backend.address).is_empty()
        })
}

/// Counts a repeated SYN against its backend. Returns whether the flow may go elsewhere: not if its SYN has data,
/// which two backends would then get.
#[inline(never)]
fn has_waited_too_long(packet: &Packet, now: Ticks, recent: &mut Recent, event: &mut Event) -> bool {
    event.tuple = packet.tuple;
    packet.has(Flags::OPENS)
        && handshake::conclude_recent(recent, Handshake::TIMEOUT, now, event)
        && recent.watch.flags.contains(WatchFlags::FAILED)
        && packet.segment.payload == 0
}

/// Leaves `old` as the choice unless there is a better one.
#[inline(never)]
fn pick_another(choice: &mut Choice, old: &AddrPort) -> bool {
    choice.purpose = Purpose::Retry;
    choice.pick().is_ok() && choice.backend.address() != *old || {
        choice.read_member(old);
        false
    }
}

/// Fills in `selection.way`.
#[inline(always)]
pub fn way(skb: Skb, packet: &Packet, hook: &Hook, selection: &mut Selection, chosen: Chosen) -> Staged {
    let maps = Maps::get().ok_or(Stop::PASS)?;
    let Selection { choice: Choice { frontend, backend, .. }, recent, way, probe, route, .. } = selection;
    let tuple = &packet.tuple;
    let was_left_to_kernel = matches!(chosen, Chosen::Before | Chosen::Instead)
        && !matches!(recent.path, Path::DSR_ENTRY | Path::DSR_BACKEND);
    let may_be_kernels = !packet.has(Flags::OPENS)
        || was_left_to_kernel
        || tuple.proto == Proto::UDP
            && maps::routing().flags.contains(RoutingFlags::DIRECT)
            && open::is_untranslated_reply(tuple, hook.now);
    let request = Request { tuple, device: &hook.device, frontend, is_from_pod: selection.is_from_pod, may_be_kernels };
    *probe = Tuple::new(tuple.source(), backend.address(), tuple.proto, tuple.side);
    *way = request.way(&maps, backend, packet.has(Flags::ENCAPSULATED), || exit(skb, packet, probe, route));
    Ok(())
}

#[inline(always)]
fn exit(skb: Skb, packet: &Packet, to: &Tuple, route: &mut Route) -> Exit<'static> {
    match route::look_up(skb, to, packet.ip.tos, 1, route) {
        Lookup::Found => maps::find(&DEVICES, &route.ifindex)
            .filter(|device| device.flags.contains(DeviceFlags::WATCHED))
            .map_or(Exit::Unseen, |device| Exit::Watched(device)),
        Lookup::NeedsStack => Exit::Stack,
        Lookup::TooBig | Lookup::Failed => Exit::Unseen,
    }
}
