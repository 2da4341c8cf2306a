//! Clients whose sockets the cgroup hooks see: pods, and the node itself.

use std::{
    io::ErrorKind,
    mem::MaybeUninit,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use shunt_lab::{
    packet::addressed_to,
    socket2::{Domain, Type},
    *,
};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(every_frontend_reaches_every_backend),
        scenario!(the_application_sees_only_the_service_address),
        scenario!(mptcp_and_the_error_queue_show_only_the_service_address).once(),
        scenario!(a_socket_with_many_destinations_keeps_each_flow).once().shunt_only(),
        scenario!(a_backend_reaches_itself),
        scenario!(an_empty_service_refuses_at_once).once(),
        scenario!(an_unconnected_socket_keeps_its_backend_while_that_serves).once(),
        scenario!(one_socket_talks_to_two_services_with_one_backend).once(),
        scenario!(a_udp_socket_keeps_its_backend_when_it_connects).once(),
        scenario!(a_reuseport_group_hears_from_the_service_address).once(),
        scenario!(a_pod_outside_the_pod_ranges_is_masqueraded).config(json!({"clusterCIDR": "10.244.2.0/23"})),
        scenario!(one_bound_port_reaches_two_services_with_one_backend),
        scenario!(a_socket_bound_to_an_address_that_only_the_node_knows_is_answered),
        scenario!(the_nodes_first_large_datagram_arrives).on(Wiring::OVERLAY),
        scenario!(a_pods_loopback_is_no_node_port).once(),
        scenario!(local_policy_does_not_bind_clients_inside).once(),
        scenario!(source_ranges_hold_for_pods_and_nodes).once(),
        scenario!(other_ports_of_a_cluster_ip_are_left_alone).once().shunt_only(),
        scenario!(connected_udp_follows_a_replaced_backend),
        scenario!(connected_udp_can_be_translated_at_connect).flags("--connected-udp socket").once().shunt_only(),
        scenario!(a_pod_with_output_rules_takes_the_packet_path).flags("--mesh-namespaces default").once().shunt_only(),
        scenario!(without_btf_a_control_plane_moves_every_pod).bare().once(),
        scenario!(a_bound_socket_keeps_its_way_out).once(),
        scenario!(all_of_localhost_has_node_ports).once().shunt_only(),
        scenario!(socket_lb_all_ignores_a_mesh).flags("--socket-lb all --mesh-namespaces default").once().shunt_only(),
        scenario!(socket_lb_host_leaves_pods_to_their_sidecars).flags("--socket-lb host").once().shunt_only(),
        scenario!(socket_lb_off_serves_everyone_by_packet).flags("--socket-lb off").also_offloaded().shunt_only(),
    ]
}

fn every_frontend_reaches_every_backend(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1, &lab.n3]).load_balancer(&lab.n3).create();
    for client in [&lab.client, &lab.n1] {
        for frontend in web.external_frontends(&lab.n1).into_iter().chain(FAMILIES.map(|family| web.cluster_ip(family)))
        {
            client.reaches(frontend, &["a1", "a2", "n1", "n3"]);
        }
    }
}

fn the_application_sees_only_the_service_address(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    let mapped = SocketAddr::new(web.draft().cluster_ips().v4.to_ipv6_mapped().into(), SERVICE_PORT);
    for frontend in [web.cluster_ip(V4), web.cluster_ip(V6), mapped] {
        let dial = lab.client.dial(frontend);
        assert_eq!(dial.tcp().socket.peer_addr().unwrap(), frontend);
        // Every UDP exchange checks where its answer came from.
        dial.udp().ask();
        let connected = dial.connected_udp();
        connected.ask();
        assert_eq!(connected.socket.peer_addr().unwrap(), frontend);
        let connected_but_using_sendto = dial.udp();
        connected_but_using_sendto.socket.connect(frontend).unwrap();
        connected_but_using_sendto.ask();
    }
    FAMILIES.into_iter().for_each(|family| assert_source_kept(lab.client.dial(web.cluster_ip(family))));
}

