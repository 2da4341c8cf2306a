//! Endpoint selection: merging slices, then conditions, hints and traffic policies.

use std::{
    iter,
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use crate::{
    Endpoint, Family, Selection,
    record::{POD_END, Port, SliceRecord, Standing},
};

struct Candidate<'a> {
    address: u128,
    port: u16,
    weight: u16,
    standing: &'a Standing,
    pod: &'a str,
}

/// Every endpoint behind one port and family, with its standing under both policies.
pub fn endpoints(slices: &[Arc<SliceRecord>], port: &Port, family: Family, zone: Option<&str>) -> Vec<Endpoint> {
    let candidates = merge(slices, port, family);
    let ready = candidates.iter().map(|candidate| candidate.standing).filter(|standing| standing.ready);
    let hints = Hints::in_force(ready.clone(), zone);
    let (any_ready, any_ready_here) = (ready.clone().next().is_some(), ready.clone().any(|standing| standing.local));
    let endpoint = |Candidate { address, port, weight, standing, pod }| Endpoint {
        address: SocketAddr::new(Ipv6Addr::from_bits(address).to_canonical(), port),
        node: standing.node.clone(),
        pod: (!pod.is_empty()).then(|| pod.into()),
        local: standing.local,
        ready: standing.ready,
        serving: standing.serving,
        terminating: standing.terminating,
        weight,
        in_cluster_set: if standing.ready { hints.judge(standing) } else { fall_back(standing, any_ready) },
        in_local_set: match (standing.local, standing.ready) {
            (false, _) => Selection::OnOtherNode,
            (true, true) => Selection::Selected,
            (true, false) => fall_back(standing, any_ready_here),
        },
    };
    candidates.into_iter().map(endpoint).collect()
}

/// One candidate for each address and port. Of duplicates, the copy most fit to take traffic stays.
fn merge<'a>(slices: &'a [Arc<SliceRecord>], wanted: &Port, family: Family) -> Vec<Candidate<'a>> {
    let slices = slices.iter().filter(|slice| slice.family == family);
    let mut candidates = Vec::with_capacity(slices.clone().map(|slice| slice.endpoints.len()).sum());
    for slice in slices {
        for port in slice.ports.iter().filter(|port| port.name == wanted.name && port.protocol == wanted.protocol) {
            let pods = slice.pods.split(POD_END).chain(iter::repeat(""));
            candidates.extend(slice.endpoints.iter().zip(pods).map(|(endpoint, pod)| Candidate {
                address: endpoint.address.to_bits(),
                port: port.number,
                weight: slice.weight.unwrap_or(1),
                standing: &endpoint.standing,
                pod,
            }));
        }
    }
    let unfitness = |standing: &Standing| (standing.terminating, !standing.ready, !standing.serving, !standing.local);
    candidates.sort_by(|a, b| {
        (a.address, a.port).cmp(&(b.address, b.port)).then_with(|| unfitness(a.standing).cmp(&unfitness(b.standing)))
    });
    candidates.dedup_by_key(|candidate| (candidate.address, candidate.port));
    candidates
}

/// An endpoint that is not ready takes traffic only while it drains and its set has nothing better.
fn fall_back(standing: &Standing, any_ready: bool) -> Selection {
    match (standing.serving && standing.terminating, any_ready) {
        (false, _) => Selection::NotReady,
        (true, true) => Selection::Terminating,
        (true, false) => Selection::Selected,
    }
}

#[derive(Clone, Copy)]
enum Hints<'a> {
    Node,
    Zone(&'a str),
    Ignored,
}

impl<'a> Hints<'a> {
    /// Hints of a kind apply only if every ready endpoint has some, and they leave this node at least one.
    fn in_force<'b>(ready: impl Iterator<Item = &'b Standing> + Clone, zone: Option<&'a str>) -> Self {
        let leaves_one = |hints: Self| ready.clone().any(|standing| hints.judge(standing) == Selection::Selected);
        if ready.clone().all(|standing| standing.hinted_here.is_some()) && leaves_one(Self::Node) {
            return Self::Node;
        }
        let all_zoned = ready.clone().all(|standing| !standing.for_zones.is_empty());
        zone.map(Self::Zone).filter(|&hints| all_zoned && leaves_one(hints)).unwrap_or(Self::Ignored)
    }

    fn judge(self, standing: &Standing) -> Selection {
        match self {
            Self::Node if standing.hinted_here != Some(true) => Selection::HintedForOtherNode,
            Self::Zone(zone) if standing.for_zones.iter().all(|hint| **hint != *zone) => Selection::HintedForOtherZone,
            _ => Selection::Selected,
        }
    }
}
