//! Keeps the nftables table and the `backend_ids` map in step with the Service maps.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    hash::{BuildHasher, RandomState},
    io,
    net::IpAddr,
    os::fd::{AsFd, OwnedFd},
    panic::resume_unwind,
    thread,
};

use anyhow::{Context, Result};
use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};
use shunt_common::{
    Addr, AddrPort,
    node::{AddressFlags, ConfigFlags, control},
    service::{Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, PortId, RangeKey},
};

use super::{
    fallback::{Chooser, Fallback},
    ids::Ids,
    ranges::PortRanges,
    rules::{self, LOOPBACK, Settings},
    sets::Element,
    wire::{Connection, Edits},
};
use crate::{
    datapath::{
        kernel::maps::Maps,
        options::{ExternalPath, Mode, Options, PodDetector, SocketLb},
        services::{ejections::Ejections, plan::Plan},
    },
    netlink,
    node::tc,
};

const BE_LIBERAL: &str = "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal";
const CANNOT_WRITE: &str = "cannot write shunt's nftables table";
const NO_NAT: &str = "this kernel has no nftables NAT, which shunt needs: load the modules nf_tables, nft_chain_nat, \
                      nft_nat, nft_masq, nft_ct, nft_numgen and nft_reject_inet";

/// `None` removes one.
type Frontends = BTreeMap<FrontendKey, Option<Frontend>>;

pub struct Netfilter {
    connection: Connection,
    /// Hears of other people's changes to any table.
    events: Socket,
    /// Of the table as it was last made or mended.
    handle: Option<Vec<u8>>,
    has_missed_events: bool,
    settings: Settings,
    /// kube-proxy would have been in its iptables mode.
    follows_iptables_mode: bool,
    chooser: Chooser,
    /// `None` until a frontend needs the DSR chains; then, why the kernel has refused them.
    dsr: Option<Result<(), String>>,
    ids: Ids,
    ranges: PortRanges,
    /// These three are what the table holds.
    fallbacks: HashMap<FrontendKey, Fallback>,
    hairpins: HashSet<Addr>,
    node_addresses: BTreeSet<Addr>,
}

