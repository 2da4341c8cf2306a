//! `shunt drain`: hands new flows back to kube-proxy, and waits for the old ones.

use std::{
    io::{self, Write},
    net::SocketAddr,
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use clap::Args;
use shunt_common::{flow::Path, node::control, tcp::Marks, wire::Proto};

use crate::{
    config::parse,
    datapath::{Maps, Places, State, flows, kernel_flows},
    kube_proxy::{self, Answer},
};

pub const EXAMPLES: &str = "\
Examples:
  shunt drain --timeout 10m && shunt cleanup     Leave without breaking a connection (stop the agent in between)
  shunt drain --undo                             Take new flows again

Exit status: 0 once no connection is left, 1 on refusal or error, 2 on timeout.";

/// kube-proxy retries a taken port every five seconds.
const HANDOVER: Duration = Duration::from_secs(8);
const POLL: Duration = Duration::from_millis(250);

#[derive(Args, Debug)]
pub struct DrainArgs {
    /// The agent with this name
    #[arg(long, value_name = "NAME", value_parser = parse::proxy_name)]
    service_proxy_name: Option<String>,
    /// Stop waiting after this long; the node stays draining [default: wait for ever]
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Drain even if kube-proxy is not healthy
    #[arg(long)]
    force: bool,
    /// Take new flows again, leaving kube-proxy the ones that it has
    #[arg(long, conflicts_with_all = ["timeout", "force"])]
    undo: bool,
    /// Where kube-proxy answers health checks
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:10256")]
    kube_proxy_address: SocketAddr,
}

pub fn drain(args: &DrainArgs, places: &Places) -> Result<ExitCode> {
    let state = State::new(places, args.service_proxy_name.as_deref());
    let mut maps = state.open_maps()?;
    if args.undo {
        kernel_flows::inherit(&mut maps, false)?;
        maps.control.put(&control::DRAINING, &0)?;
        maps.control.put(&control::YIELD_PORTS, &0)?;
        kernel_flows::inherit(&mut maps, false)?;
        say("shunt takes new flows again.");
        return Ok(ExitCode::SUCCESS);
    }
    if !args.force && maps.read_control(control::DRAINING)? == 0 {
        require_kube_proxy(&maps, args.kube_proxy_address)?;
    }
    maps.control.put(&control::YIELD_PORTS, &1)?;
    maps.control.put(&control::DRAINING, &1)?;
    say("New flows go to kube-proxy.");
    if args.service_proxy_name.is_some() {
        say("kube-proxy serves a Service only once its service-proxy-name label is removed.");
    }

    let (began, mut last_shown) = (Instant::now(), None);
    loop {
        let left = live_connections(&state.open_maps()?)?;
        if left == 0 {
            say("No connection is left. Stop the agent and run `shunt cleanup`.");
            return Ok(ExitCode::SUCCESS);
        }
        if last_shown.replace(left) != Some(left) {
            say(&format!(
                "{left} TCP connection{} left after {} s",
                if left == 1 { "" } else { "s" },
                began.elapsed().as_secs()
            ));
        }
        if args.timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            say("Timed out; the node is still draining. `shunt flows` lists what is left.");
            return Ok(ExitCode::from(2));
        }
        thread::sleep(POLL * (1 + left as u32 / 10_000));
    }
}

/// Progress is a courtesy: a closed pipe must not end the wait.
fn say(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

fn require_kube_proxy(maps: &Maps, address: SocketAddr) -> Result<()> {
    let mut answer = kube_proxy::probe(address);
    if answer == Answer::Shunt {
        say("Giving up kube-proxy's ports, to hear whether it is there.");
        maps.control.put(&control::YIELD_PORTS, &1)?;
        let began = Instant::now();
        while answer != Answer::Healthy && began.elapsed() < HANDOVER {
            thread::sleep(POLL);
            answer = kube_proxy::probe(address);
        }
    }
    if answer != Answer::Healthy {
        maps.control.put(&control::YIELD_PORTS, &0)?;
        bail!(
            "kube-proxy is not healthy at {address}, so nothing would take the new flows: start it first, or use --force"
        );
    }
    Ok(())
}

fn live_connections(maps: &Maps) -> Result<usize> {
    let is_live = |flow: &&flows::Tracked| {
        // A SYN that nobody answered is no connection, and a second stage is not another.
        let is_answered = flow.is_established || flow.client.has_partner() && flow.reply.marks.contains(Marks::SEEN);
        flow.key.proto == Proto::TCP && is_answered && !flow.is_closed() && flow.client.rule.path != Path::MASQUERADE
    };
    Ok(flows::read(maps)?.iter().filter(is_live).count())
}
