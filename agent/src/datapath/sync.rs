//! Keeps a loaded datapath in step with the node's view.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use anyhow::Result;
use shunt_common::{
    Port,
    node::{Config, ConfigFlags, PortRange},
    service::RangeKey,
};
use shunt_services::{Delta, NodeView, Service, ServiceName};
use tokio::sync::watch;

use super::{
    Loaded, Maps, Mode, Options, Report, State, Stats,
    attach::cgroup,
    devices::Addresses,
    host::Assessment,
    kernel_flows, peers,
    plan::{Balancing, Plan, Planner, Summary},
    settings,
    sweeper::{Sweeper, Swept},
};

/// Writes go to the kernel in batches of about this many, which bounds the memory of a first sync.
const BATCH: usize = 2048;

/// Hears of what a sync finds out, so that each Service is computed once.
pub trait Observer {
    fn service(&mut self, name: &ServiceName, service: Option<&Service>);
    fn warn(&mut self, name: &ServiceName, reason: &str, message: &str);
}

/// Something that happened outside the view.
pub enum Happening {
    NodePortAddresses(Vec<IpAddr>),
    Swept(Swept),
    Assessed(Assessment),
}

pub struct Datapath {
    options: Options,
    state: State,
    loaded: Loaded,
    /// `None` when what the maps hold is unknown: at first, and after a failed write.
    planner: Option<Planner>,
    /// As last written.
    config: Config,
    ephemeral_ports: PortRange,
    addresses: watch::Receiver<Addresses>,
    assessments: watch::Receiver<Assessment>,
    sweeper: Sweeper,
    report: Option<Report>,
}

impl Datapath {
    pub fn new(options: Options, state: State, loaded: Loaded) -> Result<Self> {
        let mut addresses = loaded.devices.addresses();
        addresses.mark_changed();
        let mut assessments = loaded.host.assessments();
        assessments.mark_changed();
        Ok(Self {
            config: loaded.maps.read_config()?,
            sweeper: Sweeper::start(state.maps_dir())?,
            planner: None,
            ephemeral_ports: settings::ephemeral_ports(),
            report: None,
            addresses,
            assessments,
            options,
            state,
            loaded,
        })
    }

