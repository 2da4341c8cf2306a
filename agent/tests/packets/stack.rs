//! By default the programs only choose: the packet goes on to netfilter unchanged, with the choice in its priority.

use std::{collections::BTreeSet, time::Duration};

use shunt_common::{
    flow::{Action, Path},
    netfilter::Directive,
    node::ConfigFlags,
    report::Reason,
    routing::RoutingFlags,
};
use shunt_services::{
    Protocol::{self, Tcp, Udp},
    Service,
    TrafficPolicy::{Cluster, Local},
};

use crate::{harness::*, *};

const BACKENDS: [Host; 3] = [REMOTE_POD, SPARE_POD, NARROW_POD];

fn by_default(protocols: &[Protocol], mut test: impl FnMut(&mut Node, Protocol)) {
    for &protocol in protocols {
        println!("{protocol:?}");
        each_family(|node| {
            node.set_routing(RoutingFlags::empty());
            test(node, protocol);
        });
    }
}

fn with_algorithm(service: Service, algorithm: &str) -> Service {
    Service { annotations: [("shunt.dev/algorithm".to_owned(), algorithm.to_owned())].into(), ..service }
}

/// Which of [`BACKENDS`] an outside client's packet is sent to.
#[track_caller]
fn chosen(node: &mut Node, packet: &Packet) -> usize {
    let outcome = node.run(Hook::In(UPLINK), &packet.bytes());
    outcome.assert_directed(outcome.directive, &[]);
    let is_chosen = |backend| node.masquerade_to(backend) == outcome.directive;
    BACKENDS.into_iter().position(is_chosen).unwrap_or_else(|| panic!("its priority is {:x?}", outcome.directive))
}

fn new_flows(node: &Node, path: Path) -> u64 {
    node.counters().new_flows[usize::from(path.0)]
}

#[test]
fn a_first_packet_names_its_backend_and_is_masqueraded_where_kube_proxy_would() {
    let [cluster_ip, balancer, node_port] =
        [(CLUSTER_IP, SERVICE_PORT), (LOAD_BALANCER, SERVICE_PORT), (NODE, NODE_PORT)];
    let (outside, pod, itself) = ((UPLINK, CLIENT), (CLIENT_POD_VETH, CLIENT_POD), (LOCAL_POD_VETH, LOCAL_POD));
    let cases = [
        (outside, balancer, Cluster, REMOTE_POD, true),
        (outside, balancer, Cluster, LOCAL_POD, true),
        (outside, balancer, Local, LOCAL_POD, false),
        (outside, node_port, Cluster, REMOTE_POD, true),
        (outside, node_port, Local, LOCAL_POD, false),
        (outside, cluster_ip, Cluster, LOCAL_POD, true),
        (pod, cluster_ip, Cluster, REMOTE_POD, false),
        (pod, cluster_ip, Cluster, NODE, false),
        (pod, balancer, Cluster, REMOTE_POD, true),
        (pod, node_port, Cluster, LOCAL_POD, true),
        (pod, balancer, Local, REMOTE_POD, false),
        (itself, cluster_ip, Cluster, LOCAL_POD, true),
        (itself, balancer, Local, LOCAL_POD, true),
    ];
    by_default(&PROTOCOLS, |node, protocol| {
        for (port, ((device, client), frontend, policy, backend, masquerades)) in (40_000..).zip(cases) {
            println!("{client:?} to {frontend:?}, {policy:?}");
            let way = Way { client, frontend, policy, backend, ..SNAT };
            node.serve(&node.service_for(way, protocol));
            let path = if client == backend { Path::HAIRPIN } else { Path::STACK };
            let (first, before) = (node.first_packet(port, way, protocol), new_flows(node, path));
            let directive = node.directive_to(node.at(backend, BACKEND_PORT), masquerades);
            node.assert_directs(device, &first, directive);
            node.assert_directs(device, &first.with_options().carrying(9), directive);
            assert_eq!((new_flows(node, path) - before, node.entries()), (1, 0));
        }
    });
}

