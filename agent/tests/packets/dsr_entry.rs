//! DSR's entry node.

use std::collections::BTreeSet;

use shunt::datapath::services::peers;
use shunt_common::{
    flow::Path,
    netfilter::{Directive, TUNNEL_ENTRY_PORT},
    node::control,
    report::Reason,
    service::RangeKey,
    time,
    wire::DsrHeader,
};
use shunt_services::{Family, Protocol};

use crate::{harness::*, icmp::*, rejections::assert_error, *};

fn overhead(family: Family) -> usize {
    if family == Family::V4 { 48 } else { 80 }
}

/// Checks that the outcome is `expected`, encapsulated for `backend`. Returns the outer source port.
#[track_caller]
fn assert_encapsulated(node: &Node, outcome: &Outcome, expected: &[u8], backend: Host) -> u16 {
    let port = outcome.read().src.port();
    outcome
        .assert_is(Verdict::Redirect, &node.encapsulated(expected, node.at(NODE, port), OTHER_NODE, backend).bytes());
    port
}

#[track_caller]
fn assert_encapsulates(node: &mut Node, packet: &Packet, backend: Host) -> u16 {
    let outcome = node.enter(packet);
    assert_encapsulated(node, &outcome, &packet.clone().after_hops(1).bytes(), backend)
}

fn mid_stream(first: &Packet, protocol: Protocol) -> Packet {
    Packet { transport: ongoing(protocol, ACK, CLIENT_SEQ, BACKEND_SEQ), ..first.clone() }
}

/// Nodes of different releases must agree on every byte of this, the source port apart.
#[test]
fn the_wire_format_is_fixed() {
    each_routing(|node| {
        node.serve(&node.dsr_service(Protocol::Udp, &[REMOTE_POD], "random"));
        // DSCP 46 is copied to the outer header, and the ECN bits are not.
        let packet = Packet { tos: 46 << 2 | 2, ..node.first_packet(40_000, SNAT, Protocol::Udp).carrying(4) };
        let outer = match node.family {
            Family::V4 => [
                "45b80050 00004000 4011b5e1 c0000201 c0000202", // IP, from node to node
                "PORT17cb 003c0000",                            // UDP, with no checksum
                "03400800 00000000",                            // Geneve
                "ff538102 01001f90 0af40202",                   // the option: version 1, port 8080, the backend
            ],
            Family::V6 => [
                "6b800000 005c1140 20010db8 00010000 00000000 00000001 20010db8 00010000 00000000 00000002",
                "PORT17cb 005c0000",
                "064086dd 00000000",
                "ff538105 01001f90 fd000244 00020000 00000000 00000002",
            ],
        };
        let outcome = node.enter(&packet);
        let outer = outer.join(" ").replace("PORT", &format!("{:04x}", outcome.read().src.port()));
        assert_eq!(hex(&outcome.packet), format!("{outer} {}", hex(&packet.after_hops(1).bytes())));
    });
}

#[test]
fn each_flow_is_encapsulated_untranslated_on_a_source_port_of_its_own() {
    for way in [SNAT, BY_NODE_PORT] {
        each_routing_and_protocol(|node, protocol| {
            node.serve(&node.dsr_service(protocol, &[REMOTE_POD], "random"));
            let mut ports = BTreeSet::new();
            for client_port in 40_000..40_020 {
                let first = node.first_packet(client_port, way, protocol);
                let port = assert_encapsulates(node, &first, REMOTE_POD);
                for later in [mid_stream(&first, protocol), mid_stream(&first, protocol).with_options().carrying(333)] {
                    assert_eq!(assert_encapsulates(node, &later, REMOTE_POD), port);
                }
                ports.insert(port);
            }
            assert!(ports.len() > 15 && ports.first() >= Some(&49_152), "{ports:?}");
        });
    }
}

