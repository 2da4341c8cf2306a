//! What the maps should hold for a Service, apart from where its backend sets are.

use std::collections::HashSet;

use bytemuck::Zeroable;
use clap::ValueEnum;
use ring::digest;
use shunt_common::{
    AddrPort,
    policy::frontend as policy,
    service::{self as map, Backend, BackendFlags, Frontend, FrontendFlags, FrontendKey, NodeId, PortId, RangeKey},
    time,
    wire::Proto,
};
use shunt_services::{
    Endpoint, Family, FrontendKind, Protocol, Selection, Service, ServiceName, ServicePort, TrafficPolicy,
};

use crate::datapath::{Algorithm, Forwarding};

const FORWARDING: &str = "shunt.dev/forwarding";
const ALGORITHM: &str = "shunt.dev/algorithm";

/// How one Service is balanced.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balancing {
    pub forwarding: Forwarding,
    pub algorithm: Algorithm,
    /// The Service itself asks for the algorithm.
    pub is_annotated: bool,
}

impl Balancing {
    /// Applies the Service's annotations to these defaults. A bad value is described to `complain`, and ignored.
    #[must_use]
    pub fn for_service(self, service: &Service, mut complain: impl FnMut(String)) -> Self {
        let forwarding = annotation(service, FORWARDING, &mut complain).unwrap_or(self.forwarding);
        let algorithm = annotation(service, ALGORITHM, &mut complain);
        Self { forwarding, algorithm: algorithm.unwrap_or(self.algorithm), is_annotated: algorithm.is_some() }
    }

    fn algorithm_for(self, port: &ServicePort) -> map::Algorithm {
        let is_internal = port.frontends.iter().all(|frontend| frontend.kind == FrontendKind::ClusterIp);
        match self.algorithm {
            // Where every flow has one entry node, a table would cost memory and gain nothing.
            Algorithm::Maglev if is_internal && !self.is_annotated => map::Algorithm::RANDOM,
            Algorithm::Maglev => map::Algorithm::MAGLEV,
            Algorithm::Random => map::Algorithm::RANDOM,
            Algorithm::RoundRobin => map::Algorithm::ROUND_ROBIN,
            Algorithm::SourceHash => map::Algorithm::SOURCE_HASH,
        }
    }

    fn is_dsr(self, protocol: Protocol) -> bool {
        self.forwarding == Forwarding::Dsr || self.forwarding == Forwarding::Hybrid && protocol == Protocol::Tcp
    }
}

fn annotation<T: ValueEnum>(service: &Service, key: &str, complain: &mut impl FnMut(String)) -> Option<T> {
    let value = service.annotations.get(key)?;
    T::from_str(value.trim(), true).ok().or_else(|| {
        let names =
            T::value_variants().iter().filter_map(|variant| Some(variant.to_possible_value()?.get_name().to_owned()));
        let names = names.collect::<Vec<_>>().join(", ");
        complain(format!("the annotation {key} is {value:?}, which is none of {names}; the default applies"));
        None
    })
}

/// The same everywhere and always. It is cryptographic so that no tenant can choose a name that takes another's id.
pub fn stable_hash(parts: &[&str]) -> u64 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hash.finish().as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes)
}

pub fn port_id(service: &ServiceName, port: &ServicePort) -> PortId {
    let family = if port.family == Family::V4 { "IPv4" } else { "IPv6" };
    stable_hash(&[service.as_str(), &port.name, proto(port.protocol).label(), family]).max(RangeKey::LAST_RESERVED + 1)
}

pub fn node_id(name: &str) -> NodeId {
    stable_hash(&[name]).max(1)
}

