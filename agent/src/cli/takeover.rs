//! `shunt takeover`: the checks before and after kube-proxy's own `--cleanup` removes its rules from a node.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Subcommand;
use shunt_common::node::control;

use super::console::{say, wait_for_termination};
use crate::{
    config::parse,
    datapath::{Mode, Places, State, services::netfilter},
    inspect::output::plural,
    kube_proxy,
    kube_proxy::{connections, rules},
    node::firewall::{Ruleset, Summary},
    text::some_of,
};

pub const EXAMPLES: &str = "\
Example, with kube-proxy stopped and its real binary on PATH:
  shunt takeover wait && kube-proxy --cleanup && shunt takeover verify

Neither command changes anything. The chart's value removeKubeProxy.image runs these three on every node.";

const POLL: Duration = Duration::from_secs(1);

#[derive(Debug, Subcommand)]
pub enum Takeover {
    /// Fail unless shunt can serve this node alone, then wait for the connections that need kube-proxy's rules
    Wait {
        /// Succeed after this long, although the connections that are left will break [default: wait for ever]
        #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
        timeout: Option<Duration>,
        /// Where kube-proxy answers health checks while it runs
        #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:10256")]
        kube_proxy_address: SocketAddr,
    },
    /// Fail if any of kube-proxy's rules are left on this node
    Verify {
        /// Keep running afterwards until SIGTERM, so that a DaemonSet does not restart the container
        #[arg(long)]
        stay: bool,
    },
}

impl Takeover {
    pub fn run(self, places: &Places) -> Result<()> {
        match self {
            Self::Wait { timeout, kube_proxy_address } => wait(&State::new(places, None), kube_proxy_address, timeout),
            Self::Verify { stay } => {
                let left = Vec::from_iter(rules::read()?).join(" and ");
                ensure!(left.is_empty(), "kube-proxy still has rules in {left}: read the output of its --cleanup");
                say("kube-proxy has no rules on this node.");
                if stay { wait_for_termination() } else { Ok(()) }
            }
        }
    }
}

fn wait(state: &State, kube_proxy_address: SocketAddr, timeout: Option<Duration>) -> Result<()> {
    let (began, mut last_shown) = (Instant::now(), None);
    loop {
        // Check on every pass, because the operator may start to roll back during the wait.
        check(state, kube_proxy_address).context("kube-proxy's rules must stay for now")?;
        let clients = connections::through_ipvs()?;
        let left = clients.len();
        if left == 0 {
            say("No connection needs kube-proxy's rules, so they can be removed.");
            return Ok(());
        }
        let connections = plural(left, "connection");
        if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            say(&format!("Timed out. Removing kube-proxy's rules will break {connections}."));
            return Ok(());
        }
        if last_shown.replace(left) != Some(left) {
            let clients = some_of(BTreeSet::from_iter(clients), 5);
            say(&format!(
                "Waiting for {connections} through IPVS, from {clients}. Restart any client that never ends its own."
            ));
        }
        thread::sleep(POLL);
    }
}

fn check(state: &State, kube_proxy_address: SocketAddr) -> Result<()> {
    let report = state.read_report().filter(|_| state.is_agent_running() && state.is_serving());
    let report = report.context("no shunt agent is serving this node's Services; `shunt status` says more")?;
    ensure!(report.mode == Mode::Replace, "shunt runs in coexist mode; restart it with --mode replace");
    ensure!(netfilter::is_installed(&state.scope), "shunt's nftables table is missing; `shunt doctor` says more");
    ensure!(state.open_maps()?.read_control(control::DRAINING)? == 0, "shunt is draining; run `shunt drain --undo`");
    if let Some((service, remedy)) = report.failed_services.first_key_value() {
        bail!("shunt could not program Service {service}: {remedy}");
    }
    ensure!(
        !kube_proxy::health(kube_proxy_address).is_kube_proxy(),
        "kube-proxy still answers at {kube_proxy_address}; stop it first"
    );
    if let Some(chain) = Summary::of(&Ruleset::read()?).needs_kube_proxy {
        bail!(
            "{chain} jumps to kube-proxy's KUBE-MARK-MASQ, so its packets would no longer be masqueraded; have the \
             program that wrote it use a masquerade rule of its own"
        );
    }
    Ok(())
}