#[test]
fn fragments_and_errors_go_with_their_flow() {
    each_routing_and_protocol(|node, protocol| {
        node.serve(&node.dsr_service(protocol, &[REMOTE_POD], "random"));
        node.stop_clock();
        let first = node.first_packet(40_000, SNAT, protocol);
        let port = assert_encapsulates(node, &first, REMOTE_POD);
        let long = mid_stream(&first, protocol).carrying(201);
        for (piece, expected) in long.fragments(64).iter().zip(long.clone().after_hops(1).fragments(64)) {
            let outcome = node.run(Hook::In(UPLINK), piece);
            assert_eq!(assert_encapsulated(node, &outcome, &expected, REMOTE_POD), port);
        }
        let error = long.between(long.dst, long.src).error(ROUTER.ip(node.family), too_big(node.family, 1300), 99);
        assert_eq!(assert_encapsulates(node, &error, REMOTE_POD), port);
    });
}

#[test]
fn what_will_not_fit_once_encapsulated_is_answered_with_an_mtu_that_will() {
    each_routing_and_protocol(|node, protocol| {
        node.serve(&node.dsr_service(protocol, &[REMOTE_POD], "random"));
        let (first, mtu) = (node.first_packet(40_000, SNAT, protocol), MTU - overhead(node.family));
        assert_encapsulates(node, &first.clone().sized(mtu), REMOTE_POD);
        let sent = mid_stream(&first, protocol).sized(mtu + 1);
        let outcome = node.enter(&sent);
        assert_error(&outcome, Reason::TOO_BIG, too_big(node.family, mtu), &sent, &sent.bytes());
    });
}

#[test]
fn clients_in_the_cluster_and_backends_on_unknown_nodes_get_snat() {
    each_protocol(|node, protocol| {
        let mut service = node.dsr_service(protocol, &[REMOTE_POD], "random");
        node.serve(&service);
        node.connect_from(40_000, Way { client: OTHER_NODE, ..SNAT }, protocol);
        let from_pod = node.first_packet(40_000, Way { client: SPARE_POD, ..SNAT }, protocol);
        node.assert_directs(UPLINK, &from_pod, node.masquerade_to(REMOTE_POD));
        service.ports[0].endpoints[0].node = Some("unknown".into());
        node.serve(&service);
        node.connect_from(40_000, SNAT, protocol);
    });
}

#[test]
fn a_flow_keeps_its_way_when_the_mode_changes() {
    each_protocol(|node, protocol| {
        let by_snat = node.connect(SNAT, protocol);
        node.serve(&node.dsr_service(protocol, &[REMOTE_POD], "maglev"));
        node.assert_carries(&by_snat);
        let first = node.first_packet(40_001, SNAT, protocol);
        assert_encapsulates(node, &first, REMOTE_POD);
        node.serve(&node.service_for(SNAT, protocol));
        assert_encapsulates(node, &mid_stream(&first, protocol), REMOTE_POD);
    });
}

#[test]
fn with_maglev_a_node_that_never_saw_a_connection_finds_its_backend() {
    each_family(|node| {
        let backends = [REMOTE_POD, SPARE_POD, NARROW_POD];
        let syns: Vec<_> = (40_000..40_030).map(|port| node.first_packet(port, SNAT, Protocol::Tcp)).collect();
        let named = |node: &mut Node, packet: &Packet| {
            let encapsulated = node.enter(packet).read().payload;
            backends.into_iter().find(|&backend| {
                encapsulated.starts_with(&node.encapsulated(&[], packet.src, OTHER_NODE, backend).payload)
            })
        };
        node.serve(&node.dsr_service(Protocol::Tcp, &backends, "maglev"));
        let chosen: Vec<Host> = syns.iter().map(|syn| named(node, syn).unwrap()).collect();
        assert!(backends.iter().all(|backend| chosen.contains(backend)));

        node.reset(node.family);
        node.serve(&node.dsr_service(Protocol::Tcp, &backends, "random"));
        node.run(Hook::In(UPLINK), &mid_stream(&syns[0], Protocol::Tcp).bytes()).assert_untouched(&[]);
        node.serve(&node.dsr_service(Protocol::Tcp, &backends, "maglev"));
        for (syn, backend) in syns.iter().zip(chosen) {
            let error = syn.between(syn.dst, syn.src).error(ROUTER.ip(node.family), too_big(node.family, 1300), 99);
            assert_encapsulates(node, &error, backend);
            assert_encapsulates(node, &mid_stream(syn, Protocol::Tcp), backend);
        }
    });
}

