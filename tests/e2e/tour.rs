//! Every program and every path in one short story, for the VM, where starting an agent is slow.

use std::{collections::BTreeSet, fs};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(every_path_works_and_outlives_the_agent).shunt_only().also_in_the_vm()]
}

/// The kernel gives up at a million steps, and versions differ widely in how many they take.
fn assert_quick_to_verify(agent: &Proxy) {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", agent.daemon().pid())).unwrap();
    let facts: String = files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok()).collect();
    let steps = facts.lines().filter_map(|line| line.strip_prefix("verified_insns:")?.trim().parse::<u32>().ok());
    let steps = BTreeSet::from_iter(steps);
    assert!(steps.last().is_some_and(|&most| most < 200_000), "the verifier took {steps:?} steps");
}

fn every_path_works_and_outlives_the_agent(lab: &Lab) {
    assert_quick_to_verify(lab.proxy(&lab.n1));
    let web = lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create();
    let direct = lab.service(&[&lab.a2]).load_balancer(&lab.n1).annotate("forwarding", "dsr");
    let direct = direct.annotate("algorithm", "maglev").create();
    let encapsulated = FAMILIES.map(|family| lab.outside.dial(direct.load_balancer(family)));
    encapsulated.into_iter().for_each(wait_for_dsr);

    let mut paths = every_path(lab, &web);
    paths.iter().for_each(|path| path.reaches(&["a1", "a2"]));
    paths.extend(encapsulated);
    web.set_backends(&[&lab.a2]);
    for path in &paths {
        path.tcp().echo(1 << 18);
        path.connected_udp().gets_through(4000, "a2");
    }
    let empty = lab.service(&[]).load_balancer(&lab.n1).create();
    every_path(lab, &empty).iter().for_each(|path| path.becomes(Outcome::Refused));

    let (agent, flows) = (lab.proxy(&lab.n1), Flows::open(&paths));
    without_a_failure(flows.probes(), || agent.restart());
    agent.remove();
    lab.outside.dial(web.node_port(&lab.n1, V4)).is_refused();
    assert_eq!(lab.client.dial(web.cluster_ip(V6)).outcome(), Outcome::Dropped);
    // The uplink's qdisc may be another story's.
    let left = lab.n1.run("tc qdisc show dev lo; tc filter show dev eth0 ingress; tc filter show dev eth0 egress");
    assert!(!left.contains("clsact") && !left.contains("shunt"), "cleanup left {left}");
    assert!(!pins::state_dir(&lab.n1).exists());
}
