//! The pool's loop: follows the cluster and the node, and hands each change to the part that acts on it.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_common::{AddrPort, Port, node::control, time::seconds};
use shunt_services::{ApiAccess, Delta, NodeState, ServiceName, SharedView};
use tokio::{
    runtime,
    sync::{mpsc, watch},
    task::JoinSet,
    time::{self, MissedTickBehavior},
};

use super::{
    allocate::Decision,
    cluster::Cluster,
    leader::Leader,
    leases::{Leases, Members, Outdated},
    member::Member,
    options::{self, Options},
    outputs::Outputs,
    plan::{NO_LOCAL_BACKEND, Plan},
    report::{CONFLICT_REMEDY, Report, WIRELESS_REMEDY},
    request::Request,
};
use crate::datapath::{Maps, State, kernel::bpf::Map, services::plan::proto};

const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_MENDING: u32 = 5;
/// How long the node keeps its addresses after its agent was last in sync.
const IN_SYNC_SECONDS: u32 = 15;
/// After an outage, the other agents may take this long to be in sync again.
const RECOVERY: Duration = Duration::from_secs(90);
/// A Lease may be on its way, a backend about to be ready, or a change rolling out.
const COMPLAINT_DELAY: Duration = Duration::from_secs(5);

/// An Event for a Service, or for the Node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Warning {
    pub service: Option<ServiceName>,
    pub reason: &'static str,
    pub message: String,
}

pub struct Driver {
    state: State,
    view: SharedView,
    control: Map<u32, u32>,
    leases: Leases,
    members: watch::Receiver<Members>,
    cluster: Cluster,
    /// For the leader. `None` until every list is complete.
    published: watch::Sender<Option<Cluster>>,
    outdated: watch::Sender<Outdated>,
    outputs: Outputs,
    /// The datapath has been written from a complete view.
    has_synced: bool,
    is_draining: bool,
    outage_seen_at: Option<Instant>,
    troubles: [watch::Receiver<Option<String>>; 3],
    /// Why the last update failed. It is tried again at each tick.
    failure: Option<String>,
    /// Those that the last update found, and since when each complaint has been true.
    pending: usize,
    outranked: Option<(String, Instant)>,
    complaints: HashMap<Warning, Instant>,
    warnings: mpsc::Sender<Warning>,
    report: Report,
}

impl Driver {
    /// Starts the tasks that talk to the API server.
    pub fn new(
        options: Options,
        state: &State,
        (view, access): (SharedView, ApiAccess),
        speakers: Option<runtime::Handle>,
        warnings: mpsc::Sender<Warning>,
    ) -> Result<Self> {
        let (node, release) = (view.read().node().name.clone(), state.proxy_name().unwrap_or_default());
        let (leases, options) =
            (Leases { access, namespace: options.lease_namespace.clone(), release, node }, Arc::new(options));
        let (members, published, outdated) = (watch::channel(None), watch::Sender::new(None), watch::Sender::new(None));
        let [of_watch, of_own, of_leader] = [(); 3].map(|()| watch::channel(None));
        tokio::spawn(leases.clone().follow(members.0, of_watch.0));
        tokio::spawn(leases.clone().keep_own(outdated.subscribe(), of_own.0));
        tokio::spawn(
            Leader { leases: leases.clone(), view: view.clone(), cluster: published.subscribe(), trouble: of_leader.0 }
                .run(),
        );

        let (outputs, mut cluster) = (Outputs::new(options.clone(), state, speakers)?, Cluster::new(options));
        // Any of these may have been freed while no agent ran.
        for (&ip, address) in outputs.plan.iter().flat_map(|plan| &plan.addresses) {
            address.services.iter().for_each(|service| cluster.rest(ip, service));
        }
        let this = Self {
            control: Map::open(&state.maps_dir().join("control"))?,
            state: state.clone(),
            members: members.1,
            has_synced: false,
            is_draining: false,
            outage_seen_at: None,
            troubles: [of_watch.1, of_own.1, of_leader.1],
            failure: None,
            pending: 0,
            outranked: None,
            complaints: HashMap::new(),
            report: Report::default(),
            view,
            leases,
            cluster,
            published,
            outdated,
            outputs,
            warnings,
        };
        // An earlier release has left addresses here, and must not lose them while this agent starts.
        if this.control.get(&control::IN_SYNC_UNTIL)? == Some(0) {
            this.vouch()?;
        }
        Ok(this)
    }

