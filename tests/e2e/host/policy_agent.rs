//! Another agent's TC programs and filters.

use shunt_lab::*;

use crate::support::{foreign::ForeignProgram, *};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_policy_sees_the_same_peer_in_both_directions).also_in_the_long_vm_run(),
        scenario!(shunt_gets_ahead_of_a_later_program).once().also_in_the_vm(),
        scenario!(a_program_on_a_pods_device_sees_requests_and_replies),
        scenario!(a_bandwidth_limit_holds_beside_a_policy_program).once(),
        scenario!(dsr_works_beside_programs_that_end_the_hook).once(),
        scenario!(dsr_through_the_stack_works_beside_them_too).flags("--routing stack").once(),
        scenario!(a_host_device_can_deliver_to_pods).once(),
        scenario!(cilium_gets_the_root_cgroup_to_itself).once(),
    ]
}

/// A stateful policy admits a reply only from the address that it saw in the request. As under kube-proxy, that is the
/// Service's, unless the socket itself was sent to the backend.
fn a_policy_sees_the_same_peer_in_both_directions(lab: &Lab) {
    let [web, denied] = [&lab.a2, &lab.a3].map(|backend| lab.service(&[backend]).create().cluster_ip(V4));
    let guard = |pod: &Host, peer| {
        attaches_to(lab.proxy(&lab.n1), &[&pod.peer_device]);
        [("ingress", 30), ("egress", 26)].map(|(direction, offset)| {
            ForeignProgram::admitting_only(&lab.n1, &pod.peer_device, direction, offset, peer)
        })
    };
    let vm = lab.n1.vm("guarded-vm");
    let _policy = guard(&vm, web.ip());
    assert_carries(vm.dial(web), &lab.a2);
    [denied, lab.a2.address(V4)].into_iter().for_each(|to| assert_unanswered(vm.dial(to)));

    let pod = lab.n1.pod("guarded");
    let _policy = guard(&pod, lab.a2.ip(V4));
    pod.dial(web).becomes("a2");
    pod.dial(web).tcp().echo(1 << 18);
    assert_unanswered(pod.dial(denied));
}

fn shunt_gets_ahead_of_a_later_program(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().create();
    let agent = lab.proxy(&lab.n1);
    let repairs = || agent.log().matches("is first again").count();
    let before = repairs();
    let accepting = ForeignProgram::first_on_device(&lab.n1, "eth0");
    wait_until("the repair", || repairs() > before);
    accepting.assert_sees(10, || lab.outside.reaches(web.node_port(&lab.n1, V4), &["a1"]));
    assert_eq!(status(agent)["warnings"], json!([]));
    assert_eq!(repairs(), before + 1, "shunt took its own programs for another's");
}

fn a_program_on_a_pods_device_sees_requests_and_replies(lab: &Lab) {
    let pod = lab.n1.pod("watched");
    attaches_to(lab.proxy(&lab.n1), &[&pod.peer_device]);
    let [called, served] = [&lab.a2, &pod].map(|backend| lab.service(&[backend]).node_port().create());
    let programs = ["ingress", "egress"].map(|side| ForeignProgram::on_device(&lab.n1, &pod.peer_device, side));
    for family in FAMILIES {
        let outside = lab.outside.dial(served.node_port(&lab.n1, family));
        for dial in [pod.dial(called.cluster_ip(family)), lab.vm.dial(served.cluster_ip(family)), outside] {
            let (stream, flow) = (dial.tcp(), dial.connected_udp());
            for program in &programs {
                program.assert_sees(100, || (0..100).for_each(|_| drop(flow.ask())));
                program.assert_sees(100, || (0..100).for_each(|_| stream.echo(10)));
            }
        }
    }
}

