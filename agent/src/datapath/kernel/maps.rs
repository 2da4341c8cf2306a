//! The pinned maps, opened by their types. The agent and the commands that look inside it share these.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{MapData, PerCpuArray, RingBuf};
use nix::time::{ClockId, clock_gettime};
use shunt_common::{
    Addr, AddrPort,
    conntrack::{Entry, Settings, TicketKey, TicketPage, Timeouts, Usage},
    failover::{Ejection, Target},
    flow::Tuple,
    health::Health,
    netfilter::BackendId,
    node::{AddrPair, AddressFlags, Config, Device, PortRange, control},
    policy::{self, Tables},
    progress::Progress,
    recent::Recent,
    report::Counters,
    routing::{Routing, RoutingFlags},
    service::{
        Affinity, AffinityKey, Backend, BackendFlags, Frontend, FrontendKey, MemberKey, NodeId, Page, PortBlock,
        PortId, PortInfo, RangeKey, SlotKey, Spares,
    },
    shortcut::Permit,
    time::{self, Ticks},
    wire::Proto,
};

use super::bpf::{Map, Plain, ResizableMap};

/// The maps that the planner writes.
pub struct ServiceMaps {
    pub frontends: ResizableMap<FrontendKey, Frontend>,
    pub backends: ResizableMap<SlotKey, Backend>,
    pub pages: ResizableMap<SlotKey, Page>,
    pub members: ResizableMap<MemberKey, Backend>,
    pub ports: ResizableMap<PortId, PortInfo>,
    pub spares: ResizableMap<PortId, Spares>,
    pub ranges: Map<RangeKey, u32>,
}

/// The maps that follow the node's devices.
pub struct DeviceMaps {
    pub devices: ResizableMap<u32, Device>,
    pub addresses: ResizableMap<Addr, AddressFlags>,
}

/// The maps that the programs write.
pub struct FlowMaps {
    pub conntrack: ResizableMap<Tuple, Entry>,
    pub tickets: ResizableMap<TicketKey, TicketPage>,
    /// By quota.
    pub usage: Map<u32, Usage>,
    pub settings: Map<u32, Settings>,
    pub timeouts: Map<u32, Timeouts>,
    pub server_filter: Map<u32, u32>,
    pub untranslated: Map<Tuple, Ticks>,
    pub recent: Map<Tuple, Recent>,
    pub permits: Map<Tuple, Permit>,
    pub progress: Map<u32, Progress>,
    pub affinity: ResizableMap<AffinityKey, Affinity>,
}

/// One agent's maps. A table may be replaced by a bigger one at any time, so only its writer may keep it open.
pub struct Maps {
    pub services: ServiceMaps,
    pub devices: DeviceMaps,
    pub flows: FlowMaps,
    pub health: Map<MemberKey, Health>,
    pub ejected: Map<Target, Ejection>,
    pub avoided: Map<u64, Ticks>,
    pub nodes: ResizableMap<NodeId, AddrPair>,
    pub backend_ids: ResizableMap<AddrPort, BackendId>,
    pub port_ranges: Map<PortBlock, PortRange>,
    pub config: Map<u32, Config>,
    /// Indexed by the constants in [`shunt_common::node::control`].
    pub control: Map<u32, u32>,
    routing: Map<u32, Routing>,
    counters: PerCpuArray<MapData, Plain<Counters>>,
    folder: PathBuf,
}

impl ServiceMaps {
    pub fn repair_pins(&self) -> Result<()> {
        self.frontends.repair_pin()?;
        self.backends.repair_pin()?;
        self.pages.repair_pin()?;
        self.members.repair_pin()?;
        self.spares.repair_pin()?;
        self.ports.repair_pin()
    }
}

