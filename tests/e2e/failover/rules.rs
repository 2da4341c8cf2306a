//! Each rule of docs/failover.md.

use std::time::{Duration, Instant};

use shunt_lab::*;

use super::*;
use crate::{dsr::wait_for_dsr, support::*};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(three_refusals_eject_a_backend_on_every_path_with_no_agent).also_in_the_vm(),
        scenario!(a_silent_backend_costs_a_pod_three_connections).once(),
        scenario!(a_silent_backend_costs_outside_clients_only_a_delay).also_direct(),
        scenario!(a_dsr_entry_node_takes_silent_clients_for_refused).once(),
        scenario!(a_trial_brings_a_backend_back_and_old_flows_are_untouched).once(),
        scenario!(at_most_half_are_ejected_and_none_when_all_fail).once(),
        scenario!(a_denied_client_keeps_no_backend_from_the_others).once(),
        scenario!(affinity_moves_only_once_its_backend_is_ejected).once(),
        scenario!(slow_backends_lose_no_connection).once(),
        scenario!(a_backend_that_is_ready_again_or_replaced_starts_afresh).once(),
        scenario!(the_flag_turns_it_off_and_an_annotation_on).flags("--failover=false").once(),
    ]
}

const PATIENCE_FOR_A_TIMEOUT: Duration = Duration::from_millis(1200);

/// Round robin makes every count exact.
fn web<'a>(lab: &'a Lab, backends: &[&dyn Backend]) -> Draft<'a> {
    lab.service(backends).load_balancer(&lab.n1).annotate("algorithm", "round-robin")
}

fn three_refusals_eject_a_backend_on_every_path_with_no_agent(lab: &Lab) {
    let services: Vec<_> = (0..10).map(|_| web(lab, &[&lab.a1, &lab.a2, &lab.a3]).submit()).collect();
    lab.settle();
    lab.proxy(&lab.n1).kill();
    for (nth, service) in services.iter().enumerate() {
        // An ICMP error that overtakes `connect` takes effect only at the next SYN, which the packet path would move.
        let _broken = break_backend(&lab.a2, if nth % 5 == 3 { "reject with icmpx port-unreachable" } else { RESET });
        let (dial, began) = (every_path(lab, service)[nth], Instant::now());
        let (failed, seen) = (failures(dial, 18), record(lab, service, &lab.a2, Family::of(dial.to.ip())));
        // Only a slow guest lasts until a trial.
        let expected = 3..=3 + began.elapsed().as_secs() / 5;
        assert!(expected.contains(&seen["refusals"].as_u64().unwrap()) && seen["ejected"] == true, "{dial}: {seen}");
        assert!(failed as u64 <= *expected.end() && (failed >= 3 || nth % 5 == 3), "{dial}: {failed} failed");
    }
}

fn a_silent_backend_costs_a_pod_three_connections(lab: &Lab) {
    let (web, _broken) = (web(lab, &[&lab.a1, &lab.a2, &lab.a3]).create(), break_backend(&lab.a2, "drop"));
    // A client that gives up early says nothing of the backend.
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V6)).patience(Duration::from_millis(300)), 12), 4);
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V6)).patience(PATIENCE_FOR_A_TIMEOUT), 30), 3);
    let seen = record(lab, &web, &lab.a2, V6);
    assert_eq!([&seen["timeouts"], &seen["refusals"], &seen["activeConnections"]], [3, 0, 0]);
}

fn a_silent_backend_costs_outside_clients_only_a_delay(lab: &Lab) {
    let snat = web(lab, &[&lab.a1, &lab.a2, &lab.a3]).create();
    let dsr = web(lab, &[&lab.a2, &lab.a3]).annotate("forwarding", "dsr").create();
    (0..2).for_each(|_| wait_for_dsr(lab.outside.dial(dsr.load_balancer(V6))));
    let _broken = break_backend(&lab.a2, "drop");
    let paths = [
        (&lab.outside, &snat, snat.load_balancer(V4)),
        (&lab.vm, &snat, snat.cluster_ip(V6)),
        (&lab.outside, &dsr, dsr.load_balancer(V6)),
    ];
    std::thread::scope(|scope| {
        for (client, service, to) in paths {
            scope.spawn(move || {
                let delayed = (0..30).filter(|_| client.dial(to).tcp().retransmissions() > 0).count();
                let seen = record(lab, service, &lab.a2, Family::of(to.ip()));
                assert_eq!((delayed, &seen["timeouts"], &seen["ejected"]), (3, &json!(3), &json!(true)), "{to}");
                assert_eq!(seen["activeConnections"], 0);
            });
        }
    });
}

fn a_dsr_entry_node_takes_silent_clients_for_refused(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).annotate("forwarding", "dsr").create();
    let dial = lab.outside.dial(web.load_balancer(V4));
    (0..2).for_each(|_| wait_for_dsr(dial));
    let _broken = break_backend(&lab.a2, RESET);
    assert_eq!(failures(dial, 6), 3);
    wait_eq("the refusals to be judged", 3, || record(lab, &web, &lab.a2, V4)["refusals"].take());
    assert_eq!(failures(dial, 20), 0);
    wait_until("the refused flows to show as such", || {
        let flows = lab.proxy(&lab.n1).cli(&format!("flows {}", web.name)).success();
        flows.matches("unanswered").count() == 3 && !flows.contains("opening")
    });
}

