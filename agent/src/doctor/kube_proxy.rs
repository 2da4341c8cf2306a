//! Whether kube-proxy is where the agent's mode expects it, and what it has left behind.

use std::collections::BTreeSet;

use shunt_common::node::control;

use super::{Finding, Findings, Node, firewall::Backend, or_else_ok};
use crate::{
    datapath::{ExternalPath, Mode},
    kube_proxy::Answer,
};

fn is_running(node: &Node) -> bool {
    matches!(node.kube_proxy, Answer::Healthy | Answer::Unhealthy)
}

pub fn presence(node: &Node) -> Findings {
    let at = node.args.kube_proxy_address;
    let is_draining =
        node.agent().map(|agent| agent.maps.read_control(control::DRAINING)).transpose()?.unwrap_or(0) != 0;
    let keeps_outside = node.report().is_some_and(|report| report.external_path == ExternalPath::Kernel);
    let is_named = node.state.proxy_name().is_some();
    let mode = node.report().map(|report| report.mode);
    let finding = match (node.kube_proxy, mode) {
        (Answer::Healthy, Some(Mode::Replace)) if !is_draining => Finding::warning(
            format!("kube-proxy answers at {at}, so the agent waits for its ports"),
            "stop kube-proxy, or run shunt with --mode coexist",
        ),
        (Answer::Healthy, None) => Finding::ok("kube-proxy is running: start shunt with --mode coexist"),
        (Answer::Healthy, _) => Finding::ok("kube-proxy is running beside shunt"),
        _ if is_draining || keeps_outside => Finding::failure(
            format!("no healthy kube-proxy answers at {at}, yet shunt leaves traffic to it"),
            if is_draining {
                "start kube-proxy, or run `shunt drain --undo`"
            } else {
                "start kube-proxy, or drop --external-path"
            },
        ),
        (Answer::Unhealthy, _) => {
            Finding::warning(format!("kube-proxy is unhealthy at {at}"), "read its log, or remove it")
        }
        (Answer::Nobody, Some(Mode::Coexist)) if !is_named => Finding::warning(
            format!("nobody answers at {at}: in coexist mode, load balancers' health checks are kube-proxy's job"),
            "start kube-proxy, or run shunt with --mode replace",
        ),
        (Answer::Shunt, _) => Finding::ok(format!("shunt answers in its place at {at}")),
        (Answer::Nobody, _) => Finding::ok(format!("none at {at}")),
    };
    Ok(vec![finding])
}

pub fn leftovers(node: &Node) -> Findings {
    // kubelet has KUBE- chains too, but not this one.
    let chains = node.ruleset()?.chains.iter();
    let chains = chains.filter(|chain| chain.table.name == "kube-proxy" || chain.name == "KUBE-SERVICES");
    let mut places: BTreeSet<_> = chains
        .map(|chain| match chain.table.backend {
            Backend::Legacy => "iptables-legacy",
            Backend::Nftables if chain.table.name == "kube-proxy" => "nftables",
            Backend::Nftables => "iptables-nft",
        })
        .collect();
    places.extend(node.network.links.values().any(|link| link.name == "kube-ipvs0").then_some("IPVS"));
    let describe = |place| {
        if is_running(node) {
            return Finding::ok(format!("the running kube-proxy has rules in {place}"));
        }
        Finding::warning(
            format!("kube-proxy does not answer, but has rules in {place}: stale ones misroute or reject traffic"),
            "once kube-proxy is stopped and its connections have ended, run the real `kube-proxy --cleanup`",
        )
    };
    or_else_ok(places.into_iter().map(describe).collect(), "none in nftables, iptables or IPVS")
}
