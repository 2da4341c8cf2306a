//! Reads what the maps hold for a frontend, as the programs would.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use shunt_common::{
    Addr,
    service::{Backend, Frontend, Pool, PortId, RangeKey, SlotKey},
    time::{self, Ticks},
};

use crate::datapath::Maps;

/// The pool's backends in order of address. A missing or damaged slot ends the list, so it may be short of the count.
pub fn backends(maps: &Maps, pool: Pool) -> Result<Vec<Backend>> {
    let mut backends = Vec::new();
    for index in 0..pool.count {
        match maps.services.backends.get(&SlotKey { set: pool.set, index })? {
            Some(backend) if backend.tag == pool.set => backends.push(backend),
            _ => break,
        }
    }
    backends.sort_by_key(|backend| (IpAddr::from(backend.addr), backend.port.number()));
    Ok(backends)
}

/// The source ranges of every Service port that has some.
pub fn source_ranges(maps: &Maps) -> Result<BTreeMap<PortId, Vec<IpNet>>> {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    maps.services.ranges.scan(|key, _| {
        let (addr, length) = key.prefix();
        if key.list() > RangeKey::LAST_RESERVED {
            lists.entry(key.list()).or_default().extend(IpNet::new(addr.into(), length));
        }
    })?;
    lists.values_mut().for_each(|ranges| ranges.sort());
    Ok(lists)
}

pub fn is_listed(maps: &Maps, list: u64, ip: IpAddr) -> Result<bool> {
    Ok(maps.services.ranges.get(&RangeKey::host(list, &Addr::from(ip)))?.is_some())
}

pub fn affinity_seconds(frontend: &Frontend) -> Option<u64> {
    (frontend.affinity != 0).then(|| seconds(frontend.affinity))
}

/// To the nearest second.
pub fn seconds(ticks: Ticks) -> u64 {
    (time::to_nanos(ticks) + 500_000_000) / 1_000_000_000
}
