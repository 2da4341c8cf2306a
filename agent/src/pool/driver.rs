//! The pool's loop: follows the cluster and the node's devices, and hands each change to the part that acts on it.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_services::{ApiAccess, ServiceName, SharedView};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{self, MissedTickBehavior},
};

use super::{
    announcer::Announcer,
    cluster::{Cluster, NO_LOCAL_BACKEND},
    follow::{Query, Store},
    leader::Leader,
    membership::{LABEL, Membership, Outdated},
    objects::{Member, Node, Request},
    options::Options,
    ranges::Pool,
    uplinks::{self, Uplink},
    wire::Heard,
};
use crate::{
    datapath::{
        State,
        kernel::{
            announced,
            announced::{CONFLICT_REMEDY, Report},
        },
    },
    kubernetes::{LEASES, NODES, SERVICES},
};

const TICK: Duration = Duration::from_secs(1);
/// A Lease may be on its way, or a backend about to be ready.
const OBSTACLE_DELAY: Duration = Duration::from_secs(5);

/// An Event for a Service: its reason and message.
pub type Warning = (ServiceName, &'static str, String);

pub struct Driver {
    pool: Pool,
    state: State,
    view: SharedView,
    membership: Membership,
    requests: watch::Receiver<Store<Request>>,
    members: watch::Receiver<Store<Member>>,
    nodes: watch::Receiver<Store<Node>>,
    uplinks: Vec<Uplink>,
    announcer: Announcer,
    heard: mpsc::Receiver<Heard>,
    /// `None` until every list is complete. Until then the programs go on as they were.
    cluster: watch::Sender<Option<Cluster>>,
    outdated: watch::Sender<Outdated>,
    troubles: [watch::Receiver<Option<String>>; 2],
    /// Why the last update failed. It is tried again at each tick.
    failure: Option<String>,
    warnings: mpsc::Sender<Warning>,
    report: Report,
    reported_at: Instant,
}

impl Driver {
    /// Starts the tasks that talk to the API server.
    pub fn new(
        options: Options,
        state: State,
        view: SharedView,
        access: &ApiAccess,
        warnings: mpsc::Sender<Warning>,
    ) -> Result<Self> {
        let Options { pool, lease_namespace } = options;
        let (node, release) = (view.read().node().name.clone(), state.proxy_name().unwrap_or_default());
        let leases = Query { namespace: Some(lease_namespace), ..Query::all(access, LEASES) };
        let services = Query { fields: Some("spec.type=LoadBalancer".into()), ..Query::all(access, SERVICES) };
        let only_this_node = (pool != Pool::Nodes).then(|| format!("metadata.name={node}"));
        let members = Query { labels: Some(format!("{LABEL}={release}")), ..leases.clone() }.follow();
        let (requests, nodes) =
            (services.clone().follow(), Query { fields: only_this_node, ..Query::all(access, NODES) }.follow());

        let (cluster, outdated) = (watch::Sender::new(None), watch::Sender::new(None));
        let (of_leader, of_lease) = (watch::channel(None), watch::channel(None));
        let membership = Membership { leases: leases.clone(), release, node: node.clone() };
        tokio::spawn(membership.clone().keep(outdated.subscribe(), of_lease.0));
        tokio::spawn(
            Leader { node: node.clone(), leases, services, cluster: cluster.subscribe(), trouble: of_leader.0 }.run(),
        );
        let (ears, heard) = mpsc::channel(256);
        Ok(Self {
            announcer: Announcer::new(node, announced::open(&state)?, ears),
            uplinks: uplinks::read(&state)?,
            troubles: [of_lease.1, of_leader.1],
            failure: None,
            report: Report::default(),
            reported_at: Instant::now(),
            pool,
            state,
            view,
            membership,
            requests,
            members,
            nodes,
            heard,
            cluster,
            outdated,
            warnings,
        })
    }

    /// `synced` names the Services that have changed in the node's view.
    pub async fn run(mut self, mut synced: mpsc::UnboundedReceiver<BTreeSet<ServiceName>>) {
        let (mut ticks, mut api_checks) = (time::interval(TICK), JoinSet::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let due_at = self.announcer.due_at();
            let outcome = tokio::select! {
                // Answers come first, or a busy moment could pass for another node's death.
                biased;
                _ = ticks.tick() => self.tick(),
                Ok(()) = self.requests.changed() => self.update(),
                Ok(()) = self.members.changed() => self.update(),
                Ok(()) = self.nodes.changed() => self.update(),
                Some(names) = synced.recv() => if self.concerns(&names) { self.update() } else { Ok(()) },
                Some(heard) = self.heard.recv() => self.announcer.hear(heard),
                Some(answered) = api_checks.join_next() => {
                    self.announcer.api_seen_at = answered.unwrap_or(false).then(Instant::now);
                    Ok(())
                }
                () = time::sleep_until(due_at.unwrap_or_else(Instant::now).into()), if due_at.is_some() => self.announcer.step(),
            };
            if let Err(error) = outcome {
                self.failure = Some(format!("{error:#}"));
                tracing::error!("cannot announce the pool's addresses: {error:#}; trying again");
            }
            if std::mem::take(&mut self.announcer.needs_api_witness) && api_checks.is_empty() {
                api_checks.spawn(self.membership.clone().reaches_api_server());
            }
        }
    }

    fn concerns(&self, names: &BTreeSet<ServiceName>) -> bool {
        self.cluster.borrow().iter().flat_map(|cluster| &cluster.requests).any(|request| names.contains(&request.name))
    }

    fn update(&mut self) -> Result<()> {
        fn values<T: Clone>(store: &mut watch::Receiver<Store<T>>) -> Option<Vec<T>> {
            Some(store.borrow_and_update().objects.as_ref()?.values().cloned().collect())
        }
        let (Some(requests), Some(members), Some(nodes)) =
            (values(&mut self.requests), values(&mut self.members), values(&mut self.nodes))
        else {
            return Ok(());
        };
        let (pool, view) = (self.pool.clone(), self.view.clone());
        let mut cluster = Cluster { pool, view, requests: Vec::new(), members, nodes }.with_requests(requests);
        self.describe_this_node(&mut cluster);
        for decision in cluster.decide() {
            decision
                .problems
                .into_iter()
                .for_each(|(reason, message)| self.warn(&decision.request.name, reason, message));
        }
        let updated = self.announcer.update(&cluster, &self.uplinks);
        self.cluster.send_replace(Some(cluster));
        self.failure = None;
        updated
    }

    /// Has the Lease written if it is out of date. What it says of this node is not waited for, except at first.
    fn describe_this_node(&self, cluster: &mut Cluster) {
        let (node, pool) = (self.membership.node.clone(), self.pool.to_string());
        let at = cluster.members.iter().position(|member| member.node == node);
        let since =
            at.map(|at| &cluster.members[at]).filter(|member| member.pool == pool).map(|member| member.pool_since);
        let (own, addresses) = (cluster.nodes.iter().find(|one| one.name == node), cluster.addresses());
        let is_of_use = |uplink: &&Uplink| {
            let subnet = uplink.interface.address;
            matches!(&self.pool, Pool::Ranges(ranges) if ranges.overlaps(subnet))
                || addresses.keys().any(|ip| subnet.contains(ip))
        };
        let member = Member {
            pool_since: since.unwrap_or_else(|| Member::next_pool_time(cluster.members.iter())),
            excluded: own.is_none_or(|own| own.is_excluded),
            interfaces: self.uplinks.iter().filter(is_of_use).map(|uplink| uplink.interface).collect(),
            node,
            pool,
        };
        let is_written = at.is_some_and(|at| cluster.members[at] == member);
        self.outdated.send_replace(own.filter(|_| !is_written).map(|own| (member.clone(), own.uid.clone())));
        if let Some(at) = at {
            cluster.members[at] = member;
        }
    }

    fn tick(&mut self) -> Result<()> {
        self.write_report()?;
        let uplinks = uplinks::read(&self.state)?;
        if std::mem::replace(&mut self.uplinks, uplinks) != self.uplinks || self.failure.is_some() {
            return self.update();
        }
        if self.cluster.borrow().is_some() { self.announcer.check() } else { Ok(()) }
    }

    fn write_report(&mut self) -> Result<()> {
        let stores = [&self.requests.borrow().trouble, &self.members.borrow().trouble, &self.nodes.borrow().trouble]
            .map(Clone::clone);
        let others = self.troubles.iter().map(|trouble| trouble.borrow().clone());
        let trouble = stores.into_iter().chain(others).chain([self.failure.clone()]).flatten().next();
        let report = Report { pool: self.pool.to_string(), addresses: self.announcer.report(), trouble };
        if report != self.report {
            report.write(&self.state)?;
            (self.report, self.reported_at) = (report, Instant::now());
        }
        for announcement in &self.report.addresses {
            let conflict = announcement
                .describe_conflict()
                .map(|conflict| ("AddressInUse", format!("{conflict}; {CONFLICT_REMEDY}")));
            let is_worth_telling =
                |obstacle: &String| obstacle != NO_LOCAL_BACKEND && self.reported_at.elapsed() >= OBSTACLE_DELAY;
            let obstacle =
                announcement.obstacle.clone().filter(is_worth_telling).map(|obstacle| ("NotAnnounced", obstacle));
            for (reason, message) in conflict.into_iter().chain(obstacle) {
                for (namespace, name) in announcement.services.iter().filter_map(|name| name.split_once('/')) {
                    self.warn(&ServiceName::new(namespace, name), reason, message.clone());
                }
            }
        }
        Ok(())
    }

    /// Repeats are dropped later, so one that finds the queue full will come again.
    fn warn(&self, service: &ServiceName, reason: &'static str, message: String) {
        let _ = self.warnings.try_send((service.clone(), reason, message));
    }
}