impl Netfilter {
    /// Changes nothing. Follow with [`Self::reconcile`].
    pub fn open(scope: &str, options: &Options) -> Result<Self> {
        let connection = Connection::open(super::table_name(scope)).context(NO_NAT)?;
        let events = netlink::subscribe(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?;
        netlink::ignore_sender(&events, connection.port_id()?)?;
        let pod_devices = match &options.pod_detector {
            PodDetector::BridgeInterface(name) => Some(name.clone()),
            PodDetector::InterfaceNamePrefix(prefix) => Some(format!("{prefix}*")),
            PodDetector::ClusterCidr(_) | PodDetector::NodeCidr => None,
        };
        let settings = Settings {
            pod_devices,
            devices: options.devices.clone(),
            exclude_devices: options.exclude_devices.clone(),
            serves_outside: options.external_path == ExternalPath::Bpf,
            dsr_port: options.dsr_port,
            ..Settings::default()
        };
        let is_tcp_rare = options.socket_lb != SocketLb::Off && (tc::has_tcx() || options.pod_device_wait.is_zero());
        let chooser = Chooser { is_tcp_rare, masquerades_all: options.masquerade_all, ..Chooser::default() };
        let (handle, has_missed_events, dsr, ids, ranges, fallbacks, hairpins, node_addresses) = Default::default();
        Ok(Self {
            connection,
            events,
            handle,
            has_missed_events,
            settings,
            follows_iptables_mode: options.drop_invalid && options.mode == Mode::Replace,
            chooser,
            dsr,
            ids,
            ranges,
            fallbacks,
            hairpins,
            node_addresses,
        })
    }

    /// Has the kernel try the rules out, so that an upgrade does not begin where it cannot end.
    pub fn check_kernel(&self) -> Result<()> {
        explain(self.connection.rehearse(&rules::chains(&self.settings, false)))
    }

    /// The netlink sender of the agent's own changes.
    pub fn port_id(&self) -> io::Result<u32> {
        self.connection.port_id()
    }

    /// Readable when [`Self::was_changed`] has something to look at.
    pub fn events(&self) -> io::Result<OwnedFd> {
        self.events.as_fd().try_clone_to_owned()
    }

    /// Whether someone else has changed the table since the last call.
    pub fn was_changed(&mut self) -> bool {
        let mut was_changed = false;
        let is_complete =
            netlink::read_events(&self.events, |event| was_changed |= self.connection.is_about_table(&event));
        self.has_missed_events |= !is_complete;
        was_changed || !is_complete && self.connection.table_handle() != self.handle
    }

    /// The socket hooks are gone. Follow with [`Self::reconcile`].
    pub fn choose_for_all_sockets(&mut self) {
        self.chooser.is_tcp_rare = false;
    }

    pub fn serves_dsr(&self) -> bool {
        self.dsr.is_some()
    }

    pub fn dsr_error(&self) -> Option<String> {
        self.dsr.clone()?.err()
    }

    /// Makes the whole table right, whatever it holds. Returns how many elements that changed.
    pub fn reconcile(&mut self, maps: &mut Maps) -> Result<usize> {
        maps.backend_ids.repair_pin()?;
        self.has_missed_events = false;
        self.chooser.salt = maps.flows.read_settings()?.secret;
        self.node_addresses = self.read_node(maps)?;
        self.write_rules(maps)?;
        self.handle = self.connection.table_handle();

        let (backends, hairpins) = read_members(maps)?;
        let mut ids: HashMap<_, _> = maps.backend_ids.entries()?.into_iter().collect();
        ids.values().for_each(|id| self.ids.skip_to(*id));
        let lacking: Vec<_> = backends.into_iter().filter(|backend| !ids.contains_key(backend)).collect();
        let new = self.ids.take(maps, lacking.len())?;
        maps.backend_ids.put_all(&lacking, &new)?;
        ids.extend(lacking.into_iter().zip(new));
        self.hairpins = hairpins;

        // Hashes stand for the elements, of which there may be very many.
        let (hasher, mut unwanted) = (RandomState::new(), HashSet::new());
        self.connection.scan(|element| _ = unwanted.insert(hasher.hash_one(element)))?;
        let before = std::mem::take(&mut self.fallbacks);
        let mut frontends = maps.services.frontends.entries()?;
        self.ranges = PortRanges::default();
        frontends.iter().for_each(|(key, _)| _ = self.ranges.note(key, true));
        self.ranges.settle(&self.chooser.own_addresses);
        frontends.retain(|(key, _)| self.ranges.is_served(key));
        for (key, frontend) in frontends {
            self.prepare_for(maps, &frontend)?;
            let is_written = |element: &Element| {
                before.get(&key).map_or(unwanted.contains(&hasher.hash_one(element)), |old| {
                    old.elements(&key).any(|one| one == *element)
                })
            };
            self.fallbacks.insert(key, self.chooser.fallback(maps, (&key, &frontend), is_written)?);
        }
        let wanted = (ids.iter().map(|(backend, id)| Element::backend(*id, *backend)))
            .chain(self.hairpins.iter().map(Element::hairpin))
            .chain(self.node_addresses.iter().flat_map(Element::node_address))
            .chain(self.fallbacks.iter().flat_map(|(key, fallback)| fallback.elements(key)));
        let missing: Vec<_> = wanted.filter(|element| !unwanted.remove(&hasher.hash_one(element))).collect();
        let mut stale = HashMap::new();
        if !unwanted.is_empty() {
            let is_stale = |element: &Element| unwanted.contains(&hasher.hash_one(element));
            self.connection.scan(|one| stale.extend(is_stale(&one).then(|| ((one.set, one.key.clone()), one))))?;
        }
        let (mut edits, changed) = (Edits::default(), missing.len() + stale.len());
        // A stale range could overlap a missing one.
        stale.extract_if(|(set, _), _| set.is_ranged()).for_each(|(_, element)| edits.remove(&element));
        for element in missing {
            stale.remove(&(element.set, element.key.clone())).inspect(|old| edits.remove(old));
            edits.add(&element);
            self.connection.send_if_full(&mut edits).context(CANNOT_WRITE)?;
        }
        for element in stale.values() {
            edits.remove(element);
            self.connection.send_if_full(&mut edits).context(CANNOT_WRITE)?;
        }
        self.connection.send(edits).context(CANNOT_WRITE)?;
        self.ranges.write_index(&maps.port_ranges)?;
        Ok(changed)
    }

    /// Removes the chains of an earlier release or of an earlier need. Its programs must be gone.
    pub fn remove_other_chains(&self) -> Result<()> {
        let mut kept = rules::chains(&self.settings, false);
        kept.extend(rules::dsr_chains(&self.settings).into_iter().filter(|_| self.dsr.is_some()));
        self.connection.remove_chains_but(&kept).context(CANNOT_WRITE)
    }

    /// Takes the node's settings from the maps. Returns the addresses that serve NodePorts.
    fn read_node(&mut self, maps: &Maps) -> Result<BTreeSet<Addr>> {
        let is_liberal = || fs::read_to_string(BE_LIBERAL).is_ok_and(|value| value.trim() != "0");
        self.settings.drops_invalid = self.follows_iptables_mode && !is_liberal();
        self.settings.has_port_ranges |= maps.read_config()?.flags.contains(ConfigFlags::HAS_PORT_RANGES);
        let mut pods = BTreeSet::new();
        maps.services.ranges.scan(|key, _| pods.extend((key.list() == RangeKey::PODS).then(|| key.prefix())))?;
        self.settings.pod_ranges =
            pods.into_iter().flat_map(|(addr, len)| ipnet::IpNet::new(addr.into(), len)).collect();
        self.chooser.pod_ranges.clone_from(&self.settings.pod_ranges);

        let mut addresses: BTreeMap<_, _> = maps.devices.addresses.entries()?.into_iter().collect();
        // Each pod's device has one, and no client uses it.
        addresses.retain(|addr, _| !matches!(IpAddr::from(*addr), IpAddr::V6(v6) if v6.is_unicast_link_local()));
        self.chooser.own_addresses = addresses.keys().copied().collect();
        addresses.retain(|_, flags| flags.contains(AddressFlags::NODE_PORTS));
        let range = |(addr, flags): (Addr, AddressFlags)| {
            if flags.contains(AddressFlags::LOOPBACK_RANGE) { LOOPBACK } else { IpAddr::from(addr).into() }
        };
        self.settings.loopback = addresses.extract_if(.., |addr, _| addr.is_loopback()).map(range).collect();
        Ok(addresses.into_keys().collect())
    }

    /// Follows a change of the node's addresses or pod ranges in the maps.
    pub fn follow_node(&mut self, maps: &Maps) -> Result<()> {
        let (settings, own_addresses) = (self.settings.clone(), self.chooser.own_addresses.clone());
        let (addresses, mut edits) = (self.read_node(maps)?, Edits::default());
        if self.settings != settings {
            self.write_rules(maps)?;
        }
        self.node_addresses.difference(&addresses).flat_map(Element::node_address).for_each(|one| edits.remove(&one));
        addresses.difference(&self.node_addresses).flat_map(Element::node_address).for_each(|one| edits.add(&one));
        self.node_addresses = addresses;
        self.connection.send(edits).context(CANNOT_WRITE)?;
        let mut guarded = BTreeMap::new();
        if self.chooser.own_addresses != own_addresses || self.settings != settings {
            for (key, _) in self.fallbacks.iter().filter(|(_, fallback)| fallback.is_guarded()) {
                guarded.insert(*key, maps.services.frontends.get(key)?);
            }
            self.settle_ranges(maps, &guarded)?;
        }
        self.set_frontends(maps, &guarded)
    }

    /// Follows a change of the `ejected` map. `ports` have a backend that is new in it.
    pub fn follow_ejections(&mut self, maps: &Maps, ports: &HashSet<PortId>) -> Result<()> {
        self.chooser.ejections = Ejections::read(maps)?;
        let mut changed = BTreeMap::new();
        maps.services.frontends.scan(|key, frontend| {
            if ports.contains(&frontend.id) || self.fallbacks.get(key).is_some_and(|fallback| fallback.avoids_some) {
                changed.insert(*key, Some(*frontend));
            }
        })?;
        self.set_frontends(maps, &changed)
    }

    fn write_rules(&mut self, maps: &Maps) -> Result<()> {
        explain(self.connection.define(&rules::chains(&self.settings, maps.read_control(control::DRAINING)? != 0)))?;
        // An earlier agent's DSR flows go on asking netfilter, whatever the Services say now.
        let uses_dsr = self.dsr.is_some() || maps.read_control(control::DSR_RULES)? != 0;
        if uses_dsr { self.write_dsr_rules(maps) } else { Ok(()) }
    }

    /// On a kernel that lacks a part of them, DSR Services get SNAT.
    fn write_dsr_rules(&mut self, maps: &Maps) -> Result<()> {
        let defined = match self.connection.define(&rules::dsr_chains(&self.settings)) {
            Err(error) if is_lacking(&error) => Err(error.to_string()),
            other => Ok(other.context(CANNOT_WRITE)?),
        };
        maps.control.put(&control::DSR_RULES, &defined.is_ok().into())?;
        self.dsr = Some(defined);
        Ok(())
    }

    fn prepare_for(&mut self, maps: &Maps, frontend: &Frontend) -> Result<()> {
        if frontend.has(FrontendFlags::PORT_RANGE) && !std::mem::replace(&mut self.settings.has_port_ranges, true) {
            self.write_rules(maps)?;
        }
        if frontend.has(FrontendFlags::DSR) && self.dsr.is_none() { self.write_dsr_rules(maps) } else { Ok(()) }
    }

    /// Gives ids to the plan's new members. It calls `next` as soon as no program could name one that the table lacks.
    pub fn add_backends(
        &mut self,
        maps: &mut Maps,
        plan: &Plan,
        next: impl FnOnce(&mut Maps) -> Result<()>,
    ) -> Result<()> {
        let (members, mut lacking) = (plan.written_members(), Vec::new());
        for backend in BTreeSet::from_iter(members.iter().map(Backend::address)) {
            lacking.extend(maps.backend_ids.get(&backend)?.is_none().then_some(backend));
        }
        let ids = self.ids.take(maps, lacking.len())?;
        let local = members.iter().filter(|member| member.flags.contains(BackendFlags::LOCAL));
        let hairpins =
            local.filter(|member| self.hairpins.insert(member.addr)).map(|member| Element::hairpin(&member.addr));
        let elements = ids.iter().zip(&lacking).map(|(id, backend)| Element::backend(*id, *backend)).chain(hairpins);
        let write_table = || self.connection.add_all(elements).context(CANNOT_WRITE);
        let write_maps = || maps.backend_ids.put_all(&lacking, &ids).and_then(|()| next(maps));
        if plan.changes_served_ports {
            return write_table().and_then(|()| write_maps());
        }
        // No program finds a new port before its frontends are written, so a start can use two CPUs.
        thread::scope(|scope| {
            let table = thread::Builder::new().name("nftables".into()).spawn_scoped(scope, write_table)?;
            write_maps().and(table.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    /// Writes or removes these frontends, whose backends must be in the maps.
    pub fn set_frontends(&mut self, maps: &Maps, frontends: &Frontends) -> Result<()> {
        if frontends.iter().filter(|(key, frontend)| self.ranges.note(key, frontend.is_some())).count() > 0 {
            self.settle_ranges(maps, frontends)?;
        }
        self.write_frontends(maps, frontends)
    }

    /// Writes or removes the ranges whose turn has come or gone. `latest` are ahead of the maps.
    fn settle_ranges(&mut self, maps: &Maps, latest: &Frontends) -> Result<()> {
        let (mut gone, mut come) = (Frontends::new(), Frontends::new());
        for key in self.ranges.settle(&self.chooser.own_addresses) {
            match (self.ranges.is_served(&key), latest.get(&key)) {
                (false, _) => gone.insert(key, None),
                (true, Some(frontend)) => come.insert(key, *frontend),
                (true, None) => come.insert(key, maps.services.frontends.get(&key)?),
            };
        }
        self.write_frontends(maps, &gone)?;
        self.write_frontends(maps, &come)?;
        Ok(self.ranges.write_index(&maps.port_ranges)?)
    }

    fn write_frontends(&mut self, maps: &Maps, frontends: &Frontends) -> Result<()> {
        let mut edits = Edits::default();
        for (key, frontend) in frontends {
            let frontend = frontend.as_ref().filter(|_| self.ranges.is_served(key));
            let mut old: HashSet<_> = self.fallbacks.get(key).iter().flat_map(|old| old.elements(key)).collect();
            if let Some(frontend) = frontend {
                self.prepare_for(maps, frontend)?;
                let new = self.chooser.fallback(maps, (key, frontend), |element| old.contains(element))?;
                new.elements(key).filter(|element| !old.remove(element)).for_each(|element| edits.add(&element));
                self.fallbacks.insert(*key, new);
            } else {
                self.fallbacks.remove(key);
            }
            old.iter().for_each(|element| edits.remove(element));
            self.connection.send_if_full(&mut edits).context(CANNOT_WRITE)?;
        }
        self.connection.send(edits).context(CANNOT_WRITE)
    }

    /// Removes the ids of backends that no Service has any more. Returns whether all is well, as far as is known.
    pub fn tidy(&mut self, maps: &Maps) -> Result<bool> {
        let ((mut backends, hairpins), mut unused, mut edits) = (read_members(maps)?, Vec::new(), Edits::default());
        maps.backend_ids.scan(|backend, id| unused.extend((!backends.remove(backend)).then_some((*backend, *id))))?;
        maps.backend_ids.delete_all(&Vec::from_iter(unused.iter().map(|(backend, _)| *backend)))?;
        let gone = self.hairpins.extract_if(|addr| !hairpins.contains(addr)).map(|addr| Element::hairpin(&addr));
        for element in unused.into_iter().map(|(backend, id)| Element::backend(id, backend)).chain(gone) {
            edits.remove(&element);
            self.connection.send_if_full(&mut edits).context(CANNOT_WRITE)?;
        }
        self.connection.send(edits).context(CANNOT_WRITE)?;
        Ok(backends.is_empty() && !self.has_missed_events)
    }
}

/// Every Service's backends, and the addresses of those on this node.
fn read_members(maps: &Maps) -> io::Result<(HashSet<AddrPort>, HashSet<Addr>)> {
    let (mut backends, mut local) = (HashSet::new(), HashSet::new());
    maps.services.members.scan(|key, member| {
        backends.insert(key.address);
        local.extend(member.flags.contains(BackendFlags::LOCAL).then_some(key.address.addr));
    })?;
    Ok((backends, local))
}

/// nftables answers an expression that it has no module for with `ENOENT`.
fn is_lacking(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound || netlink::is_unsupported(error)
}

fn explain(defined: io::Result<()>) -> Result<()> {
    let reason = if defined.as_ref().is_err_and(is_lacking) { NO_NAT } else { CANNOT_WRITE };
    defined.context(reason)
}