/// The bandwidth plugin limits what a pod sends by a redirect to an ifb.
fn a_bandwidth_limit_holds_beside_a_policy_program(lab: &Lab) {
    let pod = lab.n1.pod("shaped");
    let device = &pod.peer_device;
    attaches_to(lab.proxy(&lab.n1), &[device]);
    let _policy = ForeignProgram::on_device(&lab.n1, device, "egress");
    let _limit = lab.n1.temporarily(
        &format!(
            "ip link add bwp0 up type ifb
             tc filter add dev {device} ingress pref 5 protocol all u32 match u32 0 0 action mirred egress redirect dev bwp0"
        ),
        "ip link del bwp0",
    );
    let shaped = || lab.n1.try_run("ip -j -s link show bwp0").json()[0]["stats64"]["tx"]["bytes"].as_u64().unwrap();
    let served = ["snat", "dsr"].map(|how| lab.service(&[&pod]).node_port().annotate("forwarding", how).create());
    let called = lab.service(&[&lab.a2]).node_port().create();
    let outside =
        served.iter().flat_map(|web| [&lab.n1, &lab.n2].map(|node| lab.outside.dial(web.node_port(node, V4))));
    for dial in outside.chain([called.cluster_ip(V4), called.node_port(&lab.n1, V4)].map(|to| pod.dial(to))) {
        let before = shaped();
        dial.tcp().echo(1 << 18);
        assert!(shaped() - before >= 1 << 18, "{dial} skips the pod's limit");
    }
}

fn dsr_works_beside_programs_that_end_the_hook(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).annotate("forwarding", "dsr").create();
    let on = |node| ["ingress", "egress"].map(|side| ForeignProgram::on_device(node, "eth0", side));
    let _programs = [&lab.n1, &lab.n2].map(on);
    for dial in web.external_frontends(&lab.n1).into_iter().map(|to| lab.outside.dial(to)) {
        dial.tcp().echo(1 << 18);
        assert_source_kept(dial);
    }
}

fn dsr_through_the_stack_works_beside_them_too(lab: &Lab) {
    dsr_works_beside_programs_that_end_the_hook(lab);
}

/// As Cilium does: pods are routed by `cilium_host`, whose egress hook hands each packet to the pod's device.
fn a_host_device_can_deliver_to_pods(lab: &Lab) {
    let pod = lab.n1.pod("delivered");
    let (device, ip) = (&pod.peer_device, pod.ip(V4));
    let mac = pod.try_run("ip -j link show eth0").json()[0]["address"].clone();
    let _loose = lab.n1.temporary_sysctl("ipv4/conf/all/rp_filter", "0");
    // Without ARP, frames are addressed to the device's own MAC.
    let _device = lab.n1.temporarily(
        &format!(
            "ip link add cilium_host address {mac} type veth peer name cilium_net
             ip link set cilium_net arp off up; ip link set cilium_host arp off up
             ip addr add 10.244.1.254/32 dev cilium_host; ip route replace {ip} dev cilium_host
             tc qdisc replace dev cilium_host clsact
             tc filter add dev cilium_host egress pref 5 protocol ip u32 match u32 0 0 action mirred egress redirect dev {device}"
        ),
        "ip link del cilium_host",
    );
    attaches_to(lab.proxy(&lab.n1), &[device]);
    let [called, served] = [&lab.a2, &pod].map(|backend| lab.service(&[backend]).node_port().create());
    assert_carries(pod.dial(called.cluster_ip(V4)), &lab.a2);
    assert_carries(lab.outside.dial(served.node_port(&lab.n1, V4)), &pod);
    // An agent that has seen that device goes without socket hooks.
    lab.proxy(&lab.n1).remove();
}

/// Cilium does not start while the cgroup has hooks that it cannot detach.
fn cilium_gets_the_root_cgroup_to_itself(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a1, &lab.a2]).load_balancer(&lab.n1).create());
    let paths = every_path(lab, &web);
    let streams = Vec::from_iter(paths.iter().map(|path| path.tcp()));
    let hooks = || status(agent)["socketHooks"].as_u64().expect("a count");
    assert!(hooks() > 0);
    let _device =
        lab.n1.temporarily("ip link add cilium_host type veth peer name cilium_net", "ip link del cilium_host");
    wait_eq("the sockets in `status`", "off", || status(agent)["socketLb"].clone());
    for _ in ["found by a running agent", "found by a new one"] {
        assert_eq!(hooks(), 0);
        paths.iter().for_each(|path| path.reaches(&["a1", "a2"]));
        streams.iter().for_each(|stream| stream.echo(100));
        agent.restart();
    }
    agent.remove();
}