fn a_trial_brings_a_backend_back_and_old_flows_are_untouched(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).create();
    let paths = [lab.client.dial(web.cluster_ip(V4)), lab.outside.dial(web.load_balancer(V6))];
    let old = Flows::open(&paths);
    without_a_failure(old.probes(), || {
        let (broken, began) = (break_backend(&lab.a2, RESET), Instant::now());
        assert_eq!(paths.map(|dial| failures(dial, 20)), [3, 3]);
        drop(broken);
        paths.iter().for_each(|dial| dial.becomes("a2"));
        assert!(began.elapsed() > Duration::from_millis(4900), "the trial came early");
        paths.iter().for_each(|dial| dial.reaches(&["a2", "a3"]));
    });
}

fn at_most_half_are_ejected_and_none_when_all_fail(lab: &Lab) {
    let pods = [&lab.a1, &lab.a2, &lab.b2, &lab.a3];
    let web = web(lab, &[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).create();
    let dial = lab.client.dial(web.cluster_ip(V4));
    let ejected = || pods.iter().filter(|pod| record(lab, &web, pod, V4)["ejected"] == true).count();
    let mut broken = Vec::from_iter(pods[..3].iter().map(|pod| break_backend(pod, RESET)));
    failures(dial, 20);
    assert_eq!((ejected(), failures(dial, 20)), (2, 10));
    broken.push(break_backend(pods[3], RESET));
    // A verdict lasts for a tick.
    wait_eq("no backend to be ejected", (20, 0), || (failures(dial, 20), ejected()));
    drop(broken);
    let answered: std::collections::BTreeSet<_> = (0..4).map(|_| dial.tcp().reply.backend).collect();
    assert_eq!(answered.len(), 4, "{answered:?}");
}

fn a_denied_client_keeps_no_backend_from_the_others(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).create();
    let _policy = break_backend(&lab.a2, &format!("ip saddr {} {RESET}", lab.client.ip(V4)));
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V4)), 20), 3);
    for other in [&lab.a1, &lab.vm] {
        let answered = [(); 2].map(|()| other.dial(web.cluster_ip(V4)).tcp().reply.backend);
        assert!(answered.contains(&"a2".into()), "{}: {answered:?}", other.name);
    }
}

fn affinity_moves_only_once_its_backend_is_ejected(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).affinity(600).create();
    for dial in [lab.client.dial(web.cluster_ip(V4)), lab.outside.dial(web.load_balancer(V6))] {
        let first = dial.tcp().reply.backend;
        let pod = if first == "a2" { &lab.a2 } else { &lab.a3 };
        for (how, fails) in [(RESET, 2), ("drop", 1)] {
            let broken = break_backend(pod, how);
            assert_eq!(failures(dial.patience(PATIENCE_FOR_A_TIMEOUT), fails), fails);
            drop(broken);
            assert_eq!(dial.tcp().reply.backend, first, "{dial}, after {how}");
        }
        let broken = break_backend(pod, RESET);
        assert_eq!(failures(dial, 10), 3);
        drop(broken);
        assert!((0..10).all(|_| dial.tcp().reply.backend != first), "{dial}");
    }
}

fn slow_backends_lose_no_connection(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).create();
    // Each answers only the second SYN of a connection, and so takes a second.
    let rule = format!(
        "tcp dport {BACKEND_PORT} tcp flags syn meter first {{ tcp sport limit rate 1/hour burst 1 packets }} drop"
    );
    let _slow = [&lab.a2, &lab.a3].map(|pod| pod.firewall("filter hook input priority 0", &[&rule]));
    let dial = lab.outside.dial(web.load_balancer(V4));
    dial.tcp();
    dial.tcp();
    let seen = || [&lab.a2, &lab.a3].map(|pod| record(lab, &web, pod, V4));
    let before = seen();
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| dial.tcp()))));
    for (before, after) in before.iter().zip(seen()) {
        let more = after["newFlows"].as_u64().unwrap() - before["newFlows"].as_u64().unwrap();
        assert_eq!((more, &after["ejected"], &after["failing"]), (4, &json!(false), &Value::Null), "{after}");
    }
}

fn a_backend_that_is_ready_again_or_replaced_starts_afresh(lab: &Lab) {
    let web = web(lab, &[&lab.a2, &lab.a3]).create();
    let dial = lab.client.dial(web.cluster_ip(V4));
    for meanwhile in [vec![lab.a2.endpoint().unready(), lab.a3.endpoint()], vec![lab.a3.endpoint()]] {
        let broken = break_backend(&lab.a2, RESET);
        assert_eq!(failures(dial, 12), 3);
        drop(broken);
        web.change(|web| web.endpoints(meanwhile));
        web.set_backends(&[&lab.a2, &lab.a3]);
        assert_eq!(record(lab, &web, &lab.a2, V4)["ejected"], false);
        assert!((0..2).any(|_| dial.tcp().reply.backend == "a2"));
    }
}

fn the_flag_turns_it_off_and_an_annotation_on(lab: &Lab) {
    let (web, _broken) = (web(lab, &[&lab.a2, &lab.a3]).create(), break_backend(&lab.a3, RESET));
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V4)), 20), 10);
    assert_eq!(record(lab, &web, &lab.a3, V4)["refusals"], 10);
    web.change(|web| web.annotate("failover", "true"));
    assert_eq!(failures(lab.client.dial(web.cluster_ip(V6)), 20), 3);
}