    /// `synced` has each change that the datapath has been given.
    pub async fn run(mut self, mut synced: mpsc::UnboundedReceiver<Delta>) {
        let (mut ticks, mut count, mut api_checks) = (time::interval(TICK), 0, JoinSet::new());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut outcome = self.update();
        loop {
            if let Err(error) = outcome {
                self.failure = Some(format!("{error:#}"));
                tracing::error!("cannot announce the pool's addresses: {error:#}; trying again");
            }
            outcome = tokio::select! {
                biased;
                _ = ticks.tick() => {
                    count += 1;
                    self.tick(count % TICKS_PER_MENDING == 0)
                }
                Ok(()) = self.members.changed() => self.update(),
                Some(mut delta) = synced.recv() => {
                    std::iter::from_fn(|| synced.try_recv().ok()).for_each(|later| delta.merge(later));
                    self.follow(&delta)
                }
                Some(answered) = api_checks.join_next() => {
                    if answered.unwrap_or(false) {
                        self.outputs.layer2.note_api_answer();
                    }
                    Ok(())
                }
                outcome = self.outputs.layer2.work() => outcome,
            };
            if api_checks.is_empty() && self.outputs.layer2.wants_api_answer() {
                api_checks.spawn(self.leases.clone().reaches_api_server());
            }
        }
    }

    fn follow(&mut self, delta: &Delta) -> Result<()> {
        let is_first = !std::mem::replace(&mut self.has_synced, true);
        let concerns = |request: &Request| delta.services.contains(&request.name);
        if !(is_first || delta.edge || !delta.peers.is_empty() || self.cluster.requests.iter().any(concerns)) {
            return Ok(());
        }
        self.outputs.layer2.note_api_answer();
        self.update()
    }

    fn update(&mut self) -> Result<()> {
        self.failure = None;
        let members = self.members.borrow_and_update().clone();
        let view = self.view.read();
        let is_complete = self.has_synced && (view.peers_listed() || !self.cluster.options.needs_peers());
        let Some(members) = members.filter(|_| is_complete) else {
            drop(view);
            return self.outputs.apply(false);
        };
        let (own, is_current) = (view.node_state(&self.leases.node).cloned(), view.outage().is_none());
        self.cluster.members = members.into_values().collect();
        self.cluster.refresh(&view);
        drop(view);
        self.describe_this_node(own.as_ref());
        // This node's own entry may have changed.
        self.cluster.refresh(&self.view.read());
        self.judge();
        self.published.send_replace(Some(self.cluster.clone()));

        let maps = Maps::open(&self.state.maps_dir())?;
        let tables = maps.tables()?;
        let is_programmed = |ip: IpAddr, request: &Request| {
            let has = |&(port, protocol): &(u16, _)| {
                tables.find_frontend(AddrPort::new(ip.into(), Port::new(port)), proto(protocol))
            };
            request.ports.iter().find_map(has).is_some()
        };
        let labels = own.map(|own| own.labels).unwrap_or_default();
        self.outputs.plan = Some(Plan::new(&self.cluster, &self.leases.node, labels, is_programmed));
        self.outputs.apply(is_current)
    }

    /// Has the Lease written if it is out of date. What it says of this node is not waited for, except at first.
    fn describe_this_node(&mut self, own: Option<&NodeState>) {
        let (pools, members) = (&self.cluster.options.pools, &self.cluster.members);
        let (node, pool) = (self.leases.node.clone(), pools.to_string());
        let at = members.iter().position(|member| member.node == node);
        let since = at.map(|at| &members[at]).filter(|member| member.pool == pool).map(|member| member.pool_since);
        let is_selected = |selector| own.is_some_and(|own| options::selects(selector, &own.labels));
        let held = self.cluster.requests.iter().flat_map(|request| request.assigned.iter().copied());
        let member = Member {
            pool_since: since.unwrap_or_else(|| Member::next_pool_time(members.iter())),
            excluded: own.is_none_or(|own| own.excluded) || self.is_draining,
            not_selected_by: pools
                .all()
                .iter()
                .filter(|one| !is_selected(&one.node_selector))
                .map(|one| one.name.clone())
                .collect(),
            interfaces: self.outputs.layer2.interfaces(&Vec::from_iter(held)),
            node,
            pool,
        };
        let is_written = at.is_some_and(|at| members[at] == member);
        self.outdated.send_replace(own.filter(|_| !is_written).map(|own| (member.clone(), own.uid.clone())));
        if let Some(at) = at {
            self.cluster.members[at] = member;
        }
    }

