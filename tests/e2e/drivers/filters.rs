//! Other people's qdiscs and filters, with which shunt shares a hook before Linux 6.6.

use std::collections::BTreeSet;

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_pod_with_a_bandwidth_limit_starts_and_keeps_its_limit).flags("--pod-device-wait 1h"),
        scenario!(a_new_pod_loses_no_query_and_gets_its_programs_once_it_is_quiet).flags("--pod-device-wait 1h"),
        scenario!(a_new_pod_keeps_the_backend_that_it_got_before_its_programs).flags("--pod-device-wait 1h"),
        scenario!(a_new_pods_connections_are_spread_before_its_programs).flags("--pod-device-wait 1h"),
        scenario!(a_u32_filter_at_priority_one_hides_nothing),
        scenario!(what_shunt_cannot_get_ahead_of_is_named),
    ]
}

fn uses_clsact(lab: &Lab) -> bool {
    status(lab.proxy(&lab.n1))["devices"][0]["attachment"] == "clsact"
}

fn a_pod_with_a_bandwidth_limit_starts_and_keeps_its_limit(lab: &Lab) {
    let (agent, pod) = (lab.proxy(&lab.n1), lab.n1.vm("limited"));
    let device = &pod.peer_device;
    if uses_clsact(lab) {
        wait_until("the agent to see the pod", || status(agent)["waitingDevices"].to_string().contains(device));
    } else {
        attaches_to(agent, &[device]);
    }
    // What the bandwidth plugin does.
    let bucket = "root tbf rate 1gbit burst 1mb latency 25ms";
    let _limit = lab.n1.temporarily(
        &format!(
            "tc qdisc add dev {device} {bucket}; ip link add bwp0 up type ifb; tc qdisc add dev {device} ingress
             tc filter add dev {device} parent ffff: prio 1 protocol all u32 match u32 0 0 action mirred egress redirect dev bwp0
             tc qdisc add dev bwp0 {bucket}"
        ),
        "ip link del bwp0",
    );
    let web = lab.service(&[&lab.a2]).create();
    assert_eq!(pod.dial(web.cluster_ip(V4)).connected_udp().ask().backend, "a2", "the pod's very first packet");
    attaches_to(agent, &[device]);
    assert_source_kept(pod.dial(web.cluster_ip(V4)));

    let limited_bytes =
        || lab.n1.try_run("ip -j -s link show bwp0").json()[0]["stats64"]["tx"]["bytes"].as_u64().unwrap();
    let before = limited_bytes();
    pod.dial(web.cluster_ip(V4)).tcp().echo(1 << 18);
    assert!(limited_bytes() - before >= 1 << 18, "the pod's packets skip its limit");
    assert_served(lab, &[&pod], &pod, &[V4]);
    assert_eq!(status(agent)["warnings"], json!([]));
}

fn a_new_pod_loses_no_query_and_gets_its_programs_once_it_is_quiet(lab: &Lab) {
    let (agent, dns, pod) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).create(), lab.n1.vm("resolver"));
    let (device, dial) = (&pod.peer_device, pod.dial(dns.cluster_ip(V4)));
    let is_waiting = || status(agent)["waitingDevices"].to_string().contains(device);
    let must_wait = uses_clsact(lab);
    wait_eq("the pod to be waiting", must_wait, is_waiting);
    for (range, outcome) in [("10.0.0.0/8", Outcome::Answered("a2".into())), ("192.0.2.0/24", Outcome::Dropped)] {
        let guarded = lab.service(&[&lab.a2]).load_balancer(&lab.n1).source_ranges(&[range]);
        let queries: Probe = Box::new(|| dial.udp().try_ask().map(drop));
        without_a_failure(vec![queries], || {
            assert_eq!(pod.dial(guarded.create().load_balancer(V4)).udp().outcome(UdpFlow::SMALLEST), outcome);
        });
    }
    let queries: Probe = Box::new(|| dial.udp().try_ask().map(drop));
    without_a_failure(vec![queries], || {
        std::thread::sleep(std::time::Duration::from_secs(4));
        assert_eq!(is_waiting(), must_wait, "a device that is in use was given a qdisc");
    });
    attaches_to(agent, &[device]);
    dial.reaches(&["a2"]);
}