pub fn proto(protocol: Protocol) -> Proto {
    match protocol {
        Protocol::Tcp => Proto::TCP,
        Protocol::Udp => Proto::UDP,
        Protocol::Sctp => Proto::SCTP,
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub backend: Backend,
    pub weight: u16,
}

/// A frontend, with the membership flag of each of its pools: inside, then outside.
pub(super) struct DesiredFrontend {
    pub key: FrontendKey,
    pub frontend: Frontend,
    pub pools: [BackendFlags; 2],
}

pub(super) struct DesiredPort {
    pub id: PortId,
    pub name: [u8; 152],
    pub algorithm: map::Algorithm,
    pub frontends: Vec<DesiredFrontend>,
    /// Sorted by address.
    pub members: Vec<Member>,
    /// Sorted.
    pub ranges: Vec<RangeKey>,
}

pub(super) fn desired_ports(service: &Service, balancing: Balancing) -> Vec<DesiredPort> {
    let mut ids = HashSet::new();
    let served = service.ports.iter().filter(|port| !port.frontends.is_empty());
    // A hand-written manifest can repeat a port's name.
    let ports = served.map(|port| {
        let mut id = port_id(&service.name, port);
        while !ids.insert(id) {
            id = id.wrapping_add(1).max(RangeKey::LAST_RESERVED + 1);
        }
        DesiredPort::new(id, service, port, balancing)
    });
    ports.collect()
}

impl DesiredPort {
    pub fn nothing(id: PortId) -> Self {
        Self {
            id,
            name: [0; _],
            algorithm: map::Algorithm::RANDOM,
            frontends: Vec::new(),
            members: Vec::new(),
            ranges: Vec::new(),
        }
    }

    fn new(id: PortId, service: &Service, port: &ServicePort, balancing: Balancing) -> Self {
        let mut desired = Self { algorithm: balancing.algorithm_for(port), ..Self::nothing(id) };
        let name = [service.name.as_str(), ":", &port.name].into_iter().flat_map(str::bytes);
        desired.name.iter_mut().zip(name).for_each(|(stored, byte)| *stored = byte);

        let is_dsr = balancing.is_dsr(port.protocol) && service.external_policy == TrafficPolicy::Cluster;
        let needs_nodes = is_dsr && port.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp);
        desired.members = members(id, &port.endpoints, needs_nodes);
        if port.frontends.iter().any(|frontend| frontend.kind == FrontendKind::LoadBalancer) {
            let key = |range: &ipnet::IpNet| RangeKey::new(id, &range.network().into(), range.prefix_len());
            desired.ranges = port.source_ranges.iter().map(key).collect();
            desired.ranges.sort_unstable();
            desired.ranges.dedup();
        }
        for frontend in &port.frontends {
            let frontend = desired.frontend(service, frontend, proto(port.protocol), is_dsr);
            desired.frontends.push(frontend);
        }
        desired.frontends.sort_by_key(|frontend| frontend.key);
        desired.frontends.dedup_by_key(|frontend| frontend.key);
        desired
    }

    fn frontend(
        &self,
        service: &Service,
        frontend: &shunt_services::Frontend,
        proto: Proto,
        is_dsr: bool,
    ) -> DesiredFrontend {
        let (kind, policy) = match frontend.kind {
            FrontendKind::ClusterIp => (map::FrontendKind::CLUSTER_IP, service.internal_policy),
            FrontendKind::LoadBalancer => (map::FrontendKind::LOAD_BALANCER, service.external_policy),
            FrontendKind::ExternalIp => (map::FrontendKind::EXTERNAL_IP, service.external_policy),
            FrontendKind::NodePort => (map::FrontendKind::NODE_PORT, service.external_policy),
        };
        let (is_local, is_external) = (policy == TrafficPolicy::Local, kind != map::FrontendKind::CLUSTER_IP);
        let mut flags = FrontendFlags::empty();
        flags.set(FrontendFlags::LOCAL_POLICY, is_local);
        flags.set(FrontendFlags::DSR, is_dsr && is_external);
        flags.set(FrontendFlags::SOURCE_RANGES, kind == map::FrontendKind::LOAD_BALANCER && !self.ranges.is_empty());
        let affinity = service.affinity.map_or(0, |timeout| time::seconds(timeout.as_secs().clamp(1, 1 << 24) as u32));
        let peer = AddrPort::from(frontend.address);
        let key = FrontendKey::new(peer.addr, peer.port, proto);
        let frontend = Frontend {
            tag: key.tag(),
            flags,
            kind,
            algorithm: self.algorithm,
            id: self.id,
            affinity,
            ..Frontend::zeroed()
        };
        DesiredFrontend { key, frontend, pools: [true, false].map(|inside| policy::membership(&frontend, inside)) }
    }
}

fn members(id: PortId, endpoints: &[Endpoint], needs_nodes: bool) -> Vec<Member> {
    let mut nodes = std::collections::HashMap::new();
    let member = |endpoint| {
        let &Endpoint { address, ref node, local, ready, serving, weight, in_cluster_set, in_local_set, .. } = endpoint;
        let mut flags = BackendFlags::empty();
        flags.set(BackendFlags::LOCAL, local);
        flags.set(BackendFlags::SERVING, serving || ready);
        flags.set(BackendFlags::IN_CLUSTER_SET, in_cluster_set == Selection::Selected);
        flags.set(BackendFlags::IN_LOCAL_SET, in_local_set == Selection::Selected);
        let node = node
            .as_deref()
            .filter(|_| needs_nodes)
            .map_or(0, |name| *nodes.entry(name).or_insert_with(|| node_id(name)));
        let AddrPort { addr, port, .. } = address.into();
        Member { backend: Backend { tag: id as u32, port, flags, addr, node }, weight }
    };
    let mut members: Vec<Member> = endpoints.iter().map(member).collect();
    members.sort_unstable_by_key(|member| member.backend.address());
    members.dedup_by_key(|member| member.backend.address());
    members
}
