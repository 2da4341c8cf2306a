//! DSR's backend node: what it decapsulates, what it turns away, and how it replies.

use shunt_common::{flow::Path, netfilter::Directive, report::Reason, wire::DsrHeader};
use shunt_services::{Family, Protocol};

use crate::{harness::*, icmp::too_big, *};

fn is_direct(node: &Node) -> bool {
    node.maps.read_routing().unwrap().flags.contains(RoutingFlags::DIRECT)
}

/// The flow of a client whose packets the other node encapsulates. Where netfilter translates, the uplink's hooks see
/// only the frontend's address.
fn connection(node: &Node, frontend: (Host, u16), protocol: Protocol) -> Connection {
    let (client, frontend) = (node.at(CLIENT, 40_000), node.at(frontend.0, frontend.1));
    let (there, back) = (Leg::stack(&[Hook::In(UPLINK)]), Leg::stack(&[Hook::Out(UPLINK)]));
    let (way, backend) = if is_direct(node) {
        (DIRECT, node.at(LOCAL_POD, BACKEND_PORT))
    } else {
        (Way { there, back, ..DIRECT }, frontend)
    };
    Connection { way, protocol, client, frontend, source: client, backend }
}

fn first_packet(connection: &Connection) -> Packet {
    Packet { transport: opening(connection.protocol), ..connection.request() }
}

#[track_caller]
fn assert_decapsulates_bytes(node: &mut Node, connection: &Connection, inner: &[u8], expected: &[u8]) -> Directive {
    let outcome = node.run(Hook::In(UPLINK), &node.encapsulated_for_here(inner).bytes());
    outcome.assert_is(connection.way.there.verdict, expected);
    outcome.directive
}

#[track_caller]
fn assert_decapsulates(node: &mut Node, connection: &Connection, packet: &Packet) {
    let directive =
        assert_decapsulates_bytes(node, connection, &packet.bytes(), &connection.translation(packet).1.bytes());
    let is_delegated = connection.way.there.verdict == Verdict::Pass;
    assert_eq!(directive, if is_delegated { node.local_dsr_to(LOCAL_POD) } else { Directive(0) });
}

fn serve_and_open(node: &mut Node, protocol: Protocol) -> Connection {
    node.serve(&node.dsr_service(protocol, &[LOCAL_POD, REMOTE_POD], "random"));
    let connection = connection(node, (LOAD_BALANCER, SERVICE_PORT), protocol);
    assert_decapsulates(node, &connection, &first_packet(&connection));
    connection
}

#[test]
fn the_backend_sees_the_client_and_the_reply_comes_from_the_frontend() {
    // The last is a NodePort at an address that its Node does not list.
    for frontend in [(LOAD_BALANCER, SERVICE_PORT), (OTHER_NODE, NODE_PORT), (OTHER_CLIENT, NODE_PORT)] {
        each_routing_and_protocol(|node, protocol| {
            let counted = |node: &Node| node.counters().new_flows[usize::from(Path::DSR_BACKEND.0)];
            let before = counted(node);
            // This node's own default is SNAT.
            node.serve(&node.service(protocol, &[LOCAL_POD, REMOTE_POD]));
            let connection = connection(node, frontend, protocol);
            assert_decapsulates(node, &connection, &first_packet(&connection));
            let transport = ongoing(protocol, SYN | ACK, BACKEND_SEQ - 1, CLIENT_SEQ);
            node.carry(&connection, &Packet { transport, ..connection.reply() });
            for (len, head_len) in [(0, None), (1, Some(48)), (1200, Some(90))] {
                node.head_len = head_len;
                assert_decapsulates(node, &connection, &connection.request().with_options().carrying(len));
                node.carry(&connection, &connection.reply().carrying(len));
            }
            assert_eq!((node.entries(), counted(node) - before), (if is_direct(node) { 2 } else { 0 }, 1));
        });
    }
}

