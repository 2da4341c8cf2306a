//! Clients that only the TC programs see: who is served, by whom, and under which source address.

use std::net::{Ipv4Addr, SocketAddr};

use shunt_lab::{packet::addressed_to, *};

use crate::support::*;

pub fn scenarios() -> Vec<Scenario> {
    let detect = |mode: &str, details: Value| json!({"detectLocalMode": mode, "detectLocal": details});
    let masquerade = json!({"masqueradeAll": true});
    vec![
        scenario!(outside_clients_reach_every_backend).also_direct().also_offloaded(),
        scenario!(a_vm_reaches_every_backend).also_offloaded(),
        scenario!(a_routed_cluster_ip_is_served_and_masqueraded),
        scenario!(the_source_is_kept_or_masqueraded_by_the_rules).also_direct(),
        scenario!(external_policy_local_keeps_the_source_or_drops).also_direct(),
        scenario!(source_ranges_guard_only_the_load_balancer).also_direct().once(),
        scenario!(an_empty_service_rejects_on_every_frontend).also_direct(),
        scenario!(sctp_is_translated_on_every_path).also_direct().also_offloaded(),
        scenario!(network_policy_sees_the_backends_address),
        scenario!(the_nodes_loopback_has_node_ports).once().shunt_only(),
        scenario!(loopback_node_ports_can_be_off).once().config(json!({"iptables": {"localhostNodePorts": false}})),
        scenario!(masquerade_all_covers_pods).config(json!({"iptables": masquerade, "nftables": masquerade})),
        scenario!(pods_are_known_by_the_cluster_cidr).once(),
        scenario!(pods_are_known_by_the_nodes_cidr).once().config(detect("NodeCIDR", json!({}))),
        scenario!(pods_are_known_by_their_bridge)
            .on(Wiring::OVERLAY)
            .config(detect("BridgeInterface", json!({"bridgeInterface": "cni0"}))),
        scenario!(pods_are_known_by_their_devices_name)
            .once()
            .config(detect("InterfaceNamePrefix", json!({"interfaceNamePrefix": "veth"}))),
        scenario!(without_a_detector_pods_count_as_external).once().config(json!({"clusterCIDR": ""})),
    ]
}

fn outside_clients_reach_every_backend(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1, &lab.n3]).load_balancer(&lab.n1).create();
    web.external_frontends(&lab.n1)
        .into_iter()
        .for_each(|frontend| lab.outside.reaches(frontend, &["a1", "a2", "n1", "n3"]));
    for family in FAMILIES {
        for client in [&lab.a3, &lab.n3, &lab.a2] {
            client.reaches(web.node_port(&lab.n1, family), &["a1", "a2", "n1", "n3"]);
        }
    }
}

fn a_vm_reaches_every_backend(lab: &Lab) {
    let web = lab.service(&[&lab.vm, &lab.a1, &lab.a2, &lab.n1, &lab.n2]).load_balancer(&lab.n3).create();
    for frontend in web.external_frontends(&lab.n1).into_iter().chain(FAMILIES.map(|family| web.cluster_ip(family))) {
        lab.vm.reaches(frontend, &["vm", "a1", "a2", "n1", "n2"]);
    }
}

fn a_routed_cluster_ip_is_served_and_masqueraded(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).create();
    lab.route(&[web.draft().cluster_ips()], lab.n1.addresses);
    FAMILIES.into_iter().for_each(|family| assert_masqueraded(lab.outside.dial(web.cluster_ip(family)), &lab.n1));
    web.set_backends(&[&lab.a1, &lab.n1, &lab.n2]);
    FAMILIES.into_iter().for_each(|family| lab.outside.reaches(web.cluster_ip(family), &["a1", "n1", "n2"]));
}

fn the_source_is_kept_or_masqueraded_by_the_rules(lab: &Lab) {
    let remote = lab.service(&[&lab.a2]).load_balancer(&lab.n1).create();
    let local = lab.service(&[&lab.a1]).node_port().create();
    let on_the_node = lab.service(&[&lab.n1]).node_port().create();
    for frontend in remote.external_frontends(&lab.n1) {
        assert_masqueraded(lab.outside.dial(frontend), &lab.n1);
        assert_masqueraded(lab.vm.dial(frontend), &lab.n1);
    }
    for family in FAMILIES {
        assert_source_kept(lab.vm.dial(remote.cluster_ip(family)));
        assert_source_kept(lab.vm.dial(local.cluster_ip(family)));
        assert_masqueraded(lab.outside.dial(local.node_port(&lab.n1, family)), &lab.n1);
        assert_source_kept(lab.outside.dial(on_the_node.node_port(&lab.n1, family)));
    }
}

