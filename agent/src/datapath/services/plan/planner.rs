//! Takes a Service's change through its ports, within the limits, and in steps if it is large.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ops::Add,
};

use shunt_common::service::PortId;
use shunt_services::ServiceName;

use super::{
    desired::{Desired, DesiredPort},
    port::{Allowance, Ports},
    programmed::{Programmed, Usage},
    summary::Summary,
    writes::Plan,
};
use crate::datapath::sizes::Sizes;

/// One Service may have this part of the memory for lookup tables.
const TABLE_SHARE: usize = 8;

pub struct Planner {
    limits: Sizes,
    /// While a Service's job is unfinished, the ports that it had as well as those that it gets.
    services: HashMap<ServiceName, Box<[PortId]>>,
    pub(super) ports: Ports,
    /// Entries found in the maps that belong to no sound set. Frontends may name them until they are rewritten.
    pub(super) leftovers: Plan,
    /// The room that unfinished jobs have been promised.
    promised: HashMap<ServiceName, Usage>,
    /// Services that did not fit, each with the flag to raise.
    failed: BTreeMap<ServiceName, &'static str>,
}

/// What is left to do of one Service's change. It is void once another begins for that Service.
pub struct Job {
    name: ServiceName,
    ids: Box<[PortId]>,
    left: VecDeque<DesiredPort>,
    allowance: Allowance,
}

impl Job {
    /// Goes on where `replaced` was, so that a Service which never stops changing has all its ports updated in turn.
    pub fn resume_after(&mut self, replaced: &Self) {
        let next = replaced.left.front().and_then(|next| self.left.iter().position(|port| port.id == next.id));
        self.left.rotate_left(next.unwrap_or(0));
    }
}

impl Planner {
    /// For maps that are empty.
    pub fn new(limits: Sizes) -> Self {
        let (services, ports, leftovers, promised, failed) = Default::default();
        Self { limits, services, ports, leftovers, promised, failed }
    }

    /// Makes room at once, since a table that grows holds its old and new memory for a moment.
    pub fn expect(&mut self, services: usize) {
        self.services.reserve(services);
        self.ports.expect(services);
    }

    pub fn usage(&self) -> Usage {
        self.ports.usage
    }

    pub fn table_kibibytes(&self) -> usize {
        self.ports.tables.kibibytes()
    }

    /// Covers every frontend since the maps were adopted, so it is safe to publish before a plan is applied.
    pub fn summary(&self) -> Summary {
        self.ports.summary
    }

    pub fn uses_dsr(&self) -> bool {
        self.ports.dsr_frontends > 0
    }

    pub fn failed(&self) -> &BTreeMap<ServiceName, &'static str> {
        &self.failed
    }

    /// Adds all the writes that make the maps hold `desired` under that name. A plan takes each name once.
    pub fn update(&mut self, plan: &mut Plan, name: &ServiceName, desired: Desired) {
        let mut job = self.begin(name, desired);
        self.advance(plan, &mut job, usize::MAX);
    }

    /// Decides what fits. It takes time in proportion to the Service's objects and to what the maps hold of it.
    pub fn begin(&mut self, name: &ServiceName, Desired { ports: mut desired }: Desired) -> Job {
        let mut all = self.services.remove(name).unwrap_or_default().into_vec();
        all.extend(desired.iter().map(|port| port.id));
        all.sort_unstable();
        all.dedup();
        let had =
            all.iter().filter_map(|id| self.ports.get(*id)).map(Programmed::usage).fold(Usage::default(), Usage::add);
        let growth = desired.iter().map(Usage::of).fold(Usage::default(), Usage::add) - had;
        self.promised.remove(name);
        self.failed.remove(name);
        let taken = self.promised.values().copied().fold(self.usage(), Usage::add);
        if let Some(flag) = taken.exceeded_by(growth, &self.limits) {
            self.failed.insert(name.clone(), flag);
            // Removals still apply: a departed pod's address may soon be another Service's.
            desired.retain_mut(|port| self.ports.get(port.id).is_some_and(|programmed| programmed.restrict(port)));
        } else {
            self.promised.insert(name.clone(), growth);
        }
        let mut ids: Box<[PortId]> = desired.iter().map(|port| port.id).collect();
        ids.sort_unstable();
        // Ports are removed last, so an address that passes to a renamed port is never absent.
        let gone = all.iter().filter(|id| ids.binary_search(id).is_err() && self.ports.get(**id).is_some());
        desired.extend(gone.map(|id| DesiredPort::nothing(*id)));
        self.services.insert(name.clone(), all.into());
        let limit = self.limits.table_memory as usize * 1024;
        Job { name: name.clone(), ids, left: desired.into(), allowance: Allowance::new(limit, limit / TABLE_SHARE) }
    }

    /// Plans one port after another, until the plan has taken this much [`Plan::effort`]. Returns whether the job is done.
    pub fn advance(&mut self, plan: &mut Plan, job: &mut Job, effort: usize) -> bool {
        while let Some(port) = job.left.pop_front() {
            self.ports.set(plan, &port, &mut job.allowance);
            if plan.effort >= effort && !job.left.is_empty() {
                return false;
            }
        }
        if job.allowance.is_exceeded {
            self.failed.entry(job.name.clone()).or_insert("--max-table-memory");
        }
        self.promised.remove(&job.name);
        match std::mem::take(&mut job.ids) {
            ids if ids.is_empty() => self.services.remove(&job.name),
            ids => self.services.insert(job.name.clone(), ids),
        };
        true
    }

    /// Adds the removal of all that was adopted and no Service has claimed since. Every earlier plan must be applied.
    pub fn prune(&mut self) -> Plan {
        let mut plan = std::mem::take(&mut self.leftovers);
        let mut claimed: Vec<PortId> = self.services.values().flatten().copied().collect();
        claimed.sort_unstable();
        let orphans: Vec<_> =
            self.ports.iter().map(|(id, _)| id).filter(|id| claimed.binary_search(id).is_err()).collect();
        orphans
            .into_iter()
            .for_each(|id| self.ports.set(&mut plan, &DesiredPort::nothing(id), &mut Allowance::new(0, 0)));
        plan
    }
}
