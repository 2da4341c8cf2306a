//! The network namespace's settings that forwarding depends on.

use std::fs;

use anyhow::Result;
use netlink_packet_route::link::InfoKind;
use shunt_common::node::{Config, ConfigFlags, PortRange};

use super::{
    finding::{Finding, Findings, or_else_ok},
    node::Node,
};
use crate::{node::links::Link, text::some_of};

/// Kubernetes' default range.
const NODE_PORTS: PortRange = PortRange { first: 30_000, last: 32_767 };

fn read(name: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok().map(|value| value.trim().to_owned())
}

fn is_off(name: &str) -> bool {
    read(name).is_some_and(|value| value == "0")
}

fn config(node: &Node) -> Result<Option<Config>> {
    node.agent().map(|agent| agent.maps.read_config()).transpose()
}

/// Whether the cluster uses IPv4, and IPv6. A node's own addresses say little, so before a sync IPv4 is assumed.
fn families(node: &Node) -> Result<(bool, bool)> {
    let Some((agent, config)) = node.agent().zip(config(node)?) else { return Ok((true, false)) };
    let (mut v4, mut v6) = (false, config.flags.contains(ConfigFlags::DETECTS_V6_PODS) && config.node.v6.is_unicast());
    agent.maps.services.frontends.scan(|key, _| *if key.addr.is_v4() { &mut v4 } else { &mut v6 } = true)?;
    Ok((v4 || !v6, v6))
}

pub fn forwarding_and_ports(node: &Node) -> Findings {
    let (mut findings, (v4, v6)) = (Vec::new(), families(node)?);
    let effect = "so the node cannot forward packets to a backend";
    for (is_used, name) in [(v4, "ipv4/ip_forward"), (v6, "ipv6/conf/all/forwarding")] {
        if is_used && is_off(name) {
            let name = format!("net.{}", name.replace('/', "."));
            findings.push(Finding::failure(format!("{name} is 0, {effect}"), format!("sysctl -w {name}=1")));
        }
    }
    let is_routing = |link: &&Link| link.addresses.iter().any(|one| one.can_be_source && one.net.addr().is_ipv4());
    for link in node.network.links.values().filter(is_routing).filter(|_| v4 && !is_off("ipv4/ip_forward")) {
        let name = format!("ipv4/conf/{}/forwarding", link.name);
        if is_off(&name) {
            let message = format!("forwarding is off on {}, {effect} from there", link.name);
            findings.push(Finding::warning(message, format!("sysctl -w net/{name}=1")));
        }
    }
    let node_ports = config(node)?.map_or(PortRange::EMPTY, |config| config.node_ports).hull(NODE_PORTS);
    findings.extend(port_overlap(node_ports));
    or_else_ok(findings, "forwarding is on, and no ephemeral port is in the NodePort range")
}

/// The programs would take the first reply to such a UDP socket for a client's packet.
fn port_overlap(node_ports: PortRange) -> Option<Finding> {
    let range = read("ipv4/ip_local_port_range")?;
    let mut ends = range.split_whitespace().filter_map(|port| port.parse::<u16>().ok());
    let (first, last) = (ends.next()?, ends.next()?);
    let reserved = read("ipv4/ip_local_reserved_ports").unwrap_or_default();
    let ends = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let reserved: Vec<_> = reserved.split(',').filter_map(ends).collect();
    let mut shared = first.max(node_ports.first)..=last.min(node_ports.last);
    shared.any(|port| !reserved.iter().any(|range| range.contains(&port))).then(|| {
        Finding::warning(
            format!(
                "the ephemeral ports, {first} to {last}, overlap the NodePorts, so shunt can mistake a reply \
             to a local UDP socket for a new client of a NodePort"
            ),
            format!("add {}-{} to net.ipv4.ip_local_reserved_ports", node_ports.first, node_ports.last),
        )
    })
}

pub fn bridges(node: &Node) -> Findings {
    let links = &node.network.links;
    let has_pods = |index: u32| links.values().any(|port| port.controller == Some(index) && port.leads_to_other_netns);
    let bridges = links.iter().filter(|(index, link)| link.kind == Some(InfoKind::Bridge) && has_pods(**index));
    let bridges: Vec<_> = bridges.map(|(_, link)| link.name.as_str()).collect();
    if bridges.is_empty() {
        return Ok(vec![Finding::ok("not needed: no pod is on a bridge")]);
    }
    let (mut findings, (v4, v6)) = (Vec::new(), families(node)?);
    for (_, tables) in [(v4, "iptables"), (v6, "ip6tables")].into_iter().filter(|(is_used, _)| *is_used) {
        let asks_itself = |bridge: &&&str| {
            fs::read_to_string(format!("/sys/class/net/{bridge}/bridge/nf_call_{tables}"))
                .is_ok_and(|on| on.trim() == "1")
        };
        let enable = format!("sysctl -w net.bridge.bridge-nf-call-{tables}=1");
        let (cause, remedy) = match read(&format!("bridge/bridge-nf-call-{tables}")).as_deref() {
            None => ("br_netfilter is not loaded".to_owned(), format!("modprobe br_netfilter && {enable}")),
            Some("0") if !bridges.iter().all(|bridge| asks_itself(&bridge)) => {
                (format!("bridge-nf-call-{tables} is 0"), enable)
            }
            Some(_) => continue,
        };
        let effect = "netfilter cannot translate the replies between two pods";
        findings.push(Finding::warning(format!("{cause}, so {effect} on {}", some_of(&bridges, 3)), remedy));
    }
    or_else_ok(findings, format!("netfilter sees the traffic on {}", some_of(&bridges, 3)))
}
