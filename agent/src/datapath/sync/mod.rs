//! Decides what to write, and in which order, to keep a loaded datapath in step with the node's view.

mod backlog;
mod config;
mod report;
mod settings;
mod writer;

use std::{collections::BTreeMap, net::IpAddr, os::fd::OwnedFd, path::PathBuf, sync::Arc};

use anyhow::Result;
use backlog::Backlog;
pub use backlog::{Observer, Resolved};
use report::Reporter;
use shunt_common::node::ConfigFlags;
use shunt_services::{Delta, NodeView};
use tokio::{io::unix::AsyncFd, sync::watch};
use writer::Writer;

use super::{
    failover,
    flows::sweeper::Swept,
    host::{devices::Addresses, follower::Assessment},
    kernel::{attach::cgroup, maps::Maps, state::State},
    load::Loaded,
    options::{Options, SocketLb},
    services::{netfilter::Netfilter, plan::Planner, stats::Stats},
};

/// Something that happened outside the view.
pub enum Happening {
    NodePortAddresses(Vec<IpAddr>),
    Swept(Swept),
    Assessed(Assessment),
    /// It has been dealt with: a change to nftables, or to the backends that are ejected.
    Handled,
}

pub struct Datapath {
    loaded: Loaded,
    links: PathBuf,
    writer: Writer,
    reporter: Reporter,
    /// `None` when what the maps hold is unknown: at first, and after a failed write.
    backlog: Option<Backlog>,
    /// The fullest that the maps have been since the Services that did not fit were last tried.
    fullest: [usize; 4],
    addresses: watch::Receiver<Addresses>,
    assessments: watch::Receiver<Assessment>,
    nftables_events: AsyncFd<OwnedFd>,
    /// The nftables table has not been written since it was last compared with the maps.
    is_table_checked: bool,
}

impl Datapath {
    pub fn new(options: Options, state: State, (loaded, netfilter): (Loaded, Netfilter)) -> Result<Self> {
        let (mut addresses, mut assessments) = (loaded.devices.addresses(), loaded.host.assessments());
        addresses.mark_changed();
        assessments.mark_changed();
        let (maps, links) = (Maps::open(&state.maps_dir())?, state.links_dir());
        let scope = state.scope.clone();
        let reporter = Reporter::new(state, &options, &loaded);
        // SAFETY: it owns the descriptor.
        let nftables_events = unsafe { AsyncFd::register(netfilter.events()?) }.map_err(std::io::Error::from)?;
        let writer = Writer::new(options, &scope, maps, netfilter, &loaded)?;
        let (backlog, fullest, is_table_checked) = (None, [0; 4], true);
        Ok(Self {
            writer,
            backlog,
            fullest,
            loaded,
            links,
            reporter,
            addresses,
            assessments,
            nftables_events,
            is_table_checked,
        })
    }

    pub fn maps(&self) -> &Maps {
        &self.writer.maps
    }

    pub fn stats(&self) -> Arc<Stats> {
        self.loaded.stats.clone()
    }

    /// The next sync must look at every Service.
    pub fn needs_full_sync(&self) -> bool {
        self.backlog.is_none()
    }