fn a_new_pod_keeps_the_backend_that_it_got_before_its_programs(lab: &Lab) {
    let agent = lab.proxy(&lab.n1);
    let services = [(); 4].map(|()| lab.service(&[&lab.a1, &lab.a2, &lab.b2]).affinity(600).create());
    for is_agent_down in [false, true] {
        if is_agent_down {
            agent.kill();
        }
        let pod = lab.n1.vm(if is_agent_down { "orphan" } else { "early" });
        let frontends = services.iter().flat_map(|service| FAMILIES.map(|family| service.cluster_ip(family)));
        let backends = || Vec::from_iter(frontends.clone().map(|to| pod.dial(to).udp().ask().backend));
        let first = backends();
        if is_agent_down {
            agent.restart();
            assert_eq!(backends(), first);
        }
        attaches_to(agent, &[&pod.peer_device]);
        assert_eq!(backends(), first);
    }
}

fn a_new_pods_connections_are_spread_before_its_programs(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1, &lab.a2]).create());
    let pod = lab.n1.vm("eager");
    let dial = pod.dial(web.cluster_ip(V4));
    // A busy pod's device goes on waiting.
    without_a_failure(vec![Box::new(|| dial.udp().try_ask().map(drop))], || {
        let backends = BTreeSet::from_iter((0..40).map(|_| dial.tcp().reply.backend));
        assert_eq!(Vec::from_iter(backends), ["a1", "a2"]);
        assert_eq!(status(agent)["waitingDevices"].to_string().contains(&pod.peer_device), uses_clsact(lab));
    });
}

fn add_filters(lab: &Lab, filter: &str) -> Undo {
    let each_side = |command: &str| format!("for side in ingress egress; do tc filter {command}; done");
    let add = each_side(&format!("add dev eth0 $side prio 1 {filter}"));
    lab.n1.temporarily(&format!("tc qdisc replace dev eth0 clsact; {add}"), &each_side("del dev eth0 $side prio 1"))
}

fn a_u32_filter_at_priority_one_hides_nothing(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).node_port().create());
    let works = || {
        FAMILIES
            .into_iter()
            .for_each(|family| assert_carries(lab.outside.dial(web.node_port(&lab.n1, family)), &lab.a1))
    };
    for protocol in ["all", "ip"] {
        let accepting = add_filters(lab, &format!("protocol {protocol} u32 match u32 0 0 action ok"));
        wait_eq("warnings", json!([]), || status(agent)["warnings"].clone());
        works();
        agent.restart();
        works();
        // Deleting the priority takes shunt's filter with it.
        drop(accepting);
        attaches_to(agent, &["eth0"]);
        works();
    }
}

fn what_shunt_cannot_get_ahead_of_is_named(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1]).node_port().create());
    let _accepting = add_filters(lab, "protocol ip flower ip_proto tcp action ok");
    let _policed = lab.n1.temporarily(
        "ip link add eth9 type veth peer name eth8
         tc qdisc add dev eth9 ingress; ip addr add 172.16.8.1/24 dev eth9
         tc filter add dev eth9 parent ffff: protocol ip u32 match u32 0 0 action police rate 1mbit burst 10k drop
         ip link set eth9 up",
        "ip link del eth9",
    );
    if uses_clsact(lab) {
        agent.says("a flower filter runs before shunt on eth0 ingress");
        agent.says("cannot attach to eth9");
        for command in ["status", "doctor"] {
            let text = agent.cli(command).failure();
            assert!(text.contains("a flower filter runs before") && text.contains("with a police action"), "{text}");
        }
        assert!(lab.n1.run("tc filter show dev eth9 ingress").contains("police"), "the policer has gone");
    } else {
        attaches_to(agent, &["eth9"]);
        assert_carries(lab.outside.dial(web.node_port(&lab.n1, V4)), &lab.a1);
    }
}
