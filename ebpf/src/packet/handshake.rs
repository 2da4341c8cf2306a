//! Judges a flow's backend by how its TCP handshake goes.

use shunt_common::{
    conntrack::Entry,
    flow::Action,
    health::{Handshake, Health, MOST_MOVES, Watch, WatchFlags, client_id},
    recent::Recent,
    report::Event,
    tcp::{Direction, DirectionFlags},
    time::Ticks,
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
    maps::{HEALTH, Table},
};

/// Counts a flow that is about to be stored, for a backend that this node has chosen.
#[inline(never)]
pub fn begin(packet: &Packet, original: &mut Entry, moves: u16) {
    // The flow's record in `recent` follows the handshake of a flow that netfilter carries.
    let is_only_counted = original.rule.action == Action::COUNT;
    let has_handshake = packet.tuple.proto == Proto::TCP && packet.has(Flags::OPENS) && !is_only_counted;
    let flags = if has_handshake { WatchFlags::WATCHED } else { WatchFlags::WATCHED | WatchFlags::SETTLED };
    original.watch = Watch { counted_in: 0, flags, moves };
    let Some(health) = health::find_or_make(&table::backend_of(original)) else { return };
    kernel::increase_shared(&mut health.new_flows, (!is_only_counted).into());
    if !original.is_dsr_tcp() {
        health::activate(health, &mut original.watch);
    } else if has_handshake {
        health::judge_silence(health);
        health.expect_next_packet(client_id(&packet.tuple.src), original.opened_at);
    }
}

#[inline(always)]
pub fn is_pending(watch: &Watch) -> bool {
    watch.flags & (WatchFlags::WATCHED | WatchFlags::SETTLED) == WatchFlags::WATCHED
}

/// What the flow shows, once this packet is recorded. For a one-way flow, `reply` is the client's own direction.
#[inline(always)]
pub fn seen(packet: &Packet, original: &Entry, reply: &Direction) -> Handshake {
    let is_one_way = original.rule.is_one_way();
    if original.is_confirmed() || !is_one_way && reply.flags.contains(DirectionFlags::SEEN) {
        Handshake::CONNECTED
    } else if packet.has(Flags::OPENS) {
        Handshake::TIMEOUT
    } else if packet.has(Flags::UNREACHABLE) || packet.tuple.src == original.rule.to.dst && is_reset(reply) {
        Handshake::REFUSED
    } else {
        Handshake::UNKNOWN
    }
}

#[inline(always)]
fn is_reset(direction: &Direction) -> bool {
    direction.flags.contains(DirectionFlags::RESET)
}

/// Tells the backend's record, and any monitor. `event` has the client's tuple. Returns whether the flow should try
/// another backend.
#[inline(never)]
pub fn conclude(original: &mut Entry, seen: Handshake, now: Ticks, event: &mut Event) -> bool {
    let Some(health) = find_health(original) else { return false };
    // At a DSR entry node, the first repeated SYN may only mean that the answer was lost. That backend will repeat its
    // answer too, and the client may take it.
    let is_certain = !original.rule.is_one_way() || health.failures != 0;
    if original.rule.is_one_way() {
        health.silent = health.silent.saturating_sub(1);
    }
    let attempt = Attempt { client: client_id(&event.tuple.src), opened_at: original.opened_at, now };
    let news = attempt.conclude(health, &mut original.watch, seen);
    if news != Handshake::UNKNOWN {
        observe::handshake(news, event);
    }
    let Watch { flags, moves, .. } = original.watch;
    seen == Handshake::TIMEOUT && flags.contains(WatchFlags::FAILED) && is_certain && moves < MOST_MOVES
}

/// The same for a flow that netfilter carries. Returns whether its handshake was still under way.
#[inline(never)]
pub fn conclude_recent(recent: &mut Recent, seen: Handshake, now: Ticks, event: &mut Event) -> bool {
    let Some(health) = is_pending(&recent.watch).then(|| HEALTH.find(&recent.backend)).flatten() else { return false };
    let attempt = Attempt { client: client_id(&event.tuple.src), opened_at: recent.opened_at, now };
    let news = attempt.conclude(health, &mut recent.watch, seen);
    if news != Handshake::UNKNOWN {
        observe::handshake(news, event);
    }
    true
}

#[inline(never)]
fn find_health(original: &Entry) -> Option<&'static mut Health> {
    HEALTH.find(&table::backend_of(original))
}
