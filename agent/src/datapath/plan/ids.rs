//! The numbers by which the maps name Service ports and nodes.

use ring::digest;
use shunt_common::{
    service::{NodeId, PortId, RangeKey},
    wire::Proto,
};
use shunt_services::{Family, Protocol, ServiceName};

/// The same everywhere and always. It is cryptographic so that no tenant can choose a name that takes another's id.
pub fn stable_hash(parts: &[&str]) -> u64 {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hash.finish().as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes)
}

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
