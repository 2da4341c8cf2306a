//! Follows the node's devices and addresses, and keeps the packet programs on them.
//!
//! This has its own thread, since each attachment waits out an RCU grace period.

mod roles;
mod waiting;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use netlink_packet_route::link::{InfoKind, LinkFlags};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use roles::{Selection, Topology};
use shunt_common::{
    flow::Side,
    node::{AddrPair, AddressFlags, LOOPBACK_IFINDEX},
};
use tokio::sync::watch;
use waiting::Waiting;

use super::{follower::Host, shortcuts};
use crate::{
    datapath::{
        flows::sessions,
        kernel::{
            attach::{link::Outcome, tc::Tc, xdp::Xdp},
            bpf::{Program, Programs},
            maps::DeviceMaps,
            state::State,
        },
        options::Options,
        services::stats::Stats,
    },
    netlink::{self, Netlink},
    node::{
        links::{self, Links},
        tc::{self, AllHooks, Qdisc},
    },
};

/// No event tells of a change to a TCX hook, so those are looked at this often.
const LINK_CHECK: Duration = Duration::from_secs(2);
/// The kernel forgets an idle UDP flow after 30 s, and a pod may wait for longer.
const ADOPTION_PERIOD: Duration = Duration::from_secs(10);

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
    xdp: Xdp,
    maps: DeviceMaps,
    programs: Arc<Programs>,
    selection: Selection,
    node_ips: Vec<IpAddr>,
    attached: BTreeSet<u32>,
    /// Why each of these devices has no programs.
    failing: BTreeMap<u32, String>,
    /// `None` on a kernel with TCX, which is in no plugin's way.
    waiting: Option<Waiting>,
    adopted_at: Option<Instant>,
    /// As the last pass left them.
    links: Links,
    hooks: AllHooks,
    host: Host,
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
        host: Host,
    ) -> Result<Self> {
        let groups = [libc::RTNLGRP_LINK, libc::RTNLGRP_IPV4_IFADDR, libc::RTNLGRP_IPV6_IFADDR, libc::RTNLGRP_TC];
        let events = netlink::subscribe(NETLINK_ROUTE, &groups)?;
        let wakeups = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        wakeups.add(&events, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        let mut follower = Follower {
            netlink: Netlink::open(NETLINK_ROUTE)?,
            tc: Tc::new(state)?,
            xdp: Xdp::new(state.links_dir()),
            maps: DeviceMaps::open(&state.maps_dir())?,
            programs,
            selection: options.into(),
            node_ips,
            attached: BTreeSet::new(),
            failing: BTreeMap::new(),
            waiting: (!tc::has_tcx()).then(|| Waiting::new(options.pod_device_wait, wakeups.clone())),
            adopted_at: None,
            links: Links::new(),
            hooks: AllHooks::new(),
            host,
            addresses: watch::Sender::default(),
            stats,
            is_stopped: false,
        };
        follower.reconcile()?;
        let follower = Arc::new(Mutex::new(follower));
        let weak = Arc::downgrade(&follower);
        thread::Builder::new().name("devices".into()).spawn(move || follow(&events, &wakeups, &weak))?;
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

    /// Repairs the attachments and both maps.
    pub fn check(&self) -> Result<()> {
        let mut follower = lock(&self.0);
        follower.xdp.retry();
        let (links, hooks) = (follower.links.clone(), follower.hooks.clone());
        let changed = follower.reconcile()?;
        // The check may come before the event of a device's change, and that is no damage.
        if follower.links == links && follower.hooks == hooks {
            follower.stats.count_entries(changed);
        }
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

fn follow(events: &Socket, wakeups: &Epoll, follower: &Weak<Mutex<Follower>>) {
    let (mut is_behind, mut patience) = (false, LINK_CHECK);
    loop {
        let mut woken = [EpollEvent::empty()];
        if wakeups.wait(&mut woken, patience.as_millis() as u16 + 1) != Ok(0) && woken[0].data() != waiting::TAP {
            netlink::discard_events(events);
            is_behind = true;
        }
        let Some(follower) = follower.upgrade() else { return };
        let mut follower = lock(&follower);
        if follower.is_stopped {
            return;
        }
        follower.watch_waiting_pods();
        let is_due = is_behind || follower.has_missed_a_change();
        if is_due {
            let result = follower.reconcile();
            is_behind =
                result.inspect_err(|error| tracing::error!("cannot follow the node's devices: {error:#}")).is_err();
        }
        let time_left = follower.waiting.as_ref().and_then(Waiting::time_left).filter(|_| !is_behind);
        patience = time_left.map_or(LINK_CHECK, |left| left.min(LINK_CHECK));
        drop(follower);
        if is_due {
            // Lets a burst of events gather, and the main thread have the lock.
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Follower {
    fn watch_waiting_pods(&mut self) {
        if let Some(waiting) = &mut self.waiting {
            waiting.watch(&self.netlink);
            if waiting.has_running_pod() && self.adopted_at.is_none_or(|at| at.elapsed() >= ADOPTION_PERIOD) {
                self.adopt_sessions();
            }
        }
    }

    /// It has waited, or has come while the agent was down. Any other device gets its programs before its pod starts.
    fn has_carried_traffic(&self, index: u32) -> bool {
        self.links.is_empty() || self.waiting.as_ref().is_some_and(|waiting| waiting.has_released(index))
    }

    fn adopt_sessions(&mut self) {
        if let Err(error) = sessions::adopt_all(self.maps.devices.folder()) {
            tracing::warn!("a new pod's session affinity may start again: {error:#}");
        }
        self.adopted_at = Some(Instant::now());
    }

    fn has_missed_a_change(&self) -> bool {
        match &self.waiting {
            Some(waiting) => waiting.time_left().is_some_and(|left| left.is_zero()),
            None => !tc::read(&self.netlink, &self.links).is_ok_and(|hooks| hooks == self.hooks),
        }
    }

    /// Returns how many map entries it changed.
    fn reconcile(&mut self) -> Result<usize> {
        let links = links::read(&self.netlink).context("cannot list devices")?;
        let mut hooks = tc::read(&self.netlink, &links).context("cannot list TC filters")?;
        let (node_ips, selection, known) = (self.node_ips.clone(), self.selection.clone(), self.tc.devices()?);
        let mut topology = Topology {
            links: &links,
            node_ips: &node_ips,
            selection: &selection,
            waiting: BTreeSet::new(),
            redirecting: self.xdp.redirecting.clone(),
            with_shortcuts: links
                .keys()
                .copied()
                .filter(|&at| shortcuts::obstacle_at(&links, &hooks, at).is_none())
                .collect(),
        };
        // A device that is down may be about to move into a pod, and would take the programs with it.
        let is_wanted = |index: &u32| {
            let link = &links[index];
            topology.wants_programs(link) && (link.flags.contains(LinkFlags::Up) || known.contains(index))
        };
        let mut wanted: BTreeSet<u32> = links.keys().copied().filter(is_wanted).collect();
        if let Some(waiting) = &mut self.waiting {
            let may_be_in_setup = |index: &u32| {
                let link = &links[index];
                link.kind == Some(InfoKind::Veth)
                    && topology.is_pod_side(link)
                    && hooks[index].qdisc != Some(Qdisc::Clsact)
            };
            let new = wanted.difference(&known).copied().filter(may_be_in_setup).collect();
            topology.waiting = waiting.hold(&self.netlink, &new);
            wanted.retain(|index| !topology.waiting.contains(index));
        }

        let addresses = topology.addresses();
        let mut changed = self.maps.addresses.set_all(addresses.clone())?;
        let is_ready = |index| wanted.contains(&index) && known.contains(&index) && !self.failing.contains_key(&index);
        changed += self.maps.devices.set_all(topology.devices(is_ready))?;
        let has_served_without = wanted.difference(&known).any(|index| self.has_carried_traffic(*index));
        if has_served_without {
            self.adopt_sessions();
        }
        let has_attached = self.attach(&wanted, &links, &hooks);
        if has_served_without {
            self.adopt_sessions();
        }
        let uplinks =
            self.attached.iter().map(|index| (*index, &links[index])).filter(|(_, link)| topology.wants_xdp(link));
        self.xdp.attach(&uplinks.collect(), &self.programs)?;
        topology.redirecting = self.xdp.redirecting.clone();
        changed += self.maps.devices.set_all(topology.devices(|index| self.attached.contains(&index)))?;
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

        if has_attached {
            hooks = tc::read(&self.netlink, &links)?;
        }
        let by_name = |(index, error): (&u32, &String)| (links[index].name.clone(), error.clone());
        let errors = [&self.failing, &self.xdp.refusals].map(|errors| errors.iter().map(by_name).collect());
        self.host.set_devices(&links, &hooks, errors);
        (self.links, self.hooks) = (links, hooks);
        Ok(changed)
    }

    /// Returns whether it changed any hook.
    fn attach(&mut self, wanted: &BTreeSet<u32>, links: &Links, hooks: &AllHooks) -> bool {
        let (mut attached, mut has_changed) = (wanted.clone(), false);
        self.failing.clear();
        // Replies must be translated back, on every device, before any request is translated.
        for side in [Side::EGRESS, Side::INGRESS] {
            attached.retain(|&index| {
                let program = match (side, roles::is_l3(&links[&index])) {
                    // What loopback receives, it has just sent.
                    (Side::INGRESS, _) if index == LOOPBACK_IFINDEX => return true,
                    (Side::INGRESS, false) => Program::Ingress,
                    (Side::INGRESS, true) => Program::IngressL3,
                    (_, false) => Program::Egress,
                    (_, true) => Program::EgressL3,
                };
                let name = &links[&index].name;
                let outcome = self.tc.attach((index, name), side, hooks[&index].side(side), &self.programs, program);
                match &outcome {
                    Ok(Outcome::Attached | Outcome::Swapped) if self.attached.contains(&index) => {
                        tracing::warn!("someone removed the {side:?} program from {name}; it is attached again");
                        self.stats.count_attachments(1);
                    }
                    Ok(Outcome::MovedAhead) => {
                        tracing::info!(
                            "another program had come before shunt's at {name} {side:?}; shunt's is first again"
                        );
                        self.stats.count_attachments(1);
                    }
                    Err(error) if nix::net::if_::if_nametoindex(name.as_str()) == Ok(index) => {
                        self.failing.insert(index, format!("{error:#}"));
                    }
                    _ => {}
                }
                has_changed |= !matches!(outcome, Ok(Outcome::AlreadyThere));
                outcome.is_ok()
            });
        }
        self.attached = attached;
        has_changed
    }
}