fn external_policy_local_keeps_the_source_or_drops(lab: &Lab) {
    let web = lab.service(&[&lab.a2, &lab.n2, &lab.a3]).load_balancer(&lab.n2).external_local().create();
    for frontend in web.external_frontends(&lab.n2) {
        lab.outside.reaches(frontend, &["a2", "n2"]);
        (0..4).for_each(|_| assert_source_kept(lab.outside.dial(frontend)));
    }
    assert_eq!(lab.outside.dial(web.node_port(&lab.n1, V4)).outcome(), Outcome::Dropped);
    assert_eq!(lab.n3.dial(web.node_port(&lab.n1, V6)).outcome(), Outcome::Dropped, "another node is external");

    web.set_backends(&[&lab.b2.endpoint().terminating(), &lab.a3]);
    lab.outside.reaches(web.load_balancer(V4), &["b2"]);
    web.change(|web| web.spec("externalTrafficPolicy", "Cluster"));
    lab.outside.reaches(web.node_port(&lab.n1, V4), &["a3"]);
}

fn source_ranges_guard_only_the_load_balancer(lab: &Lab) {
    let web = lab
        .service(&[&lab.a2])
        .load_balancer(&lab.n1)
        .source_ranges(&["198.51.100.16/30", "2001:db8:100::10/126"])
        .create();
    let from = |index, frontend: SocketAddr| {
        lab.outside.dial(frontend).from(outside_address(lab, Family::of(frontend.ip()), index))
    };
    for family in FAMILIES {
        from(3, web.load_balancer(family)).reaches(&["a2"]);
        assert_eq!(from(4, web.load_balancer(family)).outcome(), Outcome::Dropped);
        from(4, web.external_ip(family)).reaches(&["a2"]);
        from(4, web.node_port(&lab.n1, family)).reaches(&["a2"]);
    }
    assert_eq!(lab.vm.dial(web.load_balancer(V4)).outcome(), Outcome::Dropped);

    web.change(|web| web.source_ranges(&[" 198.51.100.20/32 "]));
    from(4, web.load_balancer(V4)).reaches(&["a2"]);
    from(9, web.load_balancer(V6)).reaches(&["a2"]);
    web.set_backends(&[]);
    assert_eq!(from(3, web.load_balancer(V4)).outcome(), Outcome::Dropped, "the ranges come before the rejection");
    from(4, web.load_balancer(V4)).is_refused();
}

fn an_empty_service_rejects_on_every_frontend(lab: &Lab) {
    let web = lab.service(&[]).load_balancer(&lab.n1).external_local().create();
    let from_outside = web.external_frontends(&lab.n1).into_iter().map(|frontend| lab.outside.dial(frontend));
    for dial in from_outside.chain(FAMILIES.map(|family| lab.vm.dial(web.cluster_ip(family)))) {
        dial.is_refused();
        assert_eq!(Outcome::of(dial.connected_udp().try_ask()), Outcome::Refused, "UDP from {dial}");
    }
}

fn sctp_is_translated_on_every_path(lab: &Lab) {
    for backend in [&lab.a1, &lab.a2, &lab.n2] {
        let signalling = lab.service(&[backend]).protocols(&["SCTP"]).load_balancer(&lab.n1).create();
        for family in FAMILIES {
            let server = sctp::Peer::new(backend, family, BACKEND_PORT);
            for (client, frontend) in [
                (&lab.client, signalling.cluster_ip(family)),
                (&lab.n1, signalling.cluster_ip(family)),
                (&lab.outside, signalling.node_port(&lab.n1, family)),
                (&lab.outside, signalling.load_balancer(family)),
            ] {
                sctp::Peer::new(client, family, fresh_port()).associate(frontend, &server);
            }
        }
    }
}

fn network_policy_sees_the_backends_address(lab: &Lab) {
    let web = lab.service(&[&lab.a1]).node_port().create();
    let paths = [lab.vm.dial(web.cluster_ip(V4)), lab.outside.dial(web.node_port(&lab.n1, V6))];
    let deny = FAMILIES.map(|family| format!("{} tcp dport {BACKEND_PORT} drop", addressed_to(lab.a1.ip(family))));
    let policy = lab.n1.firewall("filter hook forward priority 0", &[&deny[0], &deny[1]]);
    paths.iter().for_each(|path| assert_eq!(path.outcome(), Outcome::Dropped, "{path}"));
    drop(policy);
    paths.iter().for_each(|path| path.reaches(&["a1"]));
}

