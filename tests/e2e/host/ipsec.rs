//! IPsec policies with no keys: whatever obeys one is held back, so any packet that arrives has left in clear.

use std::net::IpAddr;

use shunt_lab::{packet::addressed_to, *};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(nothing_reaches_a_protected_backend_in_clear).bare().once(),
        scenario!(nothing_reaches_a_protected_client_in_clear).bare().once(),
        scenario!(traffic_that_no_policy_covers_goes_on).bare(),
    ]
}

fn protect(lab: &Lab, agent: &Proxy, selector: &str) -> Undo {
    let ends = format!("src {} dst {}", lab.n1.ip(V4), lab.n2.ip(V4));
    let add = format!("ip xfrm policy add {selector} dir out priority 9 tmpl {ends} proto esp mode tunnel");
    let undo = lab.n1.temporarily(&add, "ip xfrm policy flush");
    routes_by(agent, "stack");
    undo
}

#[track_caller]
fn assert_held_back(paths: &[Dial], flows: &[UdpFlow]) {
    std::thread::scope(|scope| {
        paths.iter().for_each(|path| drop(scope.spawn(|| assert_unanswered(path.impatient()))));
        for flow in flows {
            scope.spawn(|| (0..2).for_each(|_| assert!(!flow.outcome(100).is_answered())));
        }
    });
}

fn nothing_reaches_a_protected_backend_in_clear(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::shunt());
    let (backend, node) = (lab.a2.ip(V4), lab.n1.ip(V4));
    let [snat, dsr] =
        ["snat", "dsr"].map(|how| lab.service(&[&lab.a2]).node_port().annotate("forwarding", how).create());
    lab.settle_for(&agents);
    let mut paths = vec![lab.n1.dial(snat.cluster_ip(V4)), lab.n1.dial(snat.node_port(&lab.n1, V4))];
    paths.extend([&snat, &dsr].map(|service| lab.outside.dial(service.node_port(&lab.n1, V4))));
    // The second covers only the source that the packets have once they are masqueraded.
    for selector in [format!("dst {backend}"), format!("src {node} dst {backend}")] {
        routes_by(&agents[0], "redirect");
        paths.iter().for_each(|path| path.becomes("a2"));
        let mut flows: Vec<_> = paths.iter().map(|path| path.connected_udp()).collect();
        flows.iter().for_each(|flow| (0..2).for_each(|_| drop(flow.ask())));
        let streams: Vec<_> = paths.iter().map(|path| path.tcp()).collect();

        let _policy = protect(lab, &agents[0], &selector);
        let arrivals = lab.a2.count("prerouting", &addressed_to(backend));
        flows.extend(paths.iter().map(|path| path.connected_udp()));
        streams.iter().for_each(|stream| drop(std::io::Write::write(&mut &stream.socket, b"secret")));
        assert_held_back(&paths, &flows);
        assert_eq!(arrivals.packets(), 0, "against the policy for {selector}");
        streams.into_iter().for_each(Stream::abort);
    }
}

fn nothing_reaches_a_protected_client_in_clear(lab: &Lab) {
    let agent = lab.start(&lab.n1, &ProxySpec::shunt());
    let backends: [&[&dyn Backend]; 4] = [&[&lab.a1], &[&lab.a2], &[&lab.n1], &[]];
    let services = backends.map(|backends| lab.service(backends).node_port().create());
    lab.settle_for([&agent]);
    let paths = services.each_ref().map(|service| lab.outside.dial(service.node_port(&lab.n1, V4)));
    let mut flows: Vec<_> = paths[..3].iter().map(|path| path.udp()).collect();
    flows.iter().for_each(|flow| drop(flow.ask()));

    let client: IpAddr = lab.outside.ip(V4);
    let _policy = protect(lab, &agent, &format!("src {} dst {client}", lab.n1.ip(V4)));
    let arrivals = lab.outside.count("prerouting", &addressed_to(client));
    flows.extend(paths.iter().map(|path| path.udp()));
    assert_held_back(&paths, &flows);
    assert_eq!(arrivals.packets(), 0);
    assert!(status(&agent)["drops"]["ipsec-policy"].as_u64() > Some(0));
    paths[0].from(outside_address(lab, V4, 1)).reaches(&["a1"]);
}

fn traffic_that_no_policy_covers_goes_on(lab: &Lab) {
    let agents = lab.start_everywhere(&ProxySpec::shunt());
    let _policy = protect(lab, &agents[0], "dst 10.244.0.0/16");
    for pods in ["10.244.1.0/24", "10.244.2.0/24"] {
        lab.n1.run(&format!("ip xfrm policy add dst {pods} dir out priority 1"));
    }
    let covered = lab.service(&[&lab.a3]).node_port().create();
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).load_balancer(&lab.n1).create();
        lab.settle_for(&agents);
        every_path(lab, &web).into_iter().for_each(|path| assert_carries(path, backend));
        assert_masqueraded(lab.outside.dial(web.node_port(&lab.n1, V6)), &lab.n1);
    }
    assert_unanswered(lab.outside.dial(covered.node_port(&lab.n1, V4)).impatient());
    lab.forget_path_mtus();
}