fn mptcp_and_the_error_queue_show_only_the_service_address(lab: &Lab) {
    let [web, closed] = [BACKEND_PORT, 9].map(|port| lab.service(&[&lab.a2]).target_port(port).create());
    for (client, family) in [&lab.client, &lab.n1].into_iter().flat_map(|host| FAMILIES.map(|family| (host, family))) {
        let dial = client.dial(web.cluster_ip(family));
        let stream = dial.connect(client.socket(Domain::for_address(dial.to), Type::STREAM, libc::IPPROTO_MPTCP));
        assert_eq!(stream.unwrap().socket.peer_addr().unwrap(), dial.to);

        let dial = client.dial(closed.cluster_ip(family));
        let socket = dial.socket(Type::DGRAM).unwrap();
        let (level, option) = family.pick((libc::SOL_IP, libc::IP_RECVERR), (libc::SOL_IPV6, libc::IPV6_RECVERR));
        packet::set_option(&socket, level, option, &1_i32.to_ne_bytes());
        let (_, named) = wait_for("an ICMP error", || {
            let _ = socket.send_to(b"?", &dial.to.into());
            socket.recv_from_with_flags(&mut [MaybeUninit::new(0)], libc::MSG_ERRQUEUE | libc::MSG_DONTWAIT)
        });
        assert_eq!(named.as_socket(), Some(dial.to));
    }
}

fn a_socket_with_many_destinations_keeps_each_flow(lab: &Lab) {
    let ports = 9100..9130;
    let _servers: Vec<_> = ports.clone().flat_map(|port| [lab.a2.serve(port), lab.a3.serve(port)]).collect();
    let services: Vec<_> = ports.map(|port| lab.service(&[&lab.a2, &lab.a3]).target_port(port).submit()).collect();
    lab.settle();
    let first = lab.client.dial(services[0].cluster_ip(V4)).udp();
    let ask_all = || Vec::from_iter(services.iter().map(|one| first.redirected(one.cluster_ip(V4)).ask().backend));
    let (backends, opened) = (ask_all(), || lab.proxy(&lab.n1).metric("shunt_new_flows_total"));
    let before = opened();
    (0..5).for_each(|_| assert_eq!(ask_all(), backends));
    assert_eq!(opened(), before);
}

fn a_backend_reaches_itself(lab: &Lab) {
    for backend in [&lab.a1, &lab.vm, &lab.n1] {
        let web = lab.service(&[backend]).node_port().create();
        for family in FAMILIES {
            for frontend in [web.cluster_ip(family), web.node_port(&lab.n1, family)] {
                backend.reaches(frontend, &[&backend.name]);
                backend.dial(frontend).connected_udp().ask();
                backend.dial(frontend).tcp().echo(1 << 18);
            }
        }
    }
}

fn an_empty_service_refuses_at_once(lab: &Lab) {
    let web = lab.service(&[&lab.a2.endpoint().unready()]).create();
    for family in FAMILIES {
        for client in [&lab.client, &lab.n1] {
            client.dial(web.cluster_ip(family)).is_refused();
        }
        let resolver = lab.client.dial(web.cluster_ip(family)).udp();
        let attempt = resolver.socket.connect(web.cluster_ip(family)).and_then(|()| resolver.try_ask());
        assert_eq!(Outcome::of(attempt), Outcome::Refused);
    }
}

fn an_unconnected_socket_keeps_its_backend_while_that_serves(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).create();
    let flows: Vec<_> =
        FAMILIES.iter().flat_map(|&f| [f; 8]).map(|f| lab.client.dial(dns.cluster_ip(f)).udp()).collect();
    without_a_failure(flows.iter().map(UdpFlow::probe).collect(), || {
        dns.set_backends(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]);
        dns.set_backends(&[&lab.a2.endpoint().terminating(), &lab.a3]);
    });
    dns.set_backends(&[&lab.a3]);
    flows.iter().for_each(|flow| flow.moves_to("a3"));
}

