//! Rebuilds the planner's memory from the maps, whatever state a crash or another tool has left them in.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use shunt_common::{
    policy::frontend as policy,
    service::{
        Backend, BackendFlags, Frontend, FrontendKey, MemberKey, PAGE_LEN, Page, Pool, PortId, PortInfo, RangeKey,
        SlotKey,
    },
};

use super::{
    Planner, Programmed,
    sets::{Set, page_digest},
    writes::ServiceStore,
};
use crate::datapath::Sizes;

/// All that the maps hold under one set's id.
#[derive(Default)]
struct FoundSet {
    slots: Vec<(u32, Backend)>,
    pages: Vec<u32>,
    table_digest: u64,
    has_bad_tag: bool,
    /// How a frontend names it.
    named: Option<(PortId, BackendFlags, Pool)>,
    is_disputed: bool,
}

impl Planner {
    /// Follow with [`Self::update`] for every Service, then [`Self::prune`].
    pub fn adopt(limits: Sizes, maps: &impl ServiceStore) -> Result<Self> {
        let mut planner = Self::new(limits);
        let mut ports: HashMap<PortId, Programmed> = HashMap::new();
        let mut sets: BTreeMap<u32, FoundSet> = BTreeMap::new();

        maps.scan(&mut |key: &FrontendKey, frontend: &Frontend| {
            push(
                &mut ports.entry(frontend.id).or_default().frontends,
                (*key, Frontend { round_robin: 0, ..*frontend }),
            );
            planner.owners.insert(*key, frontend.id);
            for (policy, pool) in pools(frontend).into_iter().filter(|(_, pool)| pool.count > 0) {
                let set = sets.entry(pool.set).or_default();
                set.is_disputed |= *set.named.get_or_insert((frontend.id, policy, pool)) != (frontend.id, policy, pool);
            }
        })?;
        maps.scan(&mut |key: &SlotKey, backend: &Backend| {
            let set = sets.entry(key.set).or_default();
            if set.slots.is_empty() {
                set.slots.reserve_exact(set.named.map_or(0, |(.., pool)| pool.count.min(64) as usize));
            }
            set.slots.push((key.index, *backend));
            set.has_bad_tag |= backend.tag != key.set;
        })?;
        maps.scan(&mut |key: &SlotKey, page: &Page| {
            let set = sets.entry(key.set).or_default();
            set.pages.push(key.index);
            set.table_digest = set.table_digest.wrapping_add(page_digest(key.index, &page.slots));
            set.has_bad_tag |= page.tag != key.set;
        })?;
        for (id, found) in sets {
            planner.set_ids.last = id;
            planner.set_ids.in_use.insert(id);
            if let Some((owner, set)) = planner.sound_set(id, found) {
                push(&mut ports.entry(owner).or_default().sets, set);
            }
        }

        let mut members: HashMap<PortId, Vec<Backend>> = HashMap::new();
        maps.scan(&mut |key: &MemberKey, member: &Backend| {
            // A damaged value is remembered under its key, with a tag that makes it differ from any wanted one.
            let damaged = Backend { addr: key.address.addr, port: key.address.port, tag: !(key.id as u32), ..*member };
            members.entry(key.id).or_default().push(if member.address() == key.address { *member } else { damaged });
        })?;
        for (id, mut members) in members {
            members.sort_unstable_by_key(Backend::address);
            ports.entry(id).or_default().members = members.into();
        }
        maps.scan(&mut |range: &RangeKey, _: &u32| {
            if range.list() > RangeKey::LAST_RESERVED {
                push(&mut ports.entry(range.list()).or_default().ranges, *range);
            }
        })?;
        maps.scan(&mut |id: &PortId, _: &PortInfo| ports.entry(*id).or_default().has_name = true)?;

        for (id, mut port) in ports {
            port.frontends.sort_unstable_by_key(|(key, _)| *key);
            port.ranges.sort_unstable();
            planner.keep(id, port);
        }
        Ok(planner)
    }

    /// The set with its port, if it is whole; otherwise its entries become leftovers.
    fn sound_set(&mut self, id: u32, mut found: FoundSet) -> Option<(PortId, Set)> {
        found.slots.sort_unstable_by_key(|(index, _)| *index);
        found.pages.sort_unstable();
        let is_whole = |pool: &Pool| {
            found.slots.iter().map(|(index, _)| *index).eq(0..pool.count)
                && found.pages.iter().copied().eq(0..pool.table_len.div_ceil(PAGE_LEN as u32))
        };
        match found.named {
            Some((owner, policy, pool)) if is_whole(&pool) && !found.is_disputed && !found.has_bad_tag => {
                let slots = found.slots.into_iter().map(|(_, backend)| backend).collect();
                Some((owner, Set { id, policy, slots, table_len: pool.table_len, table_digest: found.table_digest }))
            }
            _ => {
                found.slots.iter().for_each(|&(index, _)| self.leftovers.backends.remove(SlotKey { set: id, index }));
                found.pages.iter().for_each(|&index| self.leftovers.pages.remove(SlotKey { set: id, index }));
                None
            }
        }
    }
}

/// Each of a frontend's pools, with the membership flag that it serves.
fn pools(frontend: &Frontend) -> [(BackendFlags, Pool); 2] {
    [true, false].map(|inside| (policy::membership(frontend, inside), policy::pool(frontend, inside)))
}

/// For lists that are short, and should stay exactly as big as they are.
fn push<T>(list: &mut Box<[T]>, item: T) {
    let mut items = std::mem::take(list).into_vec();
    items.reserve_exact(1);
    items.push(item);
    *list = items.into();
}
