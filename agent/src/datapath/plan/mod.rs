//! The planner: turns changed Services into ordered map writes. It makes no system call.
//!
//! It remembers what it has planned, so that the writes are proportional to the change. If a write fails, that memory
//! is wrong: throw the planner away and [`Planner::adopt`] the maps again.

mod adopt;
mod audit;
mod desired;
mod lookup_table;
mod sets;
#[cfg(test)]
mod tests;
mod writes;

use std::collections::{BTreeMap, HashMap};

pub use desired::{Balancing, node_id, port_id, proto, stable_hash};
use desired::{DesiredPort, desired_ports};
use sets::{Set, SetIds};
use shunt_common::{
    node::{PortFilter, PortRange},
    service::{Backend, Frontend, FrontendFlags, FrontendKey, FrontendKind, MemberKey, PortId, PortInfo, RangeKey},
    wire::Proto,
};
use shunt_services::{Service, ServiceName};
pub use writes::{Plan, ServiceStore, Store};

use super::Sizes;

/// What the maps hold for one Service port in one family. Everything is sorted by key.
#[derive(Debug, Default)]
struct Programmed {
    has_name: bool,
    frontends: Box<[(FrontendKey, Frontend)]>,
    members: Box<[Backend]>,
    ranges: Box<[RangeKey]>,
    sets: Box<[Set]>,
}

impl Programmed {
    /// Drops from `desired` whatever would take new room. Returns whether any frontend is left.
    fn restrict(&self, desired: &mut DesiredPort) -> bool {
        desired
            .members
            .retain(|member| self.members.binary_search_by_key(&member.backend.address(), Backend::address).is_ok());
        desired.frontends.retain(|frontend| self.frontends.iter().any(|(key, _)| *key == frontend.key));
        // With none of its ranges left, a guarded frontend admits nobody.
        desired.ranges.retain(|range| self.ranges.binary_search(range).is_ok());
        !desired.frontends.is_empty()
    }
}

/// Counts of what the `--max` flags limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub frontends: usize,
    pub backends: usize,
    pub source_ranges: usize,
}

impl Usage {
    pub fn is_anywhere_below(&self, other: &Self) -> bool {
        self.frontends < other.frontends || self.backends < other.backends || self.source_ranges < other.source_ranges
    }

    fn add(&mut self, frontends: usize, backends: usize, source_ranges: usize) {
        self.frontends += frontends;
        self.backends += backends;
        self.source_ranges += source_ranges;
    }

    fn remove(&mut self, port: &Programmed) {
        self.frontends -= port.frontends.len();
        self.backends -= port.members.len();
        self.source_ranges -= port.ranges.len();
    }
}

/// What the programs' fast paths need to know of all frontends together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub node_ports: PortRange,
    pub udp_ports: PortFilter,
    pub adopts_flows: bool,
}

impl Summary {
    const EMPTY: Self = Self { node_ports: PortRange::EMPTY, udp_ports: PortFilter::EMPTY, adopts_flows: false };

    fn widen(&mut self, key: &FrontendKey, frontend: &Frontend) {
        if frontend.kind == FrontendKind::NODE_PORT {
            self.node_ports = self.node_ports.hull(PortRange { first: key.port.number(), last: key.port.number() });
        } else if key.proto == Proto::UDP {
            self.udp_ports.insert(key.port);
        }
        self.adopts_flows |= frontend.adopts_flows();
    }
}

pub struct Planner {
    limits: Sizes,
    services: HashMap<ServiceName, Box<[PortId]>>,
    ports: HashMap<PortId, Programmed>,
    /// Whose frontend the map holds under each key. An address can pass between Services in either order.
    owners: HashMap<FrontendKey, PortId>,
    set_ids: SetIds,
    /// Entries found in the maps that belong to no sound set. Frontends may name them until they are rewritten.
    leftovers: Plan,
    usage: Usage,
    summary: Summary,
    dsr_frontends: usize,
    /// Services that did not fit, each with the flag to raise.
    failed: BTreeMap<ServiceName, &'static str>,
}

impl Planner {
    /// For maps that are empty.
    pub fn new(limits: Sizes) -> Self {
        Self {
            limits,
            services: HashMap::new(),
            ports: HashMap::new(),
            owners: HashMap::new(),
            set_ids: SetIds::default(),
            leftovers: Plan::default(),
            usage: Usage::default(),
            summary: Summary::EMPTY,
            dsr_frontends: 0,
            failed: BTreeMap::new(),
        }
    }

    /// Makes room at once, since a table that grows holds its old and new memory for a moment.
    pub fn expect(&mut self, services: usize) {
        self.services.reserve(services);
        self.ports.reserve(services.saturating_sub(self.ports.len()));
        self.owners.reserve(services.saturating_sub(self.owners.len()));
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Covers every frontend since the maps were adopted, so it is safe to publish before a plan is applied.
    pub fn summary(&self) -> Summary {
        self.summary
    }

    pub fn uses_dsr(&self) -> bool {
        self.dsr_frontends > 0
    }

    pub fn failed(&self) -> &BTreeMap<ServiceName, &'static str> {
        &self.failed
    }

