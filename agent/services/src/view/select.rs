//! Endpoint selection: merging slices, then conditions, hints and traffic policies.

use std::{
    iter,
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use crate::{
    Endpoint, Selection,
    record::{POD_END, SliceRecord, Standing},
};

/// A slice's part in a set of endpoints.
#[derive(Clone, PartialEq, Eq)]
pub struct Share {
    pub slice: Arc<SliceRecord>,
    pub port: u16,
}

struct Candidate<'a> {
    address: u128,
    port: u16,
    weight: u16,
    standing: &'a Standing,
    pod: &'a str,
}

/// Every endpoint of these slices, with its standing under both policies.
pub fn endpoints(shares: &[Share], zone: Option<&str>) -> Vec<Endpoint> {
    let candidates = merge(shares);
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

/// The number of ready endpoints on this node.
pub fn ready_here(shares: &[Share]) -> usize {
    merge(shares).iter().filter(|candidate| candidate.standing.local && candidate.standing.ready).count()
}

/// One candidate for each address and port. Of duplicates, the copy most fit to take traffic stays.
fn merge(shares: &[Share]) -> Vec<Candidate<'_>> {
    let mut candidates = Vec::with_capacity(shares.iter().map(|share| share.slice.endpoints.len()).sum());
    for Share { slice, port } in shares {
        let pods = slice.pods.split(POD_END).chain(iter::repeat(""));
        candidates.extend(slice.endpoints.iter().zip(pods).map(|(endpoint, pod)| Candidate {
            address: endpoint.address.to_bits(),
            port: *port,
            weight: slice.weight.unwrap_or(1),
            standing: &endpoint.standing,
            pod,
        }));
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
