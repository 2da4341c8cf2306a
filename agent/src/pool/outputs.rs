//! Carries out the plan on this node, and keeps it on disk.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
    sync::Arc,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use shunt_services::Family;
use tokio::runtime;

use super::{
    bgp::Speaker,
    layer2::{Announcer, Memory},
    options::{Announce, Options},
    plan::{self, Plan},
    report::{Announcement, Report, Usage},
    routes::Tables,
};
use crate::datapath::{Maps, State, services::netfilter::ping::Ping};

pub const FILE: &str = "announcing.json";

/// What the next agent starts from.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub plan: Option<Plan>,
    holders: BTreeMap<IpAddr, Memory>,
    pub tables: BTreeSet<u32>,
}

impl Saved {
    pub fn read(state: &State) -> Option<Self> {
        serde_json::from_slice(&fs::read(state.run_dir.join(FILE)).ok()?).ok()
    }
}

pub struct Outputs {
    options: Arc<Options>,
    state: State,
    /// `None` until the cluster is known, or an earlier agent has left one. Until then the programs go on as they were.
    pub plan: Option<Plan>,
    pub layer2: Announcer,
    speaker: Speaker,
    tables: Tables,
    ping: Ping,
    saved: Saved,
}

impl Outputs {
    pub fn new(options: Arc<Options>, state: &State, speakers: Option<runtime::Handle>) -> Result<Self> {
        let saved = Saved::read(state).unwrap_or_default();
        Ok(Self {
            plan: saved.plan.clone(),
            layer2: Announcer::new(options.clone(), state, saved.holders.clone())?,
            speaker: Speaker::start(&options, speakers),
            tables: Tables::new(&state.scope, saved.tables.clone()),
            ping: Ping::open(&state.scope)?,
            state: state.clone(),
            options,
            saved,
        })
    }

    /// `is_current`: the plan follows the API server. One output's failure does not hold up the others.
    pub fn apply(&mut self, is_current: bool) -> Result<()> {
        // First, since an agent that started from an older plan would withdraw what this one announces.
        let saved = self.save();
        let Some(plan) = &self.plan else { return saved };
        self.speaker.announce(plan, &self.options.pools);
        self.layer2.update(plan, is_current).and(self.mend()).and(saved)
    }

    /// Each with its table.
    fn routes(&self) -> BTreeSet<(u32, IpAddr)> {
        let attracted = self.plan.iter().flat_map(|plan| plan.attracted(Announce::Routes, &self.options.pools));
        attracted.map(|(ip, pool)| (pool.table, ip)).collect()
    }

    /// Also undoes other people's changes.
    pub fn mend(&mut self) -> Result<()> {
        let Some(plan) = &self.plan else { return Ok(()) };
        let routes = self.routes();
        let own = Maps::open(&self.state.maps_dir())?.read_config()?.node;
        let outcomes =
            [self.tables.set(&routes), self.ping.set(plan.addresses.keys().copied(), own), self.layer2.check()];
        outcomes.into_iter().collect()
    }

    pub fn save(&mut self) -> Result<()> {
        let tables = self.routes().into_iter().map(|(table, _)| table).chain(self.tables.used.clone()).collect();
        let latest = Saved { plan: self.plan.clone(), holders: self.layer2.memory(), tables };
        if latest != self.saved {
            self.state.replace_file(FILE, &serde_json::to_vec(&latest)?)?;
            self.saved = latest;
        }
        Ok(())
    }

    pub fn report(&self) -> Report {
        let (pools, no_plan) = (&self.options.pools, Plan::default());
        let plan = self.plan.as_ref().unwrap_or(&no_plan);
        let routed = [Announce::Bgp, Announce::Routes].into_iter().flat_map(|way| plan.attracted(way, pools));
        let routed: BTreeSet<_> = routed.map(|(ip, _)| ip).collect();
        let announcement = |(&ip, address): (&IpAddr, &plan::Address)| {
            let mut announcement = Announcement {
                address: ip,
                services: address.services.iter().map(ToString::to_string).collect(),
                announce: plan::way(pools.holding(ip)),
                node: routed.contains(&ip).then(|| plan.node.clone()),
                device: None,
                conflict: None,
                obstacle: address.obstacle.clone(),
            };
            self.layer2.describe(&mut announcement);
            announcement
        };
        let usage = pools.all().iter().flat_map(|pool| {
            [Family::V4, Family::V6].map(|family| {
                let used = plan.addresses.keys().filter(|&&ip| Family::of(ip) == family && pool.ranges.contains(ip));
                let (name, size, used) = (pool.name.clone(), pool.ranges.count(family), used.count() as u64);
                Usage { name, family, announce: pool.announce, size, used }
            })
        });
        Report {
            pool: pools.to_string(),
            pools: usage.filter(|usage| usage.size > 0).collect(),
            addresses: plan.addresses.iter().map(announcement).collect(),
            sessions: self.speaker.sessions(),
            wireless: self.layer2.wireless(),
            ..Report::default()
        }
    }
}
