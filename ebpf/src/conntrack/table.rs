//! Stores and removes flows, and keeps their counts.
//!
//! A flow's `state` word decides races: whoever changes it also changes the counts, and whoever clears it removes the flow.

use shunt_common::{
    conntrack::{Entry, Limits, Queue, State, Usage, quota_of},
    flow::{Tuple, seal_of},
    service::MemberKey,
    tcp::Direction,
    time::Ticks,
    wire::Proto,
};

use super::{filter, queue::QueueId};
use crate::{
    health, kernel,
    maps::{self, BpfMap, CONNTRACK, SETTINGS, TIMEOUTS, USAGE},
};

#[inline(always)]
pub fn find(key: &Tuple) -> Option<&'static mut Entry> {
    maps::find_in_either(&CONNTRACK, key)
}

/// The other entry of the flow that has `entry` at `key`.
#[inline(never)]
pub fn partner(key: &Tuple, entry: &Entry) -> Option<&'static mut Entry> {
    find(&entry.rule.to.reversed()).filter(|partner| partner.rule.points_to(key))
}

/// `other` is the opposite direction; for a one-way flow, the entry's own again.
#[inline(never)]
pub fn has_expired(entry: &Entry, other: &Direction, now: Ticks) -> bool {
    TIMEOUTS.get(0).is_some_and(|timeouts| entry.has_expired(other, timeouts, now))
}

#[inline(always)]
pub fn usage(quota: u32) -> Option<(&'static mut Usage, &'static Limits)> {
    Some((USAGE.find(&quota)?, SETTINGS.get(0)?.limits.get(kernel::opaque(quota.into()) as usize)?))
}

#[inline(never)]
fn count(proto: Proto, state: u32, change: i32) {
    let usage = USAGE.find(&quota_of(proto));
    if let Some(count) = usage.and_then(|usage| usage.flows.get_mut(kernel::opaque(state.into()) as usize)) {
        kernel::add_shared(count, change);
    }
}

/// Stores one entry. Returns whether the key was free and there was room.
#[inline(always)]
pub fn insert(key: &Tuple, entry: &mut Entry) -> bool {
    filter::add(key, &entry.rule);
    entry.seal = seal_of(key, &entry.rule.to.reversed());
    maps::put_new_in_first(&CONNTRACK, key, entry)
}

/// Stores a flow's original entry, after its reply. Returns whether it is there, counted, and has its ticket.
#[inline(always)]
pub fn insert_original(key: &Tuple, entry: &mut Entry, now: Ticks) -> bool {
    (entry.queue, entry.queued_at) = (Queue::RECENT.0.into(), now);
    // The ticket goes first, since a spare one does no harm and a flow without one would never expire.
    let is_stored = push_ticket(key, Queue::RECENT, now) && insert(key, entry);
    if is_stored {
        count(key.proto, entry.state, 1);
    }
    is_stored
}

#[inline(always)]
fn push_ticket(key: &Tuple, queue: Queue, now: Ticks) -> bool {
    QueueId::new(quota_of(key.proto), queue).push(key, now)
}

/// Gives the entry at `key` a new ticket, which voids any other.
#[inline(always)]
pub fn enqueue(key: &Tuple, entry: &mut Entry, queue: Queue, now: Ticks) -> bool {
    let old = (entry.queue, entry.queued_at);
    // Another CPU may take the ticket at once.
    (entry.queue, entry.queued_at) = (queue.0.into(), now);
    let is_queued = push_ticket(key, queue, now);
    if !is_queued {
        (entry.queue, entry.queued_at) = old;
    }
    kernel::barrier();
    if !is_at(key, entry) {
        // Another CPU has removed the flow, and the memory is a new one's, whose first ticket must stay valid.
        (entry.queue, entry.queued_at) = (Queue::RECENT.0.into(), entry.opened_at);
    }
    is_queued
}

