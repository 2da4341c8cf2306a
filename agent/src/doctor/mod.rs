//! `shunt doctor`: checks that the node suits shunt, before or after it is installed, and says how to mend it.

mod api;
mod devices;
mod dsr;
mod firewall;
mod kube_proxy;
mod offloads;
mod platform;
mod sysctls;

use std::{net::SocketAddr, process::ExitCode};

use anyhow::Result;
pub use api::remember_source;
use clap::Args;
use serde::Serialize;

use crate::{
    config::parse,
    datapath::{
        Places, Report, State,
        hazards::{self, Hazard},
        routing,
    },
    inspect::{
        Agent, exit_status,
        network::Network,
        output::{BAD, DOUBTFUL, Format, GOOD, STRONG, Table, cell, plural, styled},
        status::Status,
    },
    node::{Facts, firewall::Ruleset},
};

pub const EXAMPLES: &str = "\
Examples:
  shunt doctor                                 On a node that has shunt, or in the agent's pod
  shunt doctor --kubeconfig ~/.kube/config     Before installing: also try these credentials
  shunt doctor -o json | jq '.findings[] | select(.level != \"ok\")'

Exit status: 0, or 3 if a check fails (with --strict, or warns); 1 on error.";

#[derive(Args, Debug)]
pub struct DoctorArgs {
    /// Count a warning as a failure
    #[arg(long)]
    strict: bool,
    /// Where kube-proxy answers health checks
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:10256")]
    kube_proxy_address: SocketAddr,
    /// For people or for programs
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,
    /// The agent with this name [default: the unnamed one, or else the only one]
    #[arg(long, value_name = "NAME", value_parser = parse::proxy_name)]
    service_proxy_name: Option<String>,
    #[command(flatten)]
    cluster: api::ClusterArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Level {
    Ok,
    /// There is nothing to check yet.
    Skipped,
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    mend: Option<String>,
}

impl Finding {
    fn new(level: Level, message: impl Into<String>, mend: Option<String>) -> Self {
        Self { check: "", level, message: message.into(), mend }
    }

    fn ok(message: impl Into<String>) -> Self {
        Self::new(Level::Ok, message, None)
    }

    fn skipped(message: impl Into<String>) -> Self {
        Self::new(Level::Skipped, message, None)
    }

    fn warning(message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::new(Level::Warning, message, Some(mend.into()))
    }

    fn failure(message: impl Into<String>, mend: impl Into<String>) -> Self {
        Self::new(Level::Failure, message, Some(mend.into()))
    }
}

/// What one check found; never nothing.
type Findings = Result<Vec<Finding>>;

fn or_else_ok(mut findings: Vec<Finding>, message: impl Into<String>) -> Findings {
    if findings.is_empty() {
        findings.push(Finding::ok(message));
    }
    Ok(findings)
}

/// What the checks share.
struct Node<'a> {
    args: &'a DoctorArgs,
    places: &'a Places,
    state: State,
    /// `None` if no datapath is pinned; an error if it cannot be opened.
    installed: Option<Result<Agent>>,
    network: Network,
    kube_proxy: crate::kube_proxy::Answer,
    ruleset: Result<Ruleset>,
    facts: Result<Facts>,
}

impl Node<'_> {
    fn agent(&self) -> Option<&Agent> {
        self.installed.as_ref()?.as_ref().ok()
    }

    fn report(&self) -> Option<&Report> {
        self.agent()?.report.as_ref()
    }

    fn context(&self) -> hazards::Context {
        self.report().map(|report| report.host.clone()).unwrap_or_default()
    }

    fn facts(&self) -> Result<&Facts> {
        self.facts.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))
    }

    fn ruleset(&self) -> Result<&Ruleset> {
        self.ruleset.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))
    }
}

type Check = fn(&Node) -> Findings;

