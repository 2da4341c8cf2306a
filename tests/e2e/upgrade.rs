//! Upgrades from the last release's own binary, under traffic, and the way back.

use std::{env, thread, time::Duration};

use shunt_lab::*;

use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(all_that_the_release_stored_is_carried_over).bare().also_in_the_long_vm_run(),
        scenario!(a_kill_at_any_step_leaves_a_datapath_that_serves).bare().once(),
        scenario!(a_failed_start_leaves_the_release_in_charge).bare().once(),
        scenario!(the_way_back_is_cleanup_and_the_old_release).bare().once(),
    ]
}

fn web<'a>(lab: &'a Lab, agents: &[Proxy]) -> Service<'a> {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n3]).load_balancer(&lab.n1).submit();
    lab.settle_for(agents);
    web
}

fn layouts(node: &Node) -> [bool; 2] {
    ["v1", "v2"].map(|name| pins::state_dir(node).join(name).exists())
}

fn all_that_the_release_stored_is_carried_over(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::released("0.1.0"));
    let sticky = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).load_balancer(&lab.n1).affinity(600).submit();
    let direct = lab.service(&[&lab.a2, &lab.a3]).load_balancer(&lab.n1).annotate("forwarding", "dsr").submit();
    let mut paths = every_path(lab, &web(lab, &agents));
    for dial in FAMILIES.map(|family| lab.outside.dial(direct.load_balancer(family))) {
        (0..20).for_each(|_| wait_for_dsr(dial));
        paths.push(dial);
    }
    let favourites = || every_path(lab, &sticky).iter().map(|path| path.tcp().reply.backend).collect::<Vec<_>>();
    let (idle, before) = (Flows::open(&paths), favourites());
    let mut idle_probes = idle.probes();
    let peers = || idle.streams.iter().map(|stream| stream.socket.peer_addr().unwrap()).collect::<Vec<_>>();
    let (dialled, opened) = (peers(), agents[0].metric("shunt_new_flows_total"));

    // One node at a time, so that the releases serve each other's DSR packets.
    undisturbed(&paths, || agents.iter().for_each(|agent| agent.restart_as(&ProxySpec::shunt())));

    assert_eq!(lab.nodes().map(layouts), [[false, true]; 3]);
    // A guest is so slow that an idle UDP flow may have timed out.
    let kept = if env::var_os("LAB_VM").is_some() { idle.streams.len() } else { usize::MAX };
    idle_probes.iter_mut().take(kept).for_each(|probe| probe().unwrap());
    assert_eq!((peers(), favourites()), (dialled, before));
    assert!(agents[0].metric("shunt_new_flows_total") > opened);
}

fn a_kill_at_any_step_leaves_a_datapath_that_serves(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::released("0.1.0"));
    let (paths, agent) = (every_path(lab, &web(lab, &agents)), &agents[0]);
    // So many that copying and moving them takes a while.
    let idle: Vec<_> = (0..300).flat_map(|_| &paths).map(|path| path.tcp()).collect();
    let busy = Flows::open(&paths);
    let probes = || busy.probes().into_iter().chain(new_connections(&paths)).collect();
    for step in 1..=5 {
        without_a_failure(probes(), || {
            agent.spawn_as(&ProxySpec::shunt());
            while !agent.log().contains(&format!("step {step} of 5")) {
                agent.daemon().assert_running();
                thread::sleep(Duration::from_micros(200));
            }
            agent.kill();
            assert_eq!(layouts(&lab.n1), [true; 2], "the kill in step {step} came too late");
            idle.iter().skip(step).step_by(50).for_each(|stream| stream.echo(100));
        });
    }
    without_a_failure(probes(), || agent.restart());
    assert_eq!(layouts(&lab.n1), [false, true]);
    idle.iter().for_each(|stream| stream.echo(100));
}

fn a_failed_start_leaves_the_release_in_charge(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::released("0.1.0"));
    let (web, agent) = (web(lab, &agents), &agents[0]);
    undisturbed(&every_path(lab, &web), || {
        agent.spawn_as(&ProxySpec::shunt().flags("--bind-address-hard-fail --healthz-bind-address 192.0.2.77:10256"));
        assert!(!agent.daemon().wait().success());
        assert_eq!(layouts(&lab.n1), [true, false]);
        agent.restart_as(&ProxySpec::released("0.1.0"));
    });
    web.submit(|web| web.backends(&[&lab.b2]));
    lab.settle_for(&agents);
    lab.client.reaches(web.cluster_ip(V4), &["b2"]);
}

fn the_way_back_is_cleanup_and_the_old_release(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::shunt());
    let (paths, agent) = (every_path(lab, &web(lab, &agents)), &agents[0]);
    undisturbed(&paths, || {
        agent.spawn_as(&ProxySpec::released("0.1.0"));
        assert!(!agent.daemon().wait().success());
        assert!(agent.log().contains("layout version 2"), "{}", agent.log());
    });
    agent.spawn_as(&ProxySpec::shunt());
    agent.remove();
    agent.restart_as(&ProxySpec::released("0.1.0"));
    paths.iter().for_each(|path| path.reaches(&["a1", "a2", "n3"]));
}