#[inline(never)]
fn is_at(key: &Tuple, entry: &Entry) -> bool {
    has_seal(entry, seal_of(key, &entry.rule.to.reversed()))
}

/// Gives a flow the state that its directions call for. Returns whether that has changed.
#[inline(never)]
pub fn settle(original: &mut Entry, reply: &Direction) -> bool {
    let (old, mut new, proto) = (original.state, original.due_state(reply), original.rule.to.proto);
    if new == State::ASSUMED
        && old != u32::from(new.0)
        && !usage(quota_of(proto)).is_some_and(|(usage, limits)| usage.can_assume(limits))
    {
        new = State::OPENING;
    }
    let new = u32::from(new.0);
    let has_changed = old != new && old != 0 && kernel::compare_exchange(&mut original.state, old, new);
    if has_changed {
        count(proto, new, 1);
        count(proto, old, -1);
    }
    recount(original);
    has_changed
}

#[inline(always)]
pub fn backend_of(original: &Entry) -> MemberKey {
    MemberKey { id: original.service, address: original.rule.backend() }
}

/// Makes the backend's count of active connections agree with the flow's state.
#[inline(always)]
pub fn recount(original: &mut Entry) {
    if original.is_active() != (original.watch.counted_in != 0) {
        change_count(original);
    }
}

#[inline(never)]
fn change_count(original: &mut Entry) {
    let backend = backend_of(original);
    if original.is_active()
        && let Some(health) = health::find_or_make(&backend)
    {
        health::activate(health, &mut original.watch);
    }
    // Another CPU may have removed the flow meanwhile.
    kernel::barrier();
    if !original.is_active() {
        health::deactivate(&backend, &mut original.watch);
    }
}

/// Removes only the entry at `key`.
#[inline(always)]
pub fn delete(key: &Tuple) {
    maps::delete_from_both(&CONNTRACK, key);
}

/// Whether the entry still has this [`Entry::seal`], and so is the one that was found.
#[inline(always)]
pub fn has_seal(entry: &Entry, seal: u32) -> bool {
    let found = maps::tag_after_copy(&entry.seal);
    found == seal || found == 0
}

/// In a frame of its own, which keeps its caller's small.
#[inline(never)]
pub fn seal_apart(key: &Tuple, other: &Tuple) -> u32 {
    seal_of(key, other)
}

/// Takes an original entry out of the counts. Returns whether it is the caller's to delete.
#[inline(always)]
fn retire(original: &mut Entry, seal: u32) -> bool {
    let state = kernel::exchange(&mut original.state, 0);
    if state == 0 {
        return false;
    }
    if !has_seal(original, seal) {
        // Another CPU was quicker, and this is already another flow.
        kernel::compare_exchange(&mut original.state, 0, state);
        return false;
    }
    count(original.rule.to.proto, state, -1);
    recount(original);
    true
}

/// Removes the flow that has an entry at `key`.
#[inline(never)]
pub fn remove(key: &Tuple) {
    let Some(entry) = find(key) else { return };
    let (other, is_reply) = (entry.rule.to.reversed(), entry.rule.is_reply());
    let seal = seal_apart(key, &other);
    if !has_seal(entry, seal) || !is_reply && !retire(entry, seal) {
        return;
    }
    if let Some(partner) =
        find(&other).filter(|partner| partner.rule.points_to(key) && partner.rule.is_reply() != is_reply)
    {
        if is_reply && !retire(partner, seal_apart(&other, key)) {
            return;
        }
        delete(&other);
    }
    delete(key);
}

/// Counts a flow that is about to be removed before its time.
#[inline(always)]
pub fn count_eviction(original: &Entry) {
    let usage = USAGE.find(&quota_of(original.rule.to.proto));
    let state = kernel::opaque(original.state.into()) as usize;
    if let Some(count) = usage.and_then(|usage| usage.evicted.get_mut(state)) {
        kernel::increment_shared(count);
    }
}