#[test]
fn masquerade_all_covers_a_pods_call_to_a_cluster_ip() {
    by_default(&PROTOCOLS, |node, protocol| {
        node.configure(|config| config.flags |= ConfigFlags::MASQUERADE_ALL);
        node.serve(&node.service(protocol, &[REMOTE_POD]));
        let first = Packet::new(node.at(CLIENT_POD, 40_000), node.at(CLUSTER_IP, SERVICE_PORT), opening(protocol));
        node.assert_directs(CLIENT_POD_VETH, &first, node.masquerade_to(REMOTE_POD));
    });
}

#[test]
fn the_rest_of_a_connection_and_its_replies_are_untouched() {
    by_default(&[Tcp, Protocol::Sctp], |node, protocol| {
        node.serve(&node.service(protocol, &[REMOTE_POD]));
        let first = node.first_packet(40_000, SNAT, protocol);
        node.assert_directs(UPLINK, &first, node.masquerade_to(REMOTE_POD));
        let answer = Packet::new(first.dst, first.src, ongoing(protocol, SYN | ACK, BACKEND_SEQ - 1, CLIENT_SEQ));
        node.run_forwarded(UPLINK, &answer.bytes(), Directive(0)).assert_untouched(&[]);
        let later = Packet { transport: ongoing(protocol, ACK, CLIENT_SEQ, BACKEND_SEQ), ..first };
        node.run(Hook::In(UPLINK), &later.bytes()).assert_untouched(&[]);
    });
}

#[test]
fn a_udp_flow_keeps_its_backend_while_that_serves_and_counts_once() {
    by_default(&[Udp], |node, _| {
        node.serve(&node.service(Udp, &BACKENDS));
        let (datagram, before) = (node.first_packet(40_000, SNAT, Udp), new_flows(node, Path::STACK));
        let first = chosen(node, &datagram);
        for pause in [0, 0, 1, 28].repeat(5) {
            node.skip(pause);
            assert_eq!(chosen(node, &datagram), first);
        }
        assert_eq!(new_flows(node, Path::STACK) - before, 1);
        let other = (first + 1) % BACKENDS.len();
        node.serve(&node.service(Udp, &[BACKENDS[other]]));
        assert_eq!((chosen(node, &datagram), new_flows(node, Path::STACK) - before), (other, 2));
    });
}

#[test]
fn each_connection_from_one_port_gets_a_choice_of_its_own() {
    by_default(&[Tcp], |node, _| {
        node.serve(&with_algorithm(node.service(Tcp, &BACKENDS), "round-robin"));
        let syn = node.first_packet(40_000, SNAT, Tcp);
        let connect = |seq| chosen(node, &Packet { transport: Transport::tcp(SYN, seq, 0), ..syn.clone() });
        assert_eq!([1000, 2000, 3000].map(connect).into_iter().collect::<BTreeSet<_>>().len(), 3);
    });
}

#[test]
fn affinity_keeps_a_client_with_its_backend() {
    by_default(&PROTOCOLS, |node, protocol| {
        node.serve(&Service { affinity: Some(Duration::from_secs(600)), ..node.service(protocol, &BACKENDS) });
        let firsts: Vec<_> = (40_000..40_030).map(|port| node.first_packet(port, SNAT, protocol)).collect();
        assert_eq!(firsts.iter().map(|first| chosen(node, first)).collect::<BTreeSet<_>>().len(), 1);
    });
}

