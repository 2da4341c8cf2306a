//! The pinned maps, opened by their types. The agent and the commands that look inside it share these.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytemuck::Pod;
use nix::time::{ClockId, clock_gettime};
use shunt_common::{
    Addr, Peer,
    flow::{Flow, TCP_TABLE, TimedFlow, Tuple, UDP_TABLE},
    node::{AddrPair, AddressFlags, Config, Device, Inherited},
    report::Counters,
    routing::Routing,
    service::{
        Affinity, AffinityKey, Backend, BackendFlags, Frontend, FrontendKey, FrontendKind, MemberKey, NodeId, Page,
        PortId, PortInfo, RangeKey, SlotKey,
    },
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    bpf::{Bytecode, Map, Table, sys},
    sizes::Sizes,
};

/// The size at which a table that grows with use begins.
const FIRST_CAPACITY: u32 = 4096;

/// The maps that the planner writes.
pub struct ServiceMaps {
    pub frontends: Table<FrontendKey, Frontend>,
    pub backends: Table<SlotKey, Backend>,
    pub pages: Table<SlotKey, Page>,
    pub members: Table<MemberKey, Backend>,
    pub ports: Table<PortId, PortInfo>,
    pub ranges: Map<RangeKey, u32>,
}

/// The maps that follow the node's devices.
pub struct DeviceMaps {
    pub devices: Table<u32, Device>,
    pub addresses: Table<Addr, AddressFlags>,
}

/// The maps that the programs write.
pub struct FlowMaps {
    /// Established TCP and SCTP flows.
    pub tcp: Table<Tuple, TimedFlow>,
    pub udp: Table<Tuple, TimedFlow>,
    /// Also holds lapsed entries, and stale copies of established ones.
    pub new: Table<Tuple, Flow>,
    pub affinity: Table<AffinityKey, Affinity>,
}

/// One agent's maps. A table may be replaced by a bigger one at any time, so only its writer may keep it open.
pub struct Maps {
    pub services: ServiceMaps,
    pub devices: DeviceMaps,
    pub flows: FlowMaps,
    pub nodes: Table<NodeId, AddrPair>,
    pub inherited: Table<Tuple, Inherited>,
    pub config: Map<u32, Config>,
    /// Indexed by the constants in [`shunt_common::node::control`].
    pub control: Map<u32, u32>,
    counters: Map<u32, Counters>,
    folder: PathBuf,
}

fn table<K: Pod, V: Pod>(folder: &Path, name: &str) -> Result<Table<K, V>> {
    Table::open(folder, name, name, 0)
}

impl DeviceMaps {
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { devices: table(folder, "devices")?, addresses: table(folder, "addresses")? })
    }
}

impl Maps {
    /// Makes every map, in a folder that appears only once it is complete.
    pub fn create(folder: &Path, bytecode: &Bytecode, sizes: &Sizes) -> Result<()> {
        let draft = folder.with_file_name("draft");
        let _ = fs::remove_dir_all(&draft);
        fs::create_dir_all(&draft)?;
        bytecode.create_maps(&draft, |name| match name {
            "flows" => vec![("tcp_flows".into(), 2 * sizes.tcp_flows), ("udp_flows".into(), 2 * sizes.udp_flows)],
            "new_flows" => vec![(name.into(), 2 * sizes.new_flows)],
            "affinity" => vec![(name.into(), sizes.affinity)],
            "frontends" | "backends" | "members" | "ports" => vec![(name.into(), FIRST_CAPACITY)],
            _ => vec![(name.into(), FIRST_CAPACITY / 16)],
        })?;
        Ok(fs::rename(draft, folder)?)
    }

    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            services: ServiceMaps {
                frontends: table(folder, "frontends")?,
                backends: table(folder, "backends")?,
                pages: table(folder, "pages")?,
                members: table(folder, "members")?,
                ports: table(folder, "ports")?,
                ranges: Map::open(&folder.join("ranges"))?,
            },
            devices: DeviceMaps::open(folder)?,
            flows: FlowMaps {
                tcp: Table::open(folder, "tcp_flows", "flows", TCP_TABLE)?,
                udp: Table::open(folder, "udp_flows", "flows", UDP_TABLE)?,
                new: table(folder, "new_flows")?,
                affinity: table(folder, "affinity")?,
            },
            nodes: table(folder, "nodes")?,
            inherited: table(folder, "inherited")?,
            config: Map::open(&folder.join("config"))?,
            control: Map::open(&folder.join("control"))?,
            counters: Map::open(&folder.join("counters"))?,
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

    /// The first release's datapath has no such map, and acts as if it were empty.
    pub fn read_routing(&self) -> Result<Routing> {
        let pin = self.folder.join("routing");
        Ok(if pin.exists() { Map::<u32, Routing>::open(&pin)?.get(&0)? } else { None }.unwrap_or_default())
    }

    /// The totals over all CPUs.
    pub fn read_counters(&self) -> io::Result<Counters> {
        let mut total = Counters::default();
        let sums: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut total));
        for cpu in self.counters.get_per_cpu(&0)? {
            sums.iter_mut().zip(bytemuck::cast_slice::<_, u64>(&[cpu])).for_each(|(sum, count)| *sum += count);
        }
        Ok(total)
    }

    /// `events` or `wakeups`. A ring buffer can have only one reader.
    pub fn ring(&self, name: &str) -> Result<aya::maps::RingBuf<aya::maps::MapData>> {
        let map = aya::maps::MapData::from_fd(self.open_other(name)?)?;
        Ok(aya::maps::Map::RingBuf(map).try_into()?)
    }

    pub fn open_other(&self, name: &str) -> Result<OwnedFd> {
        sys::open_pinned(&self.folder.join(name)).with_context(|| format!("cannot open the map {name}"))
    }

    /// The frontend that the programs find for a destination, with its key.
    pub fn find_frontend(&self, to: Peer, proto: Proto) -> io::Result<Option<(FrontendKey, Frontend)>> {
        let mut on_node = self.devices.addresses.get(&to.addr)?;
        if on_node.is_none() && to.addr.is_v4() && to.addr.is_loopback() {
            let localhost = self.devices.addresses.get(&Addr::LOCALHOST)?;
            on_node = localhost.filter(|flags| flags.contains(AddressFlags::LOOPBACK_RANGE));
        }
        let key = FrontendKey::new(to.addr, to.port, proto);
        if let Some(frontend) = self.services.frontends.get(&key)? {
            let is_left_alone =
                to.addr.is_unspecified() || frontend.kind == FrontendKind::CLUSTER_IP && on_node.is_some();
            return Ok((!is_left_alone).then_some((key, frontend)));
        }
        if !on_node.is_some_and(|flags| flags.contains(AddressFlags::NODE_PORTS)) {
            return Ok(None);
        }
        let key = FrontendKey::new(to.addr.unspecified(), to.port, proto);
        Ok(self.services.frontends.get(&key)?.map(|frontend| (key, frontend)))
    }

    pub fn is_serving(&self, id: PortId, peer: Peer) -> io::Result<bool> {
        let member = self.services.members.get(&MemberKey { id, peer })?;
        Ok(member.is_some_and(|member| member.flags.contains(BackendFlags::SERVING)))
    }
}

/// The time on the programs' clock.
pub fn now() -> Ticks {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).map(std::time::Duration::from).unwrap_or_default();
    time::from_nanos(now.as_nanos() as u64)
}
