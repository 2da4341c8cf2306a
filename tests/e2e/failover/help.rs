//! Where a backend is really broken, its clients lose little.

use std::{io::ErrorKind, thread, time::Duration};

use shunt_lab::*;

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_client_avoids_a_backend_that_refused_it_with_no_agent).also_in_the_vm(),
        scenario!(probes_eject_a_backend_for_all_and_bring_it_back).also_direct().also_in_the_long_vm_run(),
        scenario!(a_silent_backend_costs_outside_clients_only_a_delay).also_direct(),
        scenario!(clients_with_short_timeouts_get_a_backend_ejected).once(),
        scenario!(any_number_go_while_one_works_and_none_when_all_fail).once(),
        scenario!(a_session_leaves_a_backend_that_stays_dead).once(),
        scenario!(hints_give_way_and_a_local_policy_does_not).once(),
        scenario!(a_dead_node_is_learnt_once_for_every_service_and_for_udp).also_direct().once(),
        scenario!(queries_alone_find_a_dead_node).once(),
        scenario!(connections_to_a_dead_backend_are_reset_once_it_is_removed).also_direct().also_in_the_long_vm_run(),
        scenario!(an_ejection_outlives_a_restart_and_lapses_with_no_agent).once(),
        scenario!(a_backend_that_is_ready_again_starts_afresh).once(),
        scenario!(the_flag_turns_it_off_and_an_annotation_on).flags("--failover=false").once(),
    ]
}

fn a_client_avoids_a_backend_that_refused_it_with_no_agent(lab: &Lab) {
    let services: Vec<_> = (0..20).map(|_| web(lab, &[&lab.a1, &lab.a2]).submit()).collect();
    lab.settle();
    lab.proxy(&lab.n1).kill();
    for (how, services) in [RESET, "reject with icmpx admin-prohibited"].into_iter().zip(services.chunks(10)) {
        let _broken = break_backend(&lab.a2, how);
        for (nth, service) in services.iter().enumerate() {
            let dial = every_path(lab, service)[nth];
            wait_until("a refusal", || dial.try_tcp().is_err());
            let began = std::time::Instant::now();
            // Only a slow guest lasts until the client tries again.
            assert!(failures(dial, 12) as u64 <= began.elapsed().as_secs() / 4, "{dial}, {how}");
        }
    }
}

fn probes_eject_a_backend_for_all_and_bring_it_back(lab: &Lab) {
    let web = web(lab, &[&lab.a1, &lab.a2, &lab.a3]).create();
    let paths = every_path(lab, &web);
    without_a_failure(Flows::open(&paths[3..5]).probes(), || {
        let broken = break_backend(&lab.a2, RESET);
        [paths[0], paths[5]].into_iter().for_each(|dial| until_ejected(lab, &web, &lab.a2, dial));
        for dial in &paths {
            dial.spreads("TCP", &["a1", "a3"], || dial.try_tcp().map(|stream| stream.reply));
            dial.spreads("UDP", &["a1", "a2", "a3"], || dial.udp().try_ask());
        }
        drop(broken);
    });
    wait_eq("the ejections to end, with no traffic", 0.0, || lab.proxy(&lab.n1).metric("shunt_ejected_backends"));
    paths[1].reaches(&["a1", "a2", "a3"]);
}

fn a_silent_backend_costs_outside_clients_only_a_delay(lab: &Lab) {
    let snat = web(lab, &[&lab.a2, &lab.a3]).create();
    let dsr = web(lab, &[&lab.b2, &lab.a3]).annotate("forwarding", "dsr").create();
    wait_for_dsr(lab.outside.dial(dsr.load_balancer(V6)));
    let _broken = [&lab.a2, &lab.b2].map(|pod| break_backend(pod, "drop"));
    let paths =
        [(&lab.outside, snat.load_balancer(V4)), (&lab.vm, snat.cluster_ip(V6)), (&lab.outside, dsr.load_balancer(V6))];
    let streams = together(48, |nth| paths[nth % 3].0.dial(paths[nth % 3].1).tcp());
    assert!(streams.iter().any(|stream| stream.retransmissions() > 0), "none met the silent backends");
    streams.iter().for_each(|stream| stream.echo(100));
}

