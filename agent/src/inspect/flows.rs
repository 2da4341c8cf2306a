//! `shunt flows`: the packet path's connection table.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use shunt_common::{
    conntrack::State,
    flow::{FlowFlags, Path},
    service::FrontendKey,
    tcp::DirectionFlags,
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    Agent, CommonArgs, PortName,
    names::{Filter, Named, Pods},
    network::Network,
    output::{self, Format, Table, cell, optional},
    programmed,
};
use crate::datapath::{
    Maps, Places,
    flows::{self, Tracked},
    maps,
};

pub const EXAMPLES: &str = "\
Examples:
  shunt flows                             Every flow that is open
  shunt flows ingress/nginx --all         One Service's, with those that have just closed
  shunt flows --address 198.51.100.0/24 -o json

A socket that a hook has connected straight to its backend needs no flow, and is not listed: see `shunt monitor`.";

/// A client that is still trying has repeated its SYN by now. With DSR, a refusal looks like this too.
const UNANSWERED_AFTER: Ticks = time::seconds(3);

#[derive(Args, Debug)]
pub struct FlowsArgs {
    #[command(flatten)]
    filter: Filter,
    /// Also list closed flows that have yet to expire
    #[arg(short, long)]
    all: bool,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Serialize)]
struct Listing {
    flows: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    service: Option<String>,
    protocol: &'static str,
    client: SocketAddr,
    frontend: SocketAddr,
    backend: Named,
    /// The client as the backend sees it.
    seen_as: SocketAddr,
    path: &'static str,
    device: String,
    state: &'static str,
    idle_seconds: u64,
}

pub fn flows(args: &FlowsArgs, places: &Places) -> Result<ExitCode> {
    let agent = Agent::open(places, args.common.service_proxy_name.as_deref())?;
    let (network, tracked, now) = (Network::read(&agent.state)?, flows::read(&agent.maps)?, maps::now());
    let second_stages = tracked.iter().filter(|flow| flow.client.rule.path == Path::MASQUERADE);
    let masqueraded: HashMap<_, _> = second_stages.map(|flow| (flow.key, flow.client.rule.to.source())).collect();
    let (mut pods, mut services, mut rows) = (Pods::default(), HashMap::new(), Vec::new());
    for flow in tracked.iter().filter(|flow| flow.client.rule.path.is_to_frontend() && (args.all || !flow.is_closed()))
    {
        let (key, rule) = (flow.key, flow.client.rule);
        let frontend = frontend_key(flow);
        let service = match services.get(&frontend) {
            Some(known) => known,
            None => &*services.entry(frontend).or_insert(service_at(&agent.maps, &frontend)?),
        };
        if !args.filter.admits(service.as_deref(), key.proto, [key.src, key.dst, rule.to.dst].map(IpAddr::from)) {
            continue;
        }
        let translated = if rule.is_one_way() { key.source() } else { rule.to.source() };
        rows.push(Row {
            backend: pods.name(&agent, service.as_deref(), rule.backend().into()),
            service: service.clone(),
            protocol: key.proto.label(),
            client: key.source().into(),
            frontend: key.destination().into(),
            seen_as: masqueraded.get(&rule.delivered()).copied().unwrap_or(translated).into(),
            path: rule.path.label(),
            device: network.name(rule.ifindex),
            state: state(flow, now),
            idle_seconds: programmed::seconds(flow.client.idle(&flow.reply, now)),
        });
    }
    rows.sort_by(|a, b| {
        (&a.service, a.frontend, a.client, a.protocol).cmp(&(&b.service, b.frontend, b.client, b.protocol))
    });
    let listing = Listing { flows: rows };
    args.common.output.print(&listing, |listing| render(&listing.flows))?;
    pods.note_what_is_missing();
    if listing.flows.is_empty() && args.common.output == Format::Table {
        output::note("most pods' connections need no NAT and are not listed; `shunt monitor` shows them");
    }
    Ok(ExitCode::SUCCESS)
}

/// With DSR, a NodePort's address may be another node's.
pub fn frontend_key(flow: &Tracked) -> FrontendKey {
    let is_node_port = flow.client.rule.flags.contains(FlowFlags::NODE_PORT);
    let addr = if is_node_port { flow.key.dst.unspecified() } else { flow.key.dst };
    FrontendKey::new(addr, flow.key.dst_port, flow.key.proto)
}

/// `None` for a flow that has outlived its Service.
fn service_at(maps: &Maps, key: &FrontendKey) -> Result<Option<String>> {
    let Some(frontend) = maps.services.frontends.get(key)? else { return Ok(None) };
    Ok(PortName::find(maps, frontend.id)?.map(|name| name.service))
}

fn state(flow: &Tracked, now: Ticks) -> &'static str {
    if flow.is_closed() {
        "closed"
    } else if (flow.client.direction.flags | flow.reply.flags).contains(DirectionFlags::FIN) {
        "closing"
    } else if flow.client.is_confirmed() || flow.client.state() == State::ANSWERED {
        "established"
    } else if flow.key.proto == Proto::TCP && flow.client.idle(&flow.reply, now) >= UNANSWERED_AFTER {
        "unanswered"
    } else {
        "opening"
    }
}

fn render(rows: &[Row]) -> String {
    let mut table =
        Table::new(&["SERVICE", "CLIENT", "FRONTEND", "BACKEND", "POD", "SEEN-AS", "PATH", "STATE", "IDLE"]);
    for row in rows {
        table.row([
            optional(row.service.as_ref()),
            cell(row.client),
            cell(format!("{}/{}", row.frontend, row.protocol)),
            cell(row.backend.address),
            optional(row.backend.pod.as_ref()),
            optional((row.seen_as != row.client).then_some(row.seen_as)),
            cell(row.path),
            cell(row.state),
            cell(format!("{}s", row.idle_seconds)),
        ]);
    }
    table.render()
}
