//! The programs' counters and the maps' limits, under the names that both `status` and the metrics use.

use anyhow::Result;
use shunt_common::{
    conntrack::{State, Usage},
    flow::Path,
    report::{Counters, Reason},
};

use crate::datapath::{Maps, Sizes};

/// Leaves out the second stage of a flow and other people's flows, so that the sum counts each client once.
pub fn new_flows(counters: &Counters) -> impl Iterator<Item = (&'static str, u64)> {
    let paths = Path::ALL.iter().filter(|path| path.is_to_frontend());
    paths.map(|path| (path.label(), counters.new_flows[usize::from(path.0)]))
}

pub fn drops(counters: &Counters) -> impl Iterator<Item = (&'static str, u64)> {
    Reason::ALL.iter().map(|&reason| (reason.label(), dropped(counters, reason)))
}

pub fn dropped(counters: &Counters, reason: Reason) -> u64 {
    counters.drops[usize::from(reason.0)]
}

/// The names of the two quotas, as the `--max` flags have them.
pub const QUOTAS: [&str; 2] = ["tcp_flows", "udp_flows"];

/// Flows that were removed to make room, in each state that can be.
pub fn evictions(usage: &Usage) -> impl Iterator<Item = (&'static str, u64)> {
    [State::CLOSED, State::ANSWERED, State::OPENING]
        .into_iter()
        .map(|state| (state.label(), usage.evicted[usize::from(state.0)]))
}

/// In the units of the `--max` flags.
pub fn capacities(sizes: &Sizes) -> [(&'static str, u64); 7] {
    let &Sizes { table_memory: _, frontends, backends, source_ranges, tcp_flows, udp_flows, new_flows, affinity } =
        sizes;
    [
        ("frontends", frontends),
        ("backends", backends),
        ("source_ranges", source_ranges),
        ("tcp_flows", tcp_flows),
        ("udp_flows", udp_flows),
        ("new_flows", new_flows),
        ("affinity", affinity),
    ]
    .map(|(name, capacity)| (name, capacity.into()))
}

/// The programs' limits as they stand, for when the agent has left no report.
pub fn flow_capacities(maps: &Maps) -> Result<[(&'static str, u64); 4]> {
    let [tcp, udp] = maps.flows.read_settings()?.limits;
    let limits = [("tcp_flows", tcp.flows), ("udp_flows", udp.flows), ("new_flows", tcp.new_flows)];
    let [tcp, udp, new] = limits.map(|(name, limit)| (name, limit.unsigned_abs().into()));
    Ok([tcp, udp, new, ("affinity", maps.flows.affinity.capacity().into())])
}
