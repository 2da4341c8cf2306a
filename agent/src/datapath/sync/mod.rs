//! Decides what to write, and in which order, to keep a loaded datapath in step with the node's view.

mod config;
mod report;
mod writer;

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::Result;
use report::Reporter;
use shunt_common::node::ConfigFlags;
use shunt_services::{Delta, NodeView, ServiceName};
use tokio::sync::watch;
pub use writer::Observer;
use writer::Writer;

use super::{
    attach::cgroup,
    devices::Addresses,
    host::Assessment,
    load::Loaded,
    maps::Maps,
    options::{Mode, Options},
    plan::Planner,
    state::State,
    stats::Stats,
    sweeper::Swept,
};

/// Something that happened outside the view.
pub enum Happening {
    NodePortAddresses(Vec<IpAddr>),
    Swept(Swept),
    Assessed(Assessment),
}

pub struct Datapath {
    loaded: Loaded,
    links: PathBuf,
    writer: Writer,
    reporter: Reporter,
    /// `None` when what the maps hold is unknown: at first, and after a failed write.
    planner: Option<Planner>,
    addresses: watch::Receiver<Addresses>,
    assessments: watch::Receiver<Assessment>,
}

impl Datapath {
    pub fn new(options: Options, state: State, loaded: Loaded) -> Result<Self> {
        let (mut addresses, mut assessments) = (loaded.devices.addresses(), loaded.host.assessments());
        addresses.mark_changed();
        assessments.mark_changed();
        let (maps, links) = (Maps::open(&state.maps_dir())?, state.links_dir());
        let reporter = Reporter::new(state, &options, &loaded);
        Ok(Self { writer: Writer::new(options, maps)?, planner: None, loaded, links, reporter, addresses, assessments })
    }

    pub fn maps(&self) -> &Maps {
        &self.writer.maps
    }

    pub fn stats(&self) -> Arc<Stats> {
        self.loaded.stats.clone()
    }

    /// The next sync must look at every Service.
    pub fn needs_full_sync(&self) -> bool {
        self.planner.is_none()
    }

    pub fn uses_dsr(&self) -> bool {
        self.planner.as_ref().is_some_and(Planner::uses_dsr)
    }

    /// Cancel-safe.
    pub async fn happening(&mut self) -> Result<Happening> {
        tokio::select! {
            Some(swept) = self.writer.sweeper.results.recv() => Ok(Happening::Swept(swept)),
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
                self.writer.config.next_epoch()?;
                Ok(Happening::NodePortAddresses(node_ports))
            }
        }
    }

    pub fn set_watching_peers(&mut self, is_watching: bool) -> Result<()> {
        self.writer.config.update(|config| config.flags.set(ConfigFlags::WATCHING_PEERS, is_watching))
    }

    /// Applies a delta, or the whole view if [`Self::needs_full_sync`].
    pub fn sync(&mut self, view: &NodeView, delta: &Delta, observer: &mut impl Observer) -> Result<()> {
        // If this sync fails, the full one that follows will not meet these names.
        delta.services.iter().filter(|name| !view.has_service(name)).for_each(|name| observer.service(name, None));
        let Some(mut planner) = self.planner.take() else { return self.sync_everything(view, observer).map(drop) };
        if delta.node || delta.mesh {
            self.write_node(view)?;
        }
        if !delta.peers.is_empty() {
            self.writer.peers(view)?;
        }
        let before = planner.usage();
        self.writer.services(&mut planner, view, delta.services.iter(), observer)?;
        if planner.usage().is_anywhere_below(&before) {
            self.retry_failed(&mut planner, view, observer)?;
        }
        self.finish(planner, view, observer);
        Ok(())
    }

    /// Compares the maps and attachments with what they should be, and repairs them.
    pub fn check(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<()> {
        self.loaded.devices.check()?;
        if let Some(root) = &self.loaded.cgroup_root {
            self.loaded.stats.count_attachments(cgroup::attach(&self.links, root, &self.loaded.programs)?);
        }
        let is_config_damaged = self.writer.config.repair()?;
        let agrees = self.planner.as_ref().map_or(Ok(false), |planner| planner.agrees_with(&self.maps().services))?;
        let repaired = if agrees {
            self.write_node(view)? + self.writer.peers(view)?
        } else {
            self.planner = None;
            self.sync_everything(view, observer)?
        };
        self.loaded.stats.count_entries(repaired + usize::from(is_config_damaged));
        self.writer.forget_ended_kernel_flows()
    }

    /// Returns how many entries it changed.
    fn sync_everything(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<usize> {
        let is_first_ever = !self.writer.is_serving();
        let inherited = if is_first_ever { self.writer.inherit() } else { 0 };
        let mut changed = self.write_node(view)? + self.writer.peers(view)?;
        let mut planner = Planner::adopt(self.loaded.sizes, &self.maps().services)?;
        planner.expect(view.service_names().count());
        // In order, so that the same Services fit whenever there is not room for all.
        changed += self.writer.services(&mut planner, view, view.service_names(), observer)?;
        changed += self.writer.apply(&planner.prune(), planner.summary())?;
        changed += self.retry_failed(&mut planner, view, observer)?;

        self.writer.config.set_summary(planner.summary())?;
        self.writer.config.update(|config| config.flags |= ConfigFlags::PROGRAMMED)?;
        if !self.reporter.has_synced() {
            // The last agent may have died between a change and its consequences.
            self.writer.disturb_udp(&[])?;
        }
        if is_first_ever && (inherited > 0 || self.writer.options.mode == Mode::Coexist) {
            // Flows that began while the maps were being written.
            self.writer.inherit();
        }
        self.finish(planner, view, observer);
        Ok(changed)
    }

    fn write_node(&mut self, view: &NodeView) -> Result<usize> {
        self.loaded.devices.set_node_ips(&view.node().ips)?;
        let addresses = self.addresses.borrow().node;
        self.writer.node(view, addresses, self.loaded.sees_pod_hooks)
    }

    fn retry_failed(&mut self, planner: &mut Planner, view: &NodeView, observer: &mut impl Observer) -> Result<usize> {
        let failed: Vec<ServiceName> = planner.failed().keys().cloned().collect();
        self.writer.services(planner, view, failed.iter(), observer)
    }

    /// Keeps the planner, and makes known which Services did not fit.
    fn finish(&mut self, planner: Planner, view: &NodeView, observer: &mut impl Observer) {
        let (node, mut failed) = (&view.node().name, BTreeMap::new());
        for (name, flag) in planner.failed() {
            if !self.reporter.has_failed(name.as_str()) {
                observer.warn(name, "MapFull", &format!("it does not fit in shunt's maps on {node}: raise {flag}"));
            }
            failed.insert(name.to_string(), (*flag).to_owned());
        }
        self.loaded.stats.set_usage(planner.usage(), failed.len());
        self.reporter.synced(node, failed);
        self.planner = Some(planner);
    }
}
