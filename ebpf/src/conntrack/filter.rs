//! The server filter: says that a packet has no entry, without a lookup. It may only err towards "perhaps".

use shunt_common::{
    AddrPort,
    conntrack::{filter_slot, servers},
    flow::{Rule, Tuple},
};

use crate::maps::{SERVER_FILTER, SETTINGS, Table};

#[inline(always)]
pub fn may_have(server: &AddrPort) -> bool {
    let (Some(slot), Some(settings)) = (SERVER_FILTER.get(filter_slot(server)), SETTINGS.get(0)) else { return true };
    *slot >= settings.oldest_generation
}

/// Comes before the entry is stored.
#[inline(never)]
pub fn add(key: &Tuple, rule: &Rule) {
    let Some(settings) = SETTINGS.get(0) else { return };
    for server in &servers(key, rule) {
        // A write would take the cache line from every other CPU.
        if let Some(slot) = SERVER_FILTER.find(&filter_slot(server))
            && *slot != settings.generation
        {
            *slot = settings.generation;
        }
    }
}