fn one_socket_talks_to_two_services_with_one_backend(lab: &Lab) {
    let [first, second] = [(); 2].map(|()| lab.service(&[&lab.a2]).create());
    for family in FAMILIES {
        let socket = lab.client.dial(first.cluster_ip(family)).udp().socket;
        for target in [first.cluster_ip(family), second.cluster_ip(family), lab.a2.address(family)].repeat(2) {
            socket.send_to(b"question", target).unwrap();
            assert_eq!(socket.recv_from(&mut [0; 100]).unwrap().1, target, "the source of the answer");
        }
    }
}

fn a_udp_socket_keeps_its_backend_when_it_connects(lab: &Lab) {
    let dns = lab.service(&[&lab.a1, &lab.a2, &lab.b2, &lab.a3]).create();
    for client in [&lab.client, &lab.n1] {
        for dial in FAMILIES.map(|family| client.dial(dns.cluster_ip(family))).repeat(10) {
            let flow = dial.udp();
            let first = flow.ask().backend;
            flow.socket.connect(dial.to).unwrap();
            assert_eq!(flow.ask().backend, first, "{dial}");
        }
    }
}

/// The kernel hands a reply to any socket of the group, not always the one that asked.
fn a_reuseport_group_hears_from_the_service_address(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).create();
    for client in [&lab.client, &lab.n1] {
        for dial in FAMILIES.map(|family| client.dial(dns.cluster_ip(family))).repeat(10) {
            let shared = SocketAddr::new(client.ip(Family::of(dial.to.ip())), fresh_port());
            let group = [(); 4].map(|()| {
                let socket = dial.socket(Type::DGRAM).unwrap();
                socket.set_reuse_port(true).unwrap();
                socket.set_nonblocking(true).unwrap();
                socket.bind(&shared.into()).unwrap();
                UdpSocket::from(socket)
            });
            group[0].send_to(b"question", dial.to).unwrap();
            let heard = || group.iter().find_map(|socket| socket.recv_from(&mut [0; 100]).ok()).ok_or("none");
            assert_eq!(wait_for("the answer", heard).1, dial.to, "{dial}");
        }
    }
}

fn a_pod_outside_the_pod_ranges_is_masqueraded(lab: &Lab) {
    let web = lab.service(&[&lab.a3]).create();
    assert_masqueraded(lab.client.dial(web.cluster_ip(V4)), &lab.n1);
    assert_source_kept(lab.a2.dial(web.cluster_ip(V4)));
}

fn one_bound_port_reaches_two_services_with_one_backend(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2] {
        let [first, second] = [(); 2].map(|()| lab.service(&[backend]).create());
        for client in [&lab.client, &lab.n1] {
            for family in FAMILIES {
                let any = family.pick(IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into());
                let targets = [first.cluster_ip(family), second.cluster_ip(family), backend.address(family)];
                for source in [any, client.ip(family)].map(|ip| SocketAddr::new(ip, fresh_port())) {
                    // Under an overlay, rp_filter drops a remote pod's replies to the node's uplink, proxy or not.
                    let reaches_pods = lab.wiring.network == Network::Routed
                        || source.ip() != lab.n1.ip(family)
                        || backend.name == lab.a1.name;
                    let targets = &targets[..if reaches_pods { 3 } else { 2 }];
                    let streams: Vec<_> = targets.iter().map(|to| client.dial(*to).from(source).tcp()).collect();
                    streams.iter().for_each(|stream| stream.echo(100));
                }
            }
        }
    }
}

fn a_socket_bound_to_an_address_that_only_the_node_knows_is_answered(lab: &Lab) {
    let private = Addresses::new("172.17.0.1", "fd00:17::1");
    let script = |verb| format!("ip addr {verb} {}/32 dev lo; ip addr {verb} {}/128 dev lo", private.v4, private.v6);
    let _added = lab.n1.temporarily(&script("add"), &script("del"));
    for backend in [&lab.a1, &lab.a2, &lab.n2] {
        let web = lab.service(&[backend]).create();
        for family in FAMILIES {
            let dial = lab.n1.dial(web.cluster_ip(family)).from((private.of(family), 0));
            dial.reaches(&[&backend.name]);
            dial.connected_udp().ask();
        }
    }
}

