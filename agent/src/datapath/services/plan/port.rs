//! Plans the writes that take one port from what it has to what it should have.

use std::collections::{HashMap, HashSet};

use shunt_common::{
    service::{
        Algorithm, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, MemberKey, Pool, PortId, PortInfo,
        Spares,
    },
    wire::Proto,
};

use super::{
    desired::{DesiredPort, Member},
    lookup_table,
    programmed::{Programmed, Usage},
    sets::{self, Set, SetIds, Wanted},
    summary::Summary,
    tables::{self, Recipe, Tables},
    writes::Plan,
};

const POLICIES: [BackendFlags; 3] = [BackendFlags::IN_CLUSTER_SET, BackendFlags::IN_LOCAL_SET, BackendFlags::SPARE];

/// All ports that the maps hold.
#[derive(Default)]
pub(super) struct Ports {
    /// Boxed, since up to half of a table's places are empty.
    by_id: HashMap<PortId, Box<Programmed>>,
    /// Whose frontend the map holds under each key. An address can pass between Services in either order.
    pub owners: HashMap<FrontendKey, PortId>,
    pub set_ids: SetIds,
    pub tables: Tables,
    pub usage: Usage,
    pub summary: Summary,
    pub dsr_frontends: usize,
}

/// How many kibibytes of lookup tables one Service's change may use.
pub(super) struct Allowance {
    of_all_services: usize,
    left: usize,
    used: HashSet<Recipe>,
    /// Some port has gone without its table.
    pub is_exceeded: bool,
}

impl Allowance {
    pub fn new(of_all_services: usize, of_this_one: usize) -> Self {
        Self { of_all_services, left: of_this_one, used: HashSet::new(), is_exceeded: false }
    }
}

impl Ports {
    pub fn expect(&mut self, ports: usize) {
        self.by_id.reserve(ports.saturating_sub(self.by_id.len()));
        self.owners.reserve(ports.saturating_sub(self.owners.len()));
    }

