//! Changes to the agent's own Node, which it follows with no restart.

use shunt_lab::*;

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let all = [
        scenario!(a_new_zone_changes_the_backends),
        scenario!(primary_node_ports_follow_the_nodes_address)
            .config(json!({"nodePortAddresses": ["primary"]}))
            .shunt_only(),
        scenario!(node_ports_are_on_the_primary_address_and_in_the_ranges)
            .config(json!({"nodePortAddresses": ["primary", "192.0.2.112/32"]}))
            .shunt_only(),
        scenario!(new_pod_cidrs_change_who_is_a_pod).config(json!({"detectLocalMode": "NodeCIDR"})).shunt_only(),
        scenario!(a_missing_node_fails_the_start_unless_a_datapath_serves).bare(),
    ];
    all.map(Scenario::once).into()
}

fn a_new_zone_changes_the_backends(lab: &Lab) {
    let web = lab.service(&[&lab.a2.endpoint().for_zone("zone-1"), &lab.a3.endpoint().for_zone("elsewhere")]).create();
    let dial = lab.client.dial(web.cluster_ip(V4));
    dial.reaches(&["a2"]);
    let mut moved = lab.n1.object();
    moved["metadata"]["labels"]["topology.kubernetes.io/zone"] = "elsewhere".into();
    lab.store.put(&moved);
    dial.becomes("a3");
    dial.reaches(&["a3"]);
    lab.store.put(&lab.n1.object());
    dial.becomes("a2");
}

fn primary_node_ports_follow_the_nodes_address(lab: &Lab) {
    let _second = lab.n1.temporarily("ip addr add 192.0.2.111/24 dev eth0", "ip addr del 192.0.2.111/24 dev eth0");
    let web = lab.service(&[&lab.a2]).node_port().create();
    let [old, new] = [11, 111].map(|last| lab.outside.dial(([192, 0, 2, last], web.node_port_number()).into()));
    new.is_refused();
    let established = old.tcp();

    let mut renumbered = lab.n1.object();
    renumbered["status"]["addresses"][0]["address"] = "192.0.2.111".into();
    lab.store.put(&renumbered);
    new.becomes("a2");
    old.becomes(Outcome::Refused);
    established.echo(100);
}

fn node_ports_are_on_the_primary_address_and_in_the_ranges(lab: &Lab) {
    let address = |verb, last| format!("ip addr {verb} 192.0.2.{last}/24 dev eth0");
    let _more = [111, 112].map(|last| lab.n1.temporarily(&address("add", last), &address("del", last)));
    let web = lab.service(&[&lab.a2]).node_port().create();
    let [primary, unlisted, listed] =
        [11, 111, 112].map(|last| lab.outside.dial(([192, 0, 2, last], web.node_port_number()).into()));
    listed.becomes("a2");
    primary.reaches(&["a2"]);
    unlisted.is_refused();
}

fn new_pod_cidrs_change_who_is_a_pod(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let dial = lab.vm.dial(web.cluster_ip(V4));
    assert_source_kept(dial);

    // podCIDRs can change only by registering the Node anew.
    let mut reborn = lab.n1.object();
    reborn["spec"]["podCIDRs"][0] = "10.244.99.0/24".into();
    without_a_failure(vec![dial.probe()], || {
        lab.store.delete(&reborn);
        lab.store.put(&reborn);
        wait_until("the pod to be masqueraded", || lab.n1.owns(dial.tcp().reply.client.ip()));
    });
    lab.store.delete(&reborn);
}

fn a_missing_node_fails_the_start_unless_a_datapath_serves(lab: &Lab) {
    let agent = lab.prepare(&lab.n1, &ProxySpec::shunt().flags("--node-wait 500ms"));
    lab.store.delete(&lab.n1.object());
    agent.spawn();
    assert!(!agent.daemon().wait().success());
    assert!(
        agent.log().contains("n1") && agent.log().contains("500ms"),
        "the message should name the Node and the wait"
    );
    assert_eq!(
        pins::files(&lab.n1.bpf_root().join("shunt")),
        [""; 0].map(std::path::PathBuf::from),
        "a failed start changes nothing"
    );

    lab.store.put(&lab.n1.object());
    agent.restart_as(&ProxySpec::shunt());
    let web = lab.service(&[&lab.a2]).load_balancer(&lab.n1).submit();
    lab.settle_for([&agent]);
    agent.kill();
    lab.store.delete(&lab.n1.object());
    let patient = lab.prepare(&lab.n1, &ProxySpec::shunt().flags("--node-wait 100ms"));
    undisturbed(&every_path(lab, &web), || {
        patient.spawn();
        // What must not happen has no condition to wait for: outlast the stated wait many times over.
        wait_until("the agent to be up", || lab.n1.http_status(patient.status_address(), "/livez").is_some());
        std::thread::sleep(std::time::Duration::from_secs(2));
        patient.daemon().assert_running();
        lab.store.put(&lab.n1.object());
        patient.wait_ready();
    });
}
