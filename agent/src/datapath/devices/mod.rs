//! Follows the node's devices and addresses, and keeps the packet programs on them.
//!
//! This has its own thread, since each attachment waits out an RCU grace period.

pub mod links;
mod roles;

use std::{
    collections::BTreeSet,
    net::IpAddr,
    os::fd::AsFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use netlink_packet_route::link::LinkFlags;
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::poll::{PollFd, PollFlags, poll};
pub use roles::pair;
use roles::{Selection, Topology};
use shunt_common::{
    flow::Side,
    node::{AddrPair, AddressFlags, DeviceFlags, LOOPBACK_IFINDEX},
};
use tokio::sync::watch;

use super::{
    Options, State, Stats,
    attach::{link::Outcome, tc::Tc},
    bpf::{Program, Programs},
    maps::DeviceMaps,
    netlink::Netlink,
};

/// No event tells of a TCX link that someone detached, so they are looked at this often.
const LINK_CHECK_MILLIS: u16 = 2000;

/// What the rest of the agent needs to know of the node's addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub all: BTreeSet<IpAddr>,
    pub node_ports: Vec<IpAddr>,
    pub node: AddrPair,
}

pub struct Devices(Arc<Mutex<Follower>>);

struct Follower {
    netlink: Netlink,
    tc: Tc,
    maps: DeviceMaps,
    programs: Arc<Programs>,
    selection: Selection,
    node_ips: Vec<IpAddr>,
    attached: BTreeSet<u32>,
    /// Devices whose failure has been logged.
    failing: BTreeSet<u32>,
    addresses: watch::Sender<Addresses>,
    stats: Arc<Stats>,
    is_stopped: bool,
}

impl Devices {
    /// Attaches to the present devices, then follows changes until dropped.
    pub fn start(
        state: &State,
        options: &Options,
        programs: Arc<Programs>,
        node_ips: Vec<IpAddr>,
        stats: Arc<Stats>,
    ) -> Result<Self> {
        let mut events = Socket::new(NETLINK_ROUTE)?;
        events.bind_auto()?;
        events.set_non_blocking(true)?;
        for group in [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR, libc::RTNLGRP_TC] {
            events.add_membership(group)?;
        }
        let mut follower = Follower {
            netlink: Netlink::open(NETLINK_ROUTE)?,
            tc: Tc::new(state)?,
            maps: DeviceMaps::open(&state.maps_dir())?,
            programs,
            selection: options.into(),
            node_ips,
            attached: BTreeSet::new(),
            failing: BTreeSet::new(),
            addresses: watch::Sender::default(),
            stats,
            is_stopped: false,
        };
        follower.reconcile()?;
        let follower = Arc::new(Mutex::new(follower));
        let weak = Arc::downgrade(&follower);
        thread::Builder::new().name("devices".into()).spawn(move || follow(&events, &weak))?;
        Ok(Self(follower))
    }

    pub fn addresses(&self) -> watch::Receiver<Addresses> {
        lock(&self.0).addresses.subscribe()
    }

    pub fn set_node_ips(&self, ips: &[IpAddr]) -> Result<()> {
        let mut follower = lock(&self.0);
        if follower.node_ips != ips {
            follower.node_ips = ips.to_vec();
            follower.reconcile()?;
        }
        Ok(())
    }

    /// Mends the attachments and both maps.
    pub fn check(&self) -> Result<()> {
        let mut follower = lock(&self.0);
        let mended = follower.reconcile()?;
        follower.stats.count_entries(mended);
        Ok(())
    }
}

impl Drop for Devices {
    /// Nothing is attached after this returns.
    fn drop(&mut self) {
        lock(&self.0).is_stopped = true;
    }
}

fn lock(follower: &Mutex<Follower>) -> MutexGuard<'_, Follower> {
    follower.lock().unwrap_or_else(PoisonError::into_inner)
}