#[test]
fn netfilter_can_pick_a_flow_up_from_any_packet() {
    for routing in ROUTINGS {
        each_protocol(|node, protocol| {
            node.serve(&node.dsr_service(protocol, &[LOCAL_POD], "random"));
            // Any datagram can open a direct flow.
            node.set_routing(if protocol == Protocol::Udp { routing } else { RoutingFlags::empty() });
            let connection = connection(node, (LOAD_BALANCER, SERVICE_PORT), protocol);
            node.set_routing(routing);
            assert_decapsulates(node, &connection, &connection.request());
            node.carry(&connection, &connection.reply().carrying(10));
        });
    }
}

#[test]
fn netfilter_still_gets_a_connection_whose_backend_has_left_the_service() {
    each_family(|node| {
        node.set_routing(RoutingFlags::empty());
        let connection = serve_and_open(node, Protocol::Tcp);
        node.serve(&node.dsr_service(Protocol::Tcp, &[REMOTE_POD], "random"));
        let request = connection.request().bytes();
        // That applies only if netfilter does not have the flow.
        assert_eq!(assert_decapsulates_bytes(node, &connection, &request, &request), Directive::DROP);
    });
}

#[test]
fn encapsulated_fragments_and_errors_reach_the_backend() {
    each_routing(|node| {
        let connection = serve_and_open(node, Protocol::Udp);
        for tail in 1..=8 {
            let long = connection.request().carrying(120 + tail);
            for (piece, expected) in long.fragments(64).iter().zip(connection.translation(&long).1.fragments(64)) {
                assert_decapsulates_bytes(node, &connection, piece, &expected);
            }
        }
        let (reply, family) = (connection.reply().carrying(100), node.family);
        let error = |packet: &Packet| packet.error(ROUTER.ip(family), too_big(family, 1300), 999);
        let hops = connection.way.there.hops;
        let (sent, expected) =
            (error(&connection.translation(&reply).1), error(&reply.after_hops(hops)).after_hops(hops));
        assert_decapsulates_bytes(node, &connection, &sent.bytes(), &expected.bytes());
    });
}

/// The SYN-ACK with `options` leaves with `expected`.
#[track_caller]
fn assert_options(node: &mut Node, connection: &Connection, options: &[u8], expected: &[u8]) {
    let syn_ack = |options: &[u8]| Packet {
        transport: Transport::Tcp {
            flags: SYN | ACK,
            seq: BACKEND_SEQ - 1,
            ack: CLIENT_SEQ,
            options: options.to_vec(),
        },
        // A lookalike in the payload is not an option.
        payload: vec![2, 4, 0xff, 0xff],
        ..connection.reply()
    };
    let (leg, expected) = connection.translation(&syn_ack(expected));
    node.cross(leg.hooks, &syn_ack(options).bytes()).assert_is(leg.verdict, &expected.bytes());
}

fn mss(size: u16) -> Vec<u8> {
    [[2, 4], size.to_be_bytes()].concat()
}

fn mss_that_fits(family: Family) -> u16 {
    if family == Family::V4 { 1412 } else { 1360 }
}

#[test]
fn the_mss_is_lowered_wherever_it_stands_and_never_raised() {
    each_routing(|node| {
        let (connection, fits) = (serve_and_open(node, Protocol::Tcp), mss_that_fits(node.family));
        let timestamps_and_scale = [8, 10, 2, 4, 0xff, 0xff, 5, 6, 7, 8, 3, 3, 7];
        for before in [&[][..], &[1], &[1, 1], &[4, 2, 1], &timestamps_and_scale] {
            for (offered, lowered) in [(1460, fits), (u16::MAX, fits), (fits, fits), (536, 536)] {
                let [offered, lowered] = [offered, lowered].map(|size| [before, &mss(size)].concat());
                assert_options(node, &connection, &offered, &lowered);
            }
        }
        let after_the_end = [0, 2, 2, 4, 0xff, 0xff];
        let (no_length, too_long, cut_short) = ([9, 0, 2, 4, 0xff, 0xff], [9, 200, 1, 1], [1, 1, 2, 4]);
        for options in [&[][..], &after_the_end, &no_length, &too_long, &cut_short] {
            assert_options(node, &connection, options, options);
        }
    });
}

