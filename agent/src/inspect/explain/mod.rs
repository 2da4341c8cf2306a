//! `shunt explain`: what becomes of one client's traffic to one address.
//!
//! The answer follows the kernel's maps, since they decide. The agent's view adds names and reasons, and is compared.

mod agreement;
mod client;
mod endpoints;
mod hook;
mod render;
mod unserved;

use std::{net::SocketAddr, process::ExitCode, thread, time::Duration};

use agreement::Agreement;
use anyhow::{Context, Result, ensure};
use clap::Args;
use client::{Client, Origin};
use endpoints::Endpoint;
use hook::Hook;
use ipnet::IpNet;
use serde::Serialize;
use shunt_common::{
    node::Config,
    service::{Frontend, FrontendFlags, FrontendKey},
    wire::Proto,
};
use shunt_services::{Service, ServicePort};

use super::{Agent, CommonArgs, PortName, exit_status, names, network::Network, programmed};
use crate::datapath::{Places, plan};

pub const EXAMPLES: &str = "\
Examples:
  shunt explain 10.96.0.10:53/udp                       A pod asks the cluster's DNS
  shunt explain 203.0.113.7:443 --from 198.51.100.20    This client calls a load balancer
  shunt explain '[fd00:10:96::1]:443' --from node       A process on the node, or a hostNetwork pod

Exit status: 0 if the client gets a backend, 3 if not, 4 if the maps differ from the agent's view, 1 on error.";

/// The agent changes its view first and the maps a moment later.
const SETTLING: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

#[derive(Args, Debug)]
pub struct ExplainArgs {
    /// Where the traffic goes; TCP unless /udp or /sctp follows. For a NodePort, an address of this node
    #[arg(value_name = "ADDR:PORT[/PROTO]", value_parser = destination)]
    to: Destination,
    /// The client: an IP address, `pod`, `node` or `outside` [default: `pod` for a ClusterIP, otherwise `outside`]
    #[arg(long, value_name = "CLIENT", value_parser = client::origin)]
    from: Option<Origin>,
    /// The socket hooks cannot see the client, as with a VM or a sandboxed pod
    #[arg(long)]
    packet_path: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Clone, Copy, Debug)]
struct Destination {
    address: SocketAddr,
    proto: Proto,
}

fn destination(text: &str) -> Result<Destination> {
    let (address, proto) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut address: SocketAddr =
        address.parse().ok().context("expected an IP address and a port, such as 10.96.0.1:443 or [fd00::1]:53/udp")?;
    address.set_ip(address.ip().to_canonical());
    Ok(Destination { address, proto: names::protocol(proto)? })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    Served,
    Refused,
    Dropped,
    /// shunt leaves the traffic to the rest of the node.
    Untouched,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Explanation {
    address: SocketAddr,
    protocol: &'static str,
    frontend: Option<Found>,
    client: Client,
    hook: Option<Hook>,
    verdict: Verdict,
    /// Why the verdict is not `served`.
    reason: Option<String>,
    endpoints: Vec<Endpoint>,
    maps: Agreement,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Found {
    service: Option<String>,
    port_name: Option<String>,
    kind: &'static str,
    algorithm: &'static str,
    affinity_seconds: Option<u64>,
    source_ranges: Option<Vec<IpNet>>,
}

/// All that bears on traffic to a frontend that the maps have.
struct Case<'a> {
    agent: &'a Agent,
    network: &'a Network,
    config: Config,
    to: Destination,
    key: FrontendKey,
    frontend: Frontend,
    client: &'a Client,
}

impl Case<'_> {
    fn has(&self, flag: FrontendFlags) -> bool {
        self.frontend.flags.contains(flag)
    }

    /// The frontend's port in the agent's view.
    fn port_in<'a>(&self, service: &'a Service) -> Option<&'a ServicePort> {
        port_with(service, &self.key)
            .or_else(|| service.ports.iter().find(|port| plan::port_id(&service.name, port) == self.frontend.id))
    }
}

fn port_with<'a>(service: &'a Service, key: &FrontendKey) -> Option<&'a ServicePort> {
    let has_it = |port: &&ServicePort| port.frontends.iter().any(|one| one.address == key.peer().into());
    service.ports.iter().filter(|port| plan::proto(port.protocol) == key.proto).find(has_it)
}

pub fn explain(args: &ExplainArgs, places: &Places) -> Result<ExitCode> {
    if let Some(Origin::Address(ip)) = args.from {
        ensure!(ip.is_ipv4() == args.to.address.is_ipv4(), "{ip} and {} are of different families", args.to.address);
    }
    let mut explanation = look(args, places)?;
    for pause in SETTLING {
        if explanation.maps.agree == Some(false) {
            thread::sleep(pause);
            explanation = look(args, places)?;
        }
    }
    args.common.output.print(&explanation, render::render)?;
    Ok(match explanation.maps.agree {
        Some(false) => ExitCode::from(4),
        _ => exit_status(explanation.verdict == Verdict::Served),
    })
}

