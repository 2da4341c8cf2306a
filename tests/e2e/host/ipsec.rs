//! IPsec. Most of these policies have no keys: whatever obeys one is held back, so any packet that arrives has come
//! in clear.

use std::net::IpAddr;

use shunt_lab::{packet::addressed_to, *};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(nothing_reaches_a_protected_backend_in_clear).bare().once(),
        scenario!(nothing_reaches_a_protected_client_in_clear).bare().once(),
        scenario!(a_protected_client_is_not_served_in_clear).once(),
        scenario!(a_client_is_served_through_esp).once().only_in_the_vm(),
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
    let keyless = || lab.n1.run("grep XfrmOutNoStates /proc/self/net/xfrm_stat");
    let before = keyless();
    flows.extend(paths.iter().map(|path| path.udp()));
    assert_held_back(&paths, &flows);
    assert_ne!(keyless(), before, "no reply has met the policy");
    assert_eq!(arrivals.packets(), 0);
    paths[0].from(outside_address(lab, V4, 1)).reaches(&["a1"]);
}

/// NodePorts by SNAT and by DSR, to a local pod, a remote one and the node itself.
fn node_ports(lab: &Lab) -> Vec<(Dial<'_>, &Host)> {
    let to = |how, backend: &Host| {
        let web = lab.service(&[backend]).node_port().annotate("forwarding", how).create();
        lab.outside.dial(web.node_port(&lab.n1, V4))
    };
    let by = |how| [&lab.a1, &lab.a2, &lab.n1].map(|backend| (to(how, backend), backend));
    ["snat", "dsr"].into_iter().flat_map(by).collect()
}

fn a_protected_client_is_not_served_in_clear(lab: &Lab) {
    let (paths, ends) = (node_ports(lab), format!("src {} dst {}", lab.outside.ip(V4), lab.n1.ip(V4)));
    let add =
        format!("for dir in in fwd; do ip xfrm policy add {ends} dir $dir tmpl {ends} proto esp mode tunnel; done");
    let policies = lab.n1.temporarily(&add, "ip xfrm policy flush");
    routes_by(lab.proxy(&lab.n1), "stack");
    let dials: Vec<_> = paths.iter().map(|(dial, _)| *dial).collect();
    assert_held_back(&dials, &dials.iter().map(|dial| dial.udp()).collect::<Vec<_>>());
    paths.iter().for_each(|(dial, backend)| dial.from(outside_address(lab, V4, 1)).reaches(&[&backend.name]));
    drop(policies);
    routes_by(lab.proxy(&lab.n1), "redirect");
}

fn a_client_is_served_through_esp(lab: &Lab) {
    let paths = node_ports(lab);
    let tunnel = |host: &Host, peer: &Host| {
        let (here, there) = (host.ip(V4), peer.ip(V4));
        let script = format!(
            "out='src {here} dst {there}'; in='src {there} dst {here}'; key=0x0123456789abcdef0123456789abcdef01234567
             for ends in \"$out\" \"$in\"; do
                 ip xfrm state add $ends proto esp spi 7 mode tunnel aead 'rfc4106(gcm(aes))' $key 128
             done
             ip xfrm policy add $out dir out tmpl $out proto esp mode tunnel
             for dir in in fwd; do ip xfrm policy add $in dir $dir tmpl $in proto esp mode tunnel; done"
        );
        host.temporarily(&script, "ip xfrm policy flush; ip xfrm state flush")
    };
    let ends = [tunnel(&lab.n1, &lab.outside), tunnel(&lab.outside, &lab.n1)];
    routes_by(lab.proxy(&lab.n1), "stack");
    let clear =
        lab.router.count("prerouting", &format!("{} meta l4proto {{ tcp, udp }}", addressed_to(lab.outside.ip(V4))));
    for (dial, backend) in paths {
        dial.reaches(&[&backend.name]);
        dial.tcp().echo(1 << 16);
    }
    assert_eq!(clear.packets(), 0, "replies in clear");
    drop(ends);
    lab.forget_path_mtus();
    routes_by(lab.proxy(&lab.n1), "redirect");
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
