//! Whether the programs are on the devices that matter, and who else's are.

use std::{collections::BTreeMap, net::IpAddr};

use netlink_packet_route::link::{InfoKind, LinkFlags};
use shunt_common::{
    node::{ConfigFlags, DeviceFlags},
    service::FrontendKind,
};

use super::{
    finding::{Finding, Findings, or_else_ok},
    node::Node,
};
use crate::{
    datapath::Routing,
    node::links::{self, Link},
    text::{plural, some_of},
};

pub fn coverage(node: &Node) -> Findings {
    let network = &node.network;
    let Some(agent) = node.agent() else {
        let has_source = |link: &&Link| link.addresses.iter().any(|address| address.can_be_source);
        let names: Vec<_> = network.links.values().filter(is_up).filter(has_source).map(|link| &link.name).collect();
        return Ok(vec![match names[..] {
            [] => Finding::failure("no device is up with an address", "bring the node's network up"),
            _ => Finding::ok(format!("up with an address: {}", some_of(names, 5))),
        }]);
    };
    let (maps, mut findings) = (&agent.maps, Vec::new());
    let node_ips = maps.read_config().map(|config| [config.node.v4, config.node.v6].map(IpAddr::from))?;
    let mut bare = Vec::new();
    for (index, link) in network.links.iter().filter(|(_, link)| is_up(link)) {
        let is_uplink = link.addresses.iter().any(|address| node_ips.contains(&address.net.addr()));
        let is_veth = matches!(link.kind, Some(InfoKind::Veth | InfoKind::Netkit)) && link.leads_to_other_netns;
        let flags = maps.devices.devices.get(index)?.unwrap_or_default().flags;
        let is_served = flags.intersects(DeviceFlags::WATCHED | DeviceFlags::WAITING)
            || links::is_port_served_above(&network.links, link);
        if (is_uplink && link.kind != Some(InfoKind::Dummy) || is_veth) && !is_served {
            bare.push(&link.name);
        }
    }
    if !bare.is_empty() {
        findings.push(Finding::warning(
            format!("shunt has no programs on {}, so packets that arrive there are not served", some_of(bare, 5)),
            "check --devices and --exclude-devices, that the agent runs, and its log for `cannot attach`",
        ));
    }

    let mut cluster_ips = BTreeMap::new();
    maps.services.frontends.scan(|key, frontend| {
        if frontend.kind == FrontendKind::CLUSTER_IP {
            cluster_ips.insert(key.addr.is_v4(), IpAddr::from(key.addr));
        }
    })?;
    for ip in cluster_ips.into_values().filter(|&ip| network.device_towards(ip).is_none()) {
        findings.push(Finding::warning(
            format!(
                "the node has no route to ClusterIPs such as {ip}, so UDP, SCTP and bound TCP sockets on the \
             node cannot reach them"
            ),
            "add a default route, or a route for the Service range through the node's main interface",
        ));
    }
    let attached = network.claimed()?.into_iter().filter(|&index| network.attachment(index).is_some()).count();
    or_else_ok(findings, format!("the programs are on {}", plural(attached, "device")))
}

fn is_up(link: &&Link) -> bool {
    link.flags.contains(LinkFlags::Up)
}

/// Lists the programs that run after shunt's. `hazards` reports those that run before.
pub fn foreign_programs(node: &Node) -> Findings {
    let after = node.facts()?.foreign_programs(false);
    let config = node.agent().map(|agent| agent.maps.read_config()).transpose()?;
    let uses_dsr = config.is_some_and(|config| config.flags.contains(ConfigFlags::WATCHING_PEERS));
    let describe = |(name, hooks)| {
        let place = format!("{name} is on {}", some_of(hooks, 3));
        // No shortcut leads past another program, so only these two ways keep a packet from it.
        if !uses_dsr && node.context().routing != Routing::Direct {
            return Finding::ok(format!("{place}: it runs after shunt, and sees every packet"));
        }
        Finding::warning(
            format!(
                "{place}: it runs after shunt, so it does not see the packets that shunt redirects for DSR, tunnel \
                 forwarding or direct routing"
            ),
            "if that program must see them, use SNAT forwarding and --routing auto, or name the device in \
             --exclude-devices",
        )
    };
    or_else_ok(after.into_iter().map(describe).collect(), "no other TC program or filter")
}
