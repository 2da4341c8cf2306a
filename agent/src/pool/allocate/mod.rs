//! Decides which addresses each Service should have, from the Services alone.
//!
//! An address that one Service gives up goes to another only in a later round, so the writes of one round may happen in
//! any order, or only in part.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use shunt_services::Family;

use super::{objects::Request, ranges::Ranges};

/// How many nodes a status lists, with the pool `nodes`.
const MOST_NODES: usize = 100;

#[derive(Debug)]
pub struct Decision<'a> {
    pub request: &'a Request,
    pub addresses: Vec<IpAddr>,
    /// An Event's reason and message.
    pub problems: Vec<(&'static str, String)>,
}

impl<'a> Decision<'a> {
    fn new(request: &'a Request) -> Self {
        Self { request, addresses: Vec::new(), problems: Vec::new() }
    }

    pub fn is_change(&self) -> bool {
        self.addresses != self.request.held
    }

    fn lacks(&self, family: Family) -> bool {
        self.addresses.iter().all(|&ip| Family::of(ip) != family)
    }
}

impl Request {
    fn asks_for(&self, ip: IpAddr) -> bool {
        self.wanted.as_ref().is_ok_and(|wanted| wanted.contains(&ip))
    }

    fn wanted_in(&self, family: Family) -> Option<IpAddr> {
        self.wanted.iter().flatten().copied().find(|&ip| Family::of(ip) == family)
    }

    /// Someone else has written these addresses.
    fn unassigned(&self) -> impl Iterator<Item = IpAddr> {
        self.held.iter().copied().filter(|ip| !self.assigned.contains(ip))
    }

    /// Someone else's addresses stay; but those from the pool, as MetalLB leaves them, only until the Service asks for
    /// others.
    fn is_managed(&self, ranges: &Ranges) -> bool {
        let asks_for_others = self.wanted.iter().flatten().any(|ip| !self.held.contains(ip));
        self.is_for_pool && self.unassigned().all(|ip| asks_for_others && ranges.contains(ip))
    }

    /// Why the two cannot both have `ip`, if they cannot.
    fn clash(&self, other: &Self, ip: IpAddr) -> Option<&'static str> {
        if !other.is_for_pool {
            Some("which another load balancer serves")
        } else if self.name.namespace() != other.name.namespace() {
            Some("in another namespace")
        } else if !self.ports.is_disjoint(&other.ports) {
            Some("with one of the same ports")
        } else {
            (!self.asks_for(ip) && !other.asks_for(ip)).then_some("and neither asks to share it")
        }
    }
}

#[derive(Default)]
struct Holders<'a>(BTreeMap<IpAddr, Vec<&'a Request>>);

impl<'a> Holders<'a> {
    fn add(&mut self, ip: IpAddr, request: &'a Request) {
        self.0.entry(ip).or_default().push(request);
    }

    fn objection(&self, ip: IpAddr, request: &Request) -> Option<&'static str> {
        let mut others = self.0.get(&ip)?.iter().filter(|other| other.name != request.name);
        others.find_map(|other| request.clash(other, ip))
    }
}

fn oldest_first(requests: &[Request]) -> Vec<&Request> {
    let mut requests: Vec<_> = requests.iter().collect();
    requests.sort_by_key(|request| (request.created, &request.name));
    requests
}