impl FlowMaps {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            conntrack: ResizableMap::open(folder, "conntrack")?,
            tickets: ResizableMap::open(folder, "tickets")?,
            usage: Map::open(&folder.join("flow_usage"))?,
            settings: Map::open(&folder.join("flow_settings"))?,
            timeouts: Map::open(&folder.join("timeouts"))?,
            server_filter: Map::open(&folder.join("server_filter"))?,
            untranslated: Map::open(&folder.join("untranslated"))?,
            recent: Map::open(&folder.join("recent"))?,
            permits: Map::open(&folder.join("permits"))?,
            progress: Map::open(&folder.join("progress"))?,
            affinity: ResizableMap::open(folder, "affinity")?,
        })
    }

    pub fn read_settings(&self) -> io::Result<Settings> {
        Ok(self.settings.get(&0)?.unwrap_or_default())
    }

    pub fn read_timeouts(&self) -> io::Result<Timeouts> {
        Ok(self.timeouts.get(&0)?.unwrap_or(Timeouts::USUAL))
    }

    /// By quota.
    pub fn read_usage(&self) -> io::Result<[Usage; 2]> {
        Ok([self.usage.get(&0)?, self.usage.get(&1)?].map(Option::unwrap_or_default))
    }
}

impl DeviceMaps {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            devices: ResizableMap::open(folder, "devices")?,
            addresses: ResizableMap::open(folder, "addresses")?,
        })
    }
}

impl Map<u32, u32> {
    /// Starts a lease, or renews it.
    pub fn lease(&self, index: u32, term: Ticks) -> io::Result<()> {
        // Zero means none.
        self.put(&index, &now().wrapping_add(term).max(1))
    }

    /// For a counter among the control words, which only one thread writes.
    pub fn increase(&self, index: u32, count: u32) -> io::Result<()> {
        self.put(&index, &self.get(&index)?.unwrap_or(0).wrapping_add(count))
    }
}

impl Maps {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            services: ServiceMaps {
                frontends: ResizableMap::open(folder, "frontends")?,
                backends: ResizableMap::open(folder, "backends")?,
                pages: ResizableMap::open(folder, "pages")?,
                members: ResizableMap::open(folder, "members")?,
                ports: ResizableMap::open(folder, "ports")?,
                spares: ResizableMap::open(folder, "spares")?,
                ranges: Map::open(&folder.join("ranges"))?,
            },
            devices: DeviceMaps::open(folder)?,
            flows: FlowMaps::open(folder)?,
            health: Map::open(&folder.join("health"))?,
            ejected: Map::open(&folder.join("ejected"))?,
            avoided: Map::open(&folder.join("avoided"))?,
            nodes: ResizableMap::open(folder, "nodes")?,
            backend_ids: ResizableMap::open(folder, "backend_ids")?,
            port_ranges: Map::open(&folder.join("port_ranges"))?,
            config: Map::open(&folder.join("config"))?,
            control: Map::open(&folder.join("control"))?,
            routing: Map::open(&folder.join("routing"))?,
            counters: aya::maps::Map::PerCpuArray(open_data(folder, "counters")?).try_into()?,
            folder: folder.to_owned(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn read_config(&self) -> Result<Config> {
        self.config.get(&0)?.context("the config map is empty")
    }

    pub fn read_control(&self, index: u32) -> io::Result<u32> {
        Ok(self.control.get(&index)?.unwrap_or(0))
    }

    pub fn read_routing(&self) -> Result<Routing> {
        Ok(self.routing.get(&0)?.unwrap_or_default())
    }

    /// The totals over all CPUs.
    pub fn read_counters(&self) -> Result<Counters> {
        let mut total = Counters::default();
        let sums: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut total));
        for &Plain(cpu) in self.counters.get(&0, 0)?.iter() {
            sums.iter_mut().zip(bytemuck::cast_slice::<_, u64>(&[cpu])).for_each(|(sum, count)| *sum += count);
        }
        Ok(total)
    }

    /// A ring buffer can have only one reader.
    pub fn ring(&self, name: &str) -> Result<RingBuf<MapData>> {
        Ok(aya::maps::Map::RingBuf(open_data(&self.folder, name)?).try_into()?)
    }

    /// The maps as policy reads them, with the settings of this moment.
    pub fn tables(&self) -> Result<PolicyTables<'_>> {
        let (config, routing) = (self.read_config()?, self.read_routing()?.flags);
        let is_draining = self.read_control(control::DRAINING)? != 0;
        let has_dsr_rules = self.read_control(control::DSR_RULES)? != 0;
        let is_pending =
            |lease| self.read_control(lease).map(|until| time::is_pending(until, now(), control::LONGEST_LEASE));
        let has_socket_lease = is_pending(control::SOCKET_WAY_UNTIL)?;
        let is_handing_over = is_pending(control::HANDOVER_UNTIL)?;
        Ok(PolicyTables { maps: self, config, routing, is_draining, has_dsr_rules, has_socket_lease, is_handing_over })
    }

    pub fn is_serving(&self, id: PortId, address: AddrPort) -> io::Result<bool> {
        let member = self.services.members.get(&MemberKey { id, address })?;
        Ok(member.is_some_and(|member| member.flags.contains(BackendFlags::SERVING)))
    }
}