#[test]
fn the_mss_is_lowered_for_a_dsr_flow_that_entered_here_and_for_no_other() {
    for is_dsr in [true, false] {
        each_routing(|node| {
            let services =
                [node.service_for(DIRECT, Protocol::Tcp), node.dsr_service(Protocol::Tcp, &[LOCAL_POD], "random")];
            node.serve(&services[usize::from(is_dsr)]);
            let connection = connection(node, (LOAD_BALANCER, SERVICE_PORT), Protocol::Tcp);
            node.carry(&connection, &first_packet(&connection));
            assert_options(node, &connection, &mss(1460), &mss(if is_dsr { mss_that_fits(node.family) } else { 1460 }));
        });
    }
}

#[test]
fn only_a_node_may_send_a_encapsulated_packet() {
    each_routing_and_protocol(|node, protocol| {
        // Not even into a flow that exists.
        let encapsulated = {
            let connection = serve_and_open(node, protocol);
            node.encapsulated_for_here(&connection.request().bytes())
        };
        for sender in [OTHER_CLIENT, REMOTE_POD] {
            let packet = encapsulated.between(node.at(sender, 50_000), encapsulated.dst);
            node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[Reason::DSR_NOT_FROM_NODE]);
        }
        // A pod may neither forge a node's address nor be masqueraded to one.
        let outbound = encapsulated.between(node.at(CLIENT_POD, 50_000), node.at(OTHER_NODE, encapsulated.dst.port()));
        for packet in [encapsulated, outbound.clone().with_options(), outbound] {
            node.run(Hook::In(CLIENT_POD_VETH), &packet.bytes()).assert_dropped(Reason::DSR_NOT_FROM_NODE);
        }
    });
}

#[test]
fn a_masqueraded_client_cannot_pass_for_this_node_at_the_tunnel_port() {
    for backend in [OTHER_NODE, SPARE_POD] {
        each_routing(|node| {
            let mut service = node.service(Protocol::Udp, &[backend]);
            service.ports[0].endpoints[0].address.set_port(shunt::datapath::DEFAULT_DSR_PORT);
            node.serve(&service);
            let (backend, plain) =
                (service.ports[0].endpoints[0].address, node.first_packet(40_000, SNAT, Protocol::Udp).carrying(100));
            let forged = Packet { payload: node.encapsulated_for_here(&plain.bytes()).payload, ..plain.clone() };
            // Even with `--routing direct` it crosses the stack, so that the egress program sees it.
            let directive = node.directive_to(backend, true);
            let [plain, forged] = [plain, forged].map(|packet| {
                node.assert_directs(UPLINK, &packet, directive);
                node.run_forwarded(UPLINK, &packet.between(node.at(NODE, 50_000), backend).bytes(), Directive(0))
            });
            plain.assert_untouched(&[]);
            forged.assert_dropped(Reason::DSR_NOT_FROM_NODE);
        });
    }
}

#[test]
fn an_outer_header_must_name_a_local_backend_of_an_external_frontend() {
    each_routing_and_protocol(|node, protocol| {
        node.serve(&node.dsr_service(protocol, &[LOCAL_POD, REMOTE_POD], "random"));
        let encapsulate = |frontend, backend| {
            let inner = first_packet(&connection(node, frontend, protocol)).bytes();
            node.encapsulated(&inner, node.at(OTHER_NODE, 50_000), NODE, backend)
        };
        let mut another_port = encapsulate((LOAD_BALANCER, SERVICE_PORT), LOCAL_POD);
        another_port.payload[15] ^= 1;
        let refused = [
            another_port,
            encapsulate((LOAD_BALANCER, SERVICE_PORT), CLIENT_POD),
            encapsulate((LOAD_BALANCER, SERVICE_PORT), REMOTE_POD),
            encapsulate((LOAD_BALANCER, SERVICE_PORT), NODE),
            encapsulate((CLUSTER_IP, SERVICE_PORT), LOCAL_POD),
            encapsulate((LOCAL_POD, BACKEND_PORT), LOCAL_POD),
            encapsulate((OTHER_CLIENT, NODE_PORT + 1), LOCAL_POD),
        ];
        for packet in refused {
            node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[Reason::DSR_NO_SUCH_BACKEND]);
        }
        assert_eq!(node.entries(), 0);
    });
}