    pub fn maps(&self) -> &Maps {
        &self.loaded.maps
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
            Some(swept) = self.sweeper.results.recv() => Ok(Happening::Swept(swept)),
            changed = self.assessments.changed() => {
                changed?;
                let assessment = self.assessments.borrow_and_update().clone();
                if let Some(report) = self.report.clone().filter(|report| report.host != assessment.context) {
                    self.write_report(Report { host: assessment.context.clone(), ..report });
                }
                Ok(Happening::Assessed(assessment))
            }
            changed = self.addresses.changed() => {
                changed?;
                let Addresses { node_ports, node, .. } = self.addresses.borrow_and_update().clone();
                // An address that comes or goes can end a NodePort, or hand a ClusterIP to a cache on the node.
                self.write_config(Config { node, epoch: self.config.epoch.wrapping_add(1), ..self.config })?;
                Ok(Happening::NodePortAddresses(node_ports))
            }
        }
    }

    pub fn set_watching_peers(&mut self, is_watching: bool) -> Result<()> {
        let mut config = self.config;
        config.flags.set(ConfigFlags::WATCHING_PEERS, is_watching);
        self.write_config(config)
    }

    /// Applies a delta, or the whole view if [`Self::needs_full_sync`].
    pub fn sync(&mut self, view: &NodeView, delta: &Delta, observer: &mut impl Observer) -> Result<()> {
        let Some(mut planner) = self.planner.take() else {
            delta.services.iter().filter(|name| !view.has_service(name)).for_each(|name| observer.service(name, None));
            return self.sync_everything(view, observer).map(drop);
        };
        if delta.node || delta.mesh {
            self.write_node(view)?;
        }
        if !delta.peers.is_empty() && view.peers_listed() {
            peers::write(&mut self.loaded.maps, view)?;
        }
        let before = planner.usage();
        self.write_services(&mut planner, view, delta.services.iter(), observer)?;
        let after = planner.usage();
        if after.frontends < before.frontends
            || after.backends < before.backends
            || after.source_ranges < before.source_ranges
        {
            self.retry_failed(&mut planner, view, observer)?;
        }
        self.finish(planner, view, observer);
        Ok(())
    }

    /// Compares the maps and attachments with what they should be, and mends them.
    pub fn check(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<()> {
        self.loaded.devices.check()?;
        if let Some(root) = &self.loaded.cgroup_root {
            self.loaded.stats.count_attachments(cgroup::attach(&self.state.links_dir(), root, &self.loaded.programs)?);
        }
        let is_config_damaged = self.maps().read_config()? != self.config;
        self.maps().config.put(&0, &self.config)?;
        let agrees = self.planner.as_ref().map_or(Ok(false), |planner| planner.agrees_with(&self.maps().services))?;
        let mended = if agrees {
            self.write_nodes(view)?
        } else {
            self.planner = None;
            self.sync_everything(view, observer)?
        };
        self.loaded.stats.count_entries(mended + usize::from(is_config_damaged));
        let mut maps = Maps::open(&self.state.maps_dir())?;
        if maps.inherited.count()? > 0 {
            kernel_flows::inherit(&mut maps, true)?;
        }
        Ok(())
    }

    /// Returns how many entries it changed.
    fn sync_everything(&mut self, view: &NodeView, observer: &mut impl Observer) -> Result<usize> {
        let is_first_ever = !self.config.flags.contains(ConfigFlags::PROGRAMMED);
        let is_first = self.report.is_none();
        let inherited = if is_first_ever { self.inherit() } else { 0 };
        let mut changed = self.write_nodes(view)?;
        let mut planner = Planner::adopt(self.loaded.sizes, &self.loaded.maps.services)?;
        // In order, so that the same Services fit whenever there is not room for all.
        planner.expect(view.service_names().count());
        changed += self.write_services(&mut planner, view, view.service_names(), observer)?;
        let orphans = planner.prune();
        changed += self.apply(&orphans, planner.summary())?;
        changed += self.retry_failed(&mut planner, view, observer)?;

        let mut config = self.with_summary(planner.summary());
        config.flags |= ConfigFlags::PROGRAMMED;
        self.write_config(config)?;
        if is_first {
            // The last agent may have died between a change and its consequences.
            self.disturb_udp(&[])?;
        }
        if is_first_ever && (inherited > 0 || self.options.mode == Mode::Coexist) {
            // Flows that began while the maps were being written.
            self.inherit();
        }
        self.finish(planner, view, observer);
        Ok(changed)
    }

    fn write_nodes(&mut self, view: &NodeView) -> Result<usize> {
        Ok(self.write_node(view)? + if view.peers_listed() { peers::write(&mut self.loaded.maps, view)? } else { 0 })
    }

    fn write_node(&mut self, view: &NodeView) -> Result<usize> {
        self.loaded.devices.set_node_ips(&view.node().ips)?;
        let changed = peers::set_list(self.maps(), RangeKey::PODS, self.options.pod_ranges(view))?;
        let kept = ConfigFlags::PROGRAMMED | ConfigFlags::ADOPTS_FLOWS | ConfigFlags::WATCHING_PEERS;
        let (flags, node) = (
            self.config.flags & kept | self.options.flags(view, self.loaded.sees_pod_hooks),
            self.addresses.borrow().node,
        );
        let sockets = ConfigFlags::BALANCE_HOST_SOCKETS | ConfigFlags::BALANCE_POD_SOCKETS;
        if flags.contains(ConfigFlags::PROGRAMMED) && (flags - self.config.flags).intersects(sockets) {
            // The hooks would give a new backend to sockets that have been using the packet path.
            self.inherit();
        }
        self.write_config(Config { flags, node, dsr_port: Port::new(self.options.dsr_port), ..self.config })?;
        Ok(changed)
    }

    fn write_services<'a>(
        &mut self,
        planner: &mut Planner,
        view: &NodeView,
        names: impl Iterator<Item = &'a ServiceName>,
        observer: &mut impl Observer,
    ) -> Result<usize> {
        let defaults =
            Balancing { forwarding: self.options.forwarding, algorithm: self.options.algorithm, is_annotated: false };
        let (mut plan, mut changed) = (Plan::default(), 0);
        for name in names {
            let service = view.service(name);
            let balanced = service.as_ref().map(|service| {
                (service, defaults.for_service(service, |problem| observer.warn(name, "InvalidAnnotation", &problem)))
            });
            planner.update(&mut plan, name, balanced);
            observer.service(name, service.as_ref());
            if plan.len() >= BATCH {
                changed += self.apply(&std::mem::take(&mut plan), planner.summary())?;
            }
        }
        Ok(changed + self.apply(&plan, planner.summary())?)
    }

    fn retry_failed(&mut self, planner: &mut Planner, view: &NodeView, observer: &mut impl Observer) -> Result<usize> {
        let failed: Vec<ServiceName> = planner.failed().keys().cloned().collect();
        self.write_services(planner, view, failed.iter(), observer)
    }

    fn apply(&mut self, plan: &Plan, summary: Summary) -> Result<usize> {
        if plan.is_empty() {
            return Ok(0);
        }
        self.write_config(self.with_summary(summary))?;
        // A Service can pass from kube-proxy to a running agent by its label.
        let is_serving = self.config.flags.contains(ConfigFlags::PROGRAMMED);
        if plan.may_take_kernel_flows && is_serving && self.options.mode == Mode::Coexist {
            self.inherit();
        }
        let result = plan.apply(&mut self.loaded.maps.services);
        if plan.disturbs_udp {
            self.disturb_udp(plan.removed_frontends())?;
        }
        result.map(|()| plan.len())
    }

    fn with_summary(&self, Summary { node_ports, udp_ports, adopts_flows }: Summary) -> Config {
        let reserved_ports = settings::reserved_ports(node_ports, self.ephemeral_ports);
        let mut config = Config { node_ports, udp_ports, reserved_ports, ..self.config };
        config.flags.set(ConfigFlags::ADOPTS_FLOWS, adopts_flows);
        config
    }

    /// Has every UDP flow's backend checked again.
    fn disturb_udp(&mut self, removed_frontends: &[shunt_common::service::FrontendKey]) -> Result<()> {
        self.sweeper.request(removed_frontends);
        self.write_config(Config { epoch: self.config.epoch.wrapping_add(1), ..self.config })
    }

    /// Opens the maps afresh, since `shunt drain --undo` writes this one too.
    fn inherit(&self) -> usize {
        let inherited = Maps::open(&self.state.maps_dir()).and_then(|mut maps| kernel_flows::inherit(&mut maps, false));
        inherited
            .inspect_err(|error| tracing::warn!("UDP flows under kube-proxy may change backend: {error:#}"))
            .unwrap_or(0)
    }

    fn write_config(&mut self, config: Config) -> Result<()> {
        if config != self.config {
            self.maps().config.put(&0, &config)?;
            self.config = config;
        }
        Ok(())
    }

    /// Keeps the planner, and makes known which Services did not fit.
    fn finish(&mut self, planner: Planner, view: &NodeView, observer: &mut impl Observer) {
        let mut failed_services = BTreeMap::new();
        for (name, flag) in planner.failed() {
            if !self.report.as_ref().is_some_and(|report| report.failed_services.contains_key(name.as_str())) {
                let node = &view.node().name;
                observer.warn(name, "MapFull", &format!("it does not fit in shunt's maps on {node}: raise {flag}"));
            }
            failed_services.insert(name.to_string(), (*flag).to_owned());
        }
        self.loaded.stats.set_usage(planner.usage(), failed_services.len());
        self.planner = Some(planner);
        if self.report.as_ref().is_some_and(|report| report.failed_services == failed_services) {
            return;
        }
        let &Options { mode, external_path, forwarding, algorithm, .. } = &self.options;
        let host = self.assessments.borrow().context.clone();
        self.write_report(Report {
            version: env!("CARGO_PKG_VERSION").into(),
            node: view.node().name.clone(),
            mode,
            external_path,
            forwarding,
            algorithm,
            cgroup_root: self.loaded.cgroup_root.clone(),
            sizes: self.loaded.sizes,
            failed_services,
            host,
        });
    }

    fn write_report(&mut self, report: Report) {
        let report = self.report.insert(report);
        if let Err(error) = self.state.write_report(report) {
            tracing::warn!("cannot write to {}: {error:#}", self.state.run_dir.display());
        }
    }
}
