//! Whether kube-proxy is where the agent's mode expects it, and what it has left behind.

use shunt_common::node::control;

use super::{
    finding::{Finding, Findings, or_else_ok},
    node::Node,
};
use crate::{
    datapath::{ExternalPath, Mode},
    kube_proxy::{Answer, rules},
};

pub fn presence(node: &Node) -> Findings {
    let at = node.args.kube_proxy_address;
    let is_draining =
        node.agent().map(|agent| agent.maps.read_control(control::DRAINING)).transpose()?.unwrap_or(0) != 0;
    let keeps_outside = node.report().is_some_and(|report| report.external_path == ExternalPath::Kernel);
    let is_named = node.state.proxy_name().is_some();
    let mode = node.report().map(|report| report.mode);
    let finding = match (node.kube_proxy, mode) {
        (Answer::Healthy, Some(Mode::Replace)) if !is_draining => Finding::warning(
            format!(
                "kube-proxy answers at {at}, so shunt, which is in replace mode, waits for its ports to become free"
            ),
            "stop kube-proxy, or run shunt with --mode coexist",
        ),
        (Answer::Healthy, None) => Finding::ok("kube-proxy is running: start shunt with --mode coexist"),
        (Answer::Healthy, _) => Finding::ok("kube-proxy is running beside shunt"),
        _ if is_draining || keeps_outside => Finding::failure(
            format!("no healthy kube-proxy answers at {at}, yet shunt leaves traffic to it"),
            if is_draining {
                "start kube-proxy, or run `shunt drain --undo`"
            } else {
                "start kube-proxy, or run shunt without --external-path kernel"
            },
        ),
        (Answer::Unhealthy, _) => Finding::warning(
            format!("kube-proxy is unhealthy at {at}, or has not finished its first sync"),
            "read kube-proxy's log, or remove kube-proxy",
        ),
        (Answer::Nobody, Some(Mode::Coexist)) if !is_named => Finding::warning(
            format!(
                "nobody answers at {at}: in coexist mode, shunt relies on kube-proxy to answer load balancers' \
                 health checks"
            ),
            "start kube-proxy, or run shunt with --mode replace",
        ),
        (Answer::Shunt, _) => Finding::ok(format!("shunt answers in kube-proxy's place at {at}")),
        (Answer::Nobody, _) => Finding::ok(format!("no kube-proxy answers at {at}")),
    };
    Ok(vec![finding])
}

pub fn leftovers(node: &Node) -> Findings {
    let places = rules::places(node.ruleset()?);
    let describe = |place| {
        if node.kube_proxy.is_kube_proxy() {
            return Finding::ok(format!("the running kube-proxy has rules in {place}"));
        }
        Finding::warning(
            format!("kube-proxy does not answer, but has rules in {place}: stale ones misroute or reject traffic"),
            "set the chart's removeKubeProxy.image, which runs the real `kube-proxy --cleanup` on every node; see \
             docs/migration.md",
        )
    };
    or_else_ok(places.into_iter().map(describe).collect(), "none in nftables, iptables or IPVS")
}
