//! Why the programs find no frontend at an address, and what was probably meant.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use shunt_common::{
    AddrPort,
    node::AddressFlags,
    service::{FrontendKey, PortId},
};

use super::{
    agreement::{Agreement, does_not_fit},
    case::port_with,
    destination::Destination,
};
use crate::{
    datapath::Maps,
    inspect::{Agent, PortName, output::some_of},
};

pub fn why(agent: &Agent, to: Destination) -> Result<(String, Agreement)> {
    let AddrPort { addr, port, .. } = to.address.into();
    let (key, node_port) =
        (FrontendKey::new(addr, port, to.proto), FrontendKey::new(addr.unspecified(), port, to.proto));
    let on_node = agent.maps.devices.addresses.get(&addr)?;
    let serves_node_ports = on_node.is_some_and(|flags| flags.contains(AddressFlags::NODE_PORTS));
    let view = match agent.view(None) {
        Ok(view) => view,
        Err(error) => return Ok((reason(&agent.maps, &key, &node_port)?, Agreement::unknown(&error))),
    };
    let mut differences = Vec::new();
    for key in [key].iter().chain(serves_node_ports.then_some(&node_port)) {
        if let Some(service) = view.services.iter().find(|service| port_with(service, key).is_some())
            && agent.maps.services.frontends.get(key)?.is_none()
        {
            differences.push(format!("they lack this frontend of {}", service.name));
            differences.extend(does_not_fit(agent, service));
        }
    }
    let is_lost = !differences.is_empty();
    let reason = if is_lost { "the maps have no such frontend".into() } else { reason(&agent.maps, &key, &node_port)? };
    Ok((reason, Agreement::of(differences)))
}

fn reason(maps: &Maps, key: &FrontendKey, node_port: &FrontendKey) -> Result<String> {
    let name =
        |id: PortId| -> Result<_> { Ok(PortName::find(maps, id)?.map_or("a Service".into(), |name| name.service)) };
    let (ip, is_on_node) = (IpAddr::from(key.addr), maps.devices.addresses.get(&key.addr)?.is_some());
    if let Some(frontend) = maps.services.frontends.get(node_port)? {
        let why = if is_on_node { "is not among --nodeport-addresses" } else { "is not an address of this node" };
        return Ok(format!("{:?} is a NodePort of {}, but {ip} {why}", key.port, name(frontend.id)?));
    }
    let mut siblings = maps.services.frontends.entries()?;
    siblings.retain(|(other, _)| other.addr == key.addr && !ip.is_unspecified());
    siblings.sort_by_key(|(other, _)| (other.port.number(), other.proto));
    if let Some((_, frontend)) = siblings.first() {
        let ports = some_of(siblings.iter().map(|(other, _)| format!("{:?}/{:?}", other.port, other.proto)), 8);
        return Ok(format!("{ip} belongs to {}, but has only {ports}", name(frontend.id)?));
    }
    let mut owners = BTreeSet::new();
    maps.services.members.scan(|member, _| owners.extend((member.address == key.address()).then_some(member.id)))?;
    if !owners.is_empty() {
        let services = some_of(owners.into_iter().map(name).collect::<Result<BTreeSet<_>>>()?, 3);
        return Ok(format!(
            "{} is an endpoint of {services}, and is reached directly",
            SocketAddr::from(key.address())
        ));
    }
    Ok("no Service has it here; headless and excluded Services, those of another proxy name, and externalIPs that \
        --external-ips does not allow are left out"
        .into())
}
