//! `shunt monitor`: new flows and drops as they happen.

use std::{
    collections::HashMap,
    fs::{File, TryLockError},
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use aya::maps::{MapData, RingBuf};
use clap::Args;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;
use shunt_common::{
    node::control,
    report::{Event, Reason},
    service::PortId,
    time,
};

use super::{
    Agent, CommonArgs, PortName,
    names::{Filter, Named, Pods},
    network::Network,
    output::{self, BAD, Format, GOOD, STRONG, cell, optional, styled},
};
use crate::{
    config::parse,
    datapath::{Maps, Places, maps},
};

pub const EXAMPLES: &str = "\
Examples:
  shunt monitor --drops                   What is being refused or dropped, and why
  shunt monitor default/web --count 10    The next ten events of one Service
  shunt monitor --duration 1m -o json     One JSON object to a line

Times are UTC. One monitor at a time can watch an agent's datapath.";

/// The programs report for this long after each renewal, so a monitor that is killed soon costs nothing.
const LEASE: time::Ticks = time::seconds(5);
const RENEWAL: Duration = Duration::from_secs(1);
/// Pods come and go, and their addresses are used again.
const NAMES_LAST: Duration = Duration::from_secs(10);
const POLL_MILLIS: u16 = 100;
/// Between two looks at the clock.
const BATCH: usize = 256;

const HEADINGS: [&str; 7] = ["TIME", "EVENT", "SERVICE", "DEVICE", "CLIENT", "FRONTEND", "OUTCOME"];
const WIDTHS: [usize; 6] = [12, 5, 24, 8, 21, 25];

#[derive(Args, Debug)]
pub struct MonitorArgs {
    #[command(flatten)]
    filter: Filter,
    /// Only drops and refusals
    #[arg(long)]
    drops: bool,
    /// Stop after this many events
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "DURATION", value_parser = parse::period)]
    duration: Option<Duration>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    time: String,
    event: &'static str,
    service: Option<String>,
    protocol: &'static str,
    /// `None` for a socket that has no address yet.
    client: Option<SocketAddr>,
    frontend: SocketAddr,
    /// `None` for a socket.
    device: Option<String>,
    backend: Option<Named>,
    path: Option<&'static str>,
    reason: Option<&'static str>,
}

pub fn monitor(args: &MonitorArgs, places: &Places) -> Result<ExitCode> {
    let agent = Agent::open(places, args.common.service_proxy_name.as_deref())?;
    let mut names = Names::new(&agent)?;
    let mut events = Events::subscribe(&agent.maps)?;
    output::note("watching; press Ctrl-C to stop");
    if !agent.state.is_agent_running() {
        output::note("the agent is not running, so there are no pod names");
    }
    if args.common.output == Format::Table {
        output::print(&output::line(&HEADINGS.map(|heading| styled(heading, STRONG)), &WIDTHS))?;
    }
    let (began, mut shown) = (Instant::now(), 0);
    while args.duration.is_none_or(|duration| began.elapsed() < duration) {
        let batch = events.next_batch()?;
        if !batch.is_empty() && names.since.elapsed() > NAMES_LAST {
            names = Names::new(&agent)?;
        }
        for event in batch {
            let Some(line) = names.describe(&event, args)? else { continue };
            match args.common.output {
                Format::Table => output::print(&line.render())?,
                Format::Json => output::print_json_line(&line)?,
            }
            shown += 1;
            if args.count == Some(shown) {
                return Ok(ExitCode::SUCCESS);
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The programs' events, for as long as this lives.
struct Events<'a> {
    maps: &'a Maps,
    ring: RingBuf<MapData>,
    renewed: Instant,
    /// What the programs' counters would say if no event had been lost.
    accounted: u64,
    _only_reader: File,
}

impl<'a> Events<'a> {
    fn subscribe(maps: &'a Maps) -> Result<Self> {
        let lock = File::open(maps.folder())?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another `shunt monitor` is running here: stop it first"),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the events"),
        }
        let mut ring = maps.ring("events")?;
        // What an earlier monitor left unread.
        maps.control.put(&control::MONITOR_UNTIL, &0)?;
        while ring.next().is_some() {}
        let mut events = Self { maps, ring, renewed: Instant::now(), accounted: 0, _only_reader: lock };
        events.renew()?;
        events.accounted = events.counted()?;
        Ok(events)
    }

    fn renew(&mut self) -> Result<()> {
        if !self.maps.folder().exists() {
            bail!("the datapath has been removed");
        }
        self.renewed = Instant::now();
        Ok(self.maps.control.put(&control::MONITOR_UNTIL, &maps::now().wrapping_add(LEASE).max(1))?)
    }

    fn counted(&self) -> Result<u64> {
        let counters = self.maps.read_counters()?;
        Ok(counters.new_flows.iter().chain(&counters.drops).sum())
    }

    /// Waits a moment at most, and may return nothing.
    fn next_batch(&mut self) -> Result<Vec<Event>> {
        if self.renewed.elapsed() < RENEWAL {
            let _ = poll(&mut [PollFd::new(self.ring.as_fd(), PollFlags::POLLIN)], POLL_MILLIS);
            return Ok(self.take(BATCH));
        }
        self.renew()?;
        let counted = self.counted()?;
        // A program counts an event just before it sends it.
        thread::sleep(Duration::from_millis(5));
        let batch = self.take(1 << 20);
        if counted > self.accounted {
            let lost = output::plural((counted - self.accounted) as usize, "event");
            output::note(&format!("{lost} lost, for want of reading them fast enough"));
            self.accounted = counted;
        }
        Ok(batch)
    }

    fn take(&mut self, most: usize) -> Vec<Event> {
        let read = || self.ring.next().map(|bytes| bytemuck::try_pod_read_unaligned(&bytes).ok());
        let batch: Vec<_> = std::iter::from_fn(read).take(most).flatten().collect();
        self.accounted += batch.len() as u64;
        batch
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        let _ = self.maps.control.put(&control::MONITOR_UNTIL, &0);
    }
}

struct Names<'a> {
    agent: &'a Agent,
    network: Network,
    services: HashMap<PortId, Option<String>>,
    pods: Pods,
    since: Instant,
}

