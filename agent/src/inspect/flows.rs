//! `shunt flows`: the flows to Services, from the kernel's conntrack, from shunt's own, and from the sockets.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    process::ExitCode,
};

use anyhow::Result;
use clap::Args;
use netlink_packet_sock_diag::{TCP_ESTABLISHED, TCP_SYN_SENT};
use serde::Serialize;
use shunt_common::{
    AddrPort,
    conntrack::State,
    flow::{Action, FlowFlags, Path, Side, Tuple},
    recent::Recent,
    service::FrontendKey,
    tcp::DirectionFlags,
    time::{self, Ticks},
    wire::Proto,
};

use super::{
    Agent, CommonArgs, PortName,
    delegated::{self, Delegated, Stage, Timeouts},
    names::{Filter, Named, Pods},
    network::Network,
    output::{self, Table, cell, optional},
    programmed,
};
use crate::datapath::{
    Maps, Places,
    flows::{sockets, tracked, tracked::Tracked},
    kernel::{bpf::Map, maps},
};

pub const EXAMPLES: &str = "\
Examples:
  shunt flows                             Every flow that is open
  shunt flows ingress/nginx --all         One Service's, with those that have just closed
  shunt flows --address 198.51.100.0/24 -o json

Flows that kube-proxy opened to the same frontends are listed too.";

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

/// Before it has names.
pub struct Flow {
    pub tuple: Tuple,
    pub frontend: FrontendKey,
    pub backend: AddrPort,
    seen_as: AddrPort,
    pub path: Path,
    /// The kernel does not record the device that a flow came by, and the programs remember only recent flows.
    ifindex: Option<u32>,
    pub state: &'static str,
    idle_seconds: u64,
}

pub fn flows(args: &FlowsArgs, places: &Places) -> Result<ExitCode> {
    let agent = Agent::open(places, args.common.service_proxy_name.as_deref())?;
    let network = Network::read(&agent.state)?;
    let (mut pods, mut services, mut devices, mut rows) = (Pods::default(), HashMap::new(), HashMap::new(), Vec::new());
    let sockets = read_sockets(&agent.maps).inspect_err(|error| output::note(&format!("{error:#}")));
    for flow in read(&agent.maps)?
        .into_iter()
        .chain(sockets.unwrap_or_default())
        .filter(|flow| args.all || flow.state != "closed")
    {
        let Flow { tuple, frontend, backend, .. } = flow;
        let service = match services.get(&frontend) {
            Some(known) => known,
            None => &*services.entry(frontend).or_insert(service_at(&agent.maps, &frontend)?),
        };
        if !args.filter.admits(service.as_deref(), tuple.proto, [tuple.src, tuple.dst, backend.addr].map(IpAddr::from))
        {
            continue;
        }
        let way_back = || *devices.entry(tuple.src).or_insert_with(|| network.device_towards(tuple.src.into()));
        rows.push(Row {
            backend: pods.name(&agent, service.as_deref(), backend.into()),
            service: service.clone(),
            protocol: tuple.proto.label(),
            client: tuple.source().into(),
            frontend: tuple.destination().into(),
            seen_as: flow.seen_as.into(),
            path: flow.path.label(),
            device: flow.ifindex.or_else(way_back).map(|ifindex| network.name(ifindex)).unwrap_or_default(),
            state: flow.state,
            idle_seconds: flow.idle_seconds,
        });
    }
    rows.sort_by(|a, b| {
        (&a.service, a.frontend, a.client, a.protocol).cmp(&(&b.service, b.frontend, b.client, b.protocol))
    });
    let listing = Listing { flows: rows };
    args.common.output.print(&listing, |listing| render(&listing.flows))?;
    pods.note_what_is_missing();
    Ok(ExitCode::SUCCESS)
}

pub fn read_sockets(maps: &Maps) -> Result<Vec<Flow>> {
    let describe = |sockets::Socket { local, translation, state, idle_millis, .. }| {
        let (to, backend, idle_seconds) = (translation.frontend, translation.backend, u64::from(idle_millis / 1000));
        let (state, idle_seconds) = match state {
            TCP_ESTABLISHED => ("established", idle_seconds),
            TCP_SYN_SENT => ("opening", 0),
            _ => ("closing", idle_seconds),
        };
        let (tuple, frontend) =
            (Tuple::new(local.into(), to, Proto::TCP, Side::EGRESS), FrontendKey::new(to.addr, to.port, Proto::TCP));
        Flow { tuple, frontend, backend, seen_as: local.into(), path: Path::SOCKET, ifindex: None, state, idle_seconds }
    };
    Ok(sockets::read(maps)?.into_iter().filter(sockets::Socket::took_socket_way).map(describe).collect())
}