/// The pods' MTU is below the uplink's. Each Service is new, so the node has learnt no MTU for it.
fn the_nodes_first_large_datagram_arrives(lab: &Lab) {
    for (backend, size) in [(&lab.a1, 1450), (&lab.a1, 4000), (&lab.a2, 1450), (&lab.a2, 4000)] {
        let dns = lab.service(&[backend]).create();
        for family in FAMILIES {
            lab.n1.dial(dns.cluster_ip(family)).connected_udp().exchange(size).unwrap();
        }
    }
}

fn a_pods_loopback_is_no_node_port(lab: &Lab) {
    let port = lab.service(&[&lab.a2]).node_port().create().node_port_number();
    let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].map(|ip| SocketAddr::new(ip, port));
    let _own_server = lab.client.serve_at("client", &loopback);
    loopback.into_iter().for_each(|address| lab.client.reaches(address, &["client"]));
}

fn local_policy_does_not_bind_clients_inside(lab: &Lab) {
    let web = lab.service(&[&lab.a2, &lab.a3]).load_balancer(&lab.n2).external_local().internal_local().create();
    for client in [&lab.client, &lab.vm, &lab.n1] {
        web.external_frontends(&lab.n1).into_iter().for_each(|frontend| client.reaches(frontend, &["a2", "a3"]));
    }
}

fn source_ranges_hold_for_pods_and_nodes(lab: &Lab) {
    let web = lab
        .service(&[&lab.a2])
        .load_balancer(&lab.n3)
        .source_ranges(&["203.0.113.0/24", "2001:db8:ffff::/48"])
        .create();
    for family in FAMILIES {
        for client in [&lab.client, &lab.n1] {
            assert_unanswered(client.dial(web.load_balancer(family)));
            client.reaches(web.cluster_ip(family), &["a2"]);
        }
    }
    web.change(|web| web.source_ranges(&[&format!("{}/32", lab.client.ip(V4)), &format!("{}/128", lab.client.ip(V6))]));
    for family in FAMILIES {
        lab.client.reaches(web.load_balancer(family), &["a2"]);
        assert_unanswered(lab.a1.dial(web.load_balancer(family)));
    }
    web.change(|web| web.source_ranges(&["192.0.2.0/24", "2001:db8:2::/64"]));
    FAMILIES.into_iter().for_each(|family| lab.n1.reaches(web.load_balancer(family), &["a2"]));
}

fn other_ports_of_a_cluster_ip_are_left_alone(lab: &Lab) {
    let other_port = SocketAddr::new(lab.service(&[&lab.a2]).create().cluster_ip(V4).ip(), BACKEND_PORT);
    let at_router = lab.router.count("prerouting", &addressed_to(other_port.ip()));
    assert_eq!(lab.client.dial(other_port).outcome(), Outcome::Dropped);
    assert!(at_router.packets() > 0, "the SYN should have followed the default route");
}

fn connected_udp_follows_a_replaced_backend(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).node_port().create();
    let mut flows = Vec::new();
    for family in FAMILIES {
        for frontend in [dns.cluster_ip(family), dns.node_port(&lab.n1, family)] {
            flows.extend([&lab.client, &lab.n1].map(|client| client.dial(frontend).connected_udp()));
        }
    }
    for backend in [&lab.a2, &lab.a1, &lab.n1, &lab.n2, &lab.a3] {
        dns.set_backends(&[backend]);
        flows.iter().for_each(|flow| flow.moves_to(&backend.name));
    }
}

