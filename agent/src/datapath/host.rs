//! Keeps the programs in step with the node's routing rules, IPsec policies and firewall, and tells of hazards.
//!
//! A new policy must take effect at once, and reading a large firewall is slow, so each has a thread of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result};
use netlink_sys::{
    Socket,
    protocols::{NETLINK_NETFILTER, NETLINK_ROUTE, NETLINK_XFRM},
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use shunt_common::{
    routing::{Routing, RoutingFlags, Selectors},
    service::RangeKey,
};
use tokio::sync::watch;

use super::{
    Mode, Options, PodDetector, State,
    bpf::Map,
    generation::Generation,
    hazards::{self, Context, Hazard},
    nftables::{Part, Table},
    routing,
    throttle::Throttle,
};
use crate::{
    netlink,
    node::{
        Facts,
        firewall::Summary,
        ipsec::{self, Policies},
        links::Links,
        rules,
        tc::AllHooks,
    },
};

/// Reading the firewall gets one part in this many of a CPU: a CNI may change its rules all the time.
const FIREWALL_REST_FACTOR: u32 = 20;

/// What the rest of the agent needs to know.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Assessment {
    pub context: Context,
    pub reason_for_stack: Option<&'static str>,
    pub hazards: Vec<Hazard>,
}

/// Its threads end with its last clone.
#[derive(Clone)]
pub struct Host(Arc<Mutex<Inner>>);

struct Inner {
    facts: Facts,
    context: Context,
    routing: Map<u32, Routing>,
    ipsec: Map<RangeKey, Selectors>,
    generation: Generation,
    /// What the `ipsec` map holds, once that is known.
    mirrored: Option<Policies>,
    table: Table,
    /// Rules stay once they were needed, since open flows depend on them.
    parts_in_use: BTreeSet<Part>,
    assessment: watch::Sender<Assessment>,
}

impl Host {
    /// Returns once the programs know the node as it is.
    pub fn start(state: &State, options: &Options) -> Result<Self> {
        let optional = |protocol, groups| match netlink::subscribe(protocol, groups) {
            Err(error) if netlink::is_unsupported(&error) => Ok(None),
            socket => socket.map(Some),
        };
        let rule_events = netlink::subscribe(NETLINK_ROUTE, &[libc::RTNLGRP_IPV4_RULE, libc::RTNLGRP_IPV6_RULE])?;
        let routing_events = optional(NETLINK_XFRM, &ipsec::GROUPS)?.into_iter().chain([rule_events]).collect();
        let firewall_events = optional(NETLINK_NETFILTER, &[libc::NFNLGRP_NFTABLES as u32])?.into_iter().collect();
        let pod_ranges = if let PodDetector::ClusterCidr(ranges) = &options.pod_detector { &ranges[..] } else { &[] };
        let mut inner = Inner {
            facts: Facts::read()?,
            context: Context {
                routing: options.routing,
                pod_ranges: pod_ranges.to_vec(),
                has_kube_proxy: options.mode == Mode::Coexist,
                ..Context::default()
            },
            routing: Map::open(&state.maps_dir().join("routing"))?,
            ipsec: Map::open(&state.maps_dir().join("ipsec"))?,
            generation: Generation::start(&state.maps_dir())?,
            mirrored: None,
            table: Table::new(&state.scope),
            parts_in_use: BTreeSet::new(),
            assessment: watch::Sender::default(),
        };
        inner.apply()?;
        let host = Self(Arc::new(Mutex::new(inner)));
        host.follow("routing", routing_events, options.check_interval, 0, Self::read_routing)?;
        // iptables-legacy sends no events.
        host.follow("firewall", firewall_events, options.check_interval, FIREWALL_REST_FACTOR, Self::read_firewall)?;
        Ok(host)
    }