fn clients_with_short_timeouts_get_a_backend_ejected(lab: &Lab) {
    let snat = web(lab, &[&lab.a2, &lab.a3]).create();
    let dsr = web(lab, &[&lab.b2, &lab.a3]).annotate("forwarding", "dsr").create();
    wait_for_dsr(lab.outside.dial(dsr.load_balancer(V4)));
    // A DSR entry node does not see a refusal either.
    let _broken = [break_backend(&lab.a2, "drop"), break_backend(&lab.b2, RESET)];
    until_ejected(lab, &snat, &lab.a2, lab.client.dial(snat.cluster_ip(V4)));
    until_ejected(lab, &snat, &lab.a2, lab.outside.dial(snat.load_balancer(V6)));
    until_ejected(lab, &dsr, &lab.b2, lab.outside.dial(dsr.load_balancer(V4)));
    assert_eq!(record(lab, &snat, &lab.a2, V6)["timeouts"], 0);
}

fn any_number_go_while_one_works_and_none_when_all_fail(lab: &Lab) {
    let pods = [&lab.a1, &lab.a2, &lab.b2, &lab.a3];
    let web = web(lab, &[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).create();
    let (dial, before) = (lab.client.dial(web.cluster_ip(V4)), ejections(lab));
    let mut broken = Vec::from(pods.map(|pod| break_backend(pod, RESET)));
    assert_eq!(failures(dial, 40), 40);
    probes_once_quiet(lab);
    assert_eq!(ejections(lab), before);
    broken.pop();
    pods[..3].iter().for_each(|pod| until_ejected(lab, &web, pod, dial));
    assert_eq!(failures(lab.vm.dial(web.cluster_ip(V4)), 40), 0);
}

fn a_session_leaves_a_backend_that_stays_dead(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).affinity(600).create();
    together(2, |nth| {
        let dial = [lab.client.dial(web.cluster_ip(V4)), lab.outside.dial(web.load_balancer(V6))][nth];
        let (home, other) = if dial.tcp().reply.backend == "a2" { (&lab.a2, "a3") } else { (&lab.a3, "a2") };
        let family = ["ipv4", "ipv6"][nth];
        let (broken, began) =
            (break_backend(home, &format!("meta nfproto {family} {RESET}")), std::time::Instant::now());
        dial.becomes(other);
        assert!(began.elapsed() >= Duration::from_secs(5), "{dial} moved after {:?}", began.elapsed());
        drop(broken);
        wait_eq("the ejection", false, || record(lab, &web, home, FAMILIES[nth])["ejected"].take());
        assert!((0..10).all(|_| dial.tcp().reply.backend == other), "{dial}");
    });
}

fn hints_give_way_and_a_local_policy_does_not(lab: &Lab) {
    let endpoints =
        [(&lab.a1, "n1"), (&lab.a2, "n2"), (&lab.a3, "n3")].map(|(pod, node)| pod.endpoint().for_node(node));
    let hinted = web(lab, &[]).endpoints(endpoints).create();
    let local = web(lab, &[&lab.a1, &lab.a2]).internal_local().external_local().create();
    let dial = lab.client.dial(hinted.cluster_ip(V4));
    dial.reaches(&["a1"]);
    let broken = break_backend(&lab.a1, RESET);
    assert_eq!(failures(dial, 20), 1);
    until_ejected(lab, &hinted, &lab.a1, dial);
    let outside = lab.outside.dial(hinted.load_balancer(V4));
    outside.spreads("TCP", &["a2", "a3"], || outside.try_tcp().map(|stream| stream.reply));
    assert_eq!(
        [lab.client.dial(local.cluster_ip(V4)), lab.outside.dial(local.load_balancer(V4))]
            .map(|dial| failures(dial, 10)),
        [10; 2]
    );
    drop(broken);
    outside.becomes("a1");
    outside.reaches(&["a1"]);
}

