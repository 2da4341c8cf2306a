//! The cluster as the pool sees it, and what follows from that: who should have which address, and who may announce it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use shunt_services::{ServiceName, SharedView, TrafficPolicy};

use super::{
    allocate::{self, Decision},
    objects::{Member, Node, Request},
    ranges::{Pool, Ranges},
};
use crate::datapath::hash::stable_hash;

#[derive(Clone)]
pub struct Cluster {
    pub pool: Pool,
    pub view: SharedView,
    pub requests: Vec<Request>,
    pub members: Vec<Member>,
    /// With the pool `nodes`, all of them. Otherwise only this one.
    pub nodes: Vec<Node>,
}

/// An address that some node should announce.
pub struct Wanted<'a> {
    pub services: Vec<ServiceName>,
    /// The nodes that may, the first choice first.
    pub candidates: Vec<&'a Member>,
    /// Why there is none.
    pub obstacle: Option<String>,
}

impl Cluster {
    /// Leaves alone the Services that this proxy does not serve.
    pub fn with_requests(mut self, requests: impl IntoIterator<Item = Request>) -> Self {
        let view = self.view.read();
        let served = |one: Request| Request { is_for_pool: one.is_for_pool && view.has_service(&one.name), ..one };
        self.requests = requests.into_iter().map(served).collect();
        drop(view);
        self
    }

    pub fn decide(&self) -> Vec<Decision<'_>> {
        match &self.pool {
            Pool::Ranges(ranges) => {
                let interfaces = self.members.iter().flat_map(|member| &member.interfaces);
                allocate::from_ranges(ranges, &self.requests, &interfaces.map(|one| one.address.addr()).collect())
            }
            Pool::Nodes => {
                let members: BTreeSet<_> = self.members.iter().map(|member| &member.node).collect();
                allocate::from_nodes(&self.requests, |request| {
                    let serving = self.serving_nodes(&request.name);
                    let is_fit = |node: &&Node| {
                        let serves = serving.as_ref().is_none_or(|nodes| nodes.contains(&*node.name));
                        node.is_ready && !node.is_excluded && members.contains(&node.name) && serves
                    };
                    self.nodes.iter().filter(is_fit).flat_map(|node| node.addresses.clone()).collect()
                })
            }
        }
    }

    /// This node's place among those that may give out addresses. `None` if another node has a newer pool.
    pub fn rank_as_leader(&self, node: &str) -> Option<usize> {
        let newest = &self.members.iter().max_by_key(|member| (member.pool_since, &member.pool))?.pool;
        let mut able: Vec<_> = self.members.iter().filter(|member| member.pool == *newest).collect();
        able.sort_by_key(|member| stable_hash(&[&member.node]));
        able.iter().position(|member| member.node == node).filter(|_| *newest == self.pool.to_string())
    }

    /// With a Local policy, the nodes that have a backend: a ready one if any node has. `None` if any node will do.
    fn serving_nodes(&self, name: &ServiceName) -> Option<BTreeSet<Arc<str>>> {
        let outline = self.view.read().outline(name).filter(|one| one.external_policy == TrafficPolicy::Local)?;
        let mut endpoints: Vec<_> = outline.groups.iter().flat_map(|group| group.endpoints()).collect();
        let has_ready = endpoints.iter().any(|endpoint| endpoint.ready);
        endpoints.retain(|endpoint| if has_ready { endpoint.ready } else { endpoint.serving && endpoint.terminating });
        Some(endpoints.into_iter().filter_map(|endpoint| endpoint.node).collect())
    }

    /// Each address to announce, with its Services.
    pub fn addresses(&self) -> BTreeMap<IpAddr, Vec<ServiceName>> {
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        let Pool::Ranges(ranges) = &self.pool else { return addresses };
        let interfaces = self.members.iter().flat_map(|member| &member.interfaces);
        let of_nodes: BTreeSet<_> = interfaces.map(|one| one.address.addr()).collect();
        for request in self.requests.iter().filter(|request| request.is_for_pool) {
            // A status can still have the nodes' addresses, from before the pool was changed.
            for &ip in request.held.iter().filter(|ip| is_ours(ranges, request, **ip) && !of_nodes.contains(ip)) {
                addresses.entry(ip).or_default().push(request.name.clone());
            }
        }
        addresses
    }

    pub fn wanted(&self) -> BTreeMap<IpAddr, Wanted<'_>> {
        self.addresses().into_iter().map(|(ip, services)| (ip, self.candidates(ip, services))).collect()
    }

    /// Services that share an address may have backends on different nodes. Then it goes where most of them are served.
    fn candidates(&self, ip: IpAddr, services: Vec<ServiceName>) -> Wanted<'_> {
        let serving: Vec<_> = services.iter().map(|name| self.serving_nodes(name)).collect();
        let served_by = |member: &Member| {
            serving.iter().filter(|nodes| nodes.as_ref().is_none_or(|nodes| nodes.contains(&*member.node))).count()
        };
        let mut candidates: Vec<_> = self.members.iter().filter(|member| member.interface_for(ip).is_some()).collect();
        let mut obstacle = candidates.is_empty().then(|| format!("no node has a device in a subnet that holds {ip}"));
        candidates.retain(|member| !member.excluded);
        obstacle = obstacle.or(candidates.is_empty().then(|| "every node is excluded from load balancers".into()));
        let most = candidates.iter().map(|member| served_by(member)).max().unwrap_or(0).max(1);
        candidates.retain(|member| served_by(member) == most);
        obstacle = obstacle.or(candidates.is_empty().then(|| NO_LOCAL_BACKEND.into()));
        let address = ip.to_string();
        candidates.sort_by_cached_key(|member| stable_hash(&[&member.node, &address]));
        Wanted { services, candidates, obstacle }
    }
}

pub const NO_LOCAL_BACKEND: &str = "the traffic policy is Local, and no node that may announce it has a ready backend";

fn is_ours(ranges: &Ranges, request: &Request, ip: IpAddr) -> bool {
    ranges.contains(ip) || request.assigned.contains(&ip)
}