#[test]
fn an_outer_header_is_no_way_round_source_ranges() {
    each_routing_and_protocol(|node, protocol| {
        let mut service = node.dsr_service(protocol, &[LOCAL_POD], "random");
        service.ports[0].source_ranges = [OTHER_CLIENT, OTHER_NODE].map(|host| host.ip(node.family).into()).into();
        node.serve(&service);
        let connection = connection(node, (LOAD_BALANCER, SERVICE_PORT), protocol);
        for inner in [first_packet(&connection), connection.request()] {
            node.run(Hook::In(UPLINK), &node.encapsulated_for_here(&inner.bytes()).bytes())
                .assert_dropped(Reason::SOURCE_RANGE);
        }
    });
}

#[test]
fn an_outer_header_is_no_way_into_a_flows_replies_or_on_to_a_third_node() {
    each_protocol(|node, protocol| {
        let connection = node.connect(SNAT, protocol);
        node.run(Hook::In(UPLINK), &node.encapsulated_for_here(&connection.reply().bytes()).bytes())
            .assert_untouched(&[]);
        let onward = node.encapsulated(&connection.request().bytes(), node.at(OTHER_NODE, 50_000), NODE, REMOTE_POD);
        let outcome = node.run(Hook::In(UPLINK), &onward.bytes());
        if protocol == Protocol::Udp {
            outcome.assert_untouched(&[Reason::DSR_NO_SUCH_BACKEND]);
        } else {
            outcome.assert_is(Verdict::Pass, &connection.request().bytes());
            assert_eq!(outcome.directive, Directive::DROP);
        }
    });
}

#[test]
fn an_outer_header_that_this_release_cannot_read_stays_on() {
    each_routing(|node| {
        let connection = serve_and_open(node, Protocol::Tcp);
        let encapsulated = node.encapsulated_for_here(&connection.request().carrying(200).bytes());
        let changed = |at: usize| {
            let mut packet = encapsulated.clone();
            packet.payload[at] ^= 0x40;
            packet.bytes()
        };
        let (geneve_version, ether_type, option_length, version) = (changed(0), changed(2), changed(11), changed(12));
        let (with_options, fragment) =
            (encapsulated.clone().with_options().bytes(), encapsulated.fragments(128).swap_remove(0));
        for packet in [geneve_version, ether_type, option_length, version, with_options, fragment] {
            node.run(Hook::In(UPLINK), &packet).assert_untouched(&[Reason::DSR_UNREADABLE]);
        }
    });
}

#[test]
fn other_traffic_on_the_port_is_untouched() {
    each_routing(|node| {
        let connection = serve_and_open(node, Protocol::Tcp);
        let encapsulated = node.encapsulated_for_here(&connection.request().bytes());
        let hello = bytemuck::bytes_of(&DsrHeader::hello(node.family == Family::V6)).to_vec();
        let in_transit = encapsulated.between(encapsulated.src, node.at(ROUTER, encapsulated.dst.port()));
        for packet in [Packet { payload: hello, ..encapsulated.clone() }, encapsulated.carrying(100), in_transit] {
            node.run(Hook::In(UPLINK), &packet.bytes()).assert_untouched(&[]);
        }
    });
}

#[test]
fn in_mid_stream_this_nodes_memory_beats_the_entry_nodes_guess() {
    each_family(|node| {
        let connection = serve_and_open(node, Protocol::Tcp);
        node.establish(&connection);
        node.serve(&node.dsr_service(Protocol::Tcp, &[LOCAL_POD, CLIENT_POD], "random"));
        let mut arrives_at = |packet: Packet| {
            let encapsulated = node.encapsulated(&packet.bytes(), node.at(OTHER_NODE, 50_000), NODE, CLIENT_POD);
            node.run(Hook::In(UPLINK), &encapsulated.bytes()).read().dst.ip()
        };
        let arrivals = [arrives_at(connection.request()), arrives_at(first_packet(&connection))];
        assert_eq!(arrivals, [LOCAL_POD, CLIENT_POD].map(|pod| pod.ip(node.family)));
    });
}
