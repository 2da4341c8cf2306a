//! Between the library's types and the API's messages.

use std::{net::SocketAddr, str::FromStr, time::Duration};

use anyhow::{Context, Error, Result};
use shunt_services::{
    Endpoint, Family, Frontend, FrontendKind, HealthCheck, Node, Protocol, Selection, Service, ServiceName,
    ServicePort, TrafficPolicy,
};

use super::proto;

/// An enum with a number in the API.
trait Numbered: Copy + PartialEq + 'static {
    const NUMBERS: &[(Self, i32)];

    fn number(self) -> i32 {
        Self::NUMBERS.iter().find(|(value, _)| *value == self).map_or(0, |&(_, number)| number)
    }

    fn from_number(number: i32) -> Result<Self> {
        let found = Self::NUMBERS.iter().find(|(_, known)| *known == number).map(|&(value, _)| value);
        found.with_context(|| format!("{number} is no known {}: is the agent newer?", std::any::type_name::<Self>()))
    }
}

impl Numbered for Protocol {
    const NUMBERS: &[(Self, i32)] = &[
        (Self::Tcp, proto::Protocol::Tcp as i32),
        (Self::Udp, proto::Protocol::Udp as i32),
        (Self::Sctp, proto::Protocol::Sctp as i32),
    ];
}

impl Numbered for Family {
    const NUMBERS: &[(Self, i32)] = &[(Self::V4, proto::Family::Ipv4 as i32), (Self::V6, proto::Family::Ipv6 as i32)];
}

impl Numbered for TrafficPolicy {
    const NUMBERS: &[(Self, i32)] =
        &[(Self::Cluster, proto::TrafficPolicy::Cluster as i32), (Self::Local, proto::TrafficPolicy::Local as i32)];
}

impl Numbered for FrontendKind {
    const NUMBERS: &[(Self, i32)] = &[
        (Self::ClusterIp, proto::FrontendKind::ClusterIp as i32),
        (Self::LoadBalancer, proto::FrontendKind::LoadBalancer as i32),
        (Self::ExternalIp, proto::FrontendKind::ExternalIp as i32),
        (Self::NodePort, proto::FrontendKind::NodePort as i32),
    ];
}

impl Numbered for Selection {
    const NUMBERS: &[(Self, i32)] = &[
        (Self::Selected, proto::Selection::Selected as i32),
        (Self::NotReady, proto::Selection::NotReady as i32),
        (Self::Terminating, proto::Selection::Terminating as i32),
        (Self::HintedForOtherNode, proto::Selection::HintedForOtherNode as i32),
        (Self::HintedForOtherZone, proto::Selection::HintedForOtherZone as i32),
        (Self::OnOtherNode, proto::Selection::OnOtherNode as i32),
    ];
}

impl From<&Node> for proto::Node {
    fn from(node: &Node) -> Self {
        Self {
            name: node.name.clone(),
            ips: print_all(&node.ips),
            pod_cidrs: print_all(&node.pod_cidrs),
            zone: node.zone.clone(),
            eligible: node.eligible,
        }
    }
}

impl TryFrom<proto::Node> for Node {
    type Error = Error;

    fn try_from(proto::Node { name, ips, pod_cidrs, zone, eligible }: proto::Node) -> Result<Self> {
        Ok(Self { name, ips: parse_all(&ips)?, pod_cidrs: parse_all(&pod_cidrs)?, zone, eligible })
    }
}

impl From<&ServiceName> for proto::ServiceName {
    fn from(name: &ServiceName) -> Self {
        Self { namespace: name.namespace().to_owned(), name: name.name().to_owned() }
    }
}

impl From<&proto::ServiceName> for ServiceName {
    fn from(name: &proto::ServiceName) -> Self {
        Self::new(&name.namespace, &name.name)
    }
}