impl<'a> Names<'a> {
    fn new(agent: &'a Agent) -> Result<Self> {
        let network = Network::read(&agent.state)?;
        Ok(Self { agent, network, services: HashMap::new(), pods: Pods::default(), since: Instant::now() })
    }

    fn service(&mut self, id: PortId) -> Result<Option<String>> {
        if id != 0 && !self.services.contains_key(&id) {
            let name = match PortName::find(&self.agent.maps, id)? {
                // The table may have been replaced by a bigger one.
                None => PortName::find(&self.agent.state.open_maps()?, id)?,
                found => found,
            };
            self.services.insert(id, name.map(|name| name.service));
        }
        Ok(self.services.get(&id).cloned().flatten())
    }

    /// `None` for an event that is not wanted.
    fn describe(&mut self, event: &Event, args: &MonitorArgs) -> Result<Option<Line>> {
        let (tuple, is_new) = (event.tuple, event.reason == Reason(0));
        if is_new && (args.drops || !event.path.is_to_frontend()) {
            return Ok(None);
        }
        let service = self.service(event.id)?;
        if !args.filter.admits(
            service.as_deref(),
            tuple.proto,
            [tuple.src, tuple.dst, event.backend.addr].map(IpAddr::from),
        ) {
            return Ok(None);
        }
        if event.ifindex != 0 && !self.network.links.contains_key(&event.ifindex) && self.since.elapsed() > RENEWAL {
            *self = Self::new(self.agent)?;
        }
        Ok(Some(Line {
            time: format!("{:.3}", jiff::Timestamp::now()),
            event: if is_new { "new" } else { "drop" },
            protocol: tuple.proto.label(),
            client: (!tuple.src.is_unspecified()).then(|| tuple.source().into()),
            frontend: tuple.destination().into(),
            device: (event.ifindex != 0).then(|| self.network.name(event.ifindex)),
            backend: is_new.then(|| self.pods.name(self.agent, service.as_deref(), event.backend.into())),
            path: is_new.then(|| event.path.label()),
            reason: (!is_new).then(|| event.reason.label()),
            service,
        }))
    }
}

impl Line {
    fn render(&self) -> String {
        let outcome = match (&self.backend, self.path) {
            (Some(Named { address, pod: Some(pod), .. }), Some(path)) => cell(format!("{pod} ({address}) by {path}")),
            (Some(Named { address, .. }), Some(path)) => cell(format!("{address} by {path}")),
            _ => styled(self.reason.unwrap_or_default(), BAD),
        };
        let cells = [
            cell(self.time.split_once('T').map_or("", |(_, clock)| clock.trim_end_matches('Z'))),
            styled(self.event, if self.reason.is_some() { BAD } else { GOOD }),
            optional(self.service.as_ref()),
            optional(self.device.as_ref()),
            optional(self.client),
            cell(format!("{}/{}", self.frontend, self.protocol)),
            outcome,
        ];
        output::line(&cells, &WIDTHS)
    }
}