#[test]
fn a_client_that_repeats_itself_to_a_removed_backend_is_reset() {
    each_routing(|node| {
        node.serve(&node.dsr_service(Protocol::Tcp, &[REMOTE_POD], "random"));
        let syn = node.first_packet(40_000, SNAT, Protocol::Tcp);
        let data = mid_stream(&syn, Protocol::Tcp).carrying(100);
        for packet in [&syn, &data] {
            assert_encapsulates(node, packet, REMOTE_POD);
        }
        node.idle_for(2);
        assert_encapsulates(node, &data, REMOTE_POD);
        node.serve(&node.dsr_service(Protocol::Tcp, &[SPARE_POD], "random"));
        let reset =
            Read { src: syn.dst, dst: syn.src, transport: Transport::tcp(RST, BACKEND_SEQ, 0), payload: Vec::new() };
        assert_eq!(node.run(Hook::In(UPLINK), &data.bytes()).rejection(Reason::BACKEND_GONE), reset);
    });
}

#[test]
fn a_reply_that_is_routed_through_the_entry_node_leaves_the_flow_alone() {
    each_routing(|node| {
        node.serve(&node.dsr_service(Protocol::Udp, &[REMOTE_POD], "random"));
        let request = node.first_packet(40_000, SNAT, Protocol::Udp);
        assert_encapsulates(node, &request, REMOTE_POD);
        node.serve(&node.dsr_service(Protocol::Udp, &[REMOTE_POD, SPARE_POD], "random"));
        for _ in 0..30 {
            let reply = request.between(request.dst, request.src);
            node.cross(&[Hook::In(UPLINK), Hook::Out(UPLINK)], &reply.bytes()).assert_untouched(&[]);
            assert_encapsulates(node, &request, REMOTE_POD);
        }
    });
}

#[test]
fn a_half_closed_connection_is_kept_for_an_hour() {
    each_routing(|node| {
        node.serve(&node.dsr_service(Protocol::Tcp, &[REMOTE_POD], "random"));
        let syn = node.first_packet(40_000, SNAT, Protocol::Tcp);
        let segment = |flags, seq| Packet { transport: Transport::tcp(flags, seq, BACKEND_SEQ), ..syn.clone() };
        for packet in [&syn, &segment(ACK, CLIENT_SEQ), &segment(FIN | ACK, CLIENT_SEQ)] {
            assert_encapsulates(node, packet, REMOTE_POD);
        }
        (0..35).for_each(|_| node.idle_for(100));
        assert_encapsulates(node, &segment(ACK, CLIENT_SEQ + 1), REMOTE_POD);
        node.idle_for(3601);
        assert_eq!(node.entries(), 0);
    });
}

#[test]
fn while_dsr_starts_only_a_node_that_has_sent_its_greeting_gets_encapsulated_packets() {
    each_family(|node| {
        node.serve(&node.dsr_service(Protocol::Tcp, &[REMOTE_POD], "random"));
        let begin = |node: &Node| {
            node.maps.control.put(&control::DSR_STARTING_UNTIL, &node.now().wrapping_add(time::seconds(100))).unwrap();
        };
        begin(node);
        node.connect_from(40_000, SNAT, Protocol::Tcp);
        node.skip(101);
        assert_encapsulates(node, &node.first_packet(40_001, SNAT, Protocol::Tcp), REMOTE_POD);

        begin(node);
        let payload = bytemuck::bytes_of(&DsrHeader::hello(node.family == Family::V6)).to_vec();
        let greeting = Packet { payload, ..node.encapsulated_for_here(&[]) };
        node.run(Hook::In(UPLINK), &greeting.bytes()).assert_untouched(&[]);
        assert_encapsulates(node, &node.first_packet(40_002, SNAT, Protocol::Tcp), REMOTE_POD);
    });
}

