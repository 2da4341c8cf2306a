//! The programs' counters and the maps' limits, under the names that both `status` and the metrics use.

use shunt_common::{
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

/// In the units of the `--max` flags. A flow takes two entries.
pub fn capacities(maps: &Maps, sizes: &Sizes) -> [(&'static str, u64); 7] {
    let [tcp, udp, new, affinity] = flow_capacities(maps);
    let [frontends, backends, ranges] = [sizes.frontends, sizes.backends, sizes.source_ranges].map(u64::from);
    [("frontends", frontends), ("backends", backends), ("source_ranges", ranges), tcp, udp, new, affinity]
}

/// These maps know their own limits, whereas the Service maps grow up to limits that only the agent knows.
pub fn flow_capacities(maps: &Maps) -> [(&'static str, u64); 4] {
    let flows = &maps.flows;
    [
        ("tcp_flows", (flows.tcp.capacity() / 2).into()),
        ("udp_flows", (flows.udp.capacity() / 2).into()),
        ("new_flows", (flows.new.capacity() / 2).into()),
        ("affinity", flows.affinity.capacity().into()),
    ]
}