fn follow(events: &Socket, follower: &Weak<Mutex<Follower>>) {
    let mut is_behind = false;
    loop {
        is_behind |= poll(&mut [PollFd::new(events.as_fd(), PollFlags::POLLIN)], LINK_CHECK_MILLIS) != Ok(0);
        // The events only say to look again, so an overrun loses nothing.
        while events.recv(&mut &mut [0; 64][..], 0).is_ok() {}
        let Some(follower) = follower.upgrade() else { return };
        let mut follower = lock(&follower);
        if follower.is_stopped {
            return;
        }
        if is_behind || follower.has_lost_a_program() {
            let result = follower
                .reconcile()
                .inspect_err(|error| tracing::error!("cannot follow the node's devices: {error:#}"));
            drop(follower);
            is_behind = result.is_err();
            // Lets a burst of events gather, and the main thread have the lock.
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Follower {
    fn has_lost_a_program(&self) -> bool {
        self.attached.iter().any(|&ifindex| self.tc.mechanism(ifindex, Side::EGRESS).is_none())
            || self
                .attached
                .iter()
                .any(|&ifindex| ifindex != LOOPBACK_IFINDEX && self.tc.mechanism(ifindex, Side::INGRESS).is_none())
    }

    /// Returns how many map entries it changed.
    fn reconcile(&mut self) -> Result<usize> {
        let links = links::read(&self.netlink).context("cannot list devices")?;
        let topology = Topology { links: &links, node_ips: &self.node_ips, selection: &self.selection };
        let known = self.tc.devices()?;
        // A device that is down may be about to move into a pod, and would take the programs with it.
        let is_wanted = |index: &u32| {
            let link = &links[index];
            topology.wants_programs(link) && (link.flags.contains(LinkFlags::Up) || known.contains(index))
        };
        let wanted: BTreeSet<u32> = links.keys().copied().filter(is_wanted).collect();

        let (addresses, devices) = (topology.addresses(), topology.devices(|index| wanted.contains(&index)));
        let mut changed = self.maps.addresses.set_all(addresses.clone())?;
        let is_ready = |index| wanted.contains(&index) && known.contains(&index) && !self.failing.contains(&index);
        changed += self.maps.devices.set_all(topology.devices(is_ready))?;

        // Replies must be translated back, on every device, before any request is translated.
        let mut attached = wanted.clone();
        for side in [Side::EGRESS, Side::INGRESS] {
            attached.retain(|&index| {
                let program = match (side, devices[&index].flags.contains(DeviceFlags::L3)) {
                    // What loopback receives, it has just sent.
                    (Side::INGRESS, _) if index == LOOPBACK_IFINDEX => return true,
                    (Side::INGRESS, false) => Program::Ingress,
                    (Side::INGRESS, true) => Program::IngressL3,
                    (_, false) => Program::Egress,
                    (_, true) => Program::EgressL3,
                };
                let (name, outcome) = (&links[&index].name, self.tc.attach(index, side, &self.programs, program));
                match &outcome {
                    Ok(Outcome::Attached | Outcome::Swapped) if self.attached.contains(&index) => {
                        tracing::warn!("someone removed the {side:?} program from {name}; it is attached again");
                        self.stats.count_attachments(1);
                    }
                    Err(error) if self.failing.insert(index) => tracing::warn!("cannot attach to {name}: {error:#}"),
                    _ => {}
                }
                outcome.is_ok()
            });
        }
        self.failing.retain(|index| wanted.contains(index) && !attached.contains(index));
        changed += self.maps.devices.set_all(topology.devices(|index| attached.contains(&index)))?;
        self.attached = attached;
        for &unwanted in known.difference(&wanted) {
            self.tc.detach(unwanted)?;
        }

        let serving = addresses.iter().filter(|(_, flags)| flags.contains(AddressFlags::NODE_PORTS));
        let latest = Addresses {
            all: addresses.keys().map(|&addr| addr.into()).collect(),
            node_ports: BTreeSet::from_iter(serving.map(|(&addr, _)| IpAddr::from(addr))).into_iter().collect(),
            node: topology.node_addresses(),
        };
        self.addresses.send_if_modified(|current| std::mem::replace(current, latest) != *current);
        Ok(changed)
    }
}