fn by_default(node: &mut Node, protocol: Protocol) -> Packet {
    node.set_routing(RoutingFlags::empty());
    node.stop_clock();
    node.serve(&node.dsr_service(protocol, &[REMOTE_POD], "random"));
    node.first_packet(40_000, SNAT, protocol)
}

#[test]
fn a_flow_is_stored_and_counted_only_once_netfilter_has_admitted_it() {
    each_protocol(|node, protocol| {
        let counted = |node: &Node| node.counters().new_flows[usize::from(Path::DSR_ENTRY.0)];
        let (first, before) = (by_default(node, protocol), counted(node));
        // The firewall drops these.
        (0..3).for_each(|_| node.assert_directs(UPLINK, &first, node.ask_about(REMOTE_POD)));
        assert_eq!((node.entries(), counted(node) - before), (0, 0));
        assert_eq!(node.admit(&first, REMOTE_POD.ip(node.family)).read().dst.ip(), OTHER_NODE.ip(node.family));
        assert_eq!((node.entries(), counted(node) - before), (1, 1));
        assert_eq!(node.run(Hook::In(UPLINK), &mid_stream(&first, protocol).bytes()).verdict, Verdict::Redirect);
    });
}

#[test]
fn netfilter_judges_each_syn_and_a_datagram_every_quarter_of_a_second() {
    each_family(|node| {
        let syn = by_default(node, Protocol::Tcp);
        assert_encapsulates(node, &syn, REMOTE_POD);
        node.assert_directs(UPLINK, &syn, node.ask_about(REMOTE_POD));

        let datagram = by_default(node, Protocol::Udp);
        assert_encapsulates(node, &datagram, REMOTE_POD);
        for _ in 0..3 {
            // A quarter of a second is 14 ticks, and the stopped clock may be one out.
            node.advance(12);
            assert_eq!(node.run(Hook::In(UPLINK), &datagram.bytes()).verdict, Verdict::Redirect);
            node.advance(3);
            // None gets through while the firewall drops them.
            (0..3).for_each(|_| node.assert_directs(UPLINK, &datagram, node.ask_about(REMOTE_POD)));
            assert_eq!(node.admit(&datagram, REMOTE_POD.ip(node.family)).verdict, Verdict::Redirect);
        }
    });
}

#[test]
fn netfilter_masquerades_until_it_has_the_dsr_rules_and_wherever_ipsec_applies() {
    each_protocol(|node, protocol| {
        let first = by_default(node, protocol);
        let from = |port| first.between((first.src.ip(), port).into(), first.dst);
        node.maps.control.put(&control::DSR_RULES, &0).unwrap();
        node.assert_directs(UPLINK, &first, node.masquerade_to(REMOTE_POD));
        node.maps.control.put(&control::DSR_RULES, &1).unwrap();
        for (port, host) in (41_000..).zip([CLIENT, OTHER_NODE, REMOTE_POD]) {
            peers::set_list(&node.maps.services.ranges, RangeKey::IPSEC, [host.ip(node.family).into()]).unwrap();
            node.assert_directs(UPLINK, &from(port), node.masquerade_to(REMOTE_POD));
        }
    });
}

#[test]
fn where_only_the_stack_knows_the_way_the_outer_source_is_set_as_the_packet_leaves() {
    each_protocol(|node, protocol| {
        let first = by_default(node, protocol);
        node.set_routing(RoutingFlags::STACK);
        let (outcome, inner) = (node.enter(&first), first.clone().after_hops(1).bytes());
        let port = outcome.read().src.port();
        let mut crossing = node.encapsulated(&inner, node.at(CLIENT, port), OTHER_NODE, REMOTE_POD);
        let translated = crossing.bytes();
        crossing.dst.set_port(TUNNEL_ENTRY_PORT.number());
        outcome.assert_is(Verdict::Pass, &crossing.bytes());
        assert_eq!(outcome.directive, Directive::TUNNEL);
        let leaving = node.encapsulated(&inner, node.at(NODE, port), OTHER_NODE, REMOTE_POD);
        node.run_forwarded(UPLINK, &translated, Directive::TUNNEL).assert_is(Verdict::Pass, &leaving.bytes());
    });
}
