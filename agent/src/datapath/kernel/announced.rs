//! The load-balancer addresses that this node answers for, and what the agent last knew of the others.

use std::{collections::BTreeSet, fs, net::IpAddr};

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Route,
    address::{AddressAttribute, AddressFlags, AddressMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use serde::{Deserialize, Serialize};
use shunt_common::{
    Addr,
    neighbour::{Announced, solicited_node},
};

use super::{bpf::Map, state::State};
use crate::{netlink::Netlink, node::links};

const REPORT: &str = "pool.json";

/// The pool, for `status`, `explain` and `doctor`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub pool: String,
    pub addresses: Vec<Announcement>,
    /// Why the agent cannot do its part.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Announcement {
    pub address: IpAddr,
    pub services: Vec<String>,
    /// The node that answers for it, as far as this one can hear.
    pub node: Option<String>,
    /// This node's device in its subnet.
    pub device: Option<String>,
    /// The MAC of another machine that answers for it.
    pub conflict: Option<String>,
    /// Why no node can announce it.
    pub obstacle: Option<String>,
}

impl Report {
    pub fn read(state: &State) -> Option<Self> {
        serde_json::from_slice(&fs::read(state.run_dir.join(REPORT)).ok()?).ok()
    }

    pub fn write(&self, state: &State) -> Result<()> {
        state.replace_file(REPORT, &serde_json::to_vec_pretty(self)?)
    }
}

impl Announcement {
    pub fn describe_conflict(&self) -> Option<String> {
        self.conflict.as_ref().map(|mac| format!("another machine, with the MAC {mac}, answers for {}", self.address))
    }

    pub fn describe(&self) -> String {
        match (&self.node, &self.obstacle, self.describe_conflict()) {
            (Some(node), _, None) => format!("by {node}"),
            (Some(node), _, Some(conflict)) => format!("by {node}, but {conflict}"),
            (None, _, Some(conflict)) => format!("by no node: {conflict}"),
            (None, Some(obstacle), _) => format!("by no node: {obstacle}"),
            (None, ..) if self.device.is_none() => "on a subnet that this node is not in".into(),
            (None, ..) => "by no node yet".into(),
        }
    }
}

pub const CONFLICT_REMEDY: &str = "give that machine another address, or take the address out of the pool";

pub fn open(state: &State) -> Result<Map<Addr, Announced>> {
    Map::open(&state.maps_dir().join("announced"))
}

/// For a node that has no pool any more.
pub fn withdraw_all(state: &State) -> Result<()> {
    let had_pool = fs::remove_file(state.run_dir.join(REPORT)).is_ok();
    let Ok(map) = open(state) else { return Ok(()) };
    let addresses: Vec<_> = map.entries()?.into_iter().map(|(addr, _)| addr).collect();
    map.delete_all(&addresses)?;
    if had_pool || !addresses.is_empty() { join_groups(&map) } else { Ok(()) }
}

/// Makes the devices hear the questions about the announced IPv6 addresses, and no others.
///
/// A socket's membership would end with the agent. That of an `autojoin` address lasts.
pub fn join_groups(map: &Map<Addr, Announced>) -> Result<()> {
    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let announced = map.entries()?.into_iter().filter(|(addr, _)| !addr.is_v4());
    let wanted: BTreeSet<_> = announced.map(|(addr, own)| (own.ifindex, solicited_node(&addr))).collect();
    let mut joined = BTreeSet::new();
    for (ifindex, link) in links::read(&netlink)? {
        let addresses = link.addresses.iter().map(|address| Addr::from(address.net.addr()));
        joined.extend(addresses.filter(|addr| *addr == solicited_node(addr)).map(|group| (ifindex, group)));
    }
    let message = |&(ifindex, group): &(u32, Addr)| {
        let mut message = AddressMessage::default();
        (message.header.family, message.header.index, message.header.prefix_len) = (AddressFamily::Inet6, ifindex, 128);
        let flags = AddressFlags::Mcautojoin | AddressFlags::Nodad | AddressFlags::Noprefixroute;
        message.attributes = vec![AddressAttribute::Local(group.into()), AddressAttribute::Flags(flags)];
        message
    };
    for group in joined.difference(&wanted) {
        netlink.change(Route::DelAddress(message(group)), 0).context("cannot leave a multicast group")?;
    }
    wanted.difference(&joined).try_for_each(|group| {
        netlink
            .change(Route::NewAddress(message(group)), NLM_F_CREATE | NLM_F_REPLACE)
            .context("cannot join a multicast group")
    })
}
