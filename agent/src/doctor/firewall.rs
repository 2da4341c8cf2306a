//! Host firewall rules that would act on a Service's traffic under kube-proxy, and do not under shunt.
//!
//! kube-proxy translates at the prerouting hook, so input rules never saw a NodePort either. What changes is that
//! shunt translates before every hook, and sends outside traffic for other nodes past all of them.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::Result;
use shunt_common::{node::PortRange, service::FrontendKind};

use super::{
    finding::{Finding, Findings, or_else_ok},
    node::Node,
};
use crate::{
    datapath::{ExternalPath, routing},
    node::firewall::{Chain, Hook, Rule, Ruleset, Target, Verdict},
    text::some_of,
};

/// Kubernetes' default range.
pub const NODE_PORTS: PortRange = PortRange { first: 30_000, last: 32_767 };

pub fn bypassed(node: &Node) -> Findings {
    if node.report().is_some_and(|report| report.external_path == ExternalPath::Kernel) {
        return Ok(vec![Finding::ok("outside traffic is left to kube-proxy and the firewall")]);
    }
    let (ruleset, targets) = (node.ruleset()?, targets(node)?);
    let before_dnat = (
        Hook::BeforeDnat,
        "can drop traffic to a NodePort or load-balancer address, but shunt does DNAT before netfilter, so such a \
         rule no longer matches",
        "use loadBalancerSourceRanges, NetworkPolicy or a firewall before the node; or keep these rules in force with \
         --mode coexist --external-path kernel",
    );
    let forward = (
        Hook::Forward,
        "can drop forwarded traffic, but outside traffic for a backend on another node skips that chain",
        "run shunt with --routing stack",
    );
    let skips_stack = routing::reason_for_stack(node.facts()?, node.context().routing).is_none();
    let effects = [before_dnat].into_iter().chain(skips_stack.then_some(forward));
    let describe = |(hook, effect, remedy)| {
        let chains = dropping_chains(ruleset, hook, &targets);
        (!chains.is_empty()).then(|| Finding::warning(format!("{} {effect}", some_of(chains, 4)), remedy))
    };
    or_else_ok(effects.filter_map(describe).collect(), "no rule that shunt would bypass")
}

/// The external frontends; before shunt is there, any NodePort.
fn targets(node: &Node) -> Result<Vec<Target>> {
    let Some(agent) = node.agent() else {
        return Ok(vec![(Ipv4Addr::UNSPECIFIED.into(), NODE_PORTS), (Ipv6Addr::UNSPECIFIED.into(), NODE_PORTS)]);
    };
    let own: Vec<IpAddr> = agent.maps.devices.addresses.entries()?.into_iter().map(|(addr, _)| addr.into()).collect();
    let mut targets = Vec::new();
    agent.maps.services.frontends.scan(|key, frontend| {
        let (ip, port) = (IpAddr::from(key.addr), PortRange { first: key.port.number(), last: key.port.number() });
        match frontend.kind {
            FrontendKind::CLUSTER_IP => {}
            FrontendKind::NODE_PORT => {
                let own = own.iter().filter(|own| own.is_ipv4() == ip.is_ipv4() && !own.is_loopback());
                targets.extend(own.map(|&own| (own, port)));
            }
            _ => targets.push((ip, port)),
        }
    })?;
    Ok(targets)
}

/// The chains that this hook leads to, and in which a frontend's traffic can be dropped.
fn dropping_chains(ruleset: &Ruleset, hook: Hook, targets: &[Target]) -> BTreeSet<String> {
    let by_name: HashMap<_, _> = ruleset.chains.iter().map(|chain| ((&chain.table, &chain.name), chain)).collect();
    let mut waiting: Vec<&Chain> = ruleset.chains.iter().filter(|chain| chain.hook == Some(hook)).collect();
    let (mut seen, mut dropping) = (HashSet::new(), BTreeSet::new());
    while let Some(chain) = waiting.pop() {
        if targets.is_empty() || !is_the_hosts(chain, hook) || !seen.insert((&chain.table, &chain.name)) {
            continue;
        }
        let mut drops = chain.drops_by_default;
        // After DNAT, a destination is a backend's.
        for rule in
            chain.rules.iter().filter(|rule| hook == Hook::Forward || targets.iter().any(|to| rule.may_match(to)))
        {
            match &rule.verdict {
                Verdict::Jump(name) => waiting.extend(by_name.get(&(&chain.table, name))),
                Verdict::Drop => drops |= is_access_control(rule, hook),
                Verdict::Accept | Verdict::Nat | Verdict::Other => {}
            }
        }
        dropping.extend(drops.then(|| chain.to_string()));
    }
    dropping
}

/// Not kube-proxy's, nor a CNI's policy for pods, which still holds on the backend's node.
fn is_the_hosts(chain: &Chain, hook: Hook) -> bool {
    !(chain.is_kubernetes() || hook == Hook::Forward && chain.name.starts_with("cali-"))
}

/// Whether the rule keeps clients out. Other rules only drop invalid packets or those that fail a reverse-path test.
fn is_access_control(rule: &Rule, hook: Hook) -> bool {
    let names_a_destination = hook == Hook::BeforeDnat && (rule.ports.is_some() || rule.destination.is_some());
    names_a_destination
        || rule.tests_source
        || rule.tests_original_destination
        || !rule.tests_more && rule.ports.is_none() && rule.destination.is_none()
}
