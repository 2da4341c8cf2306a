//! Backend sets, and how to change one so that a reader sees the old set or the new and nothing between.

use std::{collections::HashSet, hash::BuildHasher};

use shunt_common::service::{
    Algorithm, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, PAGE_LEN, Page, Pool, SlotKey,
};

use super::{
    desired::{DesiredPort, Member},
    lookup_table,
    writes::Plan,
};

/// A set that is whole in the maps, and that every frontend which names it counts alike.
#[derive(Debug)]
pub(super) struct Set {
    pub id: u32,
    /// The membership flag that it serves.
    pub policy: BackendFlags,
    /// Empty while the set is packed.
    pub slots: Box<[Backend]>,
    pub table_len: u32,
    /// The sum of its pages' [`page_digest`]s.
    pub table_digest: u64,
}

impl Set {
    fn pool(&self) -> Pool {
        Pool { set: self.id, count: self.slots.len() as u32, table_len: self.table_len }
    }

    pub fn key(&self, index: usize) -> SlotKey {
        SlotKey { set: self.id, index: index as u32 }
    }

    pub fn pages(&self) -> usize {
        (self.table_len as usize).div_ceil(PAGE_LEN)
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

    pub fn retire(&self, plan: &mut Plan) {
        (0..self.slots.len()).for_each(|index| plan.backends.remove(self.key(index)));
        (0..self.pages()).for_each(|index| plan.pages.remove(self.key(index)));
    }
}

fn slot(member: &Backend, tag: u32) -> Backend {
    Backend { tag, flags: member.flags & BackendFlags::LOCAL, ..*member }
}

/// Hands out each id once, so that an overtaken reader misses rather than finds another set.
#[derive(Default)]
pub(super) struct SetIds {
    pub last: u32,
    pub in_use: HashSet<u32>,
}

impl SetIds {
    fn take(&mut self) -> u32 {
        loop {
            self.last = self.last.wrapping_add(1);
            if self.last != 0 && self.in_use.insert(self.last) {
                return self.last;
            }
        }
    }
}

pub(super) fn page_digest(index: u32, slots: &[u16; PAGE_LEN]) -> u64 {
    std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new().hash_one((index, slots))
}

type Frontends = Box<[(FrontendKey, Frontend)]>;

/// Plans the sets that `desired` needs, retires the rest of `old`, and points the frontends at them.
pub(super) fn update(
    plan: &mut Plan,
    ids: &mut SetIds,
    mut old: Vec<Set>,
    desired: &DesiredPort,
) -> (Box<[Set]>, Frontends) {
    let mut sets = Vec::with_capacity(1);
    for policy in [BackendFlags::IN_CLUSTER_SET, BackendFlags::IN_LOCAL_SET] {
        if !desired.frontends.iter().any(|frontend| frontend.pools.contains(&policy)) {
            continue;
        }
        let wanted = Wanted::new(&desired.members, policy, desired.algorithm);
        if wanted.slots.is_empty() {
            continue;
        }
        let edited = old.iter_mut().position(|set| set.policy == policy && wanted.edit_in_place(plan, set));
        sets.push(edited.map_or_else(|| wanted.write(plan, ids.take(), policy), |at| old.swap_remove(at)));
    }
    for set in old {
        set.retire(plan);
        ids.in_use.remove(&set.id);
    }

    let any_set = BackendFlags::IN_CLUSTER_SET | BackendFlags::IN_LOCAL_SET;
    let has_backends = desired.members.iter().any(|member| member.backend.flags.intersects(any_set));
    let frontends = desired.frontends.iter().map(|desired| {
        let pool = |policy| sets.iter().find(|set| set.policy == policy).map(Set::pool).unwrap_or_default();
        let [inside, outside] = desired.pools.map(pool);
        let mut frontend = Frontend { inside, outside, ..desired.frontend };
        frontend.flags.set(FrontendFlags::REJECT, !has_backends);
        (desired.key, frontend)
    });
    let frontends = frontends.collect();
    (sets.into(), frontends)
}

struct Wanted {
    /// Sorted by address, and not yet tagged.
    slots: Vec<Backend>,
    pages: Vec<[u16; PAGE_LEN]>,
    table_len: u32,
    /// Other nodes must find the same backend in the same slot.
    is_ordered: bool,
}

impl Wanted {
    fn new(members: &[Member], policy: BackendFlags, algorithm: Algorithm) -> Self {
        let mut chosen: Vec<Member> =
            members.iter().filter(|member| member.backend.flags.contains(policy)).copied().collect();
        // A weight of zero takes a backend out, unless that would leave none.
        if chosen.iter().any(|member| member.weight > 0) {
            chosen.retain(|member| member.weight > 0);
        }
        let table = lookup_table::build(&chosen, algorithm);
        let page = |part: &[u16]| std::array::from_fn(|at| part.get(at).copied().unwrap_or(0));
        Self {
            slots: chosen.iter().map(|member| slot(&member.backend, 0)).collect(),
            pages: table.chunks(PAGE_LEN).map(page).collect(),
            table_len: table.len() as u32,
            is_ordered: !table.is_empty() || algorithm == Algorithm::SOURCE_HASH,
        }
    }

    fn tagged(&self, tag: u32) -> impl Iterator<Item = Backend> {
        self.slots.iter().map(move |slot| Backend { tag, ..*slot })
    }

    fn table_digest(&self) -> u64 {
        (0..).zip(&self.pages).fold(0, |sum: u64, (index, page)| sum.wrapping_add(page_digest(index, page)))
    }

    fn write(&self, plan: &mut Plan, id: u32, policy: BackendFlags) -> Set {
        let set = Set {
            id,
            policy,
            slots: self.tagged(id).collect(),
            table_len: self.table_len,
            table_digest: self.table_digest(),
        };
        set.slots.iter().enumerate().for_each(|(index, slot)| plan.backends.put(set.key(index), *slot));
        self.pages
            .iter()
            .enumerate()
            .for_each(|(index, slots)| plan.pages.put(set.key(index), Page { tag: id, slots: *slots }));
        set
    }

    /// Edits `set` if one write takes readers from the old set to the new. Returns whether it did.
    fn edit_in_place(&self, plan: &mut Plan, set: &mut Set) -> bool {
        if self.is_ordered || set.table_len != 0 {
            let is_same_table = set.table_len == self.table_len && set.table_digest == self.table_digest();
            return is_same_table && self.tagged(set.id).eq(set.slots.iter().copied());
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
