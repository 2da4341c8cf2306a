//! Writes Services and the node's settings to the maps, with what must come before and after each write.

use anyhow::Result;
use shunt_common::{
    Port,
    node::{AddrPair, ConfigFlags, control},
    service::{FrontendKey, RangeKey},
    time,
};
use shunt_services::NodeView;

use super::config::ConfigWriter;
use crate::datapath::{
    failover, kernel_flows,
    maps::{self, Maps},
    options::{Forwarding, Mode, Options},
    peers,
    plan::{Plan, Summary},
    sweeper::Sweeper,
};

/// How long another node may take to list the Nodes, if it does not say that it has.
const DSR_START: time::Ticks = time::seconds(3);

/// Each method that returns a number returns how many entries it changed.
pub struct Writer {
    pub options: Options,
    pub maps: Maps,
    pub config: ConfigWriter,
    pub sweeper: Sweeper,
}

impl Writer {
    pub fn new(options: Options, maps: Maps) -> Result<Self> {
        let (config, sweeper) = (ConfigWriter::open(maps.folder())?, Sweeper::start(maps.folder().into())?);
        Ok(Self { options, maps, config, sweeper })
    }

    pub fn is_serving(&self) -> bool {
        self.config.flags().contains(ConfigFlags::PROGRAMMED)
    }

    pub fn node(&mut self, view: &NodeView, addresses: AddrPair, sees_pod_hooks: bool) -> Result<usize> {
        let changed = peers::set_list(&self.maps, RangeKey::PODS, self.options.pod_ranges(view))?;
        let (before, dsr_port) = (self.config.flags(), Port::new(self.options.dsr_port));
        let kept = ConfigFlags::PROGRAMMED | ConfigFlags::ADOPTS_FLOWS | ConfigFlags::WATCHING_PEERS;
        let flags = before & kept | self.options.flags(view, sees_pod_hooks);
        let sockets = ConfigFlags::BALANCE_HOST_SOCKETS | ConfigFlags::BALANCE_POD_SOCKETS;
        if self.is_serving() && (flags - before).intersects(sockets) {
            // The hooks would give a new backend to sockets that have been using the packet path.
            self.inherit();
        }
        self.config.update(|config| (config.flags, config.node, config.dsr_port) = (flags, addresses, dsr_port))?;
        Ok(changed)
    }

    pub fn peers(&mut self, view: &NodeView) -> Result<usize> {
        if !view.peers_listed() {
            return Ok(0);
        }
        // Where DSR is the default, the other nodes have had their lists since they started.
        if self.options.forwarding == Forwarding::Snat && self.maps.nodes.count()? == 0 {
            self.maps.control.put(&control::DSR_STARTING_UNTIL, &maps::now().wrapping_add(DSR_START))?;
        }
        peers::write(&mut self.maps, view)
    }

    pub fn apply(&mut self, plan: &Plan, summary: Summary) -> Result<usize> {
        if plan.is_empty() {
            return Ok(0);
        }
        self.config.set_summary(summary)?;
        // A Service can pass from kube-proxy to a running agent by its label.
        if plan.may_take_kernel_flows && self.is_serving() && self.options.mode == Mode::Coexist {
            self.inherit();
        }
        failover::forget_failures(&self.maps, &plan.readmitted)?;
        let result = plan.apply(&mut self.maps.services);
        // Another pod may get the address.
        self.maps.health.delete_all(&plan.removed_members())?;
        if plan.disturbs_udp {
            self.disturb_udp(&plan.removed_frontends())?;
        }
        result.map(|()| plan.len())
    }

    /// Has every UDP flow's backend checked again.
    pub fn disturb_udp(&mut self, removed_frontends: &[FrontendKey]) -> Result<()> {
        self.sweeper.request(removed_frontends);
        self.config.next_epoch()
    }

    /// Opens the maps afresh, since `shunt drain --undo` writes this one too.
    pub fn inherit(&self) -> usize {
        let inherited = Maps::open(self.maps.folder()).and_then(|mut maps| kernel_flows::inherit(&mut maps, false));
        inherited
            .inspect_err(|error| tracing::warn!("UDP flows under kube-proxy may change backend: {error:#}"))
            .unwrap_or(0)
    }

    pub fn forget_ended_kernel_flows(&self) -> Result<()> {
        let mut maps = Maps::open(self.maps.folder())?;
        if maps.inherited.count()? > 0 {
            kernel_flows::inherit(&mut maps, true)?;
        }
        Ok(())
    }
}