impl From<Service> for proto::Service {
    fn from(service: Service) -> Self {
        let check = |HealthCheck { port, local_endpoints }| proto::HealthCheck {
            port: port.into(),
            local_endpoints: local_endpoints as u64,
        };
        Self {
            name: Some((&service.name).into()),
            internal_policy: service.internal_policy.number(),
            external_policy: service.external_policy.number(),
            affinity_seconds: service.affinity.map(|timeout| timeout.as_secs()),
            health_check: service.health_check.map(check),
            annotations: service.annotations,
            ports: service.ports.iter().map(Into::into).collect(),
            slice_ports: None,
        }
    }
}

impl TryFrom<proto::Service> for Service {
    type Error = Error;

    fn try_from(service: proto::Service) -> Result<Self> {
        let check = |proto::HealthCheck { port, local_endpoints }| {
            anyhow::Ok(HealthCheck { port: port.try_into()?, local_endpoints: local_endpoints.try_into()? })
        };
        Ok(Self {
            name: service.name.as_ref().context("a Service has no name")?.into(),
            internal_policy: Numbered::from_number(service.internal_policy)?,
            external_policy: Numbered::from_number(service.external_policy)?,
            affinity: service.affinity_seconds.map(Duration::from_secs),
            health_check: service.health_check.map(check).transpose()?,
            annotations: service.annotations,
            ports: service.ports.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
        })
    }
}

impl From<&ServicePort> for proto::ServicePort {
    fn from(port: &ServicePort) -> Self {
        let frontend = |&Frontend { kind, address }| proto::Frontend {
            kind: kind.number(),
            ip: address.ip().to_string(),
            port: address.port().into(),
        };
        Self {
            name: port.name.to_string(),
            protocol: port.protocol.number(),
            family: port.family.number(),
            frontends: port.frontends.iter().map(frontend).collect(),
            source_ranges: print_all(&port.source_ranges),
            endpoints: port.endpoints.iter().map(Into::into).collect(),
        }
    }
}

impl TryFrom<proto::ServicePort> for ServicePort {
    type Error = Error;

    fn try_from(port: proto::ServicePort) -> Result<Self> {
        let frontend = |proto::Frontend { kind, ip, port }| {
            Ok(Frontend { kind: Numbered::from_number(kind)?, address: address(&ip, port)? })
        };
        Ok(Self {
            name: port.name.into(),
            protocol: Numbered::from_number(port.protocol)?,
            family: Numbered::from_number(port.family)?,
            frontends: port.frontends.into_iter().map(frontend).collect::<Result<_>>()?,
            source_ranges: parse_all(&port.source_ranges)?,
            endpoints: port.endpoints.into_iter().map(TryInto::try_into).collect::<Result<_>>()?,
        })
    }
}

impl From<&Endpoint> for proto::Endpoint {
    fn from(endpoint: &Endpoint) -> Self {
        let &Endpoint { address, local, ready, serving, terminating, .. } = endpoint;
        Self {
            ip: address.ip().to_string(),
            port: address.port().into(),
            node: endpoint.node.as_deref().map(Into::into),
            pod: endpoint.pod.as_deref().map(Into::into),
            local,
            ready,
            serving,
            terminating,
            weight: endpoint.weight.into(),
            in_cluster_set: endpoint.in_cluster_set.number(),
            in_local_set: endpoint.in_local_set.number(),
        }
    }
}

impl TryFrom<proto::Endpoint> for Endpoint {
    type Error = Error;

    fn try_from(message: proto::Endpoint) -> Result<Self> {
        Ok(Self {
            address: address(&message.ip, message.port)?,
            node: message.node.map(Into::into),
            pod: message.pod.map(Into::into),
            local: message.local,
            ready: message.ready,
            serving: message.serving,
            terminating: message.terminating,
            weight: message.weight.try_into()?,
            in_cluster_set: Numbered::from_number(message.in_cluster_set)?,
            in_local_set: Numbered::from_number(message.in_local_set)?,
        })
    }
}

fn address(ip: &str, port: u32) -> Result<SocketAddr> {
    Ok(SocketAddr::new(ip.parse()?, port.try_into()?))
}

fn print_all(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

fn parse_all<T: FromStr<Err: Into<Error>>>(texts: &[String]) -> Result<Vec<T>> {
    texts.iter().map(|text| text.parse().map_err(Into::into)).collect()
}