/// Those whose packets are translated.
pub fn read(maps: &Maps) -> Result<Vec<Flow>> {
    let (tracked, now) = (tracked::read(maps)?, maps::now());
    let second_stages = tracked.iter().filter(|flow| flow.client.rule.path == Path::MASQUERADE);
    let masqueraded: HashMap<_, _> = second_stages
        .map(|flow| ((flow.key.source(), flow.key.destination(), flow.key.proto), flow.client.rule.to.source()))
        .collect();
    let describe = |flow: &Tracked| {
        let (tuple, rule) = (flow.key, flow.client.rule);
        let translated = if rule.is_one_way() { tuple.source() } else { rule.to.source() };
        let backend = rule.backend();
        Flow {
            tuple,
            frontend: frontend_key(flow),
            // A backend of a port range has no port of its own.
            backend: if backend.port.number() == 0 { AddrPort::new(backend.addr, tuple.dst_port) } else { backend },
            seen_as: masqueraded.get(&(translated, rule.backend(), tuple.proto)).copied().unwrap_or(translated),
            path: rule.path,
            ifindex: Some(rule.ifindex),
            state: state(flow, now),
            idle_seconds: programmed::seconds(flow.client.idle(&flow.reply, now)),
        }
    };
    let mut flows: Vec<_> = tracked.iter().filter(|flow| is_carried(flow)).map(describe).collect();
    // Netfilter judges some datagrams of a DSR flow, and keeps an entry for them.
    let own: HashSet<_> = flows.iter().map(|flow| flow.tuple).collect();
    let (tables, mut timeouts) = (maps.tables()?, Timeouts::default());
    let recent = Map::<Tuple, Recent>::open(&maps.folder().join("recent"))?;
    delegated::visit(maps, |one| {
        if !own.contains(&one.flow.original) {
            let ifindex = recent.get(&one.flow.original).ok().flatten().map(|recent| recent.ifindex);
            flows.push(Flow { ifindex, ..of_netfilter(&one, one.path(&tables), &mut timeouts) });
        }
    })?;
    Ok(flows)
}

/// Whether shunt itself translates it, as a client's flow to a frontend.
pub fn is_carried(flow: &Tracked) -> bool {
    flow.client.rule.path.is_to_frontend() && flow.client.rule.action != Action::COUNT
}

fn of_netfilter(one: &Delegated, path: Path, timeouts: &mut Timeouts) -> Flow {
    let (tuple, idle_seconds) = (one.flow.original, timeouts.idle_seconds(&one.flow));
    let state = match one.stage() {
        Stage::Opening if tuple.proto == Proto::TCP && time::seconds(idle_seconds) >= UNANSWERED_AFTER => "unanswered",
        Stage::Opening => "opening",
        Stage::Established => "established",
        Stage::Closing => "closing",
        Stage::Closed => "closed",
    };
    let (backend, seen_as) = (one.backend(), one.flow.reply.destination());
    Flow { tuple, frontend: one.key, backend, seen_as, path, ifindex: None, state, idle_seconds: idle_seconds.into() }
}

/// With DSR, a NodePort's address may be another node's.
pub fn frontend_key(flow: &Tracked) -> FrontendKey {
    let is_node_port = flow.client.rule.flags.contains(FlowFlags::NODE_PORT);
    let addr = if is_node_port { flow.key.dst.unspecified() } else { flow.key.dst };
    FrontendKey::new(addr, flow.key.dst_port, flow.key.proto)
}

/// `None` for a flow that has outlived its Service.
pub fn service_at(maps: &Maps, key: &FrontendKey) -> Result<Option<String>> {
    let in_range = || anyhow::Ok(maps.tables()?.find_frontend(key.address(), key.proto).map(|(_, frontend)| frontend));
    let Some(frontend) = maps.services.frontends.get(key)?.map_or_else(in_range, |exact| Ok(Some(exact)))? else {
        return Ok(None);
    };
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
