//! `shunt drain`: hands new flows back to kube-proxy, and waits for the old ones.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use shunt_common::{node::control, tcp::DirectionFlags, wire::Proto};

use super::{console::say, handover::Handover};
use crate::{
    config::parse,
    datapath::{Maps, Mode, Places, State, flows::tracked, services::netfilter},
    inspect::flows::is_carried,
    kube_proxy,
    kube_proxy::ports,
    text::{plural, some_of},
};

pub const EXAMPLES: &str = "\
Examples:
  shunt drain --timeout 10m     Hand new connections to kube-proxy, and wait for those that need shunt to end
  shunt drain --undo            Have shunt handle new connections again

drain first waits until kube-proxy is healthy and has synced, and refuses if that takes longer than --timeout. Without
--timeout, kube-proxy has 30 seconds to answer and 5 minutes to sync. In IPVS mode, the connections that
IPVS could break must end too. Until then shunt keeps serving.
Then drain waits for the connections that shunt translates itself, as with DSR: netfilter keeps the others going.
To remove shunt afterwards, stop the agent and run `shunt cleanup`.

Exit status: 0 once no connection needs shunt, 1 on refusal or error, 2 on timeout.";

/// The agent looks for requests once a second.
const AGENT_DELAY: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(250);

#[derive(Args, Debug)]
pub struct DrainArgs {
    /// Drain the agent that was started with this --service-proxy-name
    #[arg(long, value_name = "NAME", value_parser = parse::proxy_name)]
    service_proxy_name: Option<String>,
    /// Stop waiting after this long; a node that has begun to drain stays draining [default: wait for ever]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Exit as soon as kube-proxy takes the new connections, without waiting for the old ones
    #[arg(long)]
    no_wait: bool,
    /// Drain even if kube-proxy is absent, unhealthy or not synced, or if IPVS could break open connections
    #[arg(long)]
    force: bool,
    /// Have shunt handle new connections again. Those that kube-proxy has opened keep their backends
    #[arg(long, conflicts_with_all = ["timeout", "no_wait", "force"])]
    undo: bool,
    /// Where kube-proxy answers health checks
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:10256")]
    kube_proxy_address: SocketAddr,
    /// Where kube-proxy serves its metrics, which show whether it has synced [default: port 10249 of that address]
    #[arg(long, value_name = "ADDR:PORT")]
    kube_proxy_metrics_address: Option<SocketAddr>,
}

pub fn drain(args: &DrainArgs, places: &Places) -> Result<ExitCode> {
    let state = State::new(places, args.service_proxy_name.as_deref());
    let maps = state.open_maps()?;
    if args.undo {
        netfilter::set_draining(&state, &maps, false)?;
        ports::withdraw(&maps)?;
        say("shunt handles new connections again.");
        return Ok(ExitCode::SUCCESS);
    }
    let began = Instant::now();
    if maps.read_control(control::DRAINING)? == 0 {
        start_draining(args, &state, &maps)?;
    }
    say("New connections now go to kube-proxy.");
    if args.service_proxy_name.is_some() {
        say("kube-proxy serves a Service only once its service-proxy-name label is removed.");
    }
    if args.no_wait {
        return Ok(ExitCode::SUCCESS);
    }

    let mut last_shown = None;
    loop {
        let clients = live_connections(&state.open_maps()?)?;
        let left = clients.len();
        if left == 0 {
            say("No connection is left. Stop the agent and run `shunt cleanup`.");
            return Ok(ExitCode::SUCCESS);
        }
        if last_shown.replace(left) != Some(left) {
            let (connections, seconds) = (plural(left, "TCP connection"), began.elapsed().as_secs());
            let clients = some_of(BTreeSet::from_iter(clients), 5);
            say(&format!(
                "{connections} left after {seconds} s, from {clients}. Restart any client that never ends its own."
            ));
        }
        if args.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            say("Timed out. New connections still go to kube-proxy, and `shunt flows` lists those that shunt carries.");
            return Ok(ExitCode::from(2));
        }
        thread::sleep(POLL * (1 + left as u32 / 10_000));
    }
}

fn start_draining(args: &DrainArgs, state: &State, maps: &Maps) -> Result<()> {
    let health = args.kube_proxy_address;
    let metrics = args.kube_proxy_metrics_address.unwrap_or(kube_proxy::usual_metrics_address(health));
    let mut handover = Handover::new(maps, health, metrics);
    if !args.force {
        handover.wait(args.timeout)?;
    }
    netfilter::set_draining(state, maps, true)?;
    // An agent of an older release closes kube-proxy's ports only on this request, not on DRAINING.
    ports::request(maps)?;
    if state.read_report().is_some_and(|report| report.mode == Mode::Replace) {
        // The caller may make kube-proxy sync next. The agent must have closed the ports by then.
        if args.no_wait && !handover.is_offering() {
            thread::sleep(AGENT_DELAY);
        }
        say("shunt is closing the healthCheckNodePorts. kube-proxy opens them at its next sync, which a change to \
             any Service causes.");
    }
    Ok(())
}

/// Returns each one's client.
/// Those in the kernel's conntrack go on under kube-proxy, so only shunt's own count.
fn live_connections(maps: &Maps) -> Result<Vec<IpAddr>> {
    let is_live = |flow: &&tracked::Tracked| {
        // An unanswered SYN is not a connection.
        let is_answered =
            flow.is_live() || !flow.client.rule.is_one_way() && flow.reply.flags.contains(DirectionFlags::SEEN);
        flow.key.proto == Proto::TCP && is_answered && !flow.is_closed() && is_carried(flow)
    };
    Ok(tracked::read(maps)?.iter().filter(is_live).map(|flow| flow.key.src.into()).collect())
}
