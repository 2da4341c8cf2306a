//! Writes Services and the node's settings to the maps, with what must come before and after each write.

use anyhow::Result;
use shunt_common::{
    Port,
    node::{AddrPair, ConfigFlags, control},
    service::{Algorithm, Frontend, FrontendFlags, FrontendKey, RangeKey},
    time,
};
use shunt_services::NodeView;

use super::config::ConfigWriter;
use crate::datapath::{
    failover::Failover,
    flows::{conntrack::Room, kernel_flows, permits::Permits, sweeper::Sweeper},
    kernel::{affinity, maps::Maps},
    load::Loaded,
    options::{Forwarding, Options, Routing},
    services::{
        netfilter::Netfilter,
        peers,
        plan::{Plan, Summary},
    },
    sizes::Sizes,
};

/// How long another node may take to list the Nodes, if it does not say that it has.
const DSR_START: time::Ticks = time::seconds(3);

/// Each method that returns a number returns how many entries it changed.
pub struct Writer {
    pub options: Options,
    pub maps: Maps,
    pub config: ConfigWriter,
    pub sweeper: Sweeper,
    pub failover: Failover,
    pub netfilter: Netfilter,
    room: Room,
    sizes: Sizes,
    _permits: Permits,
}

impl Writer {
    pub fn new(options: Options, scope: &str, maps: Maps, netfilter: Netfilter, loaded: &Loaded) -> Result<Self> {
        let (config, sweeper) = (ConfigWriter::open(maps.folder())?, Sweeper::start(maps.folder().into())?);
        let failover = Failover::start(&maps, scope)?;
        let _permits = Permits::start(maps.folder())?;
        let (room, sizes) = (loaded.room.clone(), loaded.sizes);
        Ok(Self { options, maps, config, sweeper, failover, netfilter, room, sizes, _permits })
    }

    pub fn is_serving(&self) -> bool {
        self.config.flags().contains(ConfigFlags::PROGRAMMED)
    }

    pub fn node(&mut self, view: &NodeView, addresses: AddrPair, sees_pod_hooks: bool) -> Result<usize> {
        let changed = peers::set_list(&self.maps.services.ranges, RangeKey::PODS, self.options.pod_ranges(view))?;
        let (before, dsr_port) = (self.config.flags(), Port::new(self.options.dsr_port));
        let kept = ConfigFlags::PROGRAMMED
            | ConfigFlags::SEES_MID_STREAM
            | ConfigFlags::HAS_PORT_RANGES
            | ConfigFlags::WATCHING_PEERS;
        let flags = before & kept | self.options.flags(view, sees_pod_hooks);
        self.config.update(|config| (config.flags, config.node, config.dsr_port) = (flags, addresses, dsr_port))?;
        self.netfilter.follow_node(&self.maps)?;
        Ok(changed)
    }

    pub fn peers(&mut self, view: &NodeView) -> Result<usize> {
        if !view.peers_listed() {
            return Ok(0);
        }
        // The other nodes have their lists already if DSR is the default, or was in use before this node started.
        if self.is_serving() && self.options.forwarding == Forwarding::Snat && self.maps.nodes.count()? == 0 {
            self.maps.control.lease(control::DSR_STARTING_UNTIL, DSR_START)?;
        }
        peers::write(&mut self.maps, view)
    }

    pub fn apply(&mut self, plan: &Plan, summary: Summary) -> Result<usize> {
        if plan.is_empty() {
            return Ok(0);
        }
        self.config.set_summary(summary)?;
        let result = self.write(plan);
        self.failover.follow(&self.maps, plan)?;
        if plan.disturbs_udp {
            self.disturb_udp(&plan.removed_frontends())?;
        }
        result.map(|()| plan.len())
    }

    /// nftables gets each backend before a program can name it, and each frontend before a program can find it.
    fn write(&mut self, plan: &Plan) -> Result<()> {
        let frontends = plan.changed_frontends();
        let is_tracked = |one: &Frontend| one.has(FrontendFlags::DSR) || one.algorithm == Algorithm::LEAST_CONNECTIONS;
        if frontends.values().flatten().any(is_tracked) {
            self.room.ensure()?;
        }
        if frontends.values().flatten().any(|one| one.affinity != 0) {
            affinity::make_room(&mut self.maps.flows.affinity, self.sizes.affinity)?;
        }
        self.netfilter.add_backends(&mut self.maps, plan, |maps| plan.prepare(&mut maps.services))?;
        self.netfilter.set_frontends(&self.maps, &frontends)?;
        plan.switch(&mut self.maps.services)
    }

    /// Has every UDP flow's backend checked again.
    pub fn disturb_udp(&mut self, removed_frontends: &[FrontendKey]) -> Result<()> {
        // Otherwise a program could give a swept flow its old backend again.
        let result = self.config.next_epoch();
        self.sweeper.request(removed_frontends);
        result
    }

    /// Keeps the UDP flows that the kernel carries from being taken for new ones.
    pub fn note_kernels_flows(&self) {
        if self.options.routing == Routing::Direct
            && let Err(error) = kernel_flows::note_udp(&self.maps)
        {
            tracing::warn!("UDP flows under kube-proxy may change backend: {error:#}");
        }
    }
}