fn open_data(folder: &Path, name: &str) -> Result<MapData> {
    MapData::from_pin(folder.join(name)).with_context(|| format!("cannot open the map {name}"))
}

/// As for the programs, a lookup in an open map can only find or miss.
pub struct PolicyTables<'a> {
    maps: &'a Maps,
    config: Config,
    routing: RoutingFlags,
    is_draining: bool,
    has_dsr_rules: bool,
    has_socket_lease: bool,
    is_handing_over: bool,
}

impl PolicyTables<'_> {
    /// The frontend that the programs find for a destination, with its key.
    pub fn find_frontend(&self, to: AddrPort, proto: Proto) -> Option<(FrontendKey, Frontend)> {
        let (mut key, mut frontend) = (FrontendKey::new(to.addr, to.port, proto), bytemuck::Zeroable::zeroed());
        policy::frontend::find(self, &mut key, &mut frontend).then_some((key, frontend))
    }

    /// By its port alone: with DSR, a NodePort's address is another node's.
    pub fn find_node_port(&self, to: AddrPort, proto: Proto) -> Option<(FrontendKey, Frontend)> {
        let (mut key, mut frontend) = (FrontendKey::new(to.addr, to.port, proto), bytemuck::Zeroable::zeroed());
        policy::frontend::find_node_port(self, &mut key, &mut frontend).then_some((key, frontend))
    }
}

impl Tables for PolicyTables<'_> {
    fn config(&self) -> &Config {
        &self.config
    }

    fn routing(&self) -> RoutingFlags {
        self.routing
    }

    fn is_draining(&self) -> bool {
        self.is_draining
    }

    fn has_socket_lease(&self) -> bool {
        self.has_socket_lease
    }

    fn is_handing_over(&self) -> bool {
        self.is_handing_over
    }

    fn address(&self, addr: &Addr) -> Option<AddressFlags> {
        self.maps.devices.addresses.get(addr).ok()?
    }

    fn is_listed(&self, list: u64, addr: &Addr) -> bool {
        matches!(self.maps.services.ranges.get(&RangeKey::host(list, addr)), Ok(Some(_)))
    }

    fn node_address(&self, node: NodeId, v6: bool) -> Addr {
        self.maps.nodes.get(&node).ok().flatten().filter(|_| self.has_dsr_rules).unwrap_or_default().of(v6)
    }

    fn port_range(&self, key: &FrontendKey) -> PortRange {
        self.maps.port_ranges.get(&PortBlock::of(key)).ok().flatten().unwrap_or(PortRange::EMPTY)
    }

    fn read_frontend(&self, key: &FrontendKey, into: &mut Frontend) -> bool {
        self.maps.services.frontends.get(key).ok().flatten().map(|found| *into = found).is_some()
    }
}

/// The time on the programs' clock.
pub fn now() -> Ticks {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(std::time::Duration::from).unwrap_or_default();
    time::from_nanos(now.as_nanos() as u64)
}