    pub fn uses_dsr(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| backlog.planner.uses_dsr())
    }

    /// Some changes wait for [`Self::advance`].
    pub fn has_backlog(&self) -> bool {
        self.backlog.as_ref().is_some_and(|backlog| !backlog.is_empty())
    }

    /// Cancel-safe.
    pub async fn happening(&mut self) -> Result<Happening> {
        tokio::select! {
            Some(swept) = self.writer.sweeper.results.recv() => Ok(Happening::Swept(swept)),
            Some(ports) = self.writer.failover.reports.recv() => {
                self.or_sync_everything(|this| {
                    this.writer.netfilter.follow_ejections(&this.writer.maps, &ports)?;
                    this.writer.disturb_udp(&[])
                });
                Ok(Happening::Handled)
            }
            ready = self.nftables_events.readable() => {
                ready?.clear_ready();
                if self.writer.netfilter.was_changed() {
                    tracing::info!("someone has changed shunt's nftables table; writing it again");
                    self.or_sync_everything(Self::mend_table);
                }
                Ok(Happening::Handled)
            }
            changed = self.assessments.changed() => {
                changed?;
                let assessment = self.assessments.borrow_and_update().clone();
                self.reporter.set_host(&assessment.context);
                Ok(Happening::Assessed(assessment))
            }
            changed = self.addresses.changed() => {
                changed?;
                let Addresses { node_ports, node, .. } = self.addresses.borrow_and_update().clone();
                self.writer.config.update(|config| config.node = node)?;
                // An address that comes or goes can end a NodePort, or hand a ClusterIP to a cache on the node.
                self.or_sync_everything(|this| {
                    this.writer.netfilter.follow_node(&this.writer.maps)?;
                    this.writer.disturb_udp(&[])
                });
                Ok(Happening::NodePortAddresses(node_ports))
            }
        }
    }

    /// After a failed write, nobody knows what the table holds.
    fn or_sync_everything(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = write(self) {
            tracing::error!("{error:#}; trying again");
            (self.backlog, self.is_table_checked) = (None, false);
        }
    }

    fn mend_table(&mut self) -> Result<()> {
        let repaired = self.writer.netfilter.reconcile(&mut self.writer.maps)?;
        self.writer.netfilter.remove_other_chains()?;
        self.loaded.stats.count_entries(repaired);
        // Flows that began meanwhile were not translated.
        self.writer.disturb_udp(&[])
    }

    /// After a reboot, shunt starts before Cilium.
    pub fn make_way_for_cilium(&mut self) -> Result<()> {
        if self.loaded.cgroup_root.is_some() && self.writer.options.leaves_cgroup_to_cilium() {
            tracing::info!("this node has Cilium, so shunt detaches its socket hooks");
            cgroup::detach(&self.links)?;
            self.loaded.cgroup_root = None;
            self.writer.options.socket_lb = SocketLb::Off;
            self.writer.netfilter.choose_for_all_sockets();
            self.reporter.forget_cgroup_root();
            self.backlog = None;
            self.is_table_checked = false;
        }
        Ok(())
    }

    pub fn set_dsr_in_use(&mut self, is_in_use: bool) -> Result<()> {
        if is_in_use {
            // Another node's tunnel flows need entries here, whatever this node's own settings are.
            self.loaded.room.ensure()?;
        }
        self.writer.config.update(|config| config.flags.set(ConfigFlags::WATCHING_PEERS, is_in_use))
    }

    /// Applies a delta, or as much as one step can; or the whole view if [`Self::needs_full_sync`].
    pub fn sync(&mut self, view: &NodeView, delta: &Delta, observer: &mut impl Observer) -> Result<()> {
        // If this sync fails, the full one that follows will not meet these names.
        delta.services.iter().filter(|name| !view.has_service(name)).for_each(|name| observer.service(name, None));
        let Some(mut backlog) = self.backlog.take() else { return self.sync_everything(view, observer).map(drop) };
        if delta.node || delta.mesh {
            self.write_node(view)?;
        }
        if !delta.peers.is_empty() {
            self.writer.peers(view)?;
        }
        let mut names = delta.services.iter().cloned();
        backlog.begin(&mut names, view, &mut self.writer, observer)?;
        backlog.add(names);
        self.keep(backlog, view, observer);
        Ok(())
    }

    /// Takes one step through the backlog.
    pub fn advance(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<()> {
        let Some(mut backlog) = self.backlog.take() else { return Ok(()) };
        backlog.advance(view, &mut self.writer, observer)?;
        self.keep(backlog, view, observer);
        Ok(())
    }

    /// Queues the Services that did not fit, if room has come free since they were tried.
    pub fn retry_failed(&mut self) {
        if let Some(backlog) = self.backlog.as_mut().filter(|backlog| backlog.is_empty())
            && fullness(&backlog.planner).iter().zip(self.fullest).any(|(now, then)| *now < then)
        {
            self.fullest = [0; 4];
            backlog.add(Vec::from_iter(backlog.planner.failed().keys().cloned()));
        }
    }

    /// Compares the maps and attachments with what they should be, and repairs them.
    pub fn check(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<()> {
        self.loaded.devices.check()?;
        if let Some(root) = &self.loaded.cgroup_root {
            self.loaded.stats.count_attachments(cgroup::attach(&self.links, root, &self.loaded.programs)?);
        }
        let is_config_damaged = self.writer.config.repair()?;
        let planner = self.backlog.as_ref().map(|backlog| &backlog.planner);
        let agrees = planner.map_or(Ok(false), |planner| planner.agrees_with(&self.maps().services))?;
        let backlog = self.backlog.take().filter(|_| agrees);
        let repaired = if backlog.is_some() {
            if !self.writer.netfilter.tidy(&self.writer.maps)? {
                self.mend_table()?;
            }
            let repaired = self.write_node(view)? + self.writer.peers(view)?;
            self.backlog = backlog;
            repaired
        } else {
            self.sync_everything(view, observer)?
        };
        self.loaded.stats.count_entries(repaired + usize::from(is_config_damaged));
        failover::prune(self.maps())
    }

    /// Returns how many entries it changed.
    fn sync_everything(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<usize> {
        self.maps().services.repair_pins()?;
        if !std::mem::take(&mut self.is_table_checked) {
            self.writer.netfilter.reconcile(&mut self.writer.maps)?;
        }
        if !self.writer.is_serving() {
            self.writer.note_kernels_flows();
        }
        let mut changed = self.write_node(view)? + self.writer.peers(view)?;
        let mut planner = Planner::adopt(self.loaded.sizes, &self.maps().services)?;
        let services = view.service_names().count();
        planner.expect(services);
        let ports = services.min(self.loaded.sizes.frontends as usize);
        self.writer.maps.services.ports.reserve(ports)?;
        self.writer.maps.services.frontends.reserve(ports)?;
        let (mut backlog, mut names) = (Backlog::new(planner), view.service_names().cloned().peekable());
        while names.peek().is_some() {
            changed += backlog.begin(&mut names, view, &mut self.writer, observer)?;
        }
        changed += backlog.finish(view, &mut self.writer, observer)?;
        changed += self.writer.apply(&backlog.planner.prune(), backlog.planner.summary())?;
        backlog.add(Vec::from_iter(backlog.planner.failed().keys().cloned()));
        changed += backlog.finish(view, &mut self.writer, observer)?;
        self.writer.config.set_summary(backlog.planner.summary())?;
        self.writer.config.update(|config| config.flags |= ConfigFlags::PROGRAMMED)?;
        // The last sync, or the last agent, may have ended between a change and its consequences.
        self.writer.disturb_udp(&[])?;
        self.keep(backlog, view, observer);
        Ok(changed)
    }

    fn write_node(&mut self, view: &NodeView) -> Result<usize> {
        self.loaded.devices.set_node_ips(&view.node().ips)?;
        let addresses = self.addresses.borrow().node;
        self.writer.node(view, addresses, self.loaded.sees_pod_hooks)
    }

    /// Keeps the backlog, and makes known which Services did not fit.
    fn keep(&mut self, backlog: Backlog, view: &NodeView, observer: &mut impl Observer) {
        let (node, planner, mut failed) = (&view.node().name, &backlog.planner, BTreeMap::new());
        for (name, flag) in planner.failed() {
            if !self.reporter.has_failed(name.as_str()) {
                observer.warn(
                    name,
                    "MapFull",
                    &format!("this Service does not fit in shunt's maps on {node}: raise {flag}"),
                );
            }
            failed.insert(name.to_string(), (*flag).to_owned());
        }
        self.loaded.stats.set_usage(planner.usage(), failed.len());
        self.reporter.synced(node, failed);
        self.loaded.host.set_dsr_error(self.writer.netfilter.dsr_error());
        self.fullest.iter_mut().zip(fullness(planner)).for_each(|(most, now)| *most = now.max(*most));
        self.backlog = Some(backlog);
    }
}

fn fullness(planner: &Planner) -> [usize; 4] {
    let usage = planner.usage();
    [usage.frontends, usage.backends, usage.source_ranges, planner.table_kibibytes()]
}
