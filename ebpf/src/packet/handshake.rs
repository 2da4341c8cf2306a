//! Tells a backend's record how a flow's opening goes.

use shunt_common::{
    conntrack::Entry,
    flow::Action,
    health::{Handshake, Watch, WatchFlags, client_id},
    recent::Recent,
    report::Event,
    service::{Frontend, FrontendFlags},
    tcp::{Direction, DirectionFlags},
    wire::Proto,
};

use super::{
    headers::{Flags, Packet},
    observe,
};
use crate::{
    conntrack::table,
    health::{self, Attempt},
    kernel,
};

/// What a new flow's first packet says of it.
#[inline(always)]
pub fn describe(packet: &Packet, frontend: &Frontend, masquerades: bool) -> WatchFlags {
    let mut flags = WatchFlags::empty();
    flags.set(WatchFlags::FAILOVER, frontend.has(FrontendFlags::FAILOVER));
    flags.set(WatchFlags::HAS_DATA, packet.tuple.proto == Proto::TCP && packet.segment.payload != 0);
    flags.set(WatchFlags::FROM_NODE, masquerades);
    flags.set(WatchFlags::DATAGRAMS, packet.tuple.proto != Proto::TCP);
    flags
}

/// Counts a flow that is about to be stored, for a backend that this node has chosen.
#[inline(never)]
pub fn begin(packet: &Packet, original: &mut Entry) {
    // The flow's record in `recent` follows the opening of a flow that netfilter carries.
    let is_only_counted = original.rule.action == Action::COUNT;
    let shows_answer = packet.tuple.proto == Proto::TCP || !original.rule.is_one_way();
    let awaits_answer = shows_answer && packet.has(Flags::OPENS) && !is_only_counted;
    original.watch.flags |= if awaits_answer { WatchFlags::WATCHED } else { WatchFlags::WATCHED | WatchFlags::SETTLED };
    let backend = table::backend_of(original);
    let Some(health) = health::find_or_make(&backend) else { return };
    kernel::increase_shared(&mut health.new_flows, (!is_only_counted).into());
    if original.is_dsr_tcp() {
        health.silent = health.silent.wrapping_add(awaits_answer.into());
    } else {
        health::activate(health, &mut original.watch);
    }
    if awaits_answer {
        health::expect_answer(health, &backend, original.watch.flags);
    }
}

#[inline(always)]
pub fn is_pending(watch: &Watch) -> bool {
    watch.flags & (WatchFlags::WATCHED | WatchFlags::SETTLED) == WatchFlags::WATCHED
}

/// What the flow shows, once this packet is recorded. For a one-way flow, `reply` is the client's own direction: it
/// sends a reset only to a SYN-ACK, as health checkers do.
#[inline(always)]
fn seen(packet: &Packet, original: &Entry, reply: &Direction) -> Handshake {
    let is_reset = reply.flags.contains(DirectionFlags::RESET);
    let is_answered = if original.rule.is_one_way() { is_reset } else { reply.flags.contains(DirectionFlags::SEEN) };
    if original.is_confirmed() || is_answered {
        Handshake::CONNECTED
    } else if packet.has(Flags::OPENS) {
        Handshake::TIMEOUT
    } else if packet.has(Flags::UNREACHABLE) || packet.tuple.src == original.rule.to.dst && is_reset {
        Handshake::REFUSED
    } else {
        Handshake::UNKNOWN
    }
}

/// Tells the backend's record, and any monitor. `event` has the client's tuple.
#[inline(never)]
pub fn conclude(packet: &Packet, original: &mut Entry, reply: &Direction, event: &mut Event) {
    let seen = seen(packet, original, reply);
    if seen != Handshake::UNKNOWN {
        let (backend, client) = (&table::backend_of(original), client_id(&event.tuple.src));
        let attempt = Attempt { backend, client, opened_at: original.opened_at };
        observe::handshake(attempt.conclude(&mut original.watch, seen), event);
    }
}

/// The same for a flow that netfilter carries.
#[inline(never)]
pub fn conclude_recent(recent: &mut Recent, seen: Handshake, event: &mut Event) {
    if is_pending(&recent.watch) {
        let attempt =
            Attempt { backend: &recent.backend, client: client_id(&event.tuple.src), opened_at: recent.opened_at };
        observe::handshake(attempt.conclude(&mut recent.watch, seen), event);
    }
}
