//! Where a client is, as the node's routes and the maps tell.

use std::net::IpAddr;

use anyhow::{Context, Result};
use serde::Serialize;
use shunt_common::{
    node::{Config, ConfigFlags, DeviceFlags},
    service::{FrontendKind, RangeKey},
};

use super::destination::Destination;
use crate::{
    config::parse,
    inspect::{Agent, network::Network, programmed::is_listed},
};

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Address(IpAddr),
    Any(ClientKind),
}

pub fn origin(text: &str) -> Result<Origin> {
    Ok(match text {
        "pod" => Origin::Any(ClientKind::Pod),
        "node" => Origin::Any(ClientKind::Node),
        "outside" => Origin::Any(ClientKind::Outside),
        _ => Origin::Address(
            parse::ip(text).ok().context("expected an IP address, pod, node or outside")?.to_canonical(),
        ),
    })
}

impl Origin {
    pub fn usual(to: Destination, frontend: Option<FrontendKind>) -> Self {
        Self::Any(match frontend {
            _ if to.address.ip().is_loopback() => ClientKind::Node,
            None | Some(FrontendKind::CLUSTER_IP) => ClientKind::Pod,
            Some(_) => ClientKind::Outside,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClientKind {
    /// On this node.
    Pod,
    Node,
    /// Another node, or one of its pods.
    Cluster,
    Outside,
}

#[derive(Serialize)]
pub struct Client {
    pub kind: ClientKind,
    pub address: Option<IpAddr>,
    /// The device by which the node reaches it, which may be a bridge.
    #[serde(skip)]
    pub ifindex: Option<u32>,
    /// The local-traffic detector takes its packets for a pod's.
    #[serde(skip)]
    pub is_detected: bool,
}

impl Client {
    pub fn locate(agent: &Agent, network: &Network, config: &Config, origin: Origin, is_v4: bool) -> Result<Self> {
        let maps = &agent.maps;
        let ip = match origin {
            Origin::Address(ip) => ip,
            Origin::Any(kind) => {
                let detects = if is_v4 { ConfigFlags::DETECTS_V4_PODS } else { ConfigFlags::DETECTS_V6_PODS };
                let is_detected = kind == ClientKind::Pod && config.flags.contains(detects);
                return Ok(Self { kind, address: None, ifindex: None, is_detected });
            }
        };
        if ip.is_loopback() || maps.devices.addresses.get(&ip.into())?.is_some() {
            return Ok(Self { kind: ClientKind::Node, address: Some(ip), ifindex: None, is_detected: false });
        }
        let ifindex = network.device_towards(ip);
        // A bridge's flags are on its ports.
        let devices =
            maps.devices.devices.entries()?.into_iter().filter(|(_, device)| Some(device.routed_as) == ifindex);
        let flags: DeviceFlags = devices.map(|(_, device)| device.flags).collect();
        let is_detected = flags.contains(DeviceFlags::DETECTED) || is_listed(maps, RangeKey::PODS, ip)?;
        let kind = if flags.contains(DeviceFlags::POD_SIDE) {
            ClientKind::Pod
        } else if is_detected || is_listed(maps, RangeKey::NODES, ip)? || is_listed(maps, RangeKey::CLUSTER_PODS, ip)? {
            ClientKind::Cluster
        } else {
            ClientKind::Outside
        };
        Ok(Self { kind, address: Some(ip), ifindex, is_detected })
    }
}