    /// Adds the writes that make the maps serve `service`, or nothing under that name. A plan takes each name once.
    pub fn update(&mut self, plan: &mut Plan, name: &ServiceName, service: Option<(&Service, Balancing)>) {
        let mut desired = service.map(|(service, balancing)| desired_ports(service, balancing)).unwrap_or_default();
        let old = self.services.remove(name).unwrap_or_default();
        self.failed.remove(name);
        if let Some(flag) = self.exceeded_limit(&old, &desired) {
            self.failed.insert(name.clone(), flag);
            // Removals still apply: a departed pod's address may soon be another Service's.
            desired.retain_mut(|port| self.ports.get(&port.id).is_some_and(|programmed| programmed.restrict(port)));
        }
        let ids: Box<[PortId]> = desired.iter().map(|port| port.id).collect();
        for id in old.iter().filter(|id| !ids.contains(id)) {
            self.set_port(plan, DesiredPort::nothing(*id));
        }
        desired.into_iter().for_each(|port| self.set_port(plan, port));
        if !ids.is_empty() {
            self.services.insert(name.clone(), ids);
        }
    }

    /// Adds the removal of all that was adopted and no Service has claimed since. Every earlier plan must be applied.
    pub fn prune(&mut self) -> Plan {
        let mut plan = std::mem::take(&mut self.leftovers);
        let mut claimed: Vec<PortId> = self.services.values().flatten().copied().collect();
        claimed.sort_unstable();
        let orphans: Vec<PortId> = self.ports.keys().copied().filter(|id| claimed.binary_search(id).is_err()).collect();
        orphans.into_iter().for_each(|id| self.set_port(&mut plan, DesiredPort::nothing(id)));
        plan
    }

    /// The flag whose limit the change would pass. A change that takes no more room always fits.
    fn exceeded_limit(&self, old: &[PortId], desired: &[DesiredPort]) -> Option<&'static str> {
        let mut after = self.usage;
        let adopted = desired.iter().map(|port| &port.id).filter(|id| !old.contains(id));
        old.iter().chain(adopted).filter_map(|id| self.ports.get(id)).for_each(|port| after.remove(port));
        desired.iter().for_each(|port| after.add(port.frontends.len(), port.members.len(), port.ranges.len()));
        let checks = [
            (after.frontends, self.usage.frontends, self.limits.frontends, "--max-frontends"),
            (after.backends, self.usage.backends, self.limits.backends, "--max-backends"),
            (after.source_ranges, self.usage.source_ranges, self.limits.source_ranges, "--max-source-ranges"),
        ];
        checks
            .into_iter()
            .find(|&(after, before, limit, _)| after > before && after > limit as usize)
            .map(|check| check.3)
    }

    fn set_port(&mut self, plan: &mut Plan, desired: DesiredPort) {
        let id = desired.id;
        let old = self.take(id);
        let writes_before = plan.len();
        let (sets, frontends) = sets::update(plan, &mut self.set_ids, old.sets.into_vec(), &desired);
        let new = Programmed {
            has_name: !frontends.is_empty(),
            frontends,
            members: desired.members.iter().map(|member| member.backend).collect(),
            ranges: desired.ranges.into(),
            sets,
        };
        match (old.has_name, new.has_name) {
            (false, true) => plan.ports.put(id, PortInfo { new_flows: 0, name: desired.name }),
            (true, false) => plan.ports.remove(id),
            _ => {}
        }
        plan.members.diff(&old.members, &new.members, Backend::address, |member| {
            (MemberKey { id, address: member.address() }, *member)
        });
        plan.ranges.diff(&old.ranges, &new.ranges, |range| *range, |range| (*range, 1));
        self.switch_frontends(plan, id, &old.frontends, &new.frontends);
        let is_udp = old.frontends.iter().any(|(key, _)| key.proto == Proto::UDP);
        plan.disturbs_udp |= is_udp && plan.len() != writes_before;
        if new.has_name {
            self.keep(id, new);
        }
    }

    fn switch_frontends(
        &mut self,
        plan: &mut Plan,
        id: PortId,
        old: &[(FrontendKey, Frontend)],
        new: &[(FrontendKey, Frontend)],
    ) {
        for entry @ (key, frontend) in new {
            let previous_owner = self.owners.insert(*key, id);
            if previous_owner != Some(id) || !old.contains(entry) {
                plan.put_frontend(*key, *frontend);
            }
            // The address has passed to this Service, and its UDP flows must follow.
            plan.disturbs_udp |= key.proto == Proto::UDP && previous_owner.is_some_and(|owner| owner != id);
            let could_be_running = key.proto == Proto::UDP || frontend.adopts_flows();
            plan.may_take_kernel_flows |= previous_owner.is_none() && could_be_running;
        }
        for (key, _) in old.iter().filter(|(key, _)| !new.iter().any(|(kept, _)| kept == key)) {
            if self.owners.get(key) == Some(&id) {
                self.owners.remove(key);
                plan.frontends.remove(*key);
            }
        }
    }

    fn take(&mut self, id: PortId) -> Programmed {
        let mut port = self.ports.remove(&id).unwrap_or_default();
        port.sets.iter_mut().for_each(|set| set.unpack(&port.members));
        self.usage.remove(&port);
        self.dsr_frontends -= dsr_frontends(&port);
        port
    }

    fn keep(&mut self, id: PortId, mut port: Programmed) {
        port.sets.iter_mut().for_each(|set| set.pack(&port.members));
        self.usage.add(port.frontends.len(), port.members.len(), port.ranges.len());
        self.dsr_frontends += dsr_frontends(&port);
        port.frontends.iter().for_each(|(key, frontend)| self.summary.widen(key, frontend));
        self.ports.insert(id, port);
    }
}

fn dsr_frontends(port: &Programmed) -> usize {
    port.frontends.iter().filter(|(_, frontend)| frontend.flags.contains(FrontendFlags::DSR)).count()
}
