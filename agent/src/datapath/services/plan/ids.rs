//! The numbers by which the maps name Service ports and nodes.

use shunt_common::{
    service::{NodeId, PortId, RangeKey},
    wire::Proto,
};
use shunt_services::{Family, Protocol, ServiceName};

use crate::datapath::hash::stable_hash;

pub fn port_id(service: &ServiceName, port: &str, protocol: Protocol, family: Family) -> PortId {
    let family = if family == Family::V4 { "IPv4" } else { "IPv6" };
    stable_hash(&[service.as_str(), port, proto(protocol).label(), family]).max(RangeKey::LAST_RESERVED + 1)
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