const CHECKS: [(&str, Check); 14] = [
    ("kernel", platform::kernel),
    ("cgroup", platform::cgroup),
    ("bpffs", platform::bpffs),
    ("agent", agent),
    ("api", api::access),
    ("sysctls", sysctls::forwarding_and_ports),
    ("br-netfilter", sysctls::bridges),
    ("devices", devices::coverage),
    ("tc-filters", devices::foreign_programs),
    ("routing", routing),
    ("kube-proxy", kube_proxy::presence),
    ("kube-proxy-rules", kube_proxy::leftovers),
    ("firewall", firewall::bypassed),
    ("dsr", dsr::handshakes),
];

#[derive(Serialize)]
struct Diagnosis {
    findings: Vec<Finding>,
}

pub fn doctor(args: &DoctorArgs, places: &Places) -> Result<ExitCode> {
    let state = Agent::choose(places, args.service_proxy_name.as_deref())?;
    let node = Node {
        installed: state.pins.exists().then(|| Agent::of(places, state.clone())),
        network: Network::read(&state)?,
        kube_proxy: crate::kube_proxy::probe(args.kube_proxy_address),
        ruleset: Ruleset::read(),
        facts: Facts::read(),
        args,
        places,
        state,
    };
    // Also beside kube-proxy, name what will break once it has gone.
    let context = hazards::Context { has_kube_proxy: node.state.proxy_name().is_some(), ..node.context() };
    let hazards = node.facts().map(|facts| hazards::find(facts, &context)).unwrap_or_default();
    let run = |(check, look): (_, Check)| {
        let unable = |error| Finding::warning(format!("cannot check: {error:#}"), "run as root, or in the agent's pod");
        let mut findings = look(&node).unwrap_or_else(|error| vec![unable(error)]);
        for Hazard { is_failure, message, remedy, .. } in hazards.iter().filter(|hazard| hazard.check == check) {
            findings.retain(|finding| finding.level != Level::Ok || check == "routing");
            findings.push(if *is_failure {
                Finding::failure(message, *remedy)
            } else {
                Finding::warning(message, *remedy)
            });
        }
        findings.into_iter().map(move |finding| Finding { check, ..finding })
    };
    let diagnosis = Diagnosis { findings: CHECKS.into_iter().flat_map(run).collect() };
    args.output.print(&diagnosis, render)?;
    let limit = if args.strict { Level::Warning } else { Level::Failure };
    Ok(exit_status(diagnosis.findings.iter().all(|finding| finding.level < limit)))
}

fn agent(node: &Node) -> Findings {
    let status = match &node.installed {
        None => return Ok(vec![Finding::skipped("shunt is not on this node")]),
        Some(Err(error)) => {
            let mend = "use the agent's own release as root, or start afresh with `shunt cleanup`";
            return Ok(vec![Finding::failure(format!("{error:#}"), mend)]);
        }
        Some(Ok(agent)) => Status::read(agent, &node.network)?,
    };
    let mut findings: Vec<_> = status.problems.into_iter().map(|one| Finding::failure(one.message, one.mend)).collect();
    if status.draining {
        findings.push(Finding::warning("the node is draining", "finish with `shunt cleanup`, or `shunt drain --undo`"));
    }
    or_else_ok(findings, "running, and its datapath is programmed")
}

fn routing(node: &Node) -> Findings {
    Ok(vec![Finding::ok(routing::describe(routing::reason_for_stack(node.facts()?, node.context().routing)))])
}

fn render(Diagnosis { findings }: &Diagnosis) -> String {
    let mut table = Table::default();
    for Finding { check, level, message, mend } in findings {
        let level = match level {
            Level::Ok => styled("ok", GOOD),
            Level::Skipped => cell("skip"),
            Level::Warning => styled("warn", DOUBTFUL),
            Level::Failure => styled("FAIL", BAD),
        };
        table.row([level, styled(check, STRONG), cell(message)]);
        mend.iter().for_each(|mend| table.row([cell(""), cell(""), cell(format!("-> {mend}"))]));
    }
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (plural(count(Level::Failure), "failure"), plural(count(Level::Warning), "warning"));
    format!("{}\n{failures}, {warnings}\n", table.render())
}
