//! Whether the programs are on the devices that matter, and who else's are.

use std::{collections::BTreeMap, net::IpAddr};

use aya::programs::{SchedClassifier, TcAttachType};
use netlink_packet_route::link::{InfoKind, LinkFlags};
use shunt_common::{
    flow::Side,
    node::{DeviceFlags, LOOPBACK_IFINDEX},
    service::FrontendKind,
};

use super::{Finding, Findings, Node, or_else_ok};
use crate::{
    datapath::{attach::clsact::Clsact, devices::links::Link},
    inspect::output::{plural, some_of},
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
        let is_watched = maps.devices.devices.get(index)?.is_some_and(|one| one.flags.contains(DeviceFlags::WATCHED));
        if (is_uplink && link.kind != Some(InfoKind::Dummy) || is_veth) && !is_watched {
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
            format!("the node has no route to ClusterIPs such as {ip}, which its own connected UDP and SCTP need"),
            "add a default route, or one for the Service range by the uplink",
        ));
    }
    let attached = network.claimed()?.into_iter().filter(|&index| network.attachment(index).is_some()).count();
    or_else_ok(findings, format!("the programs are on {}", plural(attached, "device")))
}

fn is_up(link: &&Link) -> bool {
    link.flags.contains(LinkFlags::Up)
}

pub fn foreign_programs(node: &Node) -> Findings {
    let clsact = Clsact::new(&node.state)?;
    // By whether it runs before shunt, and by name: a CNI puts the same program on every pod's device.
    let mut foreign = BTreeMap::<(bool, String), Vec<String>>::new();
    for (&index, link) in &node.network.links {
        for (side, hook) in [(Side::INGRESS, TcAttachType::Ingress), (Side::EGRESS, TcAttachType::Egress)] {
            if (index, side) == (LOOPBACK_IFINDEX, Side::INGRESS) {
                continue;
            }
            // In the order in which they run. A kernel before 6.6 has no TCX to ask about.
            let tcx = SchedClassifier::query_tcx(&link.name, hook).map(|(_, programs)| programs).unwrap_or_default();
            let mut names: Vec<_> =
                tcx.iter().map(|program| String::from_utf8_lossy(program.name()).into_owned()).collect();
            for filter in clsact.filters(index, side)? {
                match filter.program {
                    Some((name, _)) => names.push(name),
                    // The kernel lists each priority of a classifier before its filters.
                    None if filter.kind == "bpf" => {}
                    None => names.push(format!("a {} filter", filter.kind)),
                }
            }
            names.dedup();
            let is_ours = |name: &str| name.starts_with("shunt_") || name.starts_with("shunt:");
            let ours = names.iter().position(|name| is_ours(name));
            for (place, name) in names.into_iter().enumerate().filter(|(_, name)| !is_ours(name)) {
                let name = if name.is_empty() { "a program with no name".into() } else { name };
                let hooks = foreign.entry((ours.is_some_and(|ours| place < ours), name)).or_default();
                hooks.push(format!("{} {}", link.name, side.label()));
            }
        }
    }
    let describe = |((is_first, name), hooks): ((bool, String), Vec<String>)| {
        let hooks = some_of(hooks, 3);
        if is_first {
            Finding::warning(
                format!("{name} runs before shunt on {hooks}: a packet that it accepts or redirects is not translated"),
                "have it return TC_ACT_UNSPEC, or attach it after shunt's program",
            )
        } else {
            Finding::warning(
                format!("{name} is on {hooks}: after shunt it sees translated packets, and none that shunt redirects"),
                "if it enforces policy or balances Services itself, leave the device to it with --exclude-devices",
            )
        }
    };
    or_else_ok(foreign.into_iter().map(describe).collect(), "no other TC program or filter")
}
