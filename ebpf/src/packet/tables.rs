//! The two tiers of flow entries.
//!
//! New flows go in an LRU, which a flood may churn; half a pair there counts as absent. Established ones are copied to
//! a table that never evicts. The LRU's copies stay, so that a reader who misses the move still finds the flow.

use shunt_common::{
    flow::{Flow, HINT_LIFETIME, HINT_PART, TCP_TABLE, TimedFlow, Tuple, UDP_TABLE},
    time::{self, Ticks},
    wire::Proto,
};

use crate::{
    kernel,
    maps::{FLOWS, HINTS, Lru, NEW_FLOWS, Sparse, Table},
    report,
};

/// While the LRU is being resized, this slot has the old one.
const PREVIOUS: u32 = 1;

#[inline(always)]
pub fn table_of(key: &Tuple) -> u32 {
    if key.proto == Proto::UDP { UDP_TABLE } else { TCP_TABLE }
}

#[inline(always)]
pub fn established_table(key: &Tuple) -> Option<&'static Sparse<Tuple, TimedFlow>> {
    FLOWS.get(table_of(key))
}

#[inline(always)]
pub fn established(key: &Tuple) -> Option<&'static mut Flow> {
    established_table(key)?.find(key).map(|entry| &mut entry.flow)
}

#[inline(always)]
pub fn recent_table() -> Option<&'static Lru<Tuple, Flow>> {
    NEW_FLOWS.get(0)
}

#[inline(never)]
pub fn recent(key: &Tuple) -> Option<&'static mut Flow> {
    recent_table()?.find(key).or_else(|| NEW_FLOWS.get(PREVIOUS)?.find(key))
}

/// `partner` is the other half of the entry at `key`, not a later flow's that took its place.
#[inline(always)]
pub fn points_back(partner: &Flow, key: &Tuple) -> bool {
    let to = &partner.rule.to;
    to.ports() == key.ports().rotate_left(16) && to.src == key.dst && to.dst == key.src
}

/// Removes the flow that has an entry at `key`, from both tiers.
#[inline(never)]
pub fn forget(key: &Tuple) {
    demote(key);
    if let Some(table) = recent_table() {
        remove_pair(table, key);
    }
    if let Some(table) = NEW_FLOWS.get(PREVIOUS) {
        table.delete(key);
    }
}

/// Removes only the entry at `key`, from both tiers.
#[inline(always)]
pub fn forget_entry(key: &Tuple) {
    if let Some(table) = established_table(key) {
        table.delete(key);
    }
    for table in [recent_table(), NEW_FLOWS.get(PREVIOUS)].into_iter().flatten() {
        table.delete(key);
    }
}

/// Removes it from the established flows only.
#[inline(always)]
pub fn demote(key: &Tuple) {
    if let Some(table) = established_table(key)
        && remove_pair(table, key)
        && let Some(counters) = report::counters()
    {
        report::increment(&mut counters.removed, table_of(key));
    }
}

trait Entry {
    fn flow(&self) -> &Flow;
}

impl Entry for Flow {
    #[inline(always)]
    fn flow(&self) -> &Flow {
        self
    }
}

impl Entry for TimedFlow {
    #[inline(always)]
    fn flow(&self) -> &Flow {
        &self.flow
    }
}

#[inline(always)]
fn remove_pair<T: Table<Key = Tuple, Value: Entry>>(table: &T, key: &Tuple) -> bool {
    let Some(flow) = table.find(key).map(|entry| entry.flow()) else { return false };
    let other = flow.rule.to.reversed();
    if flow.has_partner() && table.find(&other).is_some_and(|partner| points_back(partner.flow(), key)) {
        table.delete(&other);
    }
    table.delete(key)
}

#[inline(always)]
fn hint(index: usize) -> Option<&'static mut Ticks> {
    HINTS.find(&0)?.get_mut(kernel::opaque(index as u64) as usize)
}

/// Most packets never need to read the clock.
#[inline(always)]
fn now_if_fresh(index: usize) -> Option<Ticks> {
    let at = *hint(index).filter(|at| **at != 0)?;
    Some(kernel::now()).filter(|&now| time::since(at, now) < HINT_LIFETIME)
}

#[inline(always)]
fn freshen(index: usize, now: Ticks) {
    if let Some(at) = hint(index)
        && *at != now
    {
        // Zero means never.
        *at = now.max(1);
    }
}

/// The time, if an entry may exist for this tuple or for its answers.
#[inline(always)]
pub fn hinted_now(key: &Tuple) -> Option<Ticks> {
    now_if_fresh(key.hint())
}

#[inline(never)]
pub fn set_hint(key: &Tuple, now: Ticks) {
    freshen(key.hint(), now);
}

/// Notes a UDP tuple that the node or the kernel's masquerade is using.
#[inline(never)]
pub fn note_foreign(key: &Tuple) {
    freshen(key.hint() + HINT_PART, kernel::now());
}

/// Whether anyone may have used this tuple lately.
#[inline(never)]
pub fn may_be_taken(key: &Tuple) -> bool {
    hinted_now(key).is_some() || key.proto == Proto::UDP && now_if_fresh(key.hint() + HINT_PART).is_some()
}