/// One decision for each Service that the pool manages. `reserved` are the nodes' own addresses.
pub fn from_ranges<'a>(ranges: &Ranges, requests: &'a [Request], reserved: &BTreeSet<IpAddr>) -> Vec<Decision<'a>> {
    let (managed, others): (Vec<_>, Vec<_>) =
        oldest_first(requests).into_iter().partition(|one| one.is_managed(ranges));
    let is_offered = |ip| ranges.contains(ip) && !reserved.contains(&ip);
    let mut holders = Holders::default();
    others.iter().for_each(|request| request.held.iter().for_each(|&ip| holders.add(ip, request)));

    let mut decisions: Vec<_> = managed.iter().map(|request| Decision::new(request)).collect();
    for decision in &mut decisions {
        let request = decision.request;
        for &ip in &request.held {
            let family = Family::of(ip);
            let suits =
                request.families.contains(&family) && request.wanted_in(family).is_none_or(|wanted| wanted == ip);
            if suits && decision.lacks(family) && holders.objection(ip, request).is_none() {
                holders.add(ip, request);
                decision.addresses.push(ip);
            }
        }
    }
    // Those that are being given up are not free yet.
    managed.iter().for_each(|request| request.held.iter().for_each(|&ip| holders.add(ip, request)));

    let spoken_for: BTreeSet<_> = managed.iter().flat_map(|request| request.wanted.iter().flatten()).collect();
    let mut unused = [Family::V4, Family::V6].map(|family| ranges.addresses(family));
    for decision in &mut decisions {
        let request = decision.request;
        if let Err(complaint) = &request.wanted {
            decision.problems.push(("InvalidAnnotation", complaint.clone()));
            continue;
        }
        let stray = request.wanted.iter().flatten().filter(|&&ip| !request.families.contains(&Family::of(ip)));
        let stray =
            stray.map(|ip| ("AddressUnavailable", format!("it asks for {ip}, but has no ClusterIP of that family")));
        decision.problems.extend(stray);
        for &family in &request.families {
            let kept = decision.addresses.iter().copied().find(|&ip| Family::of(ip) == family);
            if kept.is_some_and(is_offered) {
                continue;
            }
            let is_free = |ip: &IpAddr| is_offered(*ip) && !holders.0.contains_key(ip) && !spoken_for.contains(ip);
            let found = match request.wanted_in(family) {
                Some(ip) if !is_offered(ip) => {
                    Err(("AddressUnavailable", format!("it asks for {ip}, which is not in the pool")))
                }
                Some(ip) => holders.objection(ip, request).map_or(Ok(ip), |why| {
                    Err((
                        "AddressUnavailable",
                        format!("it asks for {ip}, but another Service already has that address, {why}"),
                    ))
                }),
                None => unused[usize::from(family == Family::V6)].find(is_free).ok_or_else(|| {
                    let family = if family == Family::V4 { "IPv4" } else { "IPv6" };
                    (
                        "PoolExhausted",
                        format!("the pool has no free {family} address: add some to --load-balancer-pool"),
                    )
                }),
            };
            match found {
                // An address that has left the pool is better than none, so it stays until there is another.
                Ok(ip) => {
                    holders.add(ip, request);
                    decision.addresses.retain(|&old| Some(old) != kept);
                    decision.addresses.push(ip);
                }
                Err(problem) => decision.problems.push(problem),
            }
        }
        decision.addresses.sort_by_key(|&ip| request.families.iter().position(|&family| family == Family::of(ip)));
    }
    decisions
}

/// For the pool `nodes`. `addresses_for` gives the addresses of the nodes that can serve a Service, in a fixed order.
pub fn from_nodes<'a>(requests: &'a [Request], addresses_for: impl Fn(&Request) -> Vec<IpAddr>) -> Vec<Decision<'a>> {
    let mut managed = oldest_first(requests);
    managed.retain(|request| request.is_for_pool && request.unassigned().next().is_none());
    // An older Service that changes its port does not take it from one that is being served.
    managed.sort_by_key(|request| request.held.is_empty());
    let mut taken = BTreeSet::new();
    let decide = |request: &'a Request| {
        let mut decision = Decision::new(request);
        if let Some((number, protocol)) = request.ports.iter().find(|port| taken.contains(port)) {
            let message =
                format!("another LoadBalancer Service has the port {number}/{protocol} on the nodes' addresses");
            decision.problems.push(("AddressUnavailable", message));
            return decision;
        }
        taken.extend(&request.ports);
        let all = addresses_for(request);
        for &family in &request.families {
            decision.addresses.extend(all.iter().filter(|&&ip| Family::of(ip) == family).take(MOST_NODES));
        }
        decision
    };
    managed.into_iter().map(decide).collect()
}