fn connected_udp_can_be_translated_at_connect(lab: &Lab) {
    let dns = lab.service(&[&lab.a2]).create();
    let bystander = lab.service(&[&lab.a2]).create();
    for family in FAMILIES {
        dns.set_backends(&[&lab.a2]);
        let untranslated = lab.client.count("postrouting", &addressed_to(dns.cluster_ip(family).ip()));
        let flows = [&lab.client, &lab.n1].map(|client| client.dial(dns.cluster_ip(family)).connected_udp());
        let innocent =
            [bystander.cluster_ip(family), lab.a2.address(family)].map(|to| lab.client.dial(to).connected_udp());
        for flow in &flows {
            assert_eq!((flow.ask().backend, flow.socket.peer_addr().unwrap()), ("a2".into(), dns.cluster_ip(family)));
        }
        assert_eq!(untranslated.packets(), 0);

        dns.set_backends(&[&lab.a3]);
        for flow in &flows {
            let error =
                wait_for("the stale socket to be aborted", || flow.socket.take_error().unwrap().ok_or("no error"));
            assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
            flow.socket.connect(dns.cluster_ip(family)).unwrap();
            assert_eq!(flow.ask().backend, "a3");
        }
        innocent.iter().for_each(|flow| assert_eq!(flow.ask().backend, "a2"));
    }
}

/// Whether a connection leaves its socket still addressed to the Service.
fn takes_the_packet_path(client: &Host, frontend: SocketAddr) -> bool {
    // On a node, a rule that counted such packets would itself close the socket way.
    if client.node_name.as_ref() == Some(&client.name) {
        let port = client.dial(frontend).tcp().socket.local_addr().unwrap().port();
        let family = Family::of(frontend.ip()).pick("ipv4", "ipv6");
        return !client.run(&format!("conntrack -L -f {family} -p tcp -d {} --sport {port}", frontend.ip())).is_empty();
    }
    // An output chain would look like a sidecar's.
    let untranslated = client.count("postrouting", &addressed_to(frontend.ip()));
    client.dial(frontend).tcp();
    untranslated.packets() > 0
}

fn istio(lab: &Lab) -> Service<'_> {
    lab.service(&[&lab.a3]).name("istiod").label("app", "istiod").label("istio", "pilot").create()
}

fn a_pod_with_output_rules_takes_the_packet_path(lab: &Lab) {
    let (web, _control_plane) = (lab.service(&[&lab.a2]).create(), istio(lab));
    for hook in ["nat hook output priority -100", "route hook output priority mangle"] {
        let meshed = lab.n1.pod("meshed");
        FAMILIES.into_iter().for_each(|family| meshed.dial(web.cluster_ip(family)).becomes("a2"));
        assert!(!takes_the_packet_path(&meshed, web.cluster_ip(V4)), "it has no rule yet");
        let _sidecar = meshed.firewall(hook, &["tcp dport 9 counter"]);
        for frontend in FAMILIES.map(|family| web.cluster_ip(family)) {
            assert!(takes_the_packet_path(&meshed, frontend), "with a chain of type {hook}");
            assert!(!takes_the_packet_path(&lab.client, frontend), "its neighbour has no sidecar");
        }
    }
    // A cluster inside a pod may use the outer cluster's addresses for Services of its own.
    let (nested, frontend) = (lab.n1.pod("nested"), web.cluster_ip(V4));
    let inner = format!("ip daddr {} meta l4proto {{ tcp, udp }} dnat ip to {}", frontend.ip(), nested.address(V4));
    let _inner = nested.firewall("nat hook output priority -100", &[&inner]);
    nested.reaches(frontend, &["nested"]);
}

fn a_bound_socket_keeps_its_way_out(lab: &Lab) {
    // The pod's second network leads to the router, which sends the load balancer's address to n2.
    let (web, pod) = (lab.service(&[&lab.a2]).load_balancer(&lab.n2).create(), lab.n1.pod("multihomed"));
    let _second = lab.router.temporarily(
        "ip link add to-net1 master fabric up type veth peer name net1 netns multihomed",
        "ip link del to-net1",
    );
    pod.run(
        "ip link set net1 up; ip addr add 192.0.2.50/32 dev net1
         ip route add default via 192.0.2.1 dev net1 onlink table 7; ip rule add from 192.0.2.50 table 7",
    );
    let bound = pod.dial(web.load_balancer(V4)).from(SocketAddr::from(([192, 0, 2, 50], 0)));
    bound.becomes("a2");
    assert_masqueraded(bound, &lab.n2);
}

