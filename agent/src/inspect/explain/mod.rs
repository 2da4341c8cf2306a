//! `shunt explain`: what becomes of one client's traffic to one address.
//!
//! The answer follows the kernel's maps, since they decide. The agent's view adds names and reasons, and is compared.

mod agreement;
mod case;
mod client;
mod destination;
mod endpoints;
mod explanation;
mod hook;
mod render;
mod unserved;

use std::{process::ExitCode, thread, time::Duration};

use anyhow::{Result, ensure};
use case::Case;
use clap::Args;
use client::{Client, Origin};
use destination::{Destination, destination};
use explanation::{Explanation, Found, Verdict};
use hook::Hook;
use shunt_common::{
    policy::{Tables, frontend},
    report::Reason,
    service::FrontendFlags,
};

use super::{Agent, CommonArgs, PortName, exit_status, network::Network, programmed};
use crate::datapath::Places;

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
    let (network, tables, to) = (&Network::read(&agent.state)?, &agent.maps.tables()?, args.to);
    let found = tables.find_frontend(to.address.into(), to.proto);
    let origin = args.from.unwrap_or_else(|| Origin::usual(to, found.map(|(_, frontend)| frontend.kind)));
    let client = Client::locate(agent, network, tables.config(), origin, to)?;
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

    let case = Case { agent, network, tables, to, key, frontend, client: &client };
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
    if let Some(ip) = case.client.address
        && !frontend::admits(case.tables, &case.frontend, &ip.into())
    {
        return Ok((lost, Some(format!("{ip} is outside the Service's loadBalancerSourceRanges"))));
    }
    let (verdict, reason) = match hook.lack_of_backends(case) {
        Some(Reason::NO_ENDPOINTS) => (Verdict::Refused, "the Service has no endpoint that can serve"),
        Some(_) => (lost, "the traffic policy is Local, and no endpoint on this node can serve"),
        None if programmed::backends(&case.agent.maps, hook.pool(case))?.is_empty() => {
            (lost, "the maps have lost the frontend's backends")
        }
        None => return Ok((Verdict::Served, None)),
    };
    Ok((verdict, Some(reason.into())))
}