    pub fn get(&self, id: PortId) -> Option<&Programmed> {
        self.by_id.get(&id).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (PortId, &Programmed)> {
        self.by_id.iter().map(|(id, port)| (*id, &**port))
    }

    pub fn set(&mut self, plan: &mut Plan, desired: &DesiredPort, allowance: &mut Allowance) {
        let (id, writes_before) = (desired.id, plan.len());
        let mut old = self.take(id);
        plan.effort += 1 + (old.usage() + Usage::of(desired)).total();
        let members: Vec<Member> = desired.members().collect();
        let mut new = Programmed {
            has_name: !desired.frontends.is_empty(),
            members: members.iter().map(|member| member.backend).collect(),
            ranges: desired.ranges().collect(),
            ..Programmed::default()
        };
        let pools = self.change_sets(plan, desired, &members, (&mut old, &mut new), allowance);
        let has_backends = members.iter().any(|member| member.backend.flags.intersects(BackendFlags::IN_ANY_SET));
        let frontends = desired.frontends.iter().map(|desired| {
            let [inside, outside] = desired.pools.map(|policy| pools[usize::from(policy == POLICIES[1])]);
            let mut frontend = Frontend { inside, outside, ..desired.frontend };
            frontend.flags.set(FrontendFlags::REJECT, !has_backends);
            (desired.key, frontend)
        });
        new.frontends = frontends.collect();
        new.spares = (pools[2].count != 0).then(|| Box::new(Spares { tag: id as u32, pool: pools[2] }));
        plan.spares.diff(old.spares.as_slice(), new.spares.as_slice(), |_| (), |spares| (id, **spares));

        match (old.has_name, new.has_name) {
            (false, true) => plan.ports.put(id, PortInfo { new_flows: 0, name: desired.name }),
            (true, false) => plan.ports.remove(id),
            _ => {}
        }
        let member = |member: &Backend| (MemberKey { id, address: member.address() }, *member);
        plan.members.diff(&old.members, &new.members, Backend::address, member);
        let key = |backend| member(backend).0;
        plan.readmitted.extend(new.members.iter().filter(|one| is_readmitted(one, &old)).map(key));
        if new.frontends.iter().any(|(key, one)| key.proto == Proto::TCP && one.has(FrontendFlags::FAILOVER)) {
            plan.dropped.extend(old.members.iter().filter(|one| is_dropped(one, &new)).map(key));
        }
        plan.ranges.diff(&old.ranges, &new.ranges, |range| *range, |range| (*range, 1));
        self.switch_frontends(plan, id, &old, &new);
        if plan.len() != writes_before {
            plan.disturbs_udp |= old.frontends.iter().chain(&new.frontends).any(|(key, _)| key.proto == Proto::UDP);
            plan.changes_served_ports |= old.has_name || old.usage().total() > 0;
            plan.touched.extend(&new.frontends);
        }
        if new.has_name {
            self.keep(id, new);
        }
    }

    /// Gives `new` its sets, and retires the rest of `old`'s. Returns the pool of each of [`POLICIES`].
    fn change_sets(
        &mut self,
        plan: &mut Plan,
        desired: &DesiredPort,
        members: &[Member],
        (old, new): (&mut Programmed, &mut Programmed),
        allowance: &mut Allowance,
    ) -> [Pool; 3] {
        let (mut unused, mut sets, mut tables) =
            (std::mem::take(&mut old.sets).into_vec(), Vec::<Set>::new(), Vec::new());
        let freed = old.tables.iter().map(|&id| tables::kibibytes(self.tables.pool(id).table_len as usize)).sum();
        let pools = POLICIES.map(|policy| {
            let used_for = if policy == BackendFlags::SPARE { BackendFlags::IN_CLUSTER_SET } else { policy };
            let is_needed = desired.frontends.iter().any(|frontend| frontend.pools.contains(&used_for));
            let mut chosen = if is_needed { sets::chosen(members, policy) } else { Vec::new() };
            if chosen.is_empty() {
                return Pool::default();
            }
            if desired.algorithm == Algorithm::LEAST_CONNECTIONS {
                sets::store_weights(&mut chosen);
            }
            // Spare backends seldom serve, and are not worth a table.
            if policy == used_for
                && let Some(id) = self.table_for(plan, &chosen, desired.algorithm, freed, allowance)
            {
                self.tables.acquire(id);
                tables.push(id);
                return self.tables.pool(id);
            }
            let is_ordered = matches!(desired.algorithm, Algorithm::MAGLEV | Algorithm::SOURCE_HASH);
            let wanted = Wanted { slots: chosen.iter().map(|member| member.backend).collect(), is_ordered };
            let edited = unused.iter_mut().position(|set| set.policy == policy && wanted.edit_in_place(plan, set));
            let set =
                edited.map_or_else(|| wanted.write(plan, self.set_ids.take(), policy), |at| unused.swap_remove(at));
            let pool = set.pool();
            sets.push(set);
            pool
        });
        unused.iter().for_each(|set| set.retire(plan, &mut self.set_ids));
        old.tables.iter().for_each(|&id| self.tables.release(plan, &mut self.set_ids, id));
        (new.sets, new.tables) = (sets.into(), tables.into());
        pools
    }

    /// `None` if the set needs no table, or there is no room for one even once the port has `freed` its last.
    fn table_for(
        &mut self,
        plan: &mut Plan,
        chosen: &[Member],
        algorithm: Algorithm,
        freed: usize,
        allowance: &mut Allowance,
    ) -> Option<u32> {
        let size = Some(tables::kibibytes(lookup_table::length(chosen, algorithm))).filter(|&size| size > 0)?;
        let recipe = self.tables.recipe(chosen, algorithm);
        let found = self.tables.find(recipe);
        let fits_in_all =
            found.is_some() || size <= freed || self.tables.kibibytes() + size <= allowance.of_all_services;
        if !allowance.used.contains(&recipe) {
            if !fits_in_all || size > allowance.left {
                allowance.is_exceeded = true;
                return None;
            }
            allowance.left -= size;
            allowance.used.insert(recipe);
        }
        found.or_else(|| Some(self.tables.build(plan, &mut self.set_ids, chosen, algorithm)))
    }

    fn switch_frontends(&mut self, plan: &mut Plan, id: PortId, old: &Programmed, new: &Programmed) {
        for (key, frontend) in &new.frontends {
            let previous_owner = self.owners.insert(*key, id);
            if previous_owner != Some(id) || old.frontend(key) != Some(frontend) {
                plan.put_frontend(*key, *frontend);
            }
        }
        for (key, _) in old.frontends.iter().filter(|(key, _)| new.frontend(key).is_none()) {
            if self.owners.get(key) == Some(&id) {
                self.owners.remove(key);
                plan.frontends.remove(*key);
            }
        }
    }

    fn take(&mut self, id: PortId) -> Programmed {
        let mut port = *self.by_id.remove(&id).unwrap_or_default();
        port.sets.iter_mut().for_each(|set| set.unpack(&port.members));
        self.usage = self.usage - port.usage();
        self.dsr_frontends -= dsr_frontends(&port);
        port
    }

    pub fn keep(&mut self, id: PortId, mut port: Programmed) {
        port.sets.iter_mut().for_each(|set| set.pack(&port.members));
        self.usage = self.usage + port.usage();
        self.dsr_frontends += dsr_frontends(&port);
        port.frontends.iter().for_each(|(key, frontend)| self.summary.widen(key, frontend));
        self.by_id.insert(id, Box::new(port));
    }
}

fn is_readmitted(member: &Backend, old: &Programmed) -> bool {
    member.flags.intersects(BackendFlags::IN_ANY_SET)
        && old.member(member).is_some_and(|old| !old.flags.intersects(BackendFlags::IN_ANY_SET))
}

/// A pod that ends in good order serves for a while after it has left its set.
fn is_dropped(member: &Backend, new: &Programmed) -> bool {
    member.flags.intersects(BackendFlags::IN_ANY_SET)
        && new.member(member).is_none_or(|new| !new.flags.contains(BackendFlags::SERVING))
}

fn dsr_frontends(port: &Programmed) -> usize {
    port.frontends.iter().filter(|(_, frontend)| frontend.flags.contains(FrontendFlags::DSR)).count()
}
