//! Reads the flows in shunt's own conntrack.

use std::collections::HashMap;

use anyhow::Result;
use shunt_common::{
    conntrack::{Entry, State},
    flow::Tuple,
    tcp::Direction,
    wire::Proto,
};

use crate::datapath::kernel::{maps, maps::Maps};

/// Both entries of a flow.
#[derive(Clone, Copy, Debug)]
pub struct Tracked {
    /// The client's packets, before translation.
    pub key: Tuple,
    pub client: Entry,
    /// The reply's direction; the client's again for a one-way flow.
    pub reply: Direction,
}

impl Tracked {
    pub fn is_closed(&self) -> bool {
        self.client.direction.is_closed(&self.reply)
    }

    /// It is never evicted.
    pub fn is_live(&self) -> bool {
        matches!(self.client.state(), State::ESTABLISHED | State::ASSUMED)
    }
}

/// Every flow that has not expired, in no order.
pub fn read(maps: &Maps) -> Result<Vec<Tracked>> {
    read_where(maps, |_| true)
}

pub fn read_udp(maps: &Maps) -> Result<Vec<Tracked>> {
    read_where(maps, |key| key.proto == Proto::UDP)
}

fn read_where(maps: &Maps, is_wanted: fn(&Tuple) -> bool) -> Result<Vec<Tracked>> {
    let (mut flows, mut replies) = (Vec::new(), HashMap::new());
    maps.flows.conntrack.scan_both(|&key, &entry| match entry.rule.is_reply() {
        _ if !is_wanted(&key) => {}
        true => drop(replies.insert(key, entry.direction)),
        false => flows.push(Tracked { key, client: entry, reply: entry.direction }),
    })?;
    let (now, timeouts) = (maps::now(), maps.flows.read_timeouts()?);
    flows.retain_mut(|Tracked { client, reply, .. }| {
        let is_whole =
            client.rule.is_one_way() || replies.get(&client.rule.to.reversed()).map(|found| *reply = *found).is_some();
        is_whole && !client.has_expired(reply, &timeouts, now)
    });
    Ok(flows)
}
