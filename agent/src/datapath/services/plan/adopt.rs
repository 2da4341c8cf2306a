//! Rebuilds the planner's memory from the maps, whatever state a crash or another tool has left them in.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use shunt_common::{
    policy::frontend as policy,
    service::{
        Backend, BackendFlags, Frontend, FrontendKey, MemberKey, PAGE_LEN, Page, Pool, PortId, PortInfo, RangeKey,
        SlotKey, Spares,
    },
};

use super::{
    planner::Planner,
    programmed::Programmed,
    sets::Set,
    tables::{LookupTable, page_digest},
    writes::ServiceStore,
};
use crate::datapath::sizes::Sizes;

/// All that the maps hold under one set's id.
#[derive(Default)]
struct FoundSet {
    slots: Vec<(u32, Backend)>,
    pages: Vec<u32>,
    table_digest: u64,
    has_bad_tag: bool,
    /// How a frontend names it.
    pool: Option<Pool>,
    /// The ports that name it, each with the membership flag that it serves there.
    users: Vec<(PortId, BackendFlags)>,
    is_disputed: bool,
}

impl FoundSet {
    fn add_user(&mut self, port: PortId, policy: BackendFlags, pool: Pool) {
        self.is_disputed |= *self.pool.get_or_insert(pool) != pool;
        if self.users.last() != Some(&(port, policy)) {
            push(&mut self.users, (port, policy));
        }
    }
}

/// A port's lists, while they grow.
#[derive(Default)]
struct FoundPort {
    has_name: bool,
    frontends: Vec<(FrontendKey, Frontend)>,
    members: Vec<Backend>,
    ranges: Vec<RangeKey>,
    sets: Vec<Set>,
    spares: Option<Box<Spares>>,
    tables: Vec<u32>,
}

impl Planner {
    /// Follow with [`Self::update`] for every Service, then [`Self::prune`].
    pub fn adopt(limits: Sizes, maps: &impl ServiceStore) -> Result<Self> {
        let mut planner = Self::new(limits);
        let mut ports: HashMap<PortId, FoundPort> = HashMap::new();
        let mut sets: BTreeMap<u32, FoundSet> = BTreeMap::new();

        maps.scan(&mut |key: &FrontendKey, frontend: &Frontend| {
            push(
                &mut ports.entry(frontend.id).or_default().frontends,
                (*key, Frontend { round_robin: 0, ..*frontend }),
            );
            planner.ports.owners.insert(*key, frontend.id);
            for (policy, pool) in pools(frontend).into_iter().filter(|(_, pool)| pool.count > 0) {
                sets.entry(pool.set).or_default().add_user(frontend.id, policy, pool);
            }
        })?;
        maps.scan(&mut |id: &PortId, spares: &Spares| {
            ports.entry(*id).or_default().spares = Some(Box::new(*spares));
            sets.entry(spares.pool.set).or_default().add_user(*id, BackendFlags::SPARE, spares.pool);
        })?;
        maps.scan(&mut |key: &SlotKey, backend: &Backend| {
            let set = sets.entry(key.set).or_default();
            push(&mut set.slots, (key.index, *backend));
            set.has_bad_tag |= backend.tag != key.set;
        })?;
        maps.scan(&mut |key: &SlotKey, page: &Page| {
            let set = sets.entry(key.set).or_default();
            set.pages.push(key.index);
            set.table_digest = set.table_digest.wrapping_add(page_digest(key.index, &page.slots));
            set.has_bad_tag |= page.tag != key.set;
        })?;
        for (id, found) in sets {
            planner.ports.set_ids.last = id;
            planner.ports.set_ids.in_use.insert(id);
            planner.adopt_set(id, found, &mut ports);
        }

        maps.scan(&mut |key: &MemberKey, member: &Backend| {
            // A damaged value is remembered under its key, with a tag that makes it differ from any wanted one.
            let damaged = Backend { addr: key.address.addr, port: key.address.port, tag: !(key.id as u32), ..*member };
            let member = if member.address() == key.address { *member } else { damaged };
            push(&mut ports.entry(key.id).or_default().members, member);
        })?;
        maps.scan(&mut |range: &RangeKey, _: &u32| {
            if range.list() > RangeKey::LAST_RESERVED {
                push(&mut ports.entry(range.list()).or_default().ranges, *range);
            }
        })?;
        maps.scan(&mut |id: &PortId, _: &PortInfo| ports.entry(*id).or_default().has_name = true)?;

        planner.ports.expect(ports.len());
        for (id, FoundPort { has_name, mut frontends, mut members, mut ranges, sets, spares, tables }) in ports {
            frontends.sort_unstable_by_key(|(key, _)| *key);
            members.sort_unstable_by_key(Backend::address);
            ranges.sort_unstable();
            let (frontends, members, ranges) = (frontends.into(), members.into(), ranges.into());
            let port =
                Programmed { has_name, frontends, members, ranges, sets: sets.into(), spares, tables: tables.into() };
            planner.ports.keep(id, port);
        }
        Ok(planner)
    }

    /// Gives the set to its ports, if it is whole; otherwise its entries become leftovers.
    fn adopt_set(&mut self, id: u32, mut found: FoundSet, ports: &mut HashMap<PortId, FoundPort>) {
        found.slots.sort_unstable_by_key(|(index, _)| *index);
        found.pages.sort_unstable();
        found.users.sort_unstable_by_key(|&(port, policy)| (port, policy.bits()));
        found.users.dedup();
        let is_whole = |pool: &Pool| {
            found.slots.iter().map(|(index, _)| *index).eq(0..pool.count)
                && found.pages.iter().copied().eq(0..pool.table_len.div_ceil(PAGE_LEN as u32))
                && !(found.is_disputed || found.has_bad_tag)
        };
        let slots = found.slots.iter().map(|(_, backend)| *backend);
        match (found.pool.filter(is_whole), &found.users[..]) {
            (Some(Pool { table_len: 0, .. }), &[(owner, policy)]) => {
                push(&mut ports.entry(owner).or_default().sets, Set { id, policy, slots: slots.collect() });
            }
            (Some(Pool { table_len: len @ 1.., .. }), users) => {
                self.ports.tables.insert(id, LookupTable::new(slots, len, found.table_digest));
                for (user, _) in users {
                    self.ports.tables.acquire(id);
                    push(&mut ports.entry(*user).or_default().tables, id);
                }
            }
            _ => {
                found.slots.iter().for_each(|&(index, _)| self.leftovers.backends.remove(SlotKey { set: id, index }));
                found.pages.iter().for_each(|&index| self.leftovers.pages.remove(SlotKey { set: id, index }));
            }
        }
    }
}

/// Each of a frontend's pools, with the membership flag that it serves.
fn pools(frontend: &Frontend) -> [(BackendFlags, Pool); 2] {
    [true, false].map(|inside| (policy::membership(frontend, inside), policy::pool(frontend, inside)))
}

/// Most lists stay short, and there are so many that spare room in each would count.
fn push<T>(list: &mut Vec<T>, item: T) {
    if list.len() < 4 {
        list.reserve_exact(1);
    }
    list.push(item);
}
