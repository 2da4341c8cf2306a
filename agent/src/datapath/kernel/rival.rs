//! Refuses a second datapath of one name on one node. Its folders may differ, so the locks in them cannot tell.

use std::{
    collections::BTreeSet,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Result, ensure};
use aya::{
    maps::MapData,
    programs::{ProgramInfo, loaded_programs},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use shunt_common::node::Config;

use super::{
    attach::tc::Tc,
    bpf::{Map, sys},
    state::State,
};
use crate::{
    datapath::hash::stable_hash,
    netlink::Netlink,
    node::{links, tc},
};

/// A name in the node's network namespace, which the agent holds while it runs.
pub struct Presence(Option<UnixDatagram>);

impl Presence {
    /// It is empty if an agent of this name is running.
    fn claim(state: &State) -> Result<Self> {
        let name = SocketAddr::from_abstract_name(format!("shunt/{}", state.scope))?;
        Ok(Self(UnixDatagram::bind_addr(&name).ok()))
    }
}

/// It differs between agents, and between nodes: a packet keeps its tag when a veth takes it to another on one kernel.
pub fn redirect_tag(state: &State, netns: u64) -> u16 {
    stable_hash(&[&state.scope, &netns.to_string()]) as u16 | 0x8000
}

/// Changes nothing. The caller holds the lock.
pub fn check(state: &State) -> Result<Presence> {
    let presence = Presence::claim(state)?;
    // A filter outlives its pins, and is then this agent's to replace. A TCX link does not.
    ensure!(
        !is_attached(state, presence.0.is_none())?,
        "another shunt is already serving this node, with its state somewhere other than {}. Give this agent the same \
         --bpf-root and --run-dir, or a --service-proxy-name of its own; or stop that one and run `shunt cleanup` with \
         its folders",
        state.pins.display()
    );
    Ok(presence)
}

/// Whether a datapath of this name is serving from other folders.
pub fn exists(state: &State) -> Result<bool> {
    // Filters may be from pins that were lost, but not if no agent has ever served from these folders.
    is_attached(state, Presence::claim(state)?.0.is_none() || state.read_report().is_none())
}

/// Whether the devices have programs of this name, though these folders have attached none.
fn is_attached(state: &State, counts_filters: bool) -> Result<bool> {
    if !Tc::new(state)?.devices()?.is_empty() {
        return Ok(false);
    }
    let (netlink, mut attached) = (Netlink::open(NETLINK_ROUTE)?, BTreeSet::new());
    for hook in tc::read(&netlink, &links::read(&netlink)?)?.values().flat_map(|hooks| [&hooks.ingress, &hooks.egress])
    {
        let filters = hook.filters.iter().filter_map(|filter| filter.program.as_ref()).filter(|_| counts_filters);
        attached.extend(hook.tcx.iter().chain(filters).filter(|program| program.is_shunts()).map(|program| program.id));
    }
    let tag = redirect_tag(state, sys::netns_cookie()?);
    let is_rival = |program: ProgramInfo| attached.contains(&program.id()) && tag_of(&program) == Some(tag);
    Ok(!attached.is_empty() && loaded_programs().flatten().any(is_rival))
}

fn tag_of(program: &ProgramInfo) -> Option<u16> {
    let mut maps = program.map_ids().ok()??.into_iter().filter_map(|id| MapData::from_id(id).ok());
    let config = maps.find(|map| map.info().is_ok_and(|info| info.name_as_str() == Some("config")))?;
    Some(Map::<u32, Config>::new(config).ok()?.get(&0).ok()??.redirect_tag)
}
