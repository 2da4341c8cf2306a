//! Another agent's TC programs on a pod's device.

use shunt_lab::*;

use crate::support::{foreign::ForeignProgram, *};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(a_policy_that_admits_only_a_backends_replies_lets_services_work).also_in_the_long_vm_run(),
        scenario!(shunt_gets_ahead_of_a_later_program).once().also_in_the_vm(),
    ]
}

/// As a stateful policy does, which remembers the request with the backend's address.
fn a_policy_that_admits_only_a_backends_replies_lets_services_work(lab: &Lab) {
    let [web, denied] = [&lab.a2, &lab.a3].map(|backend| lab.service(&[backend]).create());
    let pod = lab.n1.vm("guarded");
    attaches_to(lab.proxy(&lab.n1), &[&pod.peer_device]);
    let _policy = [("ingress", 30), ("egress", 26)].map(|(direction, offset)| {
        ForeignProgram::admitting_only(&lab.n1, &pod.peer_device, direction, offset, &lab.a2)
    });
    pod.dial(lab.a2.address(V4)).becomes("a2");
    assert_unanswered(pod.dial(lab.a3.address(V4)).impatient());
    assert_carries(pod.dial(web.cluster_ip(V4)), &lab.a2);
    assert_unanswered(pod.dial(denied.cluster_ip(V4)).impatient());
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
}