fn the_nodes_loopback_has_node_ports(lab: &Lab) {
    let web = lab.service(&[&lab.a1, &lab.a2, &lab.n1]).node_port().create();
    let dial = lab.n1.dial((Ipv4Addr::LOCALHOST, web.node_port_number()).into());
    dial.reaches(&["a1", "a2", "n1"]);
    dial.spreads("connected UDP", &["a1", "a2", "n1"], || dial.connected_udp().try_ask());
}

fn loopback_node_ports_can_be_off(lab: &Lab) {
    let web = lab.service(&[&lab.a2]).node_port().create();
    lab.n1.dial((Ipv4Addr::LOCALHOST, web.node_port_number()).into()).is_refused();
    lab.n1.reaches(web.node_port(&lab.n1, V4), &["a2"]);
}

fn masquerade_all_covers_pods(lab: &Lab) {
    let local_policy = lab.service(&[&lab.a1]).node_port().external_local().create();
    for backend in [&lab.a1, &lab.a2] {
        let web = lab.service(&[backend]).create();
        FAMILIES.into_iter().for_each(|family| assert_masqueraded(lab.vm.dial(web.cluster_ip(family)), &lab.n1));
    }
    FAMILIES
        .into_iter()
        .for_each(|family| assert_source_kept(lab.outside.dial(local_policy.node_port(&lab.n1, family))));
}

/// Whether n1 takes `client` for a pod: then a Local policy does not bind it, and it reaches a remote backend.
fn counts_as_a_pod(lab: &Lab, client: &Host) -> [bool; 2] {
    let web = lab.service(&[&lab.a2]).node_port().external_local().create();
    // Another node's pod comes straight to n1's pod gateway, where no CNI masquerades it.
    let entry = if client.node_name == lab.n1.node_name { lab.n1.addresses } else { lab.n1.pod_gateway() };
    let arrivals = lab.a2.count("input", &format!("tcp dport {BACKEND_PORT} tcp flags syn tcp sport 20000-29999"));
    FAMILIES.map(|family| {
        let before = arrivals.packets();
        let frontend = SocketAddr::new(entry.of(family), web.node_port_number());
        // Only the SYN's arrival counts: an answer may find a shorter way home than through n1.
        client.injector(frontend.ip()).send(&packet::tcp(
            (client.ip(family), fresh_port()).into(),
            frontend,
            &[],
            |tcp| tcp.syn = true,
        ));
        client.dial(lab.n1.address(family)).tcp();
        lab.n1.dial(lab.a2.address(family)).tcp();
        arrivals.packets() > before
    })
}

fn assert_only_own_pods_count(lab: &Lab) {
    assert_eq!(counts_as_a_pod(lab, &lab.vm), [true; 2]);
    assert_eq!(counts_as_a_pod(lab, &lab.a3), [false; 2]);
    let web = lab.service(&[&lab.a2]).create();
    lab.route(&[web.draft().cluster_ips()], lab.n1.addresses);
    for family in FAMILIES {
        assert_source_kept(lab.vm.dial(web.cluster_ip(family)));
        assert_masqueraded(lab.outside.dial(web.cluster_ip(family)), &lab.n1);
    }
}

fn pods_are_known_by_the_cluster_cidr(lab: &Lab) {
    assert_eq!(counts_as_a_pod(lab, &lab.vm), [true; 2]);
    assert_eq!(counts_as_a_pod(lab, &lab.a3), [true; 2]);
}

fn pods_are_known_by_the_nodes_cidr(lab: &Lab) {
    assert_only_own_pods_count(lab);
}

fn pods_are_known_by_their_bridge(lab: &Lab) {
    assert_only_own_pods_count(lab);
}

fn pods_are_known_by_their_devices_name(lab: &Lab) {
    assert_only_own_pods_count(lab);
}

fn without_a_detector_pods_count_as_external(lab: &Lab) {
    assert_eq!(counts_as_a_pod(lab, &lab.vm), [false; 2]);
    let web = lab.service(&[&lab.a1]).create();
    lab.route(&[web.draft().cluster_ips()], lab.n1.addresses);
    FAMILIES.into_iter().for_each(|family| assert_source_kept(lab.outside.dial(web.cluster_ip(family))));
}