    /// Tells the Services what they cannot have. An agent with older pools would tell them wrong.
    fn judge(&mut self) {
        let (decisions, standing) = (self.cluster.decide(), self.cluster.standing(&self.leases.node));
        let is_outranked = standing.is_some_and(|standing| !standing.is_newest);
        let holder = self.cluster.newest_member().filter(|_| is_outranked && decisions.iter().any(Decision::is_change));
        let since = self.outranked.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        self.outranked = holder.map(|member| (member.node.clone(), since));
        self.pending = decisions.iter().filter(|one| one.addresses.is_empty() && !one.problems.is_empty()).count();
        for Decision { request, problems, .. } in decisions.into_iter().filter(|_| standing.is_some() && !is_outranked)
        {
            for (reason, message) in problems {
                // Repeats are dropped later, so one that finds the queue full will come again.
                let _ = self.warnings.try_send(Warning { service: Some(request.name.clone()), reason, message });
            }
        }
    }

    fn vouch(&self) -> Result<()> {
        Ok(self.control.lease(control::IN_SYNC_UNTIL, seconds(IN_SYNC_SECONDS))?)
    }

    fn tick(&mut self, mends: bool) -> Result<()> {
        let has_outage = self.view.read().outage().is_some();
        if has_outage {
            self.outage_seen_at = Some(Instant::now());
        } else if self.has_synced {
            self.vouch()?;
        }
        self.outputs.layer2.set_strict(self.has_synced && self.outage_seen_at.is_none_or(|at| at.elapsed() > RECOVERY));
        self.write_report()?;
        self.outputs.save()?;

        let is_draining = self.control.get(&control::DRAINING)?.is_some_and(|word| word != 0);
        let has_changed = [
            std::mem::replace(&mut self.is_draining, is_draining) != is_draining,
            self.outputs.layer2.follow_devices()?,
            self.cluster.has_resting_addresses(),
            self.outputs.plan.as_ref().is_some_and(|plan| !plan.is_programmed()),
            self.failure.is_some(),
        ];
        match has_changed.contains(&true) {
            true => self.update(),
            false if mends => self.outputs.mend(),
            false => Ok(()),
        }
    }

    fn write_report(&mut self) -> Result<()> {
        let troubles = self.troubles.iter().map(|trouble| trouble.borrow().clone());
        let outranked = self.outranked.clone().filter(|(_, since)| since.elapsed() >= 6 * COMPLAINT_DELAY);
        let report = Report {
            pending: self.pending,
            outranked_by: outranked.map(|(node, _)| node),
            trouble: troubles.chain([self.failure.clone()]).flatten().next(),
            ..self.outputs.report()
        };
        if report != self.report {
            report.write(&self.state)?;
            self.report = report;
        }
        let before = std::mem::take(&mut self.complaints);
        for complaint in self.find_complaints() {
            let since = before.get(&complaint).copied().unwrap_or_else(Instant::now);
            if since.elapsed() >= COMPLAINT_DELAY {
                let _ = self.warnings.try_send(complaint.clone());
            }
            self.complaints.insert(complaint, since);
        }
        Ok(())
    }

    fn find_complaints(&self) -> Vec<Warning> {
        let of_node = |reason, message| Warning { service: None, reason, message };
        let wireless = self
            .report
            .describe_wireless()
            .map(|message| of_node("WirelessUplink", format!("{message}; {WIRELESS_REMEDY}")));
        let failing = self.report.sessions.iter().filter(|session| session.error.is_some());
        let mut complaints: Vec<_> =
            wireless.chain(failing.map(|session| of_node("BGPSessionFailed", session.describe()))).collect();
        let addresses = self.outputs.plan.iter().flat_map(|plan| plan.addresses.values());
        for (announcement, address) in self.report.addresses.iter().zip(addresses) {
            let conflict = announcement
                .describe_conflict()
                .map(|conflict| ("AddressInUse", format!("{conflict}; {CONFLICT_REMEDY}")));
            let obstacle =
                address.obstacle.clone().filter(|why| why != NO_LOCAL_BACKEND).map(|why| ("NotAnnounced", why));
            let split = address.is_split.then(|| {
                let why = "no node has a backend of each, so some are not served; run their pods together, or use the policy Cluster";
                ("SharedAddressSplit", format!("Services with the traffic policy Local share {}, but {why}", announcement.address))
            });
            for (reason, message) in [conflict, obstacle, split].into_iter().flatten() {
                let for_service =
                    |name: &ServiceName| Warning { service: Some(name.clone()), reason, message: message.clone() };
                complaints.extend(address.services.iter().map(for_service));
            }
        }
        complaints
    }
}
