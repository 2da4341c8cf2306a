//! Backend sets, and how to change one so that a reader sees the old set or the new and nothing between.

use std::collections::HashSet;

use shunt_common::service::{Backend, BackendFlags, Pool, SlotKey};

use super::{desired::Member, writes::Plan};

/// One port's own set, with no lookup table. It is whole in the maps, and every frontend that names it counts alike.
#[derive(Debug)]
pub(super) struct Set {
    pub id: u32,
    /// The membership flag that it serves.
    pub policy: BackendFlags,
    /// Empty while the set is packed.
    pub slots: Box<[Backend]>,
}

impl Set {
    pub fn pool(&self) -> Pool {
        Pool { set: self.id, count: self.slots.len() as u32, table_len: 0 }
    }

    pub fn key(&self, index: usize) -> SlotKey {
        SlotKey { set: self.id, index: index as u32 }
    }

    /// Most sets are just their port's selected members, in order, and need not be remembered twice.
    pub fn pack(&mut self, members: &[Backend]) {
        if self.selected(members).eq(self.slots.iter().copied()) {
            self.slots = Box::default();
        }
    }

    pub fn unpack(&mut self, members: &[Backend]) {
        self.slots = self.slots(members).collect();
    }

    /// Packed or not.
    pub fn slots(&self, members: &[Backend]) -> impl Iterator<Item = Backend> {
        self.slots.iter().copied().chain(self.selected(if self.slots.is_empty() { members } else { &[] }))
    }

    fn selected(&self, members: &[Backend]) -> impl Iterator<Item = Backend> {
        members.iter().filter(|member| member.flags.contains(self.policy)).map(|member| slot(member, self.id))
    }

    pub fn retire(&self, plan: &mut Plan, ids: &mut SetIds) {
        (0..self.slots.len()).for_each(|index| plan.backends.remove(self.key(index)));
        ids.in_use.remove(&self.id);
    }
}

pub(super) fn slot(member: &Backend, tag: u32) -> Backend {
    Backend { tag, flags: member.flags & (BackendFlags::LOCAL | BackendFlags::WEIGHT), ..*member }
}

/// The members that a set with this membership flag has, as its slots but with no tag.
pub(super) fn chosen(members: &[Member], policy: BackendFlags) -> Vec<Member> {
    let selected = members.iter().filter(|member| member.backend.flags.contains(policy));
    let mut chosen: Vec<_> = selected.map(|member| Member { backend: slot(&member.backend, 0), ..*member }).collect();
    // A weight of zero takes a backend out, unless that would leave none.
    if chosen.iter().any(|member| member.weight > 0) {
        chosen.retain(|member| member.weight > 0);
    }
    chosen
}

/// Puts the weights in the slots, scaled down to fit. Equal weights need none.
pub(super) fn store_weights(chosen: &mut [Member]) {
    let heaviest = chosen.iter().map(|member| u32::from(member.weight)).max().unwrap_or(0);
    if chosen.iter().any(|member| u32::from(member.weight) != heaviest) {
        for Member { backend, weight } in chosen {
            backend.flags |=
                BackendFlags::of_weight(u32::from(*weight) * heaviest.min(BackendFlags::HEAVIEST) / heaviest);
        }
    }
}

/// Hands out each id once, so that an overtaken reader misses rather than finds another set.
#[derive(Default)]
pub(super) struct SetIds {
    pub last: u32,
    pub in_use: HashSet<u32>,
}

impl SetIds {
    pub fn take(&mut self) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if self.last != 0 && self.in_use.insert(self.last) {
                return self.last;
            }
        }
    }
}

pub(super) struct Wanted {
    /// Sorted by address, and not yet tagged.
    pub slots: Vec<Backend>,
    /// Other nodes must find the same backend in the same slot.
    pub is_ordered: bool,
}

impl Wanted {
    fn tagged(&self, tag: u32) -> impl Iterator<Item = Backend> {
        self.slots.iter().map(move |slot| Backend { tag, ..*slot })
    }

    pub fn write(&self, plan: &mut Plan, id: u32, policy: BackendFlags) -> Set {
        let set = Set { id, policy, slots: self.tagged(id).collect() };
        set.slots.iter().enumerate().for_each(|(index, slot)| plan.backends.put(set.key(index), *slot));
        set
    }

    /// Edits `set` if one write takes readers from the old set to the new. Returns whether it did.
    pub fn edit_in_place(&self, plan: &mut Plan, set: &mut Set) -> bool {
        if self.is_ordered {
            return self.tagged(set.id).eq(set.slots.iter().copied());
        }
        let mut is_kept = vec![false; self.slots.len()];
        let mut gone = Vec::new();
        for (index, slot) in set.slots.iter().enumerate() {
            match self.slots.binary_search_by_key(&slot.address(), Backend::address) {
                Ok(at) if !is_kept[at] && *slot == (Backend { tag: set.id, ..self.slots[at] }) => is_kept[at] = true,
                _ => gone.push(index),
            }
        }
        let added: Vec<Backend> =
            self.tagged(set.id).zip(is_kept).filter(|(_, is_kept)| !is_kept).map(|(slot, _)| slot).collect();
        if gone.len() > 1 || gone.len() == 1 && added.len() > 1 {
            return false;
        }
        let mut slots = std::mem::take(&mut set.slots).into_vec();
        match (gone.first(), added.first()) {
            // New slots are beyond the count until the frontend is switched.
            (None, _) => {
                added.iter().enumerate().for_each(|(nth, slot)| plan.backends.put(set.key(slots.len() + nth), *slot));
                slots.extend(added);
            }
            (Some(&index), Some(&slot)) => {
                slots[index] = slot;
                plan.backends.put(set.key(index), slot);
            }
            // The last backend fills the gap, and is in the set twice until the count drops.
            (Some(&index), None) => {
                slots.swap_remove(index);
                slots.get(index).into_iter().for_each(|moved| plan.backends.put(set.key(index), *moved));
                plan.backends.remove(set.key(slots.len()));
            }
        }
        set.slots = slots.into();
        true
    }
}