fn a_dead_node_is_learnt_once_for_every_service_and_for_udp(lab: &Lab) {
    let pods: Vec<_> = (0..5).map(|nth| lab.n3.pod(&format!("doomed{nth}"))).collect();
    let services: Vec<_> = pods.iter().map(|pod| web(lab, &[&lab.a2, pod]).only(V4).create()).collect();
    let paths = |web: &Service| {
        [lab.client.dial(web.cluster_ip(V4)), lab.n1.dial(web.cluster_ip(V4)), lab.outside.dial(web.load_balancer(V4))]
    };
    let to_doomed =
        |dial: Dial| wait_for("a flow to n3", || Some(dial.udp()).filter(|flow| flow.ask().backend != "a2").ok_or(""));
    let old_flows = paths(&services[1]).map(to_doomed);
    let _dead = cut_off(&lab.n3);
    until_ejected(lab, &services[0], &pods[0], paths(&services[0])[0]);
    wait_eq("TCP and UDP of each pod to be ejected", 10, || status(lab.proxy(&lab.n1))["ejectedBackends"].take());
    old_flows.iter().for_each(|flow| flow.moves_to("a2"));
    for dial in services.iter().flat_map(paths) {
        wait_until("the node's own UDP to follow", || (0..20).all(|_| dial.udp().outcome(UdpFlow::SMALLEST) == "a2"));
        (0..20).for_each(|_| drop(dial.try_tcp_with_no_loss().unwrap()));
    }
}

fn queries_alone_find_a_dead_node(lab: &Lab) {
    let dns = web(lab, &[&lab.a1, &lab.a2, &lab.a3]).protocols(&["UDP"]).create();
    let (dial, _dead) = (lab.client.dial(dns.cluster_ip(V4)), cut_off(&lab.n3));
    let lost = (0..200).filter(|_| !dial.connected_udp().outcome(UdpFlow::SMALLEST).is_answered()).count();
    assert!((1..=12).contains(&lost), "{lost} of 200 queries were lost, where chance loses 67");
}

fn connections_to_a_dead_backend_are_reset_once_it_is_removed(lab: &Lab) {
    let (web, other) = (web(lab, &[&lab.a3]).create(), web(lab, &[&lab.a2]).create());
    let streams: Vec<_> = every_path(lab, &web).into_iter().map(Dial::tcp).collect();
    let bystander = lab.client.dial(other.cluster_ip(V4)).tcp();
    let _dead = cut_off(&lab.n3);
    web.submit(|web| web.endpoints([lab.a2.endpoint(), lab.a3.endpoint().unready()]));
    together(streams.len(), |nth| {
        let error = streams[nth].try_echo(100).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "{error}");
    });
    bystander.echo(1 << 16);
    // An operator's tools can read the table, and it goes with the agent.
    assert!(lab.n1.run("nft list ruleset").contains("shunt-default/resets"));
    lab.proxy(&lab.n1).kill();
    wait_until("the table to go", || !lab.n1.run("nft list tables").contains("resets"));
}

fn an_ejection_outlives_a_restart_and_lapses_with_no_agent(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), web(lab, &[&lab.a2, &lab.a3]).create());
    let broken = break_backend(&lab.a2, RESET);
    until_ejected(lab, &web, &lab.a2, lab.client.dial(web.cluster_ip(V4)));
    let dial = lab.vm.dial(web.cluster_ip(V4));
    without_a_failure(vec![dial.probe()], || {
        agent.restart();
        thread::sleep(Duration::from_secs(2));
    });
    agent.kill();
    drop(broken);
    dial.becomes("a2");
}

fn a_backend_that_is_ready_again_starts_afresh(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).create();
    let (dial, _broken) = (lab.client.dial(web.cluster_ip(V4)), break_backend(&lab.a2, RESET));
    until_ejected(lab, &web, &lab.a2, dial);
    web.submit(|web| web.endpoints([lab.a2.endpoint().unready(), lab.a3.endpoint()]));
    wait_eq("its ejection to stop counting", 0, || status(lab.proxy(&lab.n1))["ejectedBackends"].take());
    let before = ejections(lab);
    web.submit(|web| web.backends(&[&lab.a2, &lab.a3]));
    wait_until("a connection to it", || dial.try_tcp().is_err());
    wait_until("a second ejection", || ejections(lab) > before);
}

fn the_flag_turns_it_off_and_an_annotation_on(lab: &Lab) {
    let (web, _broken) = (web(lab, &[&lab.a2, &lab.a3]).create(), break_backend(&lab.a3, RESET));
    let failed = failures(lab.client.dial(web.cluster_ip(V4)), 100);
    assert!((20..=80).contains(&failed), "{failed}");
    assert_eq!((record(lab, &web, &lab.a3, V4)["refusals"].take(), probes_once_quiet(lab)), (failed.into(), 0.0));
    web.change(|web| web.annotate("failover", "true"));
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V6)), 40), 1);
}
