//! Reads the packet path's flows from both tiers.

use std::collections::HashMap;

use anyhow::Result;
use shunt_common::{
    flow::{Flow, TimedFlow, Tuple},
    tcp::Half,
    wire::Proto,
};

use super::{Maps, bpf::Table, maps};

/// Both entries of a flow.
#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    /// The client's packets, before translation.
    pub key: Tuple,
    pub client: Flow,
    /// The reply's direction; the client's again for a wrapped flow, whose replies never come this way.
    pub reply: Half,
    pub is_established: bool,
}

impl Tracked {
    pub fn is_closed(&self) -> bool {
        self.client.half.is_closed(&self.reply)
    }
}

/// Every flow that the programs would still honour, in no order.
pub fn read(maps: &Maps) -> Result<Vec<Tracked>> {
    read_from(maps, &[&maps.flows.tcp, &maps.flows.udp], |_| true)
}

pub fn read_udp(maps: &Maps) -> Result<Vec<Tracked>> {
    read_from(maps, &[&maps.flows.udp], |key| key.proto == Proto::UDP)
}

fn read_from(maps: &Maps, tables: &[&Table<Tuple, TimedFlow>], is_wanted: fn(&Tuple) -> bool) -> Result<Vec<Tracked>> {
    let (mut established, mut new) = (HashMap::new(), HashMap::new());
    for table in tables {
        table.scan(|key, entry| _ = established.insert(*key, entry.flow))?;
    }
    maps.flows.new.scan(|key, flow| new.extend(is_wanted(key).then_some((*key, *flow))))?;
    let now = maps::now();
    let is_current = |flow: &Tracked| !established.contains_key(&flow.key) && !flow.client.has_lapsed(&flow.reply, now);
    Ok(pairs(&established, true).chain(pairs(&new, false).filter(is_current)).collect())
}

fn pairs(entries: &HashMap<Tuple, Flow>, is_established: bool) -> impl Iterator<Item = Tracked> {
    entries.iter().filter(|(_, flow)| !flow.is_reply()).filter_map(move |(&key, &client)| {
        let reply = if client.has_partner() { entries.get(&client.rule.to.reversed())?.half } else { client.half };
        Some(Tracked { key, client, reply, is_established })
    })
}