fn all_of_localhost_has_node_ports(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2, &lab.n1] {
        let port = lab.service(&[backend]).node_port().create().node_port_number();
        let dial = lab.n1.dial(([127, 0, 1, 1], port).into());
        dial.reaches(&[&backend.name]);
        assert_eq!(dial.connected_udp().ask().backend, backend.name);
        lab.client.dial(([127, 0, 1, 1], port).into()).is_refused();
    }
}

fn without_btf_a_control_plane_moves_every_pod(lab: &Lab) {
    fn linkerd(lab: &Lab) -> Service<'_> {
        let draft = lab.service(&[&lab.a3]).name("linkerd-dst").label("linkerd.io/control-plane-ns", "linkerd");
        draft.label("linkerd.io/control-plane-component", "destination").create()
    }
    // Each of the lab's processes has a /sys of its own.
    let hiding = lab.n1.dir().join("shunt-without-btf");
    let script =
        format!("#!/bin/sh -e\nmount -t tmpfs none /sys/kernel/btf\nexec {} \"$@\"\n", shunt_binary().display());
    lab.n1.run(&format!("cat > {0} <<'END'\n{script}END\nchmod +x {0}", hiding.display()));
    let agent = lab
        .start(&lab.n1, &ProxySpec { binary: Some(hiding), ..ProxySpec::shunt().flags("--mesh-namespaces default") });
    let frontend = lab.service(&[&lab.a2]).create().cluster_ip(V4);
    for install in [istio, linkerd] {
        lab.settle_for([&agent]);
        assert!(!takes_the_packet_path(&lab.client, frontend));
        let mesh = install(lab);
        lab.settle_for([&agent]);
        assert!(takes_the_packet_path(&lab.client, frontend), "with {}", mesh.name);
        assert!(!takes_the_packet_path(&lab.n1, frontend), "the node has no sidecar");
        mesh.delete();
    }
    lab.settle_for([&agent]);
    assert!(!takes_the_packet_path(&lab.client, frontend));
}

fn socket_lb_all_ignores_a_mesh(lab: &Lab) {
    let (mesh, _sidecar) = (istio(lab), lab.client.firewall("nat hook output priority -100", &["tcp dport 9 counter"]));
    assert!(!takes_the_packet_path(&lab.client, mesh.cluster_ip(V6)));
}

fn socket_lb_host_leaves_pods_to_their_sidecars(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    for family in FAMILIES {
        assert!(takes_the_packet_path(&lab.client, web.cluster_ip(family)));
        assert!(!takes_the_packet_path(&lab.n1, web.cluster_ip(family)));
    }
    // A sidecar captures what the application sends, and makes the real connection itself.
    let _capture =
        lab.client.firewall("nat hook output priority -100", &["meta mark 0 tcp dport 80 redirect to 15001"]);
    let _sidecar = lab.client.serve_at("sidecar", &[(Ipv4Addr::LOCALHOST, 15001).into()]);
    let dial = lab.client.dial(web.cluster_ip(V4)).patience(Duration::from_secs(5));
    assert_eq!(dial.tcp().reply.backend, "sidecar");
    let onward = dial.socket(Type::STREAM).unwrap();
    onward.set_mark(1337).unwrap();
    assert_eq!(dial.connect(onward).unwrap().reply.backend, "a2");
}

fn socket_lb_off_serves_everyone_by_packet(lab: &Lab) {
    every_frontend_reaches_every_backend(lab);
    for backend in [&lab.a1, &lab.a2, &lab.n1, &lab.n2] {
        let web = lab.service(&[backend]).node_port().create();
        for frontend in FAMILIES.into_iter().flat_map(|family| [web.cluster_ip(family), web.node_port(&lab.n1, family)])
        {
            lab.n1.dial(frontend).tcp().echo(1 << 19);
        }
        assert!(takes_the_packet_path(&lab.n1, web.cluster_ip(V4)));
        lab.n1.reaches((Ipv4Addr::LOCALHOST, web.node_port_number()).into(), &[&backend.name]);
    }
}