    pub fn assessments(&self) -> watch::Receiver<Assessment> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).assessment.subscribe()
    }

    pub fn set_devices(
        &self,
        links: &Links,
        hooks: &AllHooks,
        [attach_errors, xdp_errors]: [BTreeMap<String, String>; 2],
    ) {
        let (links, hooks) = (links.clone(), hooks.clone());
        let updated = self.update(|inner| {
            (inner.facts.links, inner.facts.hooks, inner.context.attach_errors) = (links, hooks, attach_errors);
            inner.context.xdp_errors = xdp_errors;
        });
        updated.unwrap_or_else(|error| tracing::error!("cannot update the node's routing: {error:#}"));
    }

    fn read_routing(&self) -> Result<()> {
        let (rules, ipsec) = (rules::read()?, ipsec::read()?);
        self.update(|inner| (inner.facts.rules, inner.facts.ipsec) = (rules, ipsec))
    }

    fn read_firewall(&self) -> Result<()> {
        let firewall = Summary::read();
        self.update(|inner| match firewall.error {
            // What was last known is the best guess.
            Some(error) => inner.facts.firewall.error = Some(error),
            None => inner.facts.firewall = firewall,
        })
    }

    fn update(&self, change: impl FnOnce(&mut Inner)) -> Result<()> {
        let mut inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut inner);
        inner.apply()
    }

    /// Calls `read` after each event, and after `period` without one.
    fn follow(
        &self,
        name: &'static str,
        events: Vec<Socket>,
        period: Duration,
        rest_factor: u32,
        read: fn(&Self) -> Result<()>,
    ) -> Result<()> {
        let (host, timeout) = (Arc::downgrade(&self.0), PollTimeout::try_from(period).unwrap_or(PollTimeout::MAX));
        let mut throttle = Throttle::new(rest_factor, period);
        let follow = move || {
            loop {
                let mut waiting: Vec<_> =
                    events.iter().map(|one| PollFd::new(one.as_fd(), PollFlags::POLLIN)).collect();
                // After any outcome, it is right to look again.
                let _ = poll(&mut waiting, timeout);
                events.iter().for_each(netlink::discard_events);
                let Some(host) = host.upgrade() else { return };
                let report = |error| tracing::error!("cannot follow the node's {name}: {error:#}");
                thread::sleep(throttle.run(|| read(&Self(host)).unwrap_or_else(report)));
            }
        };
        thread::Builder::new().name(name.into()).spawn(follow)?;
        Ok(())
    }
}

impl Inner {
    fn apply(&mut self) -> Result<()> {
        self.mirror_ipsec().context("cannot mirror the IPsec policies")?;
        // Adding a rule is slow, and the rest must not wait for it.
        self.write_routing()?;
        self.context.nftables_error = self.install_rules().err().map(|error| error.to_string());
        self.write_routing()?;
        let latest = Assessment {
            context: self.context.clone(),
            reason_for_stack: routing::reason_for_stack(&self.facts, self.context.routing),
            hazards: hazards::find(&self.facts, &self.context),
        };
        self.assessment.send_if_modified(|current| std::mem::replace(current, latest) != *current);
        Ok(())
    }

    fn mirror_ipsec(&mut self) -> Result<()> {
        if self.mirrored.as_ref() != Some(&self.facts.ipsec) {
            let wanted = routing::selectors(&self.facts.ipsec);
            wanted.iter().try_for_each(|(key, selectors)| self.ipsec.put(key, selectors))?;
            let keys = self.ipsec.entries()?.into_iter().map(|(key, _)| key);
            self.ipsec.delete_all(&keys.filter(|key| !wanted.contains_key(key)).collect::<Vec<_>>())?;
            self.mirrored = Some(self.facts.ipsec.clone());
        }
        Ok(())
    }

    fn needs(&self, part: Part) -> bool {
        if part == Part::Dnat { self.facts.firewall.admits_dnat.is_some() } else { self.facts.ipsec.exist }
    }

    fn chains_of(&self, part: Part) -> Vec<(String, String)> {
        part.chain_names().map(|chain| (self.table.name.clone(), chain.to_owned())).collect()
    }

    fn has(&self, part: Part) -> bool {
        self.chains_of(part).iter().all(|chain| self.facts.firewall.own_chains.contains(chain))
    }

    fn install_rules(&mut self) -> std::io::Result<()> {
        for part in [Part::Dnat, Part::Snat] {
            if self.needs(part) || self.has(part) {
                self.parts_in_use.insert(part);
            }
            if self.parts_in_use.contains(&part) && !self.has(part) {
                self.table.install(part)?;
                let chains = self.chains_of(part);
                self.facts.firewall.own_chains.extend(chains);
            }
        }
        Ok(())
    }

    fn write_routing(&self) -> Result<()> {
        let mut decided = routing::decide(&self.facts, self.context.routing);
        for (flag, part) in [(RoutingFlags::NETFILTER_DNAT, Part::Dnat), (RoutingFlags::NETFILTER_SNAT, Part::Snat)] {
            decided.flags.set(flag, self.needs(part) && self.has(part));
        }
        self.routing.put(&0, &decided)?;
        // This also follows each change to the `devices` map.
        self.generation.advance();
        Ok(())
    }
}
