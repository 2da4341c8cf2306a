//! Brings a flow over from layout 1's tables.

use aya_ebpf::macros::btf_map;
use shunt_common::{
    conntrack::Entry,
    flow::{FlowFlags, Path, Tuple},
    health::{Watch, WatchFlags},
    layout1::{Flow, TimedFlow},
    wire::Proto,
};

use super::table;
use crate::{
    maps::{self, BpfMap, Lru, Slots, Sparse},
    select::Choice,
};

/// TCP's table, then UDP's.
#[btf_map(name = "old_flows")]
static ESTABLISHED: Slots<Sparse<Tuple, TimedFlow>, 2> = Slots::new();
#[btf_map(name = "old_new_flows")]
static NEW: Slots<Lru<Tuple, Flow>, 2> = Slots::new();

#[repr(C)]
pub struct Import {
    /// Of either entry. The caller sets it.
    pub key: Tuple,
    original_key: Tuple,
    reply_key: Tuple,
    original: Entry,
    reply: Entry,
    choice: Choice,
}

#[inline(always)]
fn established_table(key: &Tuple) -> Option<&'static Sparse<Tuple, TimedFlow>> {
    ESTABLISHED.get((key.proto == Proto::UDP).into())
}

#[inline(never)]
fn find_old(key: &Tuple, is_established: bool) -> Option<&'static mut Flow> {
    if is_established { established_table(key)?.find(key).map(|entry| &mut entry.flow) } else { maps::find(&NEW, key) }
}

#[inline(never)]
fn delete_old(key: &Tuple) {
    // The LRU's stale copy goes first, or another CPU could take it for the flow.
    if let Some(table) = NEW.get(0) {
        table.delete(key);
    }
    if let Some(table) = established_table(key) {
        table.delete(key);
    }
}

impl Import {
    /// Copies the flow; with `is_final`, moves it. Returns false if there was no room for it.
    #[inline(never)]
    pub fn run(&mut self, is_final: bool) -> bool {
        if !self.read_old() {
            // It has ended since it was copied.
            if is_final && table::find(&self.key).is_some_and(|entry| entry.rule.has(FlowFlags::PROVISIONAL)) {
                table::remove(&self.key);
            }
            return true;
        }
        self.original.rule.flags.set(FlowFlags::PROVISIONAL, !is_final);
        self.reply.rule.flags.set(FlowFlags::PROVISIONAL, !is_final);
        let is_stored = self.store();
        if is_final && is_stored {
            delete_old(&self.original_key);
            if !self.original.rule.is_one_way() {
                delete_old(&self.reply_key);
            }
        }
        is_stored
    }

    /// Converts the flow, if the old tables have all of it.
    #[inline(never)]
    fn read_old(&mut self) -> bool {
        let is_established = find_old(&self.key, true).is_some();
        let Some(found) = find_old(&self.key, is_established) else { return false };
        self.original_key = if found.rule.is_reply() { found.rule.to.reversed() } else { self.key };
        let Some(original) = find_old(&self.original_key, is_established) else { return false };
        self.reply_key = original.rule.to.reversed();
        let reply = if original.rule.is_one_way() {
            Some(&*original)
        } else {
            find_old(&self.reply_key, is_established).map(|reply| &*reply)
        };
        let Some(reply) = reply.filter(|reply| original.rule.is_one_way() || reply.rule.points_to(&self.original_key))
        else {
            return false;
        };
        original.convert(&reply.direction, is_established, &mut self.original);
        reply.convert(&original.direction, is_established, &mut self.reply);
        !original.rule.is_reply() && !table::has_expired(&self.original, &self.reply.direction, maps::now())
    }

    #[inline(never)]
    fn store(&mut self) -> bool {
        let is_one_way = self.original.rule.is_one_way();
        if let Some(copy) = table::find(&self.original_key) {
            if !copy.rule.has(FlowFlags::PROVISIONAL) {
                return true;
            }
            // Another CPU may be using the copy, so it must never be absent.
            if copy.rule.points_to(&self.reply_key) {
                if !is_one_way && let Some(reply) = table::find(&self.reply_key) {
                    (reply.rule, reply.direction, reply.macs) =
                        (self.reply.rule, self.reply.direction, self.reply.macs);
                }
                (copy.rule, copy.direction) = (self.original.rule, self.original.direction);
                table::settle(copy, &self.reply.direction);
                return true;
            }
            table::remove(&self.original_key);
        }
        self.fill_in();
        if !is_one_way {
            if table::find(&self.reply_key).is_some_and(|other| other.rule.has(FlowFlags::PROVISIONAL)) {
                table::remove(&self.reply_key);
            }
            // If this fails because another CPU is moving the same flow, the original is still needed at once.
            if !table::insert(&self.reply_key, &mut self.reply)
                && !table::find(&self.reply_key).is_some_and(|other| other.rule.points_to(&self.original_key))
            {
                return false;
            }
        }
        table::insert_original(&self.original_key, &mut self.original, maps::now());
        table::find(&self.original_key).map(table::recount).is_some()
    }

    /// What layout 1 did not record.
    #[inline(never)]
    fn fill_in(&mut self) {
        let (choice, rule) = (&mut self.choice, &self.original.rule);
        choice.begin(&self.original_key);
        let is_found = rule.path.is_to_frontend()
            && if rule.has(FlowFlags::NODE_PORT) { choice.find_node_port() } else { choice.find_frontend() };
        let (service, opened_at) = (if is_found { choice.frontend.id } else { 0 }, self.original.direction.seen_at);
        for entry in [&mut self.original, &mut self.reply] {
            (entry.service, entry.opened_at) = (service, opened_at);
        }
        // A decapsulated flow counts at its entry node.
        let is_watched = is_found && self.original.rule.path != Path::DSR_BACKEND;
        let flags = if is_watched { WatchFlags::WATCHED | WatchFlags::SETTLED } else { WatchFlags::empty() };
        self.original.watch = Watch { flags, ..Watch::default() };
        self.original.state = self.original.due_state(&self.reply.direction).0.into();
    }
}
