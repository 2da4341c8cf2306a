//! Whether DSR's handshakes complete, judged by real clients' flows.
//!
//! A reply leaves the backend's node with the frontend as its source, which anti-spoofing filters drop. Only a host
//! beyond such a filter could test that, so this sends nothing, and looks for clients that keep repeating their SYN.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    thread,
    time::Duration,
};

use anyhow::Result;
use shunt_common::{
    flow::Path,
    node::ConfigFlags,
    tcp::DirectionFlags,
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    finding::{Finding, Findings, or_else_ok},
    node::Node,
    offloads,
};
use crate::{
    datapath::{
        Maps,
        flows::{tracked, tracked::Tracked},
        kernel::maps,
    },
    inspect::{
        delegated::{self, Delegated, Stage, TCP_SYN_RECV, Timeouts},
        flows::{frontend_key, is_carried},
        output::{plural, some_of},
    },
    node::links::Link,
};

/// Longer than a round trip, and shorter than a client waits before it repeats a SYN.
const OVERDUE: Ticks = time::seconds(1) / 2;
/// An older success says nothing of the network as it is now.
const RECENT: Ticks = time::seconds(30);

#[derive(Default)]
struct Tally {
    completed: usize,
    stuck: usize,
}

pub fn handshakes(node: &Node) -> Findings {
    let Some(agent) = node.agent() else { return Ok(vec![Finding::skipped("shunt is not on this node")]) };
    let config = agent.maps.read_config()?;
    // The agent watches the other nodes exactly while it sends or receives DSR.
    if !config.flags.contains(ConfigFlags::WATCHING_PEERS) {
        return Ok(vec![Finding::skipped("DSR is not in use here")]);
    }
    let now = maps::now();
    // Count for each frontend address, because an anti-spoofing filter may drop one source and pass another.
    let mut tallies = BTreeMap::<(Path, IpAddr), Tally>::new();
    for flow in tracked::read(&agent.maps)? {
        let path = flow.client.rule.path;
        if flow.key.proto == Proto::TCP
            && is_carried(&flow)
            && [Path::DSR_ENTRY, Path::DSR_BACKEND].contains(&path)
            && agent.maps.services.frontends.get(&frontend_key(&flow))?.is_some()
        {
            let tally = tallies.entry((path, flow.key.dst.into())).or_default();
            tally.completed += usize::from(is_heard(&flow) && flow.client.idle(&flow.reply, now) < RECENT);
            tally.stuck += usize::from(is_stuck(&flow, now));
        }
    }
    add_netfilters(&agent.maps, &mut tallies)?;
    let failing = |wanted: Path| {
        let failing =
            tallies.iter().filter(|((path, _), tally)| *path == wanted && tally.stuck > 0 && tally.completed == 0);
        let handshakes = plural(failing.clone().map(|(_, tally)| tally.stuck).sum(), "handshake");
        Some(some_of(failing.map(|((_, ip), _)| ip), 3)).filter(|ips| !ips.is_empty()).map(|ips| (handshakes, ips))
    };
    let mut findings = Vec::new();
    if let Some((handshakes, ips)) = failing(Path::DSR_BACKEND) {
        findings.push(Finding::failure(
            format!(
                "replies from {ips} leave this node but do not reach the clients ({handshakes} stuck, none \
             completed)"
            ),
            "let nodes send from that address (turn off the cloud's source/destination check or the router's \
             reverse-path filter), \
             or use --forwarding snat",
        ));
    }
    if let Some((handshakes, ips)) = failing(Path::DSR_ENTRY) {
        let port = config.dsr_port.number();
        findings.push(Finding::warning(
            format!(
                "clients of {ips} were forwarded to other nodes with DSR and heard nothing back ({handshakes} \
             stuck, none completed)"
            ),
            format!(
                "run `shunt doctor` on a backend's node; if it finds no DSR connection there, allow UDP port \
             {port} between nodes"
            ),
        ));
    }
    let completed: usize = tallies.values().map(|tally| tally.completed).sum();
    findings.extend(merging_uplinks(node, [config.node.v4, config.node.v6].map(IpAddr::from)));
    if findings.is_empty() && completed == 0 {
        findings
            .push(Finding::skipped("no recent DSR connection to judge by: connect from outside, and run this again"));
    }
    or_else_ok(findings, format!("{} recently received a reply", plural(completed, "DSR client")))
}

/// On a backend's node the flows are netfilter's. It keeps no ages, so a half-open one gets a second look.
fn add_netfilters(maps: &Maps, tallies: &mut BTreeMap<(Path, IpAddr), Tally>) -> Result<()> {
    let (tables, mut timeouts) = (maps.tables()?, Timeouts::default());
    let read = || -> Result<Vec<Delegated>> {
        let mut flows = delegated::read(maps)?;
        flows.retain(|one| one.flow.original.proto == Proto::TCP && one.path(&tables) == Path::DSR_BACKEND);
        Ok(flows)
    };
    let is_half_open = |one: &&Delegated| one.flow.tcp_state == Some(TCP_SYN_RECV);
    let mut flows = read()?;
    let suspects: HashSet<_> = flows.iter().filter(is_half_open).map(|one| one.flow.original).collect();
    if !suspects.is_empty() {
        thread::sleep(Duration::from_nanos(time::to_nanos(OVERDUE)));
        flows = read()?;
    }
    for one in &flows {
        let tally = tallies.entry((Path::DSR_BACKEND, one.flow.original.dst.into())).or_default();
        let is_recent = u64::from(timeouts.idle_seconds(&one.flow)) < time::to_nanos(RECENT) / 1_000_000_000;
        tally.completed += usize::from(one.stage() != Stage::Opening && is_recent);
        tally.stuck += usize::from(is_half_open(&one) && suspects.contains(&one.flow.original));
    }
    Ok(())
}

fn merging_uplinks(node: &Node, node_ips: [IpAddr; 2]) -> impl Iterator<Item = Finding> {
    let is_uplink = move |link: &&Link| link.addresses.iter().any(|address| node_ips.contains(&address.net.addr()));
    node.network.links.values().filter(is_uplink).filter_map(|Link { name, .. }| {
        let active = offloads::active(name).ok()?;
        let is_on = |offload: &&str| active.iter().any(|one| one == offload);
        let offload = ["rx-udp-gro-forwarding", "rx-gro-list"].into_iter().find(is_on).filter(|_| is_on(&"rx-gro"))?;
        Some(Finding::warning(
            format!("{offload} on {name} can merge encapsulated packets, which shunt then cannot decapsulate"),
            format!("ethtool -K {name} {offload} off"),
        ))
    })
}

/// The client has acknowledged something, whether or not the table had room for it.
fn is_heard(flow: &Tracked) -> bool {
    flow.client.is_confirmed() || flow.client.direction.acked != 0
}

fn is_stuck(flow: &Tracked, now: Ticks) -> bool {
    let client = flow.client.direction;
    let is_overdue = if !flow.client.rule.is_one_way() {
        // The backend answered, and the client asked again. A port scan would not.
        flow.reply.flags.contains(DirectionFlags::SEEN) && time::since(client.advanced_at, client.seen_at) >= OVERDUE
    } else {
        time::since(client.seen_at, now) >= OVERDUE
    };
    is_overdue && !is_heard(flow) && !flow.is_closed()
}
