//! The agent's part in the `affinity` map. The programs only add and renew its entries, so a full map evicts nobody:
//! further clients go by a hash of their address.

use std::{collections::HashMap, io};

use anyhow::Result;
use shunt_common::{
    service::{Affinity, AffinityKey},
    time::{self, Ticks},
};

use super::{
    bpf::{Map, ResizableMap},
    maps::{self, Maps},
};

/// For a client whose Service port has no affinity, or was not there yet when the frontends were read.
const STRAY_TIMEOUT: Ticks = time::seconds(60);

/// The map stays small until a frontend has affinity, since its buckets cost memory even while they are empty.
pub fn make_room(table: &mut ResizableMap<AffinityKey, Affinity>, clients: u32) -> Result<()> {
    if table.capacity() == clients { table.repair_pin() } else { table.resize_cache(clients, merge) }
}

pub fn is_in_use(maps: &Maps) -> io::Result<bool> {
    let mut is_in_use = false;
    maps.services.frontends.scan(|_, frontend| is_in_use |= frontend.affinity != 0).map(|()| is_in_use)
}

/// Gives `to` each entry of `from` that it lacks or has an older one of, the latest first, while there is room.
pub fn merge(from: &Map<AffinityKey, Affinity>, to: &Map<AffinityKey, Affinity>) -> io::Result<()> {
    let (mut entries, now) = (from.entries()?, maps::now());
    let age = |entry: &Affinity| time::since(entry.used_at, now);
    entries.sort_unstable_by_key(|(_, entry)| age(entry));
    for (key, entry) in entries {
        let written = match to.get(&key)? {
            None => to.put_new(&key, &entry).map(drop),
            Some(other) if age(&entry) < age(&other) => to.put(&key, &entry),
            Some(_) => Ok(()),
        };
        unless_full(written)?;
    }
    Ok(())
}

pub fn unless_full(written: io::Result<()>) -> io::Result<()> {
    written.or_else(|error| if error.raw_os_error() == Some(libc::E2BIG) { Ok(()) } else { Err(error) })
}

/// Removes the clients whose affinity has run out. Returns whether the map was full.
pub fn expire(maps: &Maps) -> io::Result<bool> {
    let table = &maps.flows.affinity;
    let count = table.count()?;
    if count == 0 {
        return Ok(false);
    }
    let mut timeouts = HashMap::new();
    maps.services
        .frontends
        .scan(|_, port| timeouts.extend((port.affinity != 0).then_some((port.id, port.affinity))))?;
    let now = maps::now();
    let has_expired = |key: &AffinityKey, entry: &Affinity| {
        time::since(entry.used_at, now) >= timeouts.get(&key.id).copied().unwrap_or(STRAY_TIMEOUT)
    };
    table.scan_batches(|keys, entries| {
        for (key, entry) in keys.iter().zip(entries) {
            // The client may have come back since the batch was read.
            if has_expired(key, entry) && table.get(key)?.is_some_and(|entry| has_expired(key, &entry)) {
                table.delete(key)?;
            }
        }
        Ok(())
    })?;
    Ok(count >= table.capacity() as usize)
}
