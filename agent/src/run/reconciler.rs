//! Applies each change as it comes. It has the main thread to itself: health checks and the API never wait for it.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use anyhow::Result;
use shunt_services::{Delta, ServiceName, Watcher};
use tokio::{
    task,
    time::{self, MissedTickBehavior},
};

use super::{outage, peer_watch::PeerWatch};
use crate::{
    api,
    datapath::{
        Datapath, Happening, Observer, Resolved, State, failover,
        host::{follower::Assessment, routing},
    },
    health::{AnswerFile, HealthPorts},
    node::links::has_ipvs_device,
    pool,
};

/// How often the agent retries a failed sync, and reads what commands have asked of it.
const TICK: Duration = Duration::from_secs(1);
/// The periodic check holds up changes, so it rests this many times as long as it ran.
const CHECK_REST_FACTOR: u32 = 100;

/// Beyond this many, a change counts as programmed although it may still be waiting.
const MOST_UNFINISHED: usize = 256;

pub struct Reconciler {
    pub watcher: Watcher,
    pub pool: Option<pool::Handle>,
    state: State,
    datapath: Datapath,
    health: HealthPorts,
    answer_file: AnswerFile,
    api: api::Server,
    peers: PeerWatch,
    check_interval: Duration,
    next_check: Instant,
    is_yielding_ports: bool,
    had_ipvs: bool,
    /// The changes that are not yet all in the maps.
    unfinished: VecDeque<Delta>,
    /// As last announced.
    assessment: Option<Assessment>,
    ejections: failover::Events,
}

struct Listeners<'a> {
    watcher: &'a Watcher,
    health: &'a mut HealthPorts,
}

impl Observer for Listeners<'_> {
    fn service(&mut self, name: &ServiceName, service: Option<&Resolved>) {
        self.health.service_changed(name, service);
    }

    fn warn(&mut self, name: &ServiceName, reason: &str, message: &str) {
        self.watcher.warn(name, reason, message);
    }
}

impl Reconciler {
    pub fn new(
        (watcher, health, api): (Watcher, HealthPorts, api::Server),
        (state, datapath): (State, Datapath),
        peers: PeerWatch,
        check_interval: Duration,
    ) -> Result<Self> {
        let (next_check, is_yielding_ports, unfinished, assessment) = (Instant::now(), false, VecDeque::new(), None);
        let mut this = Self {
            watcher,
            pool: None,
            answer_file: AnswerFile::new(&state),
            state,
            datapath,
            health,
            api,
            peers,
            check_interval,
            next_check,
            is_yielding_ports,
            had_ipvs: has_ipvs_device(),
            unfinished,
            assessment,
            ejections: failover::Events::default(),
        };
        this.yield_ports_if_asked()?;
        this.record_outage()?;
        Ok(this)
    }

    /// Nothing is written, and so nothing pruned, before the view is complete. `first` is its delta, if that has come.
    pub async fn sync_first(
        &mut self,
        mut first: Option<Delta>,
        is_adopting: bool,
        pool: Option<&pool::Options>,
    ) -> Result<()> {
        if is_adopting {
            tracing::info!("took over the pinned datapath, which keeps serving until the lists are complete");
        }
        let first = loop {
            tokio::select! {
                biased;
                Some(delta) = async { first.take() } => break delta,
                delta = self.watcher.next() => break delta?,
                happening = self.datapath.happening() => self.notice(happening?),
                () = time::sleep(TICK) => self.yield_ports_if_asked()?,
            }
        };
        pool.iter().try_for_each(|pool| pool.check_node(self.watcher.view().read().node()))?;
        let first = self.peers.complete_first(&mut self.watcher, first).await?;
        self.sync(&first)
    }