#[test]
fn least_connections_counts_the_flows_that_netfilter_carries() {
    by_default(&[Tcp], |node, _| {
        node.serve(&with_algorithm(node.service(Tcp, &BACKENDS), "least-connections"));
        let mut flows: [Vec<Packet>; 3] = Default::default();
        for port in 40_000..40_012 {
            let syn = node.first_packet(port, SNAT, Tcp);
            let index = chosen(node, &syn);
            // A backend that leaves its SYNs waiting would be in doubt.
            let answer = Packet::new(syn.dst, syn.src, Transport::tcp(SYN | ACK, BACKEND_SEQ - 1, CLIENT_SEQ));
            node.run_forwarded(UPLINK, &answer.bytes(), Directive(0)).assert_untouched(&[]);
            let ack = Packet { transport: Transport::tcp(ACK, CLIENT_SEQ, BACKEND_SEQ), ..syn };
            node.run(Hook::In(UPLINK), &ack.bytes()).assert_untouched(&[]);
            flows[index].push(ack);
        }
        assert_eq!(flows.each_ref().map(Vec::len), [4; 3]);
        let entries = node.table();
        assert_eq!(entries.iter().map(|(_, entry)| entry.rule.action).collect::<Vec<_>>(), [Action::COUNT; 12]);

        // One is closed by its client, and one is reset by its backend.
        let fin = Packet { transport: Transport::tcp(FIN | ACK, CLIENT_SEQ, BACKEND_SEQ), ..flows[1][0].clone() };
        node.run(Hook::In(UPLINK), &fin.bytes()).assert_untouched(&[]);
        let reset = Packet::new(flows[1][1].dst, flows[1][1].src, Transport::tcp(RST, BACKEND_SEQ, 0));
        node.run_forwarded(UPLINK, &reset.bytes(), Directive(0)).assert_untouched(&[]);
        for port in [41_000, 41_001] {
            assert_eq!(chosen(node, &node.first_packet(port, SNAT, Tcp)), 1);
        }
        node.assert_counts_are_right();
    });
}

#[test]
fn a_fragmented_datagram_goes_on_whole_with_the_choice_on_its_first_piece() {
    by_default(&[Udp], |node, _| {
        node.serve(&node.service(Udp, &[REMOTE_POD]));
        let (pieces, directive) =
            (node.first_packet(40_000, SNAT, Udp).carrying(200).fragments(64), node.masquerade_to(REMOTE_POD));
        node.run(Hook::In(UPLINK), &pieces[0]).assert_directed(directive, &[]);
        for piece in &pieces[1..] {
            let outcome = node.run(Hook::In(UPLINK), piece);
            outcome.assert_directed(if outcome.directive.is_ours() { directive } else { Directive(0) }, &[]);
        }
    });
}

#[test]
fn a_directive_does_not_leave_the_node_and_any_other_priority_does() {
    by_default(&PROTOCOLS, |node, protocol| {
        node.serve(&node.service(protocol, &[REMOTE_POD]));
        let packet = Packet::new(node.at(NODE, 40_000), node.at(REMOTE_POD, BACKEND_PORT), opening(protocol)).bytes();
        for directive in [node.dnat_to(REMOTE_POD), node.masquerade_to(REMOTE_POD), Directive::DROP] {
            node.run_forwarded(UPLINK, &packet, directive).assert_untouched(&[]);
        }
        for priority in [6, 0x0001_0010, 0xffff_ffff].map(Directive) {
            node.run_forwarded(UPLINK, &packet, priority).assert_directed(priority, &[]);
        }
    });
}

#[test]
fn a_backend_that_netfilter_does_not_know_is_never_named() {
    by_default(&PROTOCOLS, |node, protocol| {
        node.serve(&node.service(protocol, &[REMOTE_POD]));
        let (address, first) = (node.at(REMOTE_POD, BACKEND_PORT).into(), node.first_packet(40_000, SNAT, protocol));
        let id = node.maps.backend_ids.get(&address).unwrap().unwrap();
        node.maps.backend_ids.delete(&address).unwrap();
        let outcome = node.run(Hook::In(UPLINK), &first.bytes());
        node.maps.backend_ids.put(&address, &id).unwrap();
        outcome.assert_dropped(Reason::MAPS_INCONSISTENT);
    });
}
