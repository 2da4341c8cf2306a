//! What `explain` is asked about: an address, or a Service whose addresses are looked up in the maps.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
};

use anyhow::{Result, bail};
use shunt_common::{
    node::AddressFlags,
    service::{FrontendKey, FrontendKind},
};

use super::{
    client::{Client, ClientKind},
    destination::{Destination, destination},
};
use crate::{
    datapath::{Maps, PortName},
    text::some_of,
};

#[derive(Clone, Debug)]
pub enum Target {
    Address(Destination),
    /// `port` is a name or a number.
    Service {
        name: String,
        port: Option<String>,
    },
}

pub fn target(text: &str) -> Result<Target> {
    let is_label =
        |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
    match name.split_once('/') {
        Some((namespace, _)) if is_label(namespace) => {
            Ok(Target::Service { name: name.into(), port: port.map(Into::into) })
        }
        _ => {
            destination(text).map(Target::Address).map_err(|error| anyhow::anyhow!("{error}; or NAMESPACE/NAME[:PORT]"))
        }
    }
}

/// One destination for each of the Service's ports that `port` names. The inner error says why there is none.
pub fn resolve(
    maps: &Maps,
    name: &str,
    port: Option<&str>,
    client: &Client,
) -> Result<Result<Vec<Destination>, String>> {
    let mut names = HashMap::new();
    maps.services
        .ports
        .scan(|id, info| names.extend(Some((*id, PortName::of(info))).filter(|(_, one)| one.service == name)))?;
    let mut by_port = BTreeMap::<_, Vec<_>>::new();
    maps.services.frontends.scan(|key, frontend| {
        if let Some(PortName { port, .. }) = names.get(&frontend.id) {
            by_port.entry((port.as_str(), key.proto)).or_default().push((*key, frontend.kind));
        }
    })?;
    if by_port.is_empty() {
        return Ok(Err(format!(
            "this node serves no Service {name}: it does not exist, is headless or ExternalName, or belongs to another proxy"
        )));
    }
    let ports = some_of(by_port.iter().map(|((port, _), frontends)| describe(port, frontends)), 12);
    by_port.retain(|(own, _), frontends| {
        port.is_none_or(|port| port == *own || frontends.iter().any(|(key, _)| Ok(key.port.number()) == port.parse()))
    });
    if by_port.is_empty() {
        return Ok(Err(format!("{name} has no port {}; its ports are {ports}", port.unwrap_or_default())));
    }
    by_port.values().map(|frontends| choose(maps, frontends, client)).collect::<Result<_>>().map(Ok)
}

fn describe(name: &str, frontends: &[(FrontendKey, FrontendKind)]) -> String {
    let cluster_ip = frontends.iter().min_by_key(|(_, kind)| *kind);
    let number = cluster_ip.map(|(key, _)| format!("{:?}/{:?}", key.port, key.proto)).unwrap_or_default();
    if name.is_empty() { number } else { format!("{name} ({number})") }
}

/// The frontend that this client would use: the ClusterIP, unless it is outside the cluster.
fn choose(maps: &Maps, frontends: &[(FrontendKey, FrontendKind)], client: &Client) -> Result<Destination> {
    let (wants_v6, is_outside) = (client.address.is_some_and(|ip| ip.is_ipv6()), client.kind == ClientKind::Outside);
    let rank = |(key, kind): &&(FrontendKey, FrontendKind)| {
        (key.addr.is_v4() == wants_v6, is_outside && *kind == FrontendKind::CLUSTER_IP, *kind, *key)
    };
    let Some(&(mut key, kind)) = frontends.iter().min_by_key(rank) else { bail!("the port has no frontend") };
    if kind == FrontendKind::NODE_PORT {
        let mut addresses = maps.devices.addresses.entries()?;
        addresses.retain(|(addr, flags)| flags.contains(AddressFlags::NODE_PORTS) && addr.is_v4() == key.addr.is_v4());
        let primary = maps.read_config()?.node.of(!key.addr.is_v4());
        let best = addresses
            .into_iter()
            .map(|(addr, _)| addr)
            .min_by_key(|addr| (*addr != primary, addr.is_loopback(), *addr));
        key.addr = best.unwrap_or(primary);
    }
    Ok(Destination { address: SocketAddr::from(key.address()), proto: key.proto })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_told_from_an_address() {
        let read = |text| match target(text) {
            Ok(Target::Service { name, port }) => format!("{name} {port:?}"),
            Ok(Target::Address(to)) => to.address.to_string(),
            Err(_) => "error".into(),
        };
        assert_eq!(read("default/web"), "default/web None");
        assert_eq!(read("10/web:http"), r#"10/web Some("http")"#);
        assert_eq!([read("10.96.0.10:53/udp"), read("[fd00::1]:53/udp")], ["10.96.0.10:53", "[fd00::1]:53"]);
        assert_eq!([read("web"), read("web:80"), read("10.96.0.10/udp")], ["error"; 3]);
    }
}