    /// Runs until the source fails for good.
    pub async fn serve(&mut self) -> Result<()> {
        let mut ticks = time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let outcome = tokio::select! {
                delta = self.watcher.next() => self.sync(&delta?),
                happening = self.datapath.happening() => happening.map(|happening| self.notice(happening)),
                woken = self.peers.woken() => woken.and_then(|()| self.follow_peers(None)),
                _ = ticks.tick() => self.tick(),
                () = task::yield_now(), if self.datapath.has_backlog() => self.advance(),
            };
            if let Err(error) = outcome {
                tracing::error!("{error:#}; trying again");
            }
        }
    }

    fn sync(&mut self, delta: &Delta) -> Result<()> {
        let (began, is_full) = (Instant::now(), self.datapath.needs_full_sync());
        self.health.queued(delta);
        let shared = self.watcher.view();
        let view = shared.read();
        let synced =
            self.datapath.sync(&view, delta, &mut Listeners { watcher: &self.watcher, health: &mut self.health });
        self.api.publish(delta);
        self.pool.iter().for_each(|pool| pool.synced(delta));
        synced?;
        self.unfinished.push_back(delta.clone());
        self.health.synced(view.node(), began.elapsed(), is_full);
        self.count_finished();
        if is_full {
            tracing::info!("serving {} Services; the sync took {:.1?}", view.service_names().count(), began.elapsed());
            self.schedule_check(began);
        }
        self.follow_peers(Some(delta))
    }

    fn advance(&mut self) -> Result<()> {
        let shared = self.watcher.view();
        self.datapath.advance(&shared.read(), &mut Listeners { watcher: &self.watcher, health: &mut self.health })?;
        self.count_finished();
        self.follow_peers(None)
    }

    fn count_finished(&mut self) {
        let kept = if self.datapath.has_backlog() { MOST_UNFINISHED } else { 0 };
        let finished = self.unfinished.len().saturating_sub(kept);
        self.unfinished.drain(..finished).for_each(|delta| self.health.programmed(&delta));
    }

    fn notice(&mut self, happening: Happening) {
        match happening {
            Happening::NodePortAddresses(addresses) => self.health.set_node_port_addresses(addresses),
            Happening::Assessed(assessment) => {
                if self.assessment.as_ref().is_none_or(|last| last.reason_for_stack != assessment.reason_for_stack) {
                    tracing::info!("{}", routing::describe(assessment.reason_for_stack, assessment.context.routing));
                }
                self.assessment = Some(assessment);
                self.announce_hazards();
            }
            Happening::Handled => {}
            Happening::Swept(swept) => {
                swept
                    .flows
                    .into_iter()
                    .for_each(|(family, flows)| self.health.stale_udp_flows_removed(family, flows, swept.took));
            }
        }
    }

    /// The watcher repeats each only once its last Event has expired.
    fn announce_hazards(&self) {
        for hazard in self.assessment.iter().flat_map(|assessment| &assessment.hazards) {
            self.watcher.warn_about_node(hazard.reason, format!("{}; {}", hazard.message, hazard.remedy));
        }
    }

    fn follow_peers(&mut self, delta: Option<&Delta>) -> Result<()> {
        self.peers.update(&mut self.watcher, &mut self.datapath, delta)
    }

    /// `shunt drain` asks for this, so that kube-proxy can start.
    fn yield_ports_if_asked(&mut self) -> Result<()> {
        let is_asked = crate::kube_proxy::ports::are_yielded(self.datapath.maps())?;
        if std::mem::replace(&mut self.is_yielding_ports, is_asked) != is_asked {
            self.health.serve_kube_proxy_ports(!is_asked);
        }
        Ok(())
    }

    fn record_outage(&self) -> Result<()> {
        let outage = self.watcher.view().read().outage().cloned();
        outage::record(&self.state, outage.as_ref())
    }

    fn tick(&mut self) -> Result<()> {
        // A full disk must not stop the rest.
        self.record_outage().unwrap_or_else(|error| tracing::debug!("{error:#}"));
        self.yield_ports_if_asked()?;
        self.answer_file.keep(self.health.answers()).unwrap_or_else(|error| tracing::debug!("{error}"));
        self.datapath.make_way_for_cilium()?;
        if self.datapath.needs_full_sync() {
            return self.sync(&Delta::default());
        }
        self.datapath.retry_failed();
        self.pool.iter_mut().for_each(|pool| pool.pass_on_warnings(&self.watcher));
        for (service, message) in self.ejections.poll(self.datapath.maps())? {
            self.watcher.warn(&service, "BackendEjected", message);
        }
        let (began, has_ipvs) = (Instant::now(), has_ipvs_device());
        // Pods must leave the socket way as soon as IPVS comes, since `shunt drain` waits for those that have taken it.
        if std::mem::replace(&mut self.had_ipvs, has_ipvs) != has_ipvs || began >= self.next_check {
            let shared = self.watcher.view();
            let checked = self
                .datapath
                .check(&shared.read(), &mut Listeners { watcher: &self.watcher, health: &mut self.health });
            self.schedule_check(began);
            self.announce_hazards();
            checked?;
        }
        self.follow_peers(None)
    }

    fn schedule_check(&mut self, last_began: Instant) {
        self.next_check = Instant::now() + self.check_interval.max(CHECK_REST_FACTOR * last_began.elapsed());
    }
}
