//! Each way by which the programs carry a flow through the node themselves, and the Service that makes it do so.

use std::net::SocketAddr;

use shunt_services::{
    Endpoint, Frontend, FrontendKind, Protocol, Selection, Service, ServiceName, ServicePort, TrafficPolicy,
};

use super::{Hook::In, *};

pub const SERVICE_PORT: u16 = 80;
pub const NODE_PORT: u16 = 30_080;
pub const BACKEND_PORT: u16 = 8080;
pub const OTHER_NODE_NAME: &str = "other";

/// One direction of a way.
#[derive(Clone, Copy, Debug)]
pub struct Leg {
    pub hooks: &'static [Hook],
    pub verdict: Verdict,
    /// How much the programs lower the TTL, doing a router's job.
    pub hops: u8,
}

impl Leg {
    pub const fn stack(hooks: &'static [Hook]) -> Self {
        Self { hooks, verdict: Verdict::Pass, hops: 0 }
    }

    pub const fn redirected(hooks: &'static [Hook], hops: u8) -> Self {
        Self { hooks, verdict: Verdict::Redirect, hops }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Way {
    pub name: &'static str,
    pub client: Host,
    pub frontend: (Host, u16),
    pub backend: Host,
    pub policy: TrafficPolicy,
    /// The source that the backend sees, unless that is the client's own address and port.
    pub disguise: Option<Host>,
    pub there: Leg,
    pub back: Leg,
    /// Only an earlier release opens such a flow.
    pub released: Option<Released>,
}

pub const DIRECT: Way = Way {
    name: "from outside straight into a local pod",
    client: CLIENT,
    frontend: (LOAD_BALANCER, SERVICE_PORT),
    backend: LOCAL_POD,
    policy: TrafficPolicy::Local,
    disguise: None,
    there: Leg::redirected(&[In(UPLINK)], 1),
    back: Leg::redirected(&[In(LOCAL_POD_VETH)], 1),
    released: None,
};
pub const DIRECT_MASQUERADED: Way = Way {
    name: "masqueraded straight into a local pod",
    policy: TrafficPolicy::Cluster,
    disguise: Some(NODE),
    ..DIRECT
};
pub const SNAT: Way = Way {
    name: "from outside to a remote pod",
    backend: REMOTE_POD,
    back: Leg::redirected(&[In(UPLINK)], 1),
    ..DIRECT_MASQUERADED
};
pub const BY_NODE_PORT: Way = Way { name: "by a NodePort to a remote pod", frontend: (NODE, NODE_PORT), ..SNAT };
/// For a flow that TC has opened as [`SNAT`].
pub const BY_XDP: Way = Way {
    there: Leg::redirected(&[Hook::Driver(UPLINK)], 1),
    back: Leg::redirected(&[Hook::Driver(UPLINK)], 1),
    ..SNAT
};
/// All that translate both directions on this node.
pub const WAYS: [Way; 9] = [
    DIRECT,
    DIRECT_MASQUERADED,
    SNAT,
    BY_NODE_PORT,
    RELEASED_DNAT,
    RELEASED_MASQUERADE,
    RELEASED_FROM_POD,
    RELEASED_HAIRPIN,
    RELEASED_FROM_NODE,
];

impl Node {
    /// A Service with a ClusterIP, a load-balancer address and a NodePort.
    pub fn service(&self, protocol: Protocol, backends: &[Host]) -> Service {
        let node_port = SocketAddr::new(shunt_common::Addr::from(NODE.ip(self.family)).unspecified().into(), NODE_PORT);
        let frontends = [
            (FrontendKind::ClusterIp, self.at(CLUSTER_IP, SERVICE_PORT)),
            (FrontendKind::LoadBalancer, self.at(LOAD_BALANCER, SERVICE_PORT)),
            (FrontendKind::NodePort, node_port),
        ];
        let port = ServicePort {
            name: "main".into(),
            protocol,
            family: self.family,
            frontends: frontends.map(|(kind, address)| Frontend { kind, address }).into(),
            source_ranges: Vec::new(),
            endpoints: backends.iter().map(|&backend| self.endpoint(backend)).collect(),
        };
        Service {
            name: ServiceName::new("test", "web"),
            internal_policy: TrafficPolicy::Cluster,
            external_policy: TrafficPolicy::Cluster,
            affinity: None,
            health_check: None,
            annotations: Default::default(),
            ports: vec![port],
        }
    }

    pub fn service_for(&self, way: Way, protocol: Protocol) -> Service {
        Service { external_policy: way.policy, ..self.service(protocol, &[way.backend]) }
    }

    pub fn dsr_service(&self, protocol: Protocol, backends: &[Host], algorithm: &str) -> Service {
        let annotations = [("shunt.dev/forwarding", "dsr"), ("shunt.dev/algorithm", algorithm)];
        let annotations = annotations.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        Service { annotations, ..self.service(protocol, backends) }
    }

    fn endpoint(&self, backend: Host) -> Endpoint {
        let local = [LOCAL_POD, CLIENT_POD, NODE].contains(&backend);
        Endpoint {
            address: self.at(backend, BACKEND_PORT),
            node: Some(if local { "this" } else { OTHER_NODE_NAME }.into()),
            pod: None,
            local,
            ready: true,
            serving: true,
            terminating: false,
            weight: 1,
            in_cluster_set: Selection::Selected,
            in_local_set: if local { Selection::Selected } else { Selection::OnOtherNode },
        }
    }
}