fn look(args: &ExplainArgs, places: &Places) -> Result<Explanation> {
    let agent = &Agent::open(places, args.common.service_proxy_name.as_deref())?;
    let (network, config, to) = (&Network::read(&agent.state)?, agent.maps.read_config()?, args.to);
    let found = agent.maps.find_frontend(to.address.into(), to.proto)?;
    let origin = args.from.unwrap_or_else(|| Origin::usual(to, found.map(|(_, frontend)| frontend.kind)));
    let client = Client::locate(agent, network, &config, origin, to)?;
    let (address, protocol) = (to.address, to.proto.label());
    let Some((key, frontend)) = found else {
        let (reason, maps) = unserved::why(agent, to)?;
        let (verdict, reason, endpoints) = (Verdict::Untouched, Some(reason), Vec::new());
        return Ok(Explanation {
            address,
            protocol,
            frontend: None,
            client,
            hook: None,
            verdict,
            reason,
            endpoints,
            maps,
        });
    };

    let case = Case { agent, network, config, to, key, frontend, client: &client };
    let (service, port_name) = PortName::find(&agent.maps, frontend.id)?.map(|name| (name.service, name.port)).unzip();
    // With no name to ask for, the Service is whichever claims the frontend.
    let wanted =
        agent.view(service.as_deref()).map(|view| view.services.into_iter().find(|one| case.port_in(one).is_some()));
    let known = wanted.as_ref().ok().and_then(Option::as_ref);
    let (hook, (verdict, reason)) = match hook::choose(&case, args.packet_path)? {
        Ok(hook) => {
            let outcome = judge(&case, &hook)?;
            (Some(hook), outcome)
        }
        Err(reason) => (None, (Verdict::Untouched, Some(reason))),
    };
    let port = known.and_then(|service| case.port_in(service));
    let endpoints = match &hook {
        Some(hook) => endpoints::list(&case, hook, port, verdict == Verdict::Served)?,
        None => Vec::new(),
    };
    let is_guarded = case.has(FrontendFlags::SOURCE_RANGES);
    let mut ranges = if is_guarded { Some(programmed::source_ranges(&agent.maps)?) } else { None };
    let found = Found {
        service: service.or_else(|| known.map(|service| service.name.to_string())),
        port_name,
        kind: frontend.kind.label(),
        algorithm: frontend.algorithm.label(),
        affinity_seconds: programmed::affinity_seconds(&frontend),
        source_ranges: ranges.as_mut().map(|ranges| ranges.remove(&frontend.id).unwrap_or_default()),
    };
    let maps = agreement::compare(&case, &wanted)?;
    Ok(Explanation { address, protocol, frontend: Some(found), client, hook, verdict, reason, endpoints, maps })
}

/// In the order in which the programs decide.
fn judge(case: &Case, hook: &Hook) -> Result<(Verdict, Option<String>)> {
    // A socket hook can fail a call, but has no packet to lose.
    let lost = if hook.is_socket() { Verdict::Refused } else { Verdict::Dropped };
    if let Some(ip) = case.client.address.filter(|_| case.has(FrontendFlags::SOURCE_RANGES))
        && !programmed::is_listed(&case.agent.maps, case.frontend.id, ip)?
    {
        return Ok((lost, Some(format!("{ip} is outside the Service's loadBalancerSourceRanges"))));
    }
    let pool = hook.pool(case);
    let (verdict, reason) = if case.has(FrontendFlags::REJECT) {
        (Verdict::Refused, "the Service has no endpoint that can serve")
    } else if pool.count == 0 {
        (lost, "the traffic policy is Local, and no endpoint on this node can serve")
    } else if programmed::backends(&case.agent.maps, pool)?.is_empty() {
        (lost, "the maps have lost the frontend's backends")
    } else {
        return Ok((Verdict::Served, None));
    };
    Ok((verdict, Some(reason.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_an_address_a_port_and_perhaps_a_protocol() {
        let read = |text| destination(text).map(|to| format!("{}/{:?}", to.address, to.proto)).ok();
        assert_eq!(read("10.96.0.1:443").unwrap(), "10.96.0.1:443/TCP");
        assert_eq!(read("[fd00::1]:53/Udp").unwrap(), "[fd00::1]:53/UDP");
        assert_eq!(read("[::ffff:10.0.0.1]:1/sctp").unwrap(), "10.0.0.1:1/SCTP");
        for text in ["", "10.96.0.1", "web:80", "fd00::1:80", "10.96.0.1:80/icmp", "10.96.0.1:65536"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
